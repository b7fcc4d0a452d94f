"""Quantize a Llama-family model, and stream the text that it continues a prompt with."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._ops.resource import format_bytes
from mnnjax._transform.accelerate import accelerate
from mnnjax._transform.compress import compress
from mnnjax._transform.schemes import Quant
from mnnjax._weight_spec import whole_number
from mnnjax.models._llama import Llama
from mnnjax.models._llama_checkpoint import describe, load_params
from mnnjax.models._pretrained import Pretrained

_CHUNK = 256  # tokens of the prompt in one step, which bounds the memory of attention


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a hub name, such as HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("prompt", help="the text to continue")
    parser.add_argument("--max-tokens", type=int, default=64, help="the most tokens to add (default: 64)")
    parser.add_argument("--bits", type=int, default=4, help="bits a weight, 2 to 8 (default: 4)")
    parser.add_argument("--block-size", type=int, default=64, help="weights a scale (default: 64)")
    parser.add_argument("--compute-dtype", choices=("float16", "int8"), help="round activations to this type")
    parser.add_argument(
        "--temperature", type=float, default=0, help="0, the default, takes the likeliest token"
    )
    parser.add_argument("--seed", type=int, default=0, help="for a temperature above 0 (default: 0)")
    parser.add_argument("--backend", choices=("auto", "reference", "opencl"), default="auto")


def _load_tokenizer(source: Pretrained) -> Any:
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


def _text_stream(tokenizer: Any, prompt: np.ndarray) -> Callable[[int], str]:
    """Gives the text that each next token completes; a character may take several tokens."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(ids=prompt[0].tolist(), skip_special_tokens=True)
    return lambda token: stream.step(tokenizer, token) or ""


def _encode(tokenizer: Any, model: Llama, text: str) -> np.ndarray:
    prompt = np.array([tokenizer.encode(text).ids], np.int32)
    if not prompt.size:
        raise ValueError("the prompt is empty. Give some text to continue.")
    if prompt.size >= model.context:
        raise ValueError(
            f"the prompt has {prompt.size} tokens, but the model's context holds {model.context}, the answer "
            "included. Shorten the prompt."
        )
    if prompt.max() >= model.vocabulary:
        raise ValueError(
            f"the tokenizer gave id {prompt.max()}, but the model has {model.vocabulary} tokens. Use the "
            "tokenizer.json that came with the model."
        )
    return prompt


def _tokens(
    step: Callable[..., Any], cache: Any, prompt: np.ndarray, temperature: float, seed: int
) -> Iterator[int]:
    """Yields tokens for as long as it is asked; the first comes from reading the prompt."""
    random = np.random.default_rng(seed)
    for position in range(0, prompt.size, _CHUNK):
        logits, cache = step(prompt[:, position : position + _CHUNK], cache, position)
    position = prompt.size
    while True:
        scores = np.asarray(logits)[0]
        token = int(
            (scores + temperature * random.gumbel(size=len(scores)) if temperature else scores).argmax()
        )
        yield token
        logits, cache = step(np.array([[token]], np.int32), cache, position)
        position += 1


def _size(tree: Any) -> str:
    return format_bytes(sum(leaf.nbytes for leaf in jax.tree.leaves(tree)))


def run(args: argparse.Namespace) -> int:
    scheme = Quant(args.bits, block_size=args.block_size)
    whole_number("options", "--max-tokens", args.max_tokens)
    whole_number("options", "--seed", args.seed, 0)
    if not 0 <= args.temperature < np.inf:
        raise ValueError(f"--temperature {args.temperature} must be a finite number of at least 0.")
    source = Pretrained("model", args.model)
    model, tokenizer = describe(source, scan=True), _load_tokenizer(source)
    prompt = _encode(tokenizer, model, args.prompt)
    length = min(prompt.size + args.max_tokens, model.context)

    params = load_params(source, model)
    small, dense_size = compress(model.apply, params, prompt[:, :1], scheme=scheme), _size(params)
    del params
    decode = accelerate(model.decode, backend=args.backend, compute_dtype=args.compute_dtype)
    cache, decode = model.new_cache(1, length), jax.jit(decode, donate_argnums=2)
    # Compiled ahead, so that the rates are those of running.
    widths = {1, *(chunk.size for chunk in np.split(prompt[0], range(_CHUNK, prompt.size, _CHUNK)))}
    compiled = {n: decode.lower(small, jnp.zeros((1, n), jnp.int32), cache, 0).compile() for n in widths}

    def step(tokens: np.ndarray, cache: Any, position: int) -> Any:
        return compiled[tokens.size](small, tokens, cache, position)

    text_of = _text_stream(tokenizer, prompt)
    print(args.prompt, end="", flush=True)
    times = [time.perf_counter()]
    for token in _tokens(step, cache, prompt, args.temperature, args.seed):
        times.append(time.perf_counter())
        if token in model.stop_tokens:
            break
        print(text_of(token), end="", flush=True)
        if prompt.size + len(times) - 1 == length:
            break
    print(flush=True)
    report = f"prompt: {prompt.size} tokens, {prompt.size / (times[1] - times[0]):.0f} tokens/s\n"
    report += f"output: {len(times) - 1} tokens"
    if len(times) > 2:
        report += f", {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s"
    print(f"{report}\nweights: {_size(small)}, from {dense_size} in float32", file=sys.stderr)
    return 0
