"""Stream the text that a language model continues a prompt with, or chat with it."""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from mnnjax._cli.scheme_options import (
    add_quant_arguments,
    check_quant_arguments,
    has_quant_options,
    quant_scheme,
)
from mnnjax._ops.resource import format_bytes
from mnnjax._weight_spec import whole_number
from mnnjax.models.decoder.checkpoint import Checkpoint
from mnnjax.models.decoder.generator import CHAT_TOKENS, TEXT_TOKENS, Generator
from mnnjax.models.decoder.loading import open_checkpoint
from mnnjax.models.decoder.tokenizer import Message
from opencl_ffi import cache_folder

_DEFAULT_BITS = 8
_BYTE_ORDER_MARK = "\ufeff"  # Some editors start a file with it.

# The options of `Generator.stream`, with their types and their help.
_OPTIONS: dict[str, tuple[Any, str]] = {
    "max_tokens": (int, f"the most tokens to add (default: {TEXT_TOKENS}, or {CHAT_TOKENS} with --chat)"),
    "temperature": (float, "0 takes the likeliest token (default: 0, or 1 with --top-p and its like)"),
    "top_p": (float, "draw among the likeliest tokens that make up this probability"),
    "top_k": (int, "draw among this many likeliest tokens"),
    "min_p": (float, "leave out tokens with less than this share of the top probability"),
    "repetition_penalty": (float, "above 1, makes tokens that have appeared less likely"),
    "system": (str, "a system message; implies --chat"),
    "template_options": (
        json.loads,
        "the chat template's variables, as '{\"enable_thinking\": false}'; implies --chat",
    ),
}


def keep_compiled_steps() -> None:
    """Turns on JAX's compilation cache for the whole process, so that later ones start sooner."""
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
    add_quant_arguments(parser, default_bits=str(_DEFAULT_BITS))
    parser.add_argument("--compute-dtype", choices=("float16", "int8"), help="round activations to this type")
    parser.add_argument(
        "--backend", choices=("auto", "reference", "opencl"), default="auto", help="as for mnnjax.accelerate"
    )
    text = parser.add_argument_group(
        "the text", "The model's generation_config.json, if it has one, comes before these defaults."
    )
    for name, (kind, description) in _OPTIONS.items():
        text.add_argument(f"--{name.replace('_', '-')}", type=kind, help=description)
    text.add_argument("--stop", action="append", help="end the text before this string; may be repeated")
    text.add_argument("--seed", type=int, default=0, help="for a temperature above 0 (default: 0)")


def _input_lines() -> Iterator[str]:
    """Yields the lines of standard input that are not blank, and prompts for each at a terminal."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        line = line.removeprefix(_BYTE_ORDER_MARK).rstrip("\r\n")
        if line.strip():
            yield line


def _print_answer(generator: Generator, pieces: Iterable[str]) -> str:
    """Prints the pieces as they come, and then the speed. Returns the text."""
    text = ""
    try:
        for piece in pieces:
            text += piece
            print(piece, end="", flush=True)
    finally:
        print(flush=True)
    usage = generator.usage
    prompt_speed = (usage.prompt_tokens - usage.cached_tokens) / usage.prompt_seconds
    print(f"prompt: {usage.prompt_tokens} tokens, {prompt_speed:.0f} tokens/s", file=sys.stderr)
    output = f"output: {usage.output_tokens} tokens"
    if usage.output_seconds:  # The first token's time counts as the prompt's.
        output += f", {(usage.output_tokens - 1) / usage.output_seconds:.1f} tokens/s"
    print(output, file=sys.stderr)
    return text


def _converse(generator: Generator, options: dict[str, Any]) -> None:
    """Answers each line, and forgets the earliest turns when they leave too little room for the answer."""
    context = generator.model.context
    max_tokens = generator.max_tokens(options.pop("max_tokens"), is_chat=True)
    least_room = min(max_tokens, context // 2)
    template = {name: options[name] for name in ("system", "template_options")}
    messages: list[Message] = []

    def room() -> int:
        return context - len(generator.encode(messages, **template))

    for line in _input_lines():
        messages.append({"role": "user", "content": line})
        while len(messages) > 1 and room() < least_room:
            del messages[:2]
            print("The context is full, so the earliest turn is forgotten.", file=sys.stderr)
        pieces = generator.stream(messages, max_tokens=min(max_tokens, room()), **options)
        messages.append({"role": "assistant", "content": _print_answer(generator, pieces)})


def _describe_weights(checkpoint: Checkpoint, generator: Generator) -> str:
    size = format_bytes(sum(leaf.nbytes for leaf in jax.tree.leaves(generator.params)))
    if checkpoint.is_compressed:
        return f"weights: {size}, as the model's file has them"
    return f"weights: {size}, from {format_bytes(checkpoint.nbytes)}, quantized without calibration"


def run(args: argparse.Namespace) -> int:
    check_quant_arguments(args)
    whole_number("options", "--seed", args.seed, 0)
    is_chat = args.chat or args.system is not None or args.template_options is not None
    if args.prompt is None and not is_chat:
        raise ValueError("there is no prompt. Give some text to continue, or pass --chat to converse.")
    checkpoint = open_checkpoint("model", args.model)
    scheme = None if checkpoint.is_compressed else quant_scheme(args, _DEFAULT_BITS)
    generator = Generator(checkpoint, scheme, args.backend, args.compute_dtype)
    options = {name: getattr(args, name) for name in (*_OPTIONS, "stop")}
    options["seed"] = np.random.default_rng(args.seed)
    prompt = [{"role": "user", "content": args.prompt or ""}] if is_chat else args.prompt
    # Making the stream checks the prompt, the template and the options, before any weight is read.
    pieces = generator.stream(prompt, **options)
    if generator.tokenizer.template and not is_chat:
        print("This model has a chat template. Pass --chat to have it answer.", file=sys.stderr)
    if checkpoint.is_compressed and has_quant_options(args):
        print("The model is compressed already, so options such as --bits do nothing.", file=sys.stderr)
    weights = _describe_weights(checkpoint, generator)
    if args.prompt is None:
        print(f"{weights}\nEach line is a message. Ctrl-D ends the conversation.", file=sys.stderr)
        _converse(generator, options)
    else:
        print("" if is_chat else args.prompt, end="", flush=True)
        _print_answer(generator, pieces)
        print(weights, file=sys.stderr)
    return 0
