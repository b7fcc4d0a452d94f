"""The options that choose a scheme. Each is None unless it was given.

`generate` takes those that quantize. `compress` can also prune, round the inputs, or keep within a bound.
"""

import argparse

from mnnjax._compress.schemes import Quant, Scheme, Sparse
from mnnjax._ops.quant.levels import LEVELS, check_levels
from mnnjax._weight_spec import whole_number


def add_quant_arguments(parser: argparse.ArgumentParser, default_bits: str) -> None:
    """Adds the options that quantize. `default_bits` is the command's default, as its help words it."""
    parser.add_argument("--bits", type=int, help=f"bits per weight, 2 to 8 (default: {default_bits})")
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


def has_quant_options(args: argparse.Namespace) -> bool:
    return any(option is not None for option in (args.bits, args.block_size, args.levels))


def quant_scheme(args: argparse.Namespace, default_bits: int) -> Quant:
    bits = args.bits or (4 if args.levels else default_bits)
    return Quant(bits, block_size=args.block_size or 64, levels=args.levels)


def add_scheme_arguments(parser: argparse.ArgumentParser, default_bits: str) -> None:
    add_quant_arguments(parser, default_bits)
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


def has_bound(args: argparse.Namespace) -> bool:
    return args.max_kl is not None or args.min_snr_db is not None


def names_scheme(args: argparse.Namespace) -> bool:
    """Whether the options say how to quantize or prune, which leaves nothing to be chosen by measuring."""
    return has_quant_options(args) or args.sparsity is not None


def named_scheme(args: argparse.Namespace, default_bits: int) -> Scheme:
    return quant_scheme(args, default_bits) if args.sparsity is None else Sparse(args.sparsity)


def check_scheme_arguments(args: argparse.Namespace) -> None:
    """Refuses a value out of range, and options that ask for two different schemes."""
    check_quant_arguments(args)
    if args.sparsity is not None:
        if not 0 < args.sparsity < 1:
            raise ValueError(f"--sparsity={args.sparsity} must be above 0 and below 1. For 50%, pass 0.5.")
        if has_quant_options(args):
            raise ValueError(
                "--sparsity prunes, while --bits, --block-size and --levels quantize. Choose one way."
            )
    if args.int8 and (has_bound(args) or names_scheme(args)):
        raise ValueError(
            "--int8 is a scheme of its own. Leave out the options for bits, sparsity and bounds."
        )
    if has_bound(args) and names_scheme(args):
        raise ValueError(
            "--max-kl and --min-snr-db choose the bits by measuring. Leave out --bits, --block-size, "
            "--levels and --sparsity."
        )
