"""Calibrate and compress a model, write it out, and report its size and what it lost."""

import argparse
import functools
from pathlib import Path

from mnnjax._cli import compress_llama
from mnnjax._cli.output import print_compressed
from mnnjax._cli.quant_options import add_quant_arguments, check_quant_arguments, quant_scheme
from mnnjax._compress.auto.bound import UnmeasurableError
from mnnjax._compress.auto.scheme import Auto
from mnnjax._compress.int8.scheme import Int8
from mnnjax._compress.schemes import Quant, Scheme, Sparse
from mnnjax._compress_file.compress_file import compress_file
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
        "--int8",
        action="store_true",
        help="round the inputs of a graph's layers to bytes too, so that they multiply in integers",
    )
    parser.add_argument(
        "--max-kl", type=float, help="choose each layer's bits, within this KL divergence on --calibration"
    )
    parser.add_argument(
        "--min-snr-db",
        type=float,
        help="choose each layer's bits, keeping this signal to noise in each output",
    )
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
        if args.bits is not None or args.block_size is not None or args.levels:
            raise ValueError(
                "--sparsity prunes, while --bits, --block-size and --levels quantize. Choose one way."
            )
    others = args.bits, args.block_size, args.levels, args.sparsity
    if args.int8 and (_has_bound(args) or any(option is not None for option in others)):
        raise ValueError(
            "--int8 is a scheme of its own. Leave out the options for bits, sparsity and bounds."
        )
    if args.calibration is not None and not args.calibration.exists():
        raise FileNotFoundError(f"--calibration {args.calibration}: no such file or folder. Check the path.")
    model = Path(args.model).expanduser()
    if args.output.exists() and model.exists() and args.output.samefile(model):
        raise ValueError(f"--output {args.output} is the model itself, which would be lost. Choose another.")


def _has_bound(args: argparse.Namespace) -> bool:
    return args.max_kl is not None or args.min_snr_db is not None


def _graph_scheme(args: argparse.Namespace) -> Scheme:
    if args.int8:
        return Int8()
    is_named = any(option is not None for option in (args.bits, args.block_size, args.sparsity))
    if args.calibration is not None and not is_named:
        return Auto(max_kl=args.max_kl, min_snr_db=args.min_snr_db)
    if _has_bound(args):
        raise ValueError(
            "--max-kl and --min-snr-db choose the bits by measuring, so they need --calibration, and cannot "
            "go with --bits, --block-size or --sparsity."
        )
    return quant_scheme(args, default_bits=8) if args.sparsity is None else Sparse(args.sparsity)


def _compress_graph(args: argparse.Namespace) -> int:
    if args.tokens is not None:
        raise ValueError(f"--tokens is for language models, but {args.model} is none. Leave it out.")
    if args.levels:
        raise ValueError(
            f"--levels is for language models: {args.model} has evenly spaced codes. Leave it out."
        )
    run = functools.partial(
        compress_file, args.model, args.output, calibration=args.calibration, seed=args.seed
    )
    try:
        report = run(scheme=_graph_scheme(args))
    except UnmeasurableError:
        if _has_bound(args):
            raise
        print("The calibration does not suffice to choose each layer's bits, so all get 8.")
        report = run(scheme=Quant(8))
    checked, fitted = report.checked_batches, report.fitted_batches
    title = f"On {checked} held-back batches, of {checked + fitted}:"
    if not fitted:
        title = "On random inputs, which say little. With --calibration, less is lost:"
    lines = [title, *(f"{name!r}: {change}" for name, change in report.changes.items())]
    print_compressed(args.output, report.size, report.original_size, "\n  ".join(lines))
    return 0


def run(args: argparse.Namespace) -> int:
    _check_options(args)
    is_graph = Path(args.model).suffix.lower() in (".mnn", ".onnx")
    if args.int8 and not is_graph:
        raise ValueError(f"--int8 is for .mnn and ONNX files, but {args.model} is none. Pass --bits=8.")
    return _compress_graph(args) if is_graph else compress_llama.run(args)
