"""The options by which `generate` and `compress` quantize. They are None unless they were given."""

import argparse

from mnnjax._compress.schemes import Quant
from mnnjax._ops.quant.levels import LEVELS, check_levels
from mnnjax._weight_spec import whole_number


def add_quant_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bits",
        type=int,
        help="bits per weight, 2 to 8 (default: 8; `compress` gives a language model 4, and chooses for "
        "a graph with --calibration)",
    )
    parser.add_argument("--block-size", type=int, help="weights per scale (default: 64; GGUF has 32)")
    parser.add_argument(
        "--levels", choices=LEVELS, help="space the 16 values of 4 bits unevenly; GGUF takes iq4, as IQ4_NL"
    )


def check_quant_arguments(args: argparse.Namespace) -> None:
    if args.bits is not None:
        whole_number("options", "--bits", args.bits, 2, 8)
        check_levels("options", args.levels, args.bits)
    if args.block_size is not None:
        whole_number("options", "--block-size", args.block_size)


def quant_scheme(args: argparse.Namespace, default_bits: int = 4) -> Quant:
    bits = args.bits or (4 if args.levels else default_bits)
    return Quant(bits, block_size=args.block_size or 64, levels=args.levels)
