"""`mnnjax compress` for a decoder, to a folder or to a GGUF file."""

import argparse
import dataclasses
import sys

from mnnjax._cli.output import print_compressed
from mnnjax._cli.quant_options import quant_scheme
from mnnjax._compress.auto.scheme import Auto
from mnnjax._compress.schemes import Scheme, Sparse
from mnnjax._formats.gguf.encoding import BLOCK, WIDTHS
from mnnjax.models.decoder.choosing import packed_by_name
from mnnjax.models.decoder.compressing import TOKENS, Compression, default_scheme, is_gguf
from mnnjax.models.decoder.folder import COMPRESSED_WEIGHTS


def _scheme(args: argparse.Namespace) -> Scheme:
    if args.max_kl is not None or args.min_snr_db is not None:
        if any(option is not None for option in (args.bits, args.block_size, args.levels, args.sparsity)):
            raise ValueError(
                "--max-kl and --min-snr-db choose the bits by measuring. Leave out --bits, --block-size, "
                "--levels and --sparsity."
            )
        return Auto(max_kl=args.max_kl, min_snr_db=args.min_snr_db)
    if not is_gguf(args.output):
        return quant_scheme(args, default_bits=4) if args.sparsity is None else Sparse(args.sparsity)
    if args.sparsity is not None:
        raise ValueError("GGUF has no sparse weights. Leave out --sparsity, or write a folder.")
    if args.bits not in (None, *WIDTHS):
        raise ValueError(
            f"--bits={args.bits} must be one of {WIDTHS} for GGUF. A folder takes any from 2 to 8."
        )
    if args.levels not in (None, "iq4"):
        raise ValueError(f"--levels={args.levels} must be iq4 for GGUF. A folder takes any.")
    if args.block_size not in (None, BLOCK):
        raise ValueError(f"--block-size={args.block_size} must be {BLOCK} for GGUF. A folder takes any.")
    return dataclasses.replace(default_scheme(args.output, args.bits or 4), levels=args.levels)


def run(args: argparse.Namespace) -> int:
    output, tokens = args.output, TOKENS if args.tokens is None else args.tokens
    scheme = _scheme(args)
    compression = Compression("model", args.model, output, scheme, args.calibration, tokens, args.seed)
    checkpoint = compression.checkpoint
    print(f"Compressing {checkpoint.model.layers} layers, which can take many minutes.", file=sys.stderr)
    result = compression.run()
    chosen = ""
    if isinstance(scheme, Auto):
        widths = ", ".join(f"{name} {own[0].bits}" for name, own in packed_by_name(result.params).items())
        chosen = f"\nSignal to noise in the logits: {result.snr_db:.1f} dB. Bits: {widths or 'all float'}."
    print_compressed(
        output,
        (output if is_gguf(output) else output / COMPRESSED_WEIGHTS).stat().st_size,
        checkpoint.nbytes,
        f"Calibrated on {result.fitted_tokens:,} tokens of {args.calibration or 'its own text'}.\n"
        f"On {result.scored_tokens:,} others: KL divergence {result.kl:.3g}; the same likeliest token "
        f"{result.top1:.1%}.{chosen}",
    )
    return 0
