"""`mnnjax compress` for a .mnn or ONNX file."""

import argparse
import collections
import dataclasses
from collections.abc import Iterator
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


def _as_logits(want: np.ndarray, got: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """If the output could be classes: probabilities on its last axis, or a row of scores for each item."""
    if want.ndim < 2 or want.shape[-1] < 2:
        return None
    if want.min() >= 0 and np.allclose(want.sum(-1), 1, atol=1e-3):
        want, got = (np.log(np.maximum(each, np.finfo(np.float32).tiny)) for each in (want, got))
        return want, got
    return (want, got) if want.ndim == 2 else None


def _agreement(model: Model, params: Any, small: Any, batches: list[Batch]) -> Iterator[str]:
    """A line for each output."""
    run, sums = jax.jit(model.apply), collections.defaultdict[str, list[np.ndarray]](list)
    same = collections.defaultdict[str, list[np.ndarray]](list)
    for batch in batches:
        expected, actual = run(params, *batch), run(small, *batch)
        for name in model.outputs:
            if expected[name].dtype.kind in "iub":
                same[name].append(np.ravel(expected[name] == actual[name]))
                continue
            want, got = (np.asarray(each[name], np.float32) for each in (expected, actual))
            sums[name].append(np.array(row_sums(want, got, False)))
            if logits := _as_logits(want, got):
                sums[name][-1][:2] = row_sums(*logits, True)[:2]
    for name in model.outputs:
        if name in same:
            yield f"{name!r}: {np.concatenate(same[name]).mean():.1%} equal"
            continue
        kl, top1, signal, noise = np.concatenate(sums[name], axis=1).mean(axis=1, dtype=np.float64)
        as_classes = (
            "" if np.isnan(top1) else f"; as classes, KL divergence {kl:.3g}, top-1 agreement {top1:.1%}"
        )
        yield f"{name!r}: signal to noise {decibels(signal, noise):.1f} dB{as_classes}"


def run(args: argparse.Namespace) -> int:
    path, rng = Path(args.model).expanduser(), np.random.default_rng(args.seed)
    if args.output.suffix.lower() != path.suffix.lower():
        raise ValueError(f"--output {args.output} must end in {path.suffix.lower()}, as the model does.")
    model, params = import_model(path)
    if packed := [name for name, value in params.items() if is_resource(value)]:
        raise ValueError(
            f"{path} is compressed already, as its layer {packed[0]!r} is. Pass the float model."
        )
    scheme: Scheme = quant_scheme(args) if args.sparsity is None else Sparse(args.sparsity)
    if args.calibration:
        calibration, held_back = _split(args.calibration, model, rng)
        title = f"On {len(held_back)} held-back batches, of {len(held_back) + len(calibration)}:"
    else:
        calibration, held_back = None, random_batches(model, rng)
        if isinstance(scheme, Quant):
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
