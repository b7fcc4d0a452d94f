"""Translates between a `tokenizer.json` and GGUF's metadata.

llama.cpp does not store how a text is cut into words. It names one of the ways that it has built in.
Those leave out some details, such as whether a space follows a special token. So a written file also has the
tokenizer's own steps, under a key that llama.cpp ignores, and gives the same ids here as its folder does.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from gguf import TokenType

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.json_settings import Settings
from mnnjax.models.decoder.model import Llama
from mnnjax.models.decoder.tokenizer import Tokenizer

Json = dict[str, Any]

_TEMPLATE = "tokenizer.chat_template"

_PREFIX = "tokenizer.ggml."
_DETAILS = "tokenizer.mnnjax.details"
_STAGES = ("normalizer", "pre_tokenizer", "decoder", "added_tokens")
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_NAMED |= {"sep_token": "seperator", "mask_token": "mask"}  # as GGUF spells it

# llama.cpp ends a text at the tokens that these keys give, and at any with one of these spellings.
_STOPS = ("eos", "eot", "eom", "fim_pad", "fim_sep", "fim_rep")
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
# Gemma has this step, which does nothing once the spaces are marked.
_SPLIT_AT_SPACES = {
    "type": "Split",
    "pattern": {"String": " "},
    "behavior": "MergedWithPrevious",
    "invert": False,
}
_ADD_SPACE = {"type": "Prepend", "prepend": _SPACE}


class _Unsupported(ValueError):
    """llama.cpp would give other tokens. The message says why."""


class _Words(NamedTuple):
    """One of llama.cpp's ways to prepare a text for byte-level BPE."""

    steps: list[Json]
    normalizers: list[Json]
    ignore_merges: bool = False  # a word that is a token is not built up from its bytes
    adds_bos: bool = False  # unless the file says


def _split(words: str, digits: str, after_signs: str = "") -> list[Json]:
    """Returns the steps that cut a text by the regular expression which these models share.

    The arguments are the parts that differ: the pattern of a word, the most digits in a piece, and the
    characters besides line breaks that stay with the punctuation before them.
    """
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
    """Returns the steps of one stage of a tokenizer, out of any sequences."""
    if stage and stage["type"] == "Sequence":
        return [step for inner in stage[key] for step in _steps(inner, key)]
    return [stage] if stage else []


def _words_name(tokenizer: Json) -> str:
    """Returns llama.cpp's name for the way in which a byte-level tokenizer cuts a text into words."""
    steps = [
        _BYTE_LEVEL | step | {"trim_offsets": False} if step["type"] == "ByteLevel" else step
        for step in _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    ]
    normalizers = _steps(tokenizer.get("normalizer"), "normalizers")
    ignore_merges = bool(tokenizer["model"].get("ignore_merges"))
    for name, words in _WORDS.items():
        if (words.steps, words.normalizers, words.ignore_merges) == (steps, normalizers, ignore_merges):
            return name
    raise _Unsupported(
        f"it cuts words by {[step['type'] for step in normalizers + steps]}, with {ignore_merges=}, and "
        f"not as any of {', '.join(_WORDS)} or SentencePiece does"
    )


def _adds_space(tokenizer: Json) -> bool:
    """Whether a SentencePiece model starts a text with a space."""
    steps = _steps(tokenizer.get("normalizer"), "normalizers")
    steps += _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    if steps in ([_ADD_SPACE, _MARK_SPACES], [_MARK_SPACES], [_MARK_SPACES, _SPLIT_AT_SPACES]):
        return _ADD_SPACE in steps
    is_metaspace = [step["type"] for step in steps] == ["Metaspace"]
    if is_metaspace and steps[0]["replacement"] == _SPACE and not steps[0]["split"]:
        return steps[0]["prepend_scheme"] != "never"
    raise _Unsupported(f"it prepares text by {[step['type'] for step in steps]}, unlike SentencePiece")


def _vocabulary(tokenizer: Tokenizer, model: Json, size: int) -> tuple[list[str], np.ndarray]:
    """Returns each token's text and kind. A model may have more rows than its tokenizer has tokens."""
    tokens, kinds = [f"[PAD{index}]" for index in range(size)], np.full(size, TokenType.UNUSED, np.int32)
    for text, index in model["vocab"].items():
        if index >= size:
            raise _Unsupported(f"it has the id {index}, but the model has {size} tokens")
        is_byte = model["byte_fallback"] and _BYTE_TOKEN.fullmatch(text)
        tokens[index], kinds[index] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for index, token in tokenizer.pipeline.get_added_tokens_decoder().items():
        if index >= size:  # Gemma's text models have no row for the image's token.
            continue
        if token.lstrip or token.rstrip or token.single_word:
            raise _Unsupported(f"its token {token.content!r} depends on the text around it")
        kind = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
        tokens[index] = token.content
        kinds[index] = TokenType.UNKNOWN if token.content == model["unk_token"] else kind
    return tokens, kinds


def _sentencepiece_fields(saved: Json, tokens: Sequence[str]) -> Json:
    known = set(tokens)  # A byte's own character, such as a tab, may stand for it.
    if not all(f"<0x{byte:02X}>" in known or (byte < 128 and chr(byte) in known) for byte in range(256)):
        raise _Unsupported("it lacks a token for some bytes")
    # SentencePiece joins the pair whose result has the best score, so an earlier merge gets a higher one.
    merges = saved["model"]["merges"]
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    scores = np.array([-ranks.get(text, len(merges)) for text in tokens], np.float32)
    return {"model": "llama", "scores": scores, "add_space_prefix": _adds_space(saved)}


def _added_around_text(tokenizer: Tokenizer) -> dict[str, list[int]]:
    """Returns the ids that the tokenizer puts before every text, under "bos", and after it, under "eos"."""
    sample = tokenizer.pipeline.encode("a")
    start = sample.sequence_ids.index(0)
    end = start + sample.sequence_ids.count(0)
    return {"bos": sample.ids[:start], "eos": sample.ids[end:]}


def _special_token_fields(tokenizer: Tokenizer, tokens: Sequence[str], stop_tokens: Sequence[int]) -> Json:
    """Returns the keys that name tokens by their roles, and that say which are added to every text."""

    def has_row(index: int | None) -> TypeGuard[int]:
        return index is not None and index < len(tokens)

    fields: Json = {}
    ids = {key: tokenizer.named_id(name) for name, key in _NAMED.items()}
    for key, added in _added_around_text(tokenizer).items():
        if len(added) > 1:
            raise _Unsupported("it puts several tokens at one end of a text")
        fields[f"add_{key}_token"] = bool(added)
        if added:
            ids[key] = added[0]
    stops = [index for index in dict.fromkeys([ids["eos"], *stop_tokens]) if has_row(index)]
    # The first is the end of a sequence. Of the others, those that llama.cpp knows by name need no key.
    stops[1:] = [index for index in stops[1:] if tokens[index] not in _STOP_SPELLINGS]
    if len(stops) > len(_STOPS):
        raise _Unsupported(f"it has the stop tokens {stops}, but there are keys for {len(_STOPS)}")
    ids.update(zip(_STOPS, stops, strict=False))
    return fields | {f"{key}_token_id": index for key, index in ids.items() if has_row(index)}


def _fields(tokenizer: Tokenizer, saved: Json, size: int, stop_tokens: Sequence[int]) -> Json:
    """Returns the keys that follow `_PREFIX`. `saved` is the tokenizer's JSON."""
    model = saved["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _Unsupported(f"its model is {model['type']!r}, and not plain BPE")
    tokens, kinds = _vocabulary(tokenizer, model, size)
    fields: Json = {"tokens": tokens, "token_type": kinds, "merges": list(map(" ".join, model["merges"]))}
    if model["byte_fallback"]:
        fields |= _sentencepiece_fields(saved, tokens)
    else:
        fields |= {"model": "gpt2", "pre": _words_name(saved)}
    return fields | _special_token_fields(tokenizer, tokens, stop_tokens)


def to_metadata(tokenizer: Tokenizer, model: Llama) -> Json:
    """Returns GGUF's keys for a model's tokenizer, its stop tokens and its chat template."""
    saved = json.loads(tokenizer.pipeline.to_str())
    try:
        fields = _fields(tokenizer, saved, model.vocabulary, model.stop_tokens)
    except _Unsupported as reason:
        problem = f"{tokenizer.label} has a tokenizer that GGUF cannot hold: {reason}"
        raise ValueError(f"{problem}. Keep the model in a folder instead.") from None
    details = {stage: saved[stage] for stage in _STAGES} | {"named_tokens": dict(tokenizer.named_tokens)}
    metadata = {_PREFIX + key: value for key, value in fields.items()} | {_DETAILS: json.dumps(details)}
    return metadata | ({_TEMPLATE: tokenizer.template} if tokenizer.template else {})


def _token_ids(metadata: Settings, keys: Iterable[str]) -> dict[str, int]:
    """Returns the ids that a file gives under keys such as "eos", or that llama.cpp assumes."""
    assumed = _SENTENCEPIECE_IDS if metadata.text(_PREFIX + "model", "") == "llama" else {}
    ids = {key: metadata.size(f"{_PREFIX}{key}_token_id", assumed.get(key, -1), low=0) for key in keys}
    return {key: index for key, index in ids.items() if index >= 0}


def stop_tokens(metadata: Settings) -> tuple[int, ...]:
    """Returns the ids at which llama.cpp ends a text."""
    tokens = metadata.texts(_PREFIX + "tokens", ())
    by_spelling = [index for index, text in enumerate(tokens) if text in _STOP_SPELLINGS]
    return tuple(dict.fromkeys([*_token_ids(metadata, _STOPS).values(), *by_spelling]))


def _per_token(metadata: Settings, key: str, count: int) -> list[Any]:
    numbers = metadata.values.get(_PREFIX + key)
    if not isinstance(numbers, Tensor) or numbers.size != count:
        raise ValueError(f"{metadata.path} must have a {_PREFIX + key} for each of its {count} tokens.")
    return numbers.read().tolist()


def _sentencepiece(metadata: Settings, tokens: Sequence[str], kinds: Sequence[int]) -> Json:
    scored = zip(tokens, kinds, _per_token(metadata, "scores", len(tokens)), strict=True)
    scores = {text: score for text, kind, score in scored if kind == TokenType.NORMAL}
    merges: Sequence[Any] = metadata.texts(_PREFIX + "merges", ())
    if _DETAILS not in metadata:  # llama.cpp goes by the scores alone
        ranked = sorted(scores, key=lambda text: -scores[text])
        pairs = ((text[:cut], text[cut:]) for text in ranked for cut in range(1, len(text)))
        merges = [(left, right) for left, right in pairs if left in scores and right in scores]
    adds_space = metadata.flag(_PREFIX + "add_space_prefix", True)
    normalizers = [_ADD_SPACE, _MARK_SPACES] if adds_space else [_MARK_SPACES]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(adds_space), "stop": 0},
    ]
    unknown = tokens[kinds.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in kinds else None
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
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
    special, single = {}, [{"Sequence": {"id": "A", "type_id": 0}}]
    for key, default, position in (("bos", adds_bos, 0), ("eos", False, 2)):
        if metadata.flag(f"{_PREFIX}add_{key}_token", default):
            name = f"{_PREFIX}{key}_token_id"
            if (index := metadata.size(name, _SENTENCEPIECE_IDS[key], low=0)) >= len(tokens):
                raise metadata.refusal(name, f"there are {len(tokens)} tokens")
            special[key] = {"id": key, "ids": [index], "tokens": [tokens[index]]}
            single.insert(position, {"SpecialToken": {"id": key, "type_id": 0}})
    return {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}


def from_metadata(label: str, metadata: Settings) -> Tokenizer:
    """Builds the tokenizer that a file was written from, or else one that does what llama.cpp would."""
    if not (tokens := metadata.texts(_PREFIX + "tokens", ())):
        raise ValueError(f"{metadata.path} has no tokenizer. Convert the model again, with its tokenizer.")
    model = metadata.text(_PREFIX + "model")
    if model not in ("gpt2", "llama"):
        raise metadata.refusal(_PREFIX + "model", "only 'gpt2' and 'llama' are supported")
    stated = zip(tokens, _per_token(metadata, "token_type", len(tokens)), strict=True)
    kinds = [TokenType.CONTROL if text in _STOP_SPELLINGS else kind for text, kind in stated]
    if model == "llama":
        tokenizer, adds_bos = _sentencepiece(metadata, tokens, kinds), True
    else:
        name = metadata.text(_PREFIX + "pre", "")
        if (words := _WORDS.get(_SYNONYMS.get(name, name))) is None:
            raise metadata.refusal(_PREFIX + "pre", f"only {', '.join(_WORDS)} are supported")
        tokenizer, adds_bos = _byte_level(metadata, words), words.adds_bos
    unused, added = int(TokenType.UNUSED), {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}
    vocabulary = {text: index for index, text in enumerate(tokens) if kinds[index] != unused}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer |= {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocabulary} | tokenizer["model"],
        "post_processor": _post_processor(metadata, tokens, adds_bos),
        "added_tokens": [
            {"id": index, "content": tokens[index], "special": kind != TokenType.USER_DEFINED} | flags
            for index, kind in enumerate(kinds)
            if kind in added
        ],
    }
    ids = _token_ids(metadata, _NAMED.values())
    named = {name: tokens[ids[key]] for name, key in _NAMED.items() if ids.get(key) in range(len(tokens))}
    if _DETAILS in metadata:
        details = Settings.read(Source(metadata.path, metadata.text(_DETAILS).encode()))
        tokenizer |= {stage: details.values.get(stage) for stage in _STAGES}
        named = details.section("named_tokens").values
    return Tokenizer.from_json(label, json.dumps(tokenizer), named, metadata.text(_TEMPLATE, ""))
