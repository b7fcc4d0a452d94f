"""`mnnjax compress` for a .mnn or ONNX file."""

import argparse
import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mnnjax._cli.graph_inputs import Batch, random_batches, read_batches
from mnnjax._cli.output import print_compressed
from mnnjax._cli.quant_options import quant_scheme
from mnnjax._compress.compress import compress
from mnnjax._compress.schemes import Quant, Scheme, Sparse
from mnnjax._divergence import decibels, row_sums
from mnnjax._exporting import export_model
from mnnjax._formats.graph.importing import import_model
from mnnjax._formats.graph.model import Model
from mnnjax._ops.resource import is_resource
from mnnjax._progress import track

_HELD_BACK = 5  # one batch in so many
_FEWEST_BATCHES = 3  # to fit on, to choose how far on, and to report on


def _split(path: Path, model: Model, rng: np.random.Generator) -> tuple[list[Batch], list[Batch]]:
    """The batches to calibrate on and those held back, shuffled, since a file may be sorted by class."""
    batches = list(read_batches(path, model))
    if len(batches) < _FEWEST_BATCHES:
        raise ValueError(
            f"--calibration {path}: it gives {len(batches)} batches, but at least {_FEWEST_BATCHES} are "
            "needed, and a hundred items or more are better. Stack them in a .npz file."
        )
    batches, count = [batches[at] for at in rng.permutation(len(batches))], max(1, len(batches) // _HELD_BACK)
    return batches[count:], batches[:count]


def _class_logits(name: str, output: np.ndarray) -> np.ndarray | None:
    """Returns an output as logits, if its name says that it is, or if its rows are probabilities."""
    if output.ndim < 2 or output.shape[-1] < 2:
        return None
    if output.min() >= 0 and np.allclose(output.sum(-1), 1, atol=1e-3):
        return np.log(np.maximum(output, np.finfo(np.float32).tiny))
    return output if "logit" in name.lower() else None


def _describe_change(name: str, pairs: list[tuple[np.ndarray, np.ndarray]]) -> str:
    """Says how an output changed, given its values before and after on each batch."""
    pairs = [(before, after) for before, after in pairs if before.size]
    if all(np.array_equal(before, after, equal_nan=True) for before, after in pairs):
        return "unchanged on these inputs, which may not reach its weights"
    if pairs[0][0].dtype.kind in "iub":
        return f"{np.concatenate([np.ravel(before == after) for before, after in pairs]).mean():.1%} equal"
    pairs = [(before.astype(np.float32), after.astype(np.float32)) for before, after in pairs]
    *_, signal, noise = _mean_sums(pairs, logits=False)
    if not 0 < signal < math.inf:
        return "the float model gives zeros or no finite values on these inputs, so nothing can be compared"
    if not 0 < noise < math.inf:
        return "it is no longer finite. Use more bits" if noise else "changed by too little to measure"
    text = f"signal to noise {decibels(signal, noise):.1f} dB"
    logits = [[_class_logits(name, output) for output in pair] for pair in pairs]
    if all(output is not None for pair in logits for output in pair):
        kl, top1, *_ = _mean_sums(logits, logits=True)
        text += f"; as classes, KL divergence {kl:.3g}, top-1 agreement {top1:.1%}"
    return text


def _mean_sums(pairs: Sequence[Sequence[Any]], logits: bool) -> np.ndarray:
    sums = [row_sums(before, after, logits) for before, after in pairs]
    return np.concatenate(sums, axis=1).mean(axis=1, dtype=np.float64)


def _agreement(model: Model, params: Any, small: Any, batches: list[Batch]) -> Iterator[str]:
    """Yields a line for each output."""
    run = jax.jit(model.apply)
    results = [
        jax.device_get((run(params, *batch), run(small, *batch))) for batch in track(batches, "Checking")
    ]
    for name in model.outputs:
        pairs = [(before[name], after[name]) for before, after in results]
        yield f"{name!r}: {_describe_change(name, pairs)}"


def run(args: argparse.Namespace) -> int:
    path, rng = Path(args.model).expanduser(), np.random.default_rng(args.seed)
    if args.output.suffix.lower() != path.suffix.lower():
        raise ValueError(f"--output {args.output} must end in {path.suffix.lower()}, as the model does.")
    model, params = import_model(path)
    if packed := [name for name, value in params.items() if is_resource(value)]:
        raise ValueError(
            f"{path} is compressed already, as its layer {packed[0]!r} is. Pass the float model."
        )
    scheme: Scheme = quant_scheme(args, default_bits=8) if args.sparsity is None else Sparse(args.sparsity)
    if args.calibration:
        calibration, held_back = _split(args.calibration, model, rng)
        title = f"On {len(held_back)} held-back batches, of {len(held_back) + len(calibration)}:"
    else:
        calibration, held_back = None, random_batches(model, rng)
        if isinstance(scheme, Quant) and scheme.bits < 8:
            scheme = dataclasses.replace(scheme, method="search")
        title = "On random inputs, which say little. With --calibration, less is lost:"
    small = compress(
        model.apply, params, *held_back[0], scheme=model.exportable(scheme), calibration=calibration
    )
    if not any(map(is_resource, small.values())):
        raise ValueError(f"{path} has no layer of 1,024 weights or more that its format can hold compressed.")
    export_model(args.output, model, small)
    loss = "\n  ".join([title, *_agreement(model, params, small, held_back)])
    print_compressed(args.output, args.output.stat().st_size, model._source.total_size(), loss)
    return 0
