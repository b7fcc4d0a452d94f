"""Turns text, or a conversation, into a model's tokens, and its tokens back into text."""

import datetime
import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

from mnnjax._formats.json_settings import Settings
from mnnjax.models._pretrained import Pretrained

Message = dict[str, str]

_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_BREAK = "\ufdd0"  # a noncharacter: Unicode keeps these for a program's own use


def load_tokenizer(source: Pretrained) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise ImportError("reading a tokenizer needs `pip install 'mnnjax[hub]'`.") from error
    try:
        tokenizer = Tokenizer.from_file(str(source.folder / "tokenizer.json"))
    except Exception as error:  # the library raises the base class
        raise source.refusal(f"has no readable tokenizer.json beside its weights ({error}).") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def text_stream(tokenizer: Any, before: list[int]) -> Callable[[int], str]:
    """Gives the text that each next token completes; a character may take several tokens."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(ids=before, skip_special_tokens=True)
    return lambda token: stream.step(tokenizer, token) or ""


def chat_template(source: Pretrained) -> str:
    """The model's template, or "" if it has none."""
    if (file := source.folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8-sig", errors="replace")
    settings = source.settings("tokenizer_config.json")
    if isinstance(named := settings.values.get("chat_template"), list):
        found = [each for each in named if isinstance(each, dict) and each.get("name") == "default"]
        return Settings(settings.path, found[0] if found else {}, "chat_template.").text("template", "")
    return settings.text("chat_template", "")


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
    def __init__(self, source: Pretrained, tokenizer: Any) -> None:
        self._source, self._tokenizer, self._template = source, tokenizer, chat_template(source)
        if not self._template:
            raise source.refusal("has no chat template. Leave out --chat, or use an instruct model.")
        self._named: dict[str, str] = {}
        for settings in map(source.settings, ("special_tokens_map.json", "tokenizer_config.json")):
            for key in filter(settings.__contains__, _NAMED_TOKENS):
                is_table = isinstance(settings.values[key], dict)
                self._named[key] = settings.section(key).text("content") if is_table else settings.text(key)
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
