"""Small tokenizers, made as those of the model families are."""

import functools
import json

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

TEXT = """It's 12345 o'clock, and WE'LL see: the   fastest way to the theatre isn't the slowest.\n
\tdef fooBar(x=2024): return x/3 // 7  # naïve café, 東京 🙂\r\n  <s>The end.</s> And then the rest"""

_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITS = {
    "llama-bpe": _WORD + r"|\p{N}{1,3}" + _REST,
    "qwen2": _WORD + r"|\p{N}" + _REST,
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}"
    + _REST.replace(r"+[\r\n]*", r"+[\r\n/]*"),
}
KINDS = ("gpt-2", "smollm", *_SPLITS, "sentencepiece")


def _byte_level(kind):
    """Its merges cross the ends of words, so that a wrong way of cutting words gives other tokens."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT, "12345"] * 2, trainer)
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in _SPLITS)]
    if kind == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    elif kind in _SPLITS:
        steps.insert(0, pre_tokenizers.Split(Regex(_SPLITS[kind]), "isolated"))
    if kind == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return tokenizer


def _sentencepiece():
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(TEXT.split()[:20], trainers.BpeTrainer(vocab_size=70, show_progress=False))
    pieces = list(json.loads(learner.to_str())["model"]["vocab"])
    merges = [(p[:n], p[n:]) for p in pieces for n in range(len(p)) if {p[:n], p[n:]} <= set(pieces)]
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocabulary = {text: index for index, text in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>"])
    return tokenizer


@functools.cache
def tiny_tokenizer(kind="smollm"):
    tokenizer = _sentencepiece() if kind == "sentencepiece" else _byte_level(kind)
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens(["fooBar"] * (kind != "sentencepiece"))
    if kind in ("llama-bpe", "tekken", "sentencepiece"):
        start = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    return tokenizer
