"""Measures how far a model's outputs are from those of the original."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.batches import Arguments, StaticJit, batch_name, check_batches, fitting
from mnnjax._compress.calibration.without_data import fit_to_made_up_inputs
from mnnjax._compress.packer import make_packers, pack_all
from mnnjax._divergence import decibels, row_sums, without_masked
from mnnjax._graph.program import check_function, float_program
from mnnjax._graph.usage import usage_of
from mnnjax._ops.resource import Resource
from mnnjax._params.skeleton import is_array
from mnnjax._params.weights import Weights
from mnnjax._progress import track

_KEPT_BYTES = 1 << 30  # of the original's outputs; the rest are computed again for every comparison


class Agreement(NamedTuple):
    kl: float
    top1: float
    snr_db: float


class Original:
    """A function with its uncompressed parameters and some batches, for others to be compared with."""

    def __init__(
        self,
        op: str,
        apply: Callable[..., Any],
        params: Any,
        batches: Iterable[Any],
        kwargs: Mapping[str, Any] | None,
        logits: bool,
    ) -> None:
        check_function(op, apply)
        self.op, self.apply, self.params, self.kwargs, self.logits = op, apply, params, kwargs, logits
        self.batches: list[Arguments] = check_batches(op, batches)
        self.weights = Weights.of(op, params)
        self.places = {path: place for place, path in enumerate(self.weights.paths)}
        self.weights.check_uncompressed(op)
        self.run = StaticJit(apply, kwargs)
        self._kept: dict[int, jax.Array] = {}
        self.output(0)  # so that a mistake shows before any packing

    def output(self, index: int) -> jax.Array:
        """Returns the original's checked output for a batch."""
        if index in self._kept:
            return self._kept[index]
        batch = self.batches[index]
        with fitting(name := batch_name(self.op, index, batch)):
            output = self.run(self.params, *batch)
        if not is_array(output) or not jnp.issubdtype(output.dtype, jnp.floating):
            raise TypeError(
                f"{name} gives {output.dtype if is_array(output) else type(output).__name__}, but one float "
                "array is needed. Wrap the function so that it returns only its logits or values."
            )
        if not output.size:
            raise ValueError(f"{name} gives an empty output of shape {output.shape}. Leave the batch out.")
        if not jnp.isfinite(without_masked(output) if self.logits else output).all():
            raise ValueError(f"{name} gives an output that is not finite, before any compression. Repair it.")
        if self.logits and output.shape[-1:] in ((), (1,)):
            raise ValueError(
                f"{name} gives shape {output.shape}, but logits need two classes or more on the last axis. "
                "For other outputs, pass logits=False."
            )
        if output.nbytes + sum(kept.nbytes for kept in self._kept.values()) <= _KEPT_BYTES:
            self._kept[index] = output
        return output

    def pack(self, scheme: Any, moments: Mapping[str, Any] | None) -> dict[str, Resource]:
        """Returns the resources that a scheme makes of the weights, by path."""
        program = float_program(self.apply, self.weights, self.batches[0], self.kwargs)
        packers = make_packers(self.weights, usage_of(program.graph), scheme, moments)
        fit_to_made_up_inputs(self.apply, program, packers, self.batches[0], self.kwargs, progress=True)
        return {packer.path: packer.resource() for packer in pack_all(packers, progress=True)}

    def agreement(self, run: StaticJit, params: Any, description: str | None = None) -> Agreement:
        """Compares `run(params, *batch)` with the original, each row of logits counting once."""
        indices, totals, rows = range(len(self.batches)), np.zeros(4), 0
        for index in indices if description is None else track(indices, description):
            sums = np.asarray(row_sums(self.output(index), run(params, *self.batches[index]), self.logits))
            totals, rows = totals + sums.sum(axis=1, dtype=np.float64), rows + sums.shape[1]
        kl, same, signal, noise = totals.tolist()
        return Agreement(kl / rows, same / rows, decibels(signal, noise))
