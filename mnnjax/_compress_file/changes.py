"""Says how compressing changed a model's outputs, with only the figures that mean something for each."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mnnjax._compress_file.batches import Batch
from mnnjax._divergence import decibels, row_sums
from mnnjax._formats.graph.model import Model
from mnnjax._progress import track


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


def describe_changes(model: Model, params: Any, small: Any, batches: list[Batch]) -> dict[str, str]:
    run, pairs = jax.jit(model.apply), {name: list[Any]() for name in model.outputs}
    for batch in track(batches, "Checking"):
        before, after = jax.device_get((run(params, *batch), run(small, *batch)))
        for name in model.outputs:
            pairs[name].append((before[name], after[name]))
    return {name: _describe_change(name, pairs[name]) for name in model.outputs}
