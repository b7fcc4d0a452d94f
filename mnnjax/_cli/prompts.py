"""Turns text, or a conversation, into a model's tokens, and its tokens back into text."""

import datetime
import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

from mnnjax.models._checkpoint import Checkpoint
from mnnjax.models._llama import Llama

Message = dict[str, str]

_BREAK = "\ufdd0"  # a noncharacter: Unicode keeps these for a program's own use


def load_tokenizer(source: Checkpoint) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise ImportError("reading a tokenizer needs `pip install 'mnnjax[hub]'`.") from error
    text = source.tokenizer_json()
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises the base class
        raise source.refusal(f"has a tokenizer that cannot be read ({error}). Download it again.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def check_ids(model: Llama, largest: int) -> None:
    if largest >= model.vocabulary:
        raise ValueError(
            f"the tokenizer gave id {largest}, but the model has {model.vocabulary} tokens. Use the "
            "tokenizer.json that came with the model."
        )


def text_stream(tokenizer: Any, before: list[int]) -> Callable[[int], str]:
    """Gives the text that each next token completes; a character may take several tokens."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(ids=before, skip_special_tokens=True)
    return lambda token: stream.step(tokenizer, token) or ""


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _compile(template: str) -> Any:
    """A template comes with the model, so it runs in a sandbox, with what Transformers gives it."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    sandbox.globals.update(
        raise_exception=_raise, strftime_now=lambda form: datetime.datetime.now().strftime(form)
    )
    # These tags only mark the text that training scores.
    for tag, plain in (("generation", "if true"), ("endgeneration", "endif")):
        template = re.sub(rf"(\{{%[-+]?)\s*{tag}\s*([-+]?%\}})", rf"\1 {plain} \2", template)
    return sandbox.from_string(template)


class Chat:
    def __init__(self, source: Checkpoint, tokenizer: Any) -> None:
        self._source, self._tokenizer, self._template = source, tokenizer, source.chat_template()
        if not self._template:
            raise source.refusal("has no chat template. Leave out --chat, or use an instruct model.")
        self._named = source.named_tokens()
        self.end_token: int | None = tokenizer.token_to_id(self._named.get("eos_token", ""))
        special = [each.content for each in tokenizer.get_added_tokens_decoder().values() if each.special]
        self._special = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len)[::-1])) or '(?!)'})")

    def _render(self, messages: list[Message]) -> str:
        try:
            template = _compile(self._template)
            return template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, **self._named
            )
        except ImportError as error:
            raise ImportError("a chat template needs `pip install 'mnnjax[hub]'`.") from error
        except Exception as error:  # a template is a program, and can fail in any way
            raise self._source.refusal(f"has a chat template that failed ({error}).") from None

    def encode(self, messages: list[Message]) -> list[int]:
        """Only the template can write a special token. In a message, its spelling is plain text."""

        def broken(text: str) -> str:
            return self._special.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text)

        text = self._render([each | {"content": broken(each["content"])} for each in messages])
        tokens: list[int] = []
        for piece in self._special.split(text) if _BREAK in text else [text]:
            self._tokenizer.encode_special_tokens = _BREAK in piece
            tokens += self._tokenizer.encode(piece.replace(_BREAK, ""), add_special_tokens=False).ids
        return tokens
