"""Calibrate and compress a model, write it out, and report its size and what it lost."""

import argparse
from pathlib import Path

from mnnjax._cli import compress_graph, compress_llama
from mnnjax._cli.scheme_options import add_scheme_arguments, check_scheme_arguments
from mnnjax._weight_spec import whole_number

_PYTORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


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
    add_scheme_arguments(
        parser,
        default_bits=f"{compress_llama.DEFAULT_BITS} for a language model; {compress_graph.DEFAULT_BITS} for "
        "a graph, or with --calibration as few as each layer can bear",
    )
    parser.add_argument(
        "--tokens",
        type=int,
        help=f"the most to calibrate a language model on (default: {compress_llama.TOKENS})",
    )
    parser.add_argument("--seed", type=int, default=0, help="for what is drawn at random (default: 0)")


def _check_paths(args: argparse.Namespace) -> None:
    if args.calibration is not None and not args.calibration.exists():
        raise FileNotFoundError(f"--calibration {args.calibration}: no such file or folder. Check the path.")
    model = Path(args.model).expanduser()
    if args.output.exists() and model.exists() and args.output.samefile(model):
        raise ValueError(f"--output {args.output} is the model itself, which would be lost. Choose another.")
    if model.is_file() and model.suffix.lower() in _PYTORCH_SUFFIXES:
        raise ValueError(
            f"{args.model} is a pickled checkpoint, which is never read. Export the model with "
            "torch.onnx.export, and compress that file."
        )


def run(args: argparse.Namespace) -> int:
    whole_number("options", "--seed", args.seed, 0)
    check_scheme_arguments(args)
    _check_paths(args)
    command = compress_graph if compress_graph.is_graph(args.model) else compress_llama
    return command.run(args)
