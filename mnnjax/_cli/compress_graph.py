"""`mnnjax compress` for an ONNX or `.mnn` file."""

import argparse
import functools
from pathlib import Path

from mnnjax._cli.output import print_compressed
from mnnjax._cli.scheme_options import has_bound, named_scheme, names_scheme
from mnnjax._compress.auto.bound import UnmeasurableError
from mnnjax._compress.auto.scheme import Auto
from mnnjax._compress.int8.scheme import Int8
from mnnjax._compress.schemes import Quant, Scheme
from mnnjax._compress_file.compress_file import compress_file

DEFAULT_BITS = 8


def is_graph(path: str) -> bool:
    return Path(path).suffix.lower() in (".mnn", ".onnx")


def _scheme(args: argparse.Namespace) -> Scheme:
    if args.int8:
        return Int8()
    if args.calibration is not None and not names_scheme(args):
        return Auto(max_kl=args.max_kl, min_snr_db=args.min_snr_db)
    if has_bound(args):
        raise ValueError(
            "--max-kl and --min-snr-db choose the bits by measuring, so they need --calibration."
        )
    return named_scheme(args, DEFAULT_BITS)


def run(args: argparse.Namespace) -> int:
    if args.tokens is not None:
        raise ValueError(f"--tokens is only for language models, and {args.model} is a graph. Leave it out.")
    if args.levels:
        raise ValueError(
            f"--levels is for language models: {args.model} has evenly spaced codes. Leave it out."
        )
    if args.sparsity is not None and Path(args.model).suffix.lower() == ".onnx":
        raise ValueError(
            f"--sparsity is not for ONNX, which has no sparse layers, so {args.model} would gain nothing. "
            "Leave it out to quantize, or convert the model to .mnn."
        )
    compress = functools.partial(
        compress_file, args.model, args.output, calibration=args.calibration, seed=args.seed
    )
    try:
        report = compress(scheme=_scheme(args))
    except UnmeasurableError:
        if has_bound(args):
            raise
        print(f"The calibration does not suffice to choose each layer's bits, so all get {DEFAULT_BITS}.")
        report = compress(scheme=Quant(DEFAULT_BITS))
    checked, fitted = report.checked_batches, report.fitted_batches
    if fitted:
        title = f"On {checked} held-back batches, of {checked + fitted}:"
    else:
        title = "On random inputs, which say little about yours. Pass --calibration to measure on those:"
    lines = [title, *(f"{name!r}: {change}" for name, change in report.changes.items())]
    print_compressed(args.output, report.size, report.original_size, "\n  ".join(lines))
    return 0
