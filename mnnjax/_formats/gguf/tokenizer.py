"""Translates between a `tokenizer.json` and GGUF's metadata.

llama.cpp does not store how a text is cut into words. It names one of the ways that it has built in.
Those leave out some details, such as whether a space follows a special token. So a written file also has the
tokenizer's own steps, under a key that llama.cpp ignores, and gives the same ids here as its folder does.
"""

import enum
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mnnjax._formats.checked_file import Tensor
from mnnjax._formats.json_settings import Settings

Json = dict[str, Any]

TEMPLATE = "tokenizer.chat_template"

_PREFIX = "tokenizer.ggml."
_DETAILS = "tokenizer.mnnjax.details"
_STAGES = ("normalizer", "pre_tokenizer", "decoder", "added_tokens")
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_NAMED |= {"sep_token": "seperator", "mask_token": "mask"}  # as GGUF spells it

# llama.cpp ends a text at the tokens that these keys give, and at any with one of these spellings.
_STOP_KEYS = [f"{_PREFIX}{name}_token_id" for name in ("eos", "eot", "eom", "fim_pad", "fim_sep", "fim_rep")]
_STOP_SPELLINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<|return|>"),
    *("<|call|>", "<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>"),
    *("<REPO>", "<reponame>", "<|file_sep|>", "<|eot|>", "<eos>", "[EOT]", "[EOS]"),
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file says
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_SPACE = "▁"
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_ADD_SPACE = {"type": "Prepend", "prepend": _SPACE}


class UnsupportedTokenizer(ValueError):
    """llama.cpp would give other tokens. The message says why."""


class _Kind(enum.IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


class _Words(NamedTuple):
    """One of llama.cpp's ways to prepare a text for byte-level BPE."""

    steps: list[Json]
    normalizers: list[Json]
    ignore_merges: bool = False  # a word that is a token is not built up from its bytes
    adds_bos: bool = False  # unless the file says


def _split(words: str, digits: str, after_signs: str = "") -> list[Json]:
    pattern = rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _BYTE_LEVEL | {"use_regex": False}]


_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LETTERS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_WORDS = {
    "gpt-2": _Words([_BYTE_LEVEL], []),
    "smollm": _Words([{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL], []),
    "llama-bpe": _Words(_split(_LETTERS, "{1,3}"), [], ignore_merges=True, adds_bos=True),
    "qwen2": _Words(_split(_LETTERS, ""), [{"type": "NFC"}]),
    "tekken": _Words(
        _split(f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*", "", "/"),
        [],
        ignore_merges=True,
        adds_bos=True,
    ),
}
_SYNONYMS = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}


def _steps(stage: Json | None, key: str) -> list[Json]:
    """The steps of one stage of a tokenizer, out of any sequences."""
    if stage is None or stage["type"] != "Sequence":
        return [] if stage is None else [stage]
    return [step for each in stage[key] for step in _steps(each, key)]


def _words_name(tokenizer: Json) -> str:
    steps = [
        _BYTE_LEVEL | step | {"trim_offsets": False} if step["type"] == "ByteLevel" else step
        for step in _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    ]
    normalizers = _steps(tokenizer.get("normalizer"), "normalizers")
    ignore_merges = bool(tokenizer["model"].get("ignore_merges"))
    for name, words in _WORDS.items():
        if words[:3] == (steps, normalizers, ignore_merges):
            return name
    raise UnsupportedTokenizer(
        f"it cuts words by {[step['type'] for step in normalizers + steps]}, with {ignore_merges=}, and "
        f"not as any of {', '.join(_WORDS)} or SentencePiece does"
    )


def _adds_space(tokenizer: Json) -> bool:
    """Whether a SentencePiece model starts a text with a space."""
    steps = _steps(tokenizer.get("normalizer"), "normalizers")
    steps += _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    if steps in ([_ADD_SPACE, _MARK_SPACES], [_MARK_SPACES]):
        return len(steps) == 2
    if [(step["type"], step.get("replacement"), step.get("split")) for step in steps] == [
        ("Metaspace", _SPACE, False)
    ]:
        return steps[0]["prepend_scheme"] != "never"
    raise UnsupportedTokenizer(
        f"it prepares text by {[step['type'] for step in steps]}, unlike SentencePiece"
    )


def _ends(tokenizer: Json) -> tuple[list[int], list[int]]:
    """The tokens that are put before and after every text."""
    before: list[int] = []
    after: list[int] = []
    for step in _steps(tokenizer.get("post_processor"), "processors"):
        if step["type"] not in ("ByteLevel", "TemplateProcessing"):
            raise UnsupportedTokenizer(f"it ends with {step['type']!r}")
        side = before
        for piece in step.get("single", ()):
            if "Sequence" in piece:
                side = after
            else:
                side += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    if before[1:] or after[1:]:
        raise UnsupportedTokenizer("it puts several tokens at one end of a text")
    return before, after


def _vocabulary(tokenizer: Json, size: int) -> tuple[list[str], np.ndarray]:
    """Each token's text and kind. A model may have more rows than its tokenizer has tokens."""
    model = tokenizer["model"]
    known = {
        index: (
            text,
            _Kind.BYTE if model.get("byte_fallback") and _BYTE_TOKEN.fullmatch(text) else _Kind.NORMAL,
        )
        for text, index in model["vocab"].items()
    }
    for token in tokenizer.get("added_tokens", ()):
        if any(map(token.get, ("lstrip", "rstrip", "single_word"))):
            raise UnsupportedTokenizer(f"its token {token['content']!r} depends on the text around it")
        kind = _Kind.CONTROL if token["special"] else _Kind.USER_DEFINED
        known[token["id"]] = (
            token["content"],
            _Kind.UNKNOWN if token["content"] == model.get("unk_token") else kind,
        )
    if max(known) >= size:
        raise UnsupportedTokenizer(f"it has the id {max(known)}, but the model has {size} tokens")
    tokens = [known.get(index) or (f"[PAD{index}]", _Kind.UNUSED) for index in range(size)]
    return [text for text, _ in tokens], np.array([kind for _, kind in tokens], np.int32)


def to_metadata(tokenizer: Json, size: int, named: Mapping[str, str], stop_tokens: Sequence[int]) -> Json:
    """GGUF's keys for a tokenizer of a model with `size` tokens. Raises `UnsupportedTokenizer`."""
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE" or any(
        map(model.get, ("continuing_subword_prefix", "end_of_word_suffix"))
    ):
        raise UnsupportedTokenizer(f"its model is {model.get('type')!r}, and not plain BPE")
    tokens, kinds = _vocabulary(tokenizer, size)
    ids = {text: index for index, text in enumerate(tokens)}
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    fields: Json = {"tokens": tokens, "token_type": kinds, "merges": list(map(" ".join, merges))}
    if model.get("byte_fallback"):
        if (kinds == _Kind.BYTE).sum() != 256:
            raise UnsupportedTokenizer("it lacks a token for some bytes")
        # SentencePiece joins the pair whose result has the best score.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        scores = np.array([-ranks.get(text, len(merges)) for text in tokens], np.float32)
        fields |= {"model": "llama", "scores": scores, "add_space_prefix": _adds_space(tokenizer)}
    else:
        fields |= {"model": "gpt2", "pre": _words_name(tokenizer)}
    fields |= {f"{key}_token_id": ids[named[name]] for name, key in _NAMED.items() if named.get(name) in ids}
    for key, added in zip(("bos", "eos"), _ends(tokenizer), strict=True):
        fields |= {f"add_{key}_token": bool(added)} | {f"{key}_token_id": index for index in added}
    metadata = {_PREFIX + key: value for key, value in fields.items()}
    details = {stage: tokenizer[stage] for stage in _STAGES} | {"named_tokens": dict(named)}
    stops = [
        index for index in dict.fromkeys([metadata.get(_STOP_KEYS[0]), *stop_tokens]) if index in range(size)
    ]
    # The first is the end of a sequence. Of the others, those that llama.cpp knows by name need no key.
    stops[1:] = [index for index in stops[1:] if tokens[index] not in _STOP_SPELLINGS]
    if len(stops) > len(_STOP_KEYS):
        raise UnsupportedTokenizer(
            f"it has the stop tokens {stops}, but there are keys for {len(_STOP_KEYS)}"
        )
    return metadata | dict(zip(_STOP_KEYS, stops, strict=False)) | {_DETAILS: json.dumps(details)}


def stop_tokens(metadata: Settings) -> tuple[int, ...]:
    """The ids at which llama.cpp ends a text."""
    stops = [metadata.size(key, low=0) for key in _STOP_KEYS if key in metadata]
    if _STOP_KEYS[0] not in metadata and metadata.text(_PREFIX + "model", "") == "llama":
        stops.append(_SENTENCEPIECE_IDS["eos"])
    stops += [
        index for index, text in enumerate(metadata.texts(_PREFIX + "tokens", ())) if text in _STOP_SPELLINGS
    ]
    return tuple(dict.fromkeys(stops))


def _tokens(metadata: Settings) -> tuple[str, ...]:
    if _PREFIX + "tokens" not in metadata:
        raise ValueError(f"{metadata.path} has no tokenizer. Convert the model again, with its tokenizer.")
    return metadata.texts(_PREFIX + "tokens", ())


def _per_token(metadata: Settings, key: str, count: int) -> list[Any]:
    numbers = metadata.values.get(_PREFIX + key)
    if not isinstance(numbers, Tensor) or numbers.size != count:
        raise ValueError(f"{metadata.path} must have a {_PREFIX + key} for each of its {count} tokens.")
    return numbers.read().tolist()


def _named_tokens(metadata: Settings, tokens: Sequence[str], defaults: Mapping[str, int]) -> dict[str, str]:
    ids = {
        name: metadata.size(f"{_PREFIX}{key}_token_id", defaults.get(key, len(tokens)), low=0)
        for name, key in _NAMED.items()
    }
    return {name: tokens[index] for name, index in ids.items() if index < len(tokens)}


def _sentencepiece(metadata: Settings, tokens: Sequence[str], kinds: Sequence[int]) -> Json:
    scored = zip(tokens, kinds, _per_token(metadata, "scores", len(tokens)), strict=True)
    scores = {text: score for text, kind, score in scored if kind == _Kind.NORMAL}
    merges: Sequence[Any] = (
        metadata.texts(_PREFIX + "merges", ())
        if _DETAILS in metadata
        else [
            (text[:cut], text[cut:])
            for text in sorted(scores, key=lambda text: -scores[text])
            for cut in range(1, len(text))
            if text[:cut] in scores and text[cut:] in scores
        ]
    )
    adds_space = metadata.flag(_PREFIX + "add_space_prefix", True)
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(adds_space), "stop": 0},
    ]
    unknown = tokens[kinds.index(_Kind.UNKNOWN)] if _Kind.UNKNOWN in kinds else None
    return {
        "normalizer": {"type": "Sequence", "normalizers": [_ADD_SPACE] * adds_space + [_MARK_SPACES]},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "byte_fallback": True, "unk_token": unknown},
    }


def _byte_level(metadata: Settings, words: _Words) -> Json:
    return {
        "normalizer": {"type": "Sequence", "normalizers": words.normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": words.steps},
        "decoder": _BYTE_LEVEL,
        "model": {"merges": metadata.texts(_PREFIX + "merges", ()), "ignore_merges": words.ignore_merges},
    }


def _post_processor(metadata: Settings, tokens: Sequence[str], adds_bos: bool) -> Json:
    special = {}
    for key, default, index in (("bos", adds_bos, 1), ("eos", False, 2)):
        if metadata.flag(f"{_PREFIX}add_{key}_token", default):
            if (index := metadata.size(name := f"{_PREFIX}{key}_token_id", index, 0)) >= len(tokens):
                raise metadata.refusal(name, f"there are {len(tokens)} tokens")
            special[key] = {"id": key, "ids": [index], "tokens": [tokens[index]]}
    single = [{"SpecialToken": {"id": key, "type_id": 0}} for key in special]
    single.insert("bos" in special, {"Sequence": {"id": "A", "type_id": 0}})
    return {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}


def _details(metadata: Settings) -> Settings:
    try:
        return Settings(metadata.path, dict(json.loads(metadata.text(_DETAILS, "{}"))), f"{_DETAILS}.")
    except (ValueError, TypeError, RecursionError):
        raise metadata.refusal(_DETAILS, "it must be a JSON object") from None


def from_metadata(metadata: Settings) -> tuple[Json, dict[str, str]]:
    """The contents of a `tokenizer.json`, and the spellings of the named tokens."""
    tokens, model = _tokens(metadata), metadata.text(_PREFIX + "model")
    if model not in ("gpt2", "llama"):
        raise metadata.refusal(_PREFIX + "model", "only 'gpt2' and 'llama' are supported")
    stated = zip(tokens, _per_token(metadata, "token_type", len(tokens)), strict=True)
    kinds = [_Kind.CONTROL if text in _STOP_SPELLINGS else kind for text, kind in stated]
    if model == "llama":
        tokenizer, adds_bos = _sentencepiece(metadata, tokens, kinds), True
    elif words := _WORDS.get(_SYNONYMS.get(name := metadata.text(_PREFIX + "pre", ""), name)):
        tokenizer, adds_bos = _byte_level(metadata, words), words.adds_bos
    else:
        raise metadata.refusal(_PREFIX + "pre", f"only {', '.join(_WORDS)} are supported")
    unused, added = int(_Kind.UNUSED), {_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED}
    vocabulary = {text: index for index, text in enumerate(tokens) if kinds[index] != unused}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer |= {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocabulary} | tokenizer["model"],
        "post_processor": _post_processor(metadata, tokens, adds_bos),
        "added_tokens": [
            {"id": index, "content": tokens[index], "special": kind != _Kind.USER_DEFINED} | flags
            for index, kind in enumerate(kinds)
            if kind in added
        ],
    }
    if not (details := _details(metadata)).values:
        return tokenizer, _named_tokens(metadata, tokens, _SENTENCEPIECE_IDS if model == "llama" else {})
    return tokenizer | {stage: details.values.get(stage) for stage in _STAGES}, details.section(
        "named_tokens"
    ).values
