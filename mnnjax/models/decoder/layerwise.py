"""Compresses a decoder's checkpoint one layer at a time, so that memory never holds it all in float32."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._accelerate.accelerate import accelerate
from mnnjax._compress.calibration.segments import JitCache
from mnnjax._compress.calibration.streams import Streams
from mnnjax._compress.compress import compress, compress_part, compress_part_without_data
from mnnjax._compress.measuring.agreement import Agreement
from mnnjax._compress.schemes import Layer, Scheme
from mnnjax._divergence import decibels, row_sums
from mnnjax._progress import track
from mnnjax.models.decoder.architectures import ARCHITECTURES
from mnnjax.models.decoder.checkpoint import Checkpoint
from mnnjax.models.decoder.model import Llama, Params

Chooser = Callable[[Layer], Scheme | None]
Pair = tuple[jax.Array, jax.Array]  # a window's hidden state, in the original model and in the compressed one

_SCORED_ROWS = 128  # of logits at a time


class Compressed(NamedTuple):
    """A calibrated decoder, and what it lost.

    Attributes:
        model: The model, as `load_llama` gives it.
        params: Its compressed parameters, for `mnnjax.accelerate`.
        kl: The mean KL divergence from the float model, on the tokens that were scored.
        top1: The share of those after which both find the same token likeliest.
        fitted_tokens: The number of tokens that it was calibrated on.
        scored_tokens: The number of others that were scored.
        snr_db: The ratio of their logits to the logits' errors, in decibels.
    """

    model: Llama
    params: Params
    kl: float
    top1: float
    fitted_tokens: int
    scored_tokens: int
    snr_db: float


@dataclasses.dataclass(frozen=True)
class Parts:
    """A model's parts, each as a function of its own parameters."""

    model: Llama

    def block(self, layer: Params, x: jax.Array, index: Any) -> jax.Array:
        return self.model._block_at(0, x.shape[1])(x, None, layer, index)[0]

    def head(self, outer: Params, x: jax.Array) -> jax.Array:
        return self.model._logits(outer, x).max(axis=-1)  # all windows' logits would not fit in memory

    def tables(self, outer: Params, tokens: Any) -> jax.Array:
        return self.model._logits(outer, self.model._embed(outer, tokens))


def chooser(op: str, model: Llama, scheme: Scheme | Chooser) -> Chooser:
    """A function is followed exactly. A scheme skips the layers that it does in `compress`, and routers."""
    if isinstance(scheme, Scheme):
        table = ARCHITECTURES[model.architecture].layer
        kept = tuple(f"/{name}" for name, parameter in table.items() if parameter.stays_float)
        return lambda layer: None if layer.path.endswith(kept) else scheme.for_layer(layer)
    if isinstance(scheme, type) or not callable(scheme):
        raise TypeError(f"{op}: scheme={scheme!r} must be a scheme, such as Quant(4), or a function to one.")
    return scheme


@contextlib.contextmanager
def _in_layer(index: int, choose: Chooser) -> Iterator[Chooser]:
    """Gives a layer's weights the paths that they have in the whole model, and its errors its number."""
    try:
        yield lambda layer: choose(dataclasses.replace(layer, path=f"layers/{index}/{layer.path}"))
    except ValueError as error:
        raise ValueError(f"layer {index}: {error}") from None


def without_data(checkpoint: Checkpoint, choose: Chooser) -> tuple[Params, list[Params]]:
    """Compresses without calibration. Returns the parameters outside the layers, and those of each."""
    parts, (outer, layers) = Parts(checkpoint.model), checkpoint.read()
    outer = compress(parts.tables, outer, np.zeros((1, 1), np.int32), scheme=choose, progress=False)
    small, x = [], np.zeros((1, 1, checkpoint.shapes.width), np.float32)
    compiled: JitCache = {}
    for index, layer in enumerate(track(layers, "Quantizing", checkpoint.model.layers)):
        with _in_layer(index, choose) as choose_here:
            small.append(compress_part_without_data(parts.block, layer, (x, index), choose_here, compiled))
    return outer, small


def _table(parts: Parts, outer: Params, choose: Chooser) -> Params:
    """Compresses the input's table. It comes first, so no inputs are known for it even if it is the head."""

    def by_search(layer: Layer) -> Scheme | None:
        scheme = choose(layer) if layer.path == "embed_tokens" else None
        return scheme and scheme._for_table()

    small = compress(parts.tables, outer, np.zeros((1, 1), np.int32), scheme=by_search)
    return {name: small[name] for name in ("embed_tokens", "norm")}


def agreement(model: Llama, outer: Params, small: Params, states: list[Pair]) -> Agreement:
    """Compares the logits that follow from the last hidden states."""
    logits, small_logits = jax.jit(model._logits), jax.jit(accelerate(model._logits))
    sums = []
    for x, z in states:
        for rows in (slice(at, at + _SCORED_ROWS) for at in range(0, x.shape[1], _SCORED_ROWS)):
            sums.append(
                np.asarray(row_sums(logits(outer, x[0, rows]), small_logits(small, z[0, rows]), True))
            )
    kl, top1, signal, noise = np.concatenate(sums, axis=1).mean(axis=1, dtype=np.float64).tolist()
    return Agreement(kl, top1, decibels(signal, noise))


def calibrated(
    checkpoint: Checkpoint, choose: Chooser, windows: np.ndarray, held_out: int, *, corrects: bool = True
) -> Compressed:
    """Fits each layer to the tokens `windows[held_out:]`, and scores the result on the others.

    `corrects` lets each layer make up for the errors of those before it.
    """
    model, parts, streams = checkpoint.model, Parts(checkpoint.model), Streams([], [])
    outer, layers = checkpoint.read()
    small, embed = _table(parts, outer, choose), jax.jit(accelerate(model._embed))
    streams.outputs = [
        (jnp.asarray(outer["embed_tokens"][window]) * model.embedding_scale, embed(small, window))
        for window in windows[:, None]
    ]
    scored, streams.outputs = streams.outputs[:held_out], streams.outputs[held_out:]
    del outer

    def fit(part: Callable[..., Any], params: Params, choose: Chooser, *rest: Any) -> Params:
        """Compresses the next part, on the outputs of the last."""
        streams.exact, streams.lossy = ([(pair[side], *rest) for pair in streams.outputs] for side in (0, 1))
        return compress_part(part, params, streams, choose, corrects=corrects)

    run, run_small, done = jax.jit(parts.block), jax.jit(accelerate(parts.block)), []
    for index, layer in enumerate(track(layers, "Compressing", model.layers)):
        place = jnp.asarray(index)
        with _in_layer(index, choose) as choose_here:
            done.append(fit(parts.block, layer, choose_here, place))
        scored = jax.block_until_ready(
            [(run(layer, x, place), run_small(done[-1], z, place)) for x, z in scored]
        )

    outer = checkpoint.read()[0]
    if "lm_head" in outer:
        del outer["embed_tokens"]
    outer = jax.device_put(outer)
    if "lm_head" in outer:
        small |= fit(parts.head, outer, choose)
    kl, top1, snr_db = agreement(model, outer, small, scored)
    return Compressed(
        model, small | {"layers": done}, kl, top1, windows[held_out:].size, windows[:held_out].size, snr_db
    )
