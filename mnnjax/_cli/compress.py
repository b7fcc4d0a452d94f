"""Calibrate and compress a model, write it out, and report its size and what it lost."""

import argparse
from pathlib import Path

from mnnjax._cli import compress_graph, compress_llama
from mnnjax._cli.quant_options import add_quant_arguments, check_quant_arguments
from mnnjax._formats.atomic_write import check_writable
from mnnjax._weight_spec import whole_number


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the name is empty")
    return Path(text).expanduser()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a .mnn or ONNX file, or a Llama-family model's folder, hub name or GGUF file"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=_path,
        required=True,
        metavar="OUT",
        help="a file of the same format; for a Llama, a new folder or a .gguf file",
    )
    parser.add_argument(
        "--calibration",
        type=_path,
        metavar="FILE_OR_FOLDER",
        help="typical inputs: .npz or .npy arrays, or text for a Llama, which otherwise samples its own",
    )
    add_quant_arguments(parser)
    parser.add_argument("--sparsity", type=float, help="prune this share of the weights instead")
    parser.add_argument(
        "--tokens",
        type=int,
        help=f"the most to calibrate a language model on (default: {compress_llama.TOKENS})",
    )
    parser.add_argument("--seed", type=int, default=0, help="for what is drawn at random (default: 0)")


def _check_options(args: argparse.Namespace) -> None:
    whole_number("options", "--seed", args.seed, 0)
    check_quant_arguments(args)
    if args.sparsity is not None:
        if not 0 < args.sparsity < 1:
            raise ValueError(f"--sparsity={args.sparsity} must be above 0 and below 1. For 50%, pass 0.5.")
        if args.bits is not None or args.block_size is not None:
            raise ValueError("--sparsity prunes, while --bits and --block-size quantize. Choose one way.")
    if args.calibration is not None and not args.calibration.exists():
        raise FileNotFoundError(f"--calibration {args.calibration}: no such file or folder. Check the path.")
    model = Path(args.model).expanduser()
    if args.output.exists() and model.exists() and args.output.samefile(model):
        raise ValueError(f"--output {args.output} is the model itself, which would be lost. Choose another.")


def run(args: argparse.Namespace) -> int:
    _check_options(args)
    if Path(args.model).suffix.lower() in (".mnn", ".onnx"):
        if args.tokens is not None:
            raise ValueError(f"--tokens is for language models, but {args.model} is none. Leave it out.")
        check_writable("--output", args.output)
        return compress_graph.run(args)
    return compress_llama.run(args)
