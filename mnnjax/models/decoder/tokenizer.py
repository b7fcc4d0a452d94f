"""Turns text, or a conversation, into a model's tokens, and its tokens back into text."""

import codecs
import dataclasses
import functools
import importlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    import tokenizers

Message = Mapping[str, Any]

FILES = (  # These are all that bear on a folder's tokenizer.
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
)

# These are the marks of `_encode_with_breaks`. Unicode keeps them for a program's own use.
_BREAK, _TWIN = "\ufdd0", "\ufdd1"
_INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to


def _hub_module(name: str) -> ModuleType:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it says that PyTorch is missing
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError("reading a tokenizer needs `pip install 'mnnjax[hub]'`.") from error


def _check_decoded(text: str) -> None:
    """Refuses text with lone surrogates, which is how Python passes on the bytes that it could not decode."""
    if found := re.search("[\ud800-\udfff]", text):
        nearby = text[max(0, found.start() - 20) : found.end() + 20]
        raise ValueError(f"the text has bytes that are not UTF-8, in {nearby!r}. Convert it to UTF-8.")


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A model's tokenizer and chat template.

    Attributes:
        label: The call and the model's name, with which errors begin.
        pipeline: What turns text into ids.
        named_tokens: The spellings of "bos_token" and the like, which a template may use.
        template: The chat template, or "" if there is none.
    """

    label: str
    pipeline: "tokenizers.Tokenizer"
    named_tokens: Mapping[str, str]
    template: str

    @classmethod
    def from_folder(cls, label: str, folder: Path) -> Self:
        """Has Transformers read the folder, since settings in its other files override tokenizer.json."""
        loader = _hub_module("transformers").AutoTokenizer
        try:
            (folder / "tokenizer.json").stat()  # without it, some classes make up an empty vocabulary
            # Transformers refuses the byte order mark that some editors save, so it reads copies without one.
            with tempfile.TemporaryDirectory() as copies:
                for file in filter(Path.is_file, map(folder.joinpath, FILES)):
                    Path(copies, file.name).write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
                loaded = loader.from_pretrained(copies, trust_remote_code=False, local_files_only=True)
            pipeline, template = loaded.backend_tokenizer, loaded.chat_template
        except Exception as error:  # both libraries raise any class, and the base class too
            reason = " ".join(str(error).split())
            raise ValueError(
                f"{label} has a tokenizer.json or tokenizer_config.json that cannot be read ({reason})."
            ) from None
        pipeline.no_truncation()
        pipeline.no_padding()
        template = template.get("default") if isinstance(template, dict) else template
        return cls(label, pipeline, loaded.special_tokens_map, template or "")

    @classmethod
    def from_json(cls, label: str, text: str, named_tokens: Mapping[str, str], template: str) -> Self:
        loader = _hub_module("tokenizers").Tokenizer
        try:
            return cls(label, loader.from_str(text), named_tokens, template)
        except Exception as error:  # the library raises the base class
            raise ValueError(f"{label} has a tokenizer that cannot be read ({error}).") from None

    def named_id(self, name: str) -> int | None:
        return self.pipeline.token_to_id(self.named_tokens.get(name, ""))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        _check_decoded(text)
        return self.pipeline.encode(text, add_special_tokens=add_special_tokens).ids

    @functools.cached_property
    def _special(self) -> dict[int, "tokenizers.AddedToken"]:
        return {
            index: token for index, token in self.pipeline.get_added_tokens_decoder().items() if token.special
        }

    def special_id(self, spelling: str) -> int | None:
        return next((index for index, token in self._special.items() if token.content == spelling), None)

    def _break_spellings(self, value: Any) -> Any:
        """Puts a break after the first character of each special token that the strings in `value` spell."""
        if isinstance(value, Mapping):
            return {key: self._break_spellings(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._break_spellings(item) for item in value]
        if not isinstance(value, str) or not self._special:
            return value
        spellings = "|".join(re.escape(token.content) for token in self._special.values())
        return re.sub(f"(?s)(?={spellings}).", rf"\g<0>{_BREAK}", re.sub(f"[{_BREAK}{_TWIN}]", "", value))

    def _encode_with_breaks(self, text: str) -> list[int]:
        """Reads broken spellings as plain text.

        The text cannot be encoded piece by piece, since a tokenizer may put a space before each piece. So a
        copy of the tokenizer reads it whole, and knows no special token. Instead it has a twin for each,
        with a mark before its spelling. With | for the break and * for the mark, "<s>a <|s>" is read as
        "*<s>a <s>", and the id of "*<s>" is then replaced with that of "<s>".
        """
        _check_decoded(text)
        found = self.pipeline.encode(text, add_special_tokens=False)
        copy, originals = type(self.pipeline).from_str(self.pipeline.to_str()), {}
        copy.encode_special_tokens = True
        for index, (start, end) in reversed(list(zip(found.ids, found.offsets, strict=True))):
            if token := self._special.get(index):
                twin = _TWIN + token.content
                flags = {name: getattr(token, name) for name in ("lstrip", "rstrip", "normalized")}
                copy.add_tokens([type(token)(twin, **flags)])
                originals[copy.token_to_id(twin)] = index
                text = text[:start] + text[start:end].replace(token.content, twin) + text[end:]
        ids = copy.encode(text.replace(_BREAK, ""), add_special_tokens=False).ids
        return [originals.get(index, index) for index in ids]

    def encode_chat(self, messages: Sequence[Message], options: Mapping[str, Any] | None = None) -> list[int]:
        """Applies the template with these options, in Jinja's sandbox.

        Only the template can write a special token. In a message, its spelling is plain text.
        """
        if not self.template:
            raise ValueError(
                f"{self.label} has no chat template. Give it plain text, or use an instruct model."
            )
        render = _hub_module("transformers.utils.chat_template_utils").render_jinja_template
        options = {"add_generation_prompt": True, **self.named_tokens, **self._break_spellings(options or {})}
        try:
            (text,), _ = render([self._break_spellings(messages)], chat_template=self.template, **options)
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError(f"{self.label} has a chat template that failed ({error}).") from None
        if _BREAK in text:
            return self._encode_with_breaks(text)
        return self.encode(text, add_special_tokens=False)

    def pieces(self, tokens: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text that each token completes. A character may take several tokens.

        A token's text depends on what comes before it, as SentencePiece drops a text's first space. So the
        pending tokens are decoded after those of the previous piece.
        """
        decode, shown = self.pipeline.decode, list(before)
        pending: list[int] = []

        def pending_text() -> str:
            old, new = decode(shown), decode(shown + pending)
            # A byte that starts no character spoils the bytes before it, which have been shown already.
            return new[len(old) :] if new.startswith(old) else decode(pending)

        for token in tokens:
            pending.append(token)
            if (text := pending_text()) and not text.endswith(_INCOMPLETE):
                yield text
                shown, pending = pending, []
        if text := pending_text().rstrip(_INCOMPLETE):
            yield text
