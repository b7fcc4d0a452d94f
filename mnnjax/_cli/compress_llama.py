"""`mnnjax compress` for a decoder, to a folder or to a GGUF file."""

import argparse
import dataclasses
import sys

from mnnjax._cli.output import print_compressed
from mnnjax._cli.scheme_options import has_bound, named_scheme
from mnnjax._compress.auto.scheme import Auto
from mnnjax._compress.schemes import Scheme
from mnnjax._formats.gguf.encoding import BLOCK, WIDTHS
from mnnjax.models.decoder.choosing import packed_by_name
from mnnjax.models.decoder.compressing import TOKENS, Compression, default_scheme, is_gguf
from mnnjax.models.decoder.folder import COMPRESSED_WEIGHTS

DEFAULT_BITS = 4


def _gguf_scheme(args: argparse.Namespace) -> Scheme:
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
    return dataclasses.replace(default_scheme(args.output, args.bits or DEFAULT_BITS), levels=args.levels)


def _scheme(args: argparse.Namespace) -> Scheme:
    if args.int8:
        raise ValueError("--int8 is for .mnn and ONNX files. For a language model, pass --bits=8.")
    if has_bound(args):
        return Auto(max_kl=args.max_kl, min_snr_db=args.min_snr_db)
    return _gguf_scheme(args) if is_gguf(args.output) else named_scheme(args, DEFAULT_BITS)


def run(args: argparse.Namespace) -> int:
    output, tokens = args.output, TOKENS if args.tokens is None else args.tokens
    scheme = _scheme(args)
    compression = Compression("model", args.model, output, scheme, args.calibration, tokens, args.seed)
    checkpoint = compression.checkpoint
    print(f"Compressing {checkpoint.model.layers} layers, which can take many minutes.", file=sys.stderr)
    result = compression.run()
    loss = [
        f"Calibrated on {result.fitted_tokens:,} tokens of {args.calibration or 'its own text'}.",
        f"On {result.scored_tokens:,} others: KL divergence {result.kl:.3g}; the same likeliest token "
        f"{result.top1:.1%}.",
    ]
    if isinstance(scheme, Auto):
        by_name = packed_by_name(result.params)
        widths = ", ".join(f"{name} {resources[0].bits}" for name, resources in by_name.items())
        loss.append(f"Signal to noise in the logits: {result.snr_db:.1f} dB. Bits: {widths or 'all float'}.")
    weights_file = output if is_gguf(output) else output / COMPRESSED_WEIGHTS
    print_compressed(output, weights_file.stat().st_size, checkpoint.nbytes, "\n".join(loss))
    return 0
