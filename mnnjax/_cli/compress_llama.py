"""`mnnjax compress` for a decoder, to a folder or to a GGUF file."""

import argparse
import contextlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from mnnjax._cli import layerwise
from mnnjax._cli.calibration_text import FEWEST_WINDOWS, sampled_windows, text_windows
from mnnjax._cli.output import print_compressed
from mnnjax._cli.quant_options import quant_scheme
from mnnjax._compress.schemes import Layer, Quant, Scheme, Sparse
from mnnjax._formats.atomic_write import check_writable, replacing
from mnnjax._formats.exporting import export_model
from mnnjax._formats.gguf.encoding import BLOCK, WIDTHS
from mnnjax._formats.gguf.llama_writer import architecture_of, tokenizer_metadata
from mnnjax._formats.native.save_load import save
from mnnjax._weight_spec import check_finite, whole_number
from mnnjax.models._checkpoint import Checkpoint
from mnnjax.models._llama import Params
from mnnjax.models._llama_checkpoint import COMPRESSED_WEIGHTS, FolderCheckpoint
from mnnjax.models._llama_loading import open_checkpoint
from mnnjax.models._tokenizer import Tokenizer

TOKENS = 65536

_WINDOW = 512
_SCORED_SHARE = 16  # one window in so many is kept out of the calibration
# A folder is no model until it has the last of these.
_COPIED = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
    *("added_tokens.json", "generation_config.json", "config.json"),
)


def _folder_scheme(args: argparse.Namespace) -> layerwise.Chooser:
    return (quant_scheme(args) if args.sparsity is None else Sparse(args.sparsity)).for_layer


def _gguf_scheme(args: argparse.Namespace) -> layerwise.Chooser:
    if args.sparsity is not None:
        raise ValueError("GGUF has no sparse weights. Leave out --sparsity, or write a folder.")
    if args.bits not in (None, *WIDTHS):
        raise ValueError(
            f"--bits={args.bits} must be one of {WIDTHS} for GGUF. A folder takes any from 2 to 8."
        )
    if args.block_size not in (None, BLOCK):
        raise ValueError(f"--block-size={args.block_size} must be {BLOCK} for GGUF. A folder takes any.")
    scheme = Quant(args.bits or 4, block_size=BLOCK, symmetric=True, coefficient=False)

    def choose(layer: Layer) -> Scheme | None:
        return None if layer.shape[layer.layout.index("I")] % BLOCK else scheme.for_layer(layer)

    return choose


def _check_folder(folder: Path) -> None:
    if folder.suffix.lower() in (".safetensors", ".onnx", ".mnn", ".bin"):
        raise ValueError(
            f"--output {folder}: a language model is written as a folder or a .gguf file. Name one."
        )
    if folder.exists() and not (folder.is_dir() and not any(folder.glob("[!.]*"))):
        raise FileExistsError(
            f"--output {folder} exists, and is no empty folder. Remove it, or choose another."
        )
    check_writable("--output", folder / COMPRESSED_WEIGHTS if folder.exists() else folder)


def _write_folder(folder: Path, source: Path, small: Params) -> None:
    folder, names = folder.resolve(), [name for name in _COPIED if (source / name).is_file()]
    with contextlib.ExitStack() as undo:
        if not folder.exists():
            folder.mkdir()
            undo.callback(folder.rmdir)
        for name in (COMPRESSED_WEIGHTS, *names):
            if os.path.lexists(folder / name):  # only what is written here may be removed
                raise FileExistsError(
                    f"--output {folder} has gained a {name} since the start. Choose another."
                )
            undo.callback((folder / name).unlink, missing_ok=True)
        save(folder / COMPRESSED_WEIGHTS, small)
        for name in names:
            with replacing("--output", folder / name) as draft:
                shutil.copyfile(source / name, draft)
        undo.pop_all()


def _check_weights(checkpoint: Checkpoint) -> set[str]:
    """Reads them all, so that a fault in the last layer does not wait for the others. Returns their names."""
    outer, layers = checkpoint.read()
    names: set[str] = set()
    while outer:
        check_finite(f"{checkpoint.op}: {checkpoint.name}", *outer.popitem())
    for index, layer in enumerate(layers):
        names.update(layer)
        for name, values in layer.items():
            check_finite(f"{checkpoint.op}: {checkpoint.name}", f"layers/{index}/{name}", values)
    return names


def _writer(checkpoint: Checkpoint, output: Path, is_gguf: bool) -> Callable[[Params], None]:
    """Checks all that can be known of the output beforehand."""
    model, names = checkpoint.model, _check_weights(checkpoint)
    if is_gguf:
        architecture_of(checkpoint.op, model, names)
        tokenizer_metadata(checkpoint, model)
        return lambda small: export_model(output, model, small)
    if not isinstance(checkpoint, FolderCheckpoint):
        raise checkpoint.refusal("is a GGUF file, so the output must be one too. End its name with .gguf.")
    return lambda small: _write_folder(output, checkpoint.folder, small)


def _first_token(checkpoint: Checkpoint, tokenizer: Tokenizer) -> int | None:
    """One that comes before a text: its start, or else the end of the previous one."""
    named = map(tokenizer.named_id, ("bos_token", "eos_token"))
    tokens = (*tokenizer.encode(""), *named, *checkpoint.model.stop_tokens)
    return next((token for token in tokens if token in range(checkpoint.model.vocabulary)), None)


def run(args: argparse.Namespace) -> int:
    output: Path = args.output
    if is_gguf := output.suffix.lower() == ".gguf":
        check_writable("--output", output)
    else:
        _check_folder(output)
    choose = _gguf_scheme(args) if is_gguf else _folder_scheme(args)
    checkpoint = open_checkpoint("model", args.model)
    if checkpoint.is_compressed:
        raise checkpoint.refusal(
            "is compressed already, and would lose accuracy twice. Start from the float model."
        )
    model, tokenizer = checkpoint.model, checkpoint.tokenizer()
    length, random = min(_WINDOW, model.context), np.random.default_rng(args.seed)
    tokens = whole_number(
        "options", "--tokens", TOKENS if args.tokens is None else args.tokens, FEWEST_WINDOWS * length
    )
    shape = (tokens // length, length)
    if args.calibration:
        windows = text_windows(args.calibration, tokenizer.pipeline, shape, random)
        checkpoint.check_ids(int(windows.max()))
    write = _writer(checkpoint, output, is_gguf)

    # A log gets no progress bar, and its silence would look like a hang.
    print(f"Compressing {model.layers} layers, which can take many minutes.", file=sys.stderr)
    if not args.calibration:
        windows = sampled_windows(checkpoint, _first_token(checkpoint, tokenizer), shape, random)
    scored = max(1, len(windows) // _SCORED_SHARE)
    small, kl, top1 = layerwise.calibrated(checkpoint, choose, windows, scored)
    write(small)
    print_compressed(
        output,
        (output if is_gguf else output / COMPRESSED_WEIGHTS).stat().st_size,
        checkpoint.nbytes,
        f"Calibrated on {windows[scored:].size:,} tokens of {args.calibration or 'its own text'}.\n"
        f"On {windows[:scored].size:,} others: KL divergence {kl:.3g}; the same likeliest token {top1:.1%}.",
    )
    return 0
