"""Stream the text that a Llama-family model continues a prompt with, or chat with it."""

import argparse
import sys
from collections.abc import Iterator

import jax
import numpy as np

from mnnjax._cli.quant_options import add_quant_arguments, check_quant_arguments, quant_scheme
from mnnjax._ops.resource import format_bytes
from mnnjax._weight_spec import whole_number
from mnnjax.models.decoder.generator import Generator
from mnnjax.models.decoder.loading import open_checkpoint
from mnnjax.models.decoder.sampling import Sampler
from mnnjax.models.decoder.tokenizer import Message
from opencl_ffi import cache_folder


def keep_compiled_steps() -> None:
    """Lets later processes start sooner. It is a setting of the whole process."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a folder, a GGUF file or a hub name, such as HuggingFaceTB/SmolLM2-135M"
    )
    prompt = parser.add_argument(
        "prompt", metavar="[prompt]", help="the text to continue or to answer; without it, --chat reads lines"
    )
    prompt.required = False  # with nargs="?", Python 3.11 would refuse a prompt that follows an option
    parser.add_argument("--chat", action="store_true", help="apply the model's chat template")
    parser.add_argument(
        "--max-tokens", type=int, help="the most tokens to add (default: 64; with --chat, 512)"
    )
    add_quant_arguments(parser)
    parser.add_argument("--compute-dtype", choices=("float16", "int8"), help="round activations to this type")
    parser.add_argument(
        "--temperature", type=float, help="0 takes the likeliest token (default: 0; with --top-p, 1)"
    )
    parser.add_argument(
        "--top-p", type=float, help="draw among the likeliest tokens that make up this probability"
    )
    parser.add_argument("--seed", type=int, default=0, help="for a temperature above 0 (default: 0)")
    parser.add_argument("--backend", choices=("auto", "reference", "opencl"), default="auto")


def _settle_options(args: argparse.Namespace) -> None:
    """Fills in the defaults that depend on other options, and checks the values."""
    defaults = {
        "max_tokens": 512 if args.chat else 64,
        "temperature": float(args.top_p is not None),
        "top_p": 1,
    }
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name) is None})
    whole_number("options", "--max-tokens", args.max_tokens)
    whole_number("options", "--seed", args.seed, 0)
    if not 0 <= args.temperature < np.inf:
        raise ValueError(f"--temperature {args.temperature} must be a finite number of at least 0.")
    if not 0 < args.top_p <= 1:
        raise ValueError(f"--top-p {args.top_p} must be above 0 and at most 1. For 90%, pass 0.9.")
    if args.prompt is None and not args.chat:
        raise ValueError("there is no prompt. Give some text to continue, or pass --chat to converse.")


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _answer(generator: Generator, prompt: str | list[Message], max_tokens: int) -> str:
    """Prints what follows a prompt, and then the speed. Returns the text."""
    pieces = []
    for piece in generator.stream(prompt, max_tokens):
        pieces.append(piece)
        print(piece, end="", flush=True)
    print(flush=True)
    (start, *times), length = generator.times, len(generator.encode(prompt))
    report = (
        f"prompt: {length} tokens, {length / (times[0] - start):.0f} tokens/s\noutput: {len(times)} tokens"
    )
    if len(times) > 1:
        report += f", {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
    print(report, file=sys.stderr)
    return "".join(pieces)


def _converse(generator: Generator, max_tokens: int) -> None:
    room = generator.model.context - min(max_tokens, generator.model.context // 2)
    messages: list[Message] = []
    for line in _lines():
        messages.append({"role": "user", "content": line})
        while len(messages) > 1 and len(generator.tokenizer.encode_chat(messages)) > room:
            del messages[:2]
            print("The context is full, so the earliest turn is forgotten.", file=sys.stderr)
        messages.append({"role": "assistant", "content": _answer(generator, messages, max_tokens)})


def run(args: argparse.Namespace) -> int:
    check_quant_arguments(args)
    _settle_options(args)
    checkpoint, sampler = (
        open_checkpoint("model", args.model),
        Sampler(args.temperature, args.top_p, args.seed),
    )
    options = {"backend": args.backend, "compute_dtype": args.compute_dtype}
    generator = Generator(checkpoint, quant_scheme(args, default_bits=8), sampler, **options)
    prompt = [{"role": "user", "content": args.prompt or ""}] if args.chat else args.prompt
    generator.encode(prompt)  # This tries the prompt and the template before the long work.
    if generator.tokenizer.template and not args.chat:
        print("This model has a chat template. Pass --chat to have it answer.", file=sys.stderr)
    how = f"from {format_bytes(checkpoint.nbytes)} by min/max; `mnnjax compress` makes it smaller"
    if checkpoint.is_compressed:
        how = "as the model's file has them"
        if args.bits or args.block_size:
            print("The model is compressed already, so --bits and --block-size do nothing.", file=sys.stderr)
    weights = (
        f"weights: {format_bytes(sum(leaf.nbytes for leaf in jax.tree.leaves(generator.params)))}, {how}"
    )
    if args.prompt is None:
        print(f"{weights}\nEach line is a message. Ctrl-D ends the conversation.", file=sys.stderr)
        _converse(generator, args.max_tokens)
    else:
        print("" if args.chat else args.prompt, end="", flush=True)
        _answer(generator, prompt, args.max_tokens)
        print(weights, file=sys.stderr)
    return 0
