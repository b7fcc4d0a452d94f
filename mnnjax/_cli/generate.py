"""Stream the text that a Llama-family model continues a prompt with, or chat with it."""

import argparse
import dataclasses
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from mnnjax._cli.decoding import Decoder
from mnnjax._cli.layerwise import without_data
from mnnjax._cli.quant_options import add_quant_arguments, check_quant_arguments, quant_scheme
from mnnjax._cli.sampling import Sampler
from mnnjax._ops.resource import format_bytes
from mnnjax._weight_spec import whole_number
from mnnjax.models._checkpoint import Checkpoint, assemble
from mnnjax.models._llama_loading import open_checkpoint
from mnnjax.models._tokenizer import Message, Tokenizer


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


def _checked(source: Checkpoint, prompt: list[int]) -> list[int]:
    model = source.model
    if not prompt:
        raise ValueError("the prompt is empty. Give some text to continue.")
    if len(prompt) >= model.context:
        raise ValueError(
            f"the prompt has {len(prompt)} tokens, but the model's context holds {model.context}, the answer "
            "included. Shorten the prompt."
        )
    source.check_ids(max(prompt))
    return prompt


def _load_small(checkpoint: Checkpoint, args: argparse.Namespace) -> tuple[Any, str]:
    """The compressed parameters, and the report's line on them."""
    if checkpoint.is_compressed:
        if args.bits or args.block_size:
            print("The model is compressed already, so --bits and --block-size do nothing.", file=sys.stderr)
        small, how = assemble(*checkpoint.read(), scan=True), "as the model's file has them"
    else:
        small = assemble(*without_data(checkpoint, quant_scheme(args, default_bits=8).for_layer), scan=True)
        how = f"from {format_bytes(checkpoint.nbytes)} by min/max; `mnnjax compress` makes it smaller"
    return small, f"weights: {format_bytes(sum(leaf.nbytes for leaf in jax.tree.leaves(small)))}, {how}"


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _latest_turns(
    source: Checkpoint, tokenizer: Tokenizer, messages: list[Message], answer: int
) -> list[int]:
    """The conversation's tokens, after forgetting as many first turns as leaves room for the answer."""
    context = source.model.context
    while (
        len(prompt := tokenizer.encode_chat(messages)) + min(answer, context // 2) > context and messages[1:]
    ):
        del messages[:2]
        print("The context is full, so the earliest turn is forgotten.", file=sys.stderr)
    return _checked(source, prompt)


def run(args: argparse.Namespace) -> int:
    check_quant_arguments(args)
    _settle_options(args)
    source = open_checkpoint("model", args.model)
    model, tokenizer, chat = dataclasses.replace(source.model, scan=True), source.tokenizer(), args.chat
    if chat:  # without a prompt, this only tries the template before the long work
        prompt = _checked(source, tokenizer.encode_chat([{"role": "user", "content": args.prompt or ""}]))
    else:
        prompt = _checked(source, tokenizer.encode(args.prompt))
        if tokenizer.template:
            print("This model has a chat template. Pass --chat to have it answer.", file=sys.stderr)

    small, weights = _load_small(source, args)
    sampler = Sampler(args.temperature, args.top_p, args.seed)
    options = {"backend": args.backend, "compute_dtype": args.compute_dtype}
    decoder = Decoder(model, small, sampler, **options)
    stop_tokens = {*model.stop_tokens, tokenizer.named_id("eos_token") if chat else None}

    def stream(prompt: list[int]) -> str:
        """Prints what follows a prompt, and then the speed. Returns the text."""
        tokens, pieces = decoder.start(prompt, min(len(prompt) + args.max_tokens, model.context)), []
        print("" if chat else args.prompt, end="", flush=True)
        times = [time.perf_counter()]

        def timed() -> Iterator[int]:
            for token in tokens:
                times.append(time.perf_counter())
                if token in stop_tokens:
                    return
                yield token

        for piece in tokenizer.pieces(timed(), [] if chat else prompt):
            pieces.append(piece)
            print(piece, end="", flush=True)
        print(flush=True)
        report = f"prompt: {len(prompt)} tokens, {len(prompt) / (times[1] - times[0]):.0f} tokens/s\n"
        report += f"output: {len(times) - 1} tokens"
        if len(times) > 2:
            report += f", {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s"
        print(report, file=sys.stderr)
        return "".join(pieces)

    if chat and args.prompt is None:
        print(f"{weights}\nEach line is a message. Ctrl-D ends the conversation.", file=sys.stderr)
        messages: list[Message] = []
        for line in _lines():
            messages.append({"role": "user", "content": line})
            answer = stream(_latest_turns(source, tokenizer, messages, args.max_tokens))
            messages.append({"role": "assistant", "content": answer})
        return 0
    stream(prompt)
    print(weights, file=sys.stderr)
    return 0
