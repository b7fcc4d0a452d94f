"""Makes up inputs for a function from the shapes of its example arguments, and from what it does with them.

A trained model's activations have much the same large and small channels on any input of the right kind, so
these show which weights matter. Ids are drawn from their table, and other data is noise with the falling
spectrum of photos and sound.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.batches import Batch, has_data
from mnnjax._graph.program import Program
from mnnjax._graph.uses import UseNode
from mnnjax._jaxpr.function import ancestors, reads
from mnnjax._params.skeleton import Skeleton

_TOKENS = 2048
_TEXT_LENGTH = 128  # The first token of a text is unlike the rest, so short examples are lengthened.
_NOISE_VALUES = 2_500_000  # about 16 photos
_LARGEST_DRAWN = 1 << 24  # Filtering noise takes ten times its memory, so a larger array is used as it is.
_MOST_ITEMS = 512
_BATCHES, _MOST_BATCHES = 2, 16
_SHORTEST_EXTENT = 16  # A shorter axis is taken to hold channels.


def _table_sizes(program: Program) -> list[int | None]:
    """Returns, for each array among the arguments, the rows of the smallest table that it holds ids of."""
    graph, sizes = program.graph, dict[Any, int]()
    for use in (node.use for node in graph.nodes if isinstance(node, UseNode) and node.use.kind == "lookup"):
        nodes = ancestors(graph.nodes, [use.x])
        if not any("cumsum" in node.name for node in nodes):  # Positions are counted from a mask.
            for value in reads([use.x, *(operand for node in nodes for operand in node.inputs)]):
                sizes[value] = min(sizes.get(value, use.spec.out_channels), use.spec.out_channels)
    return [
        sizes.get(value) if array.ndim and jnp.issubdtype(array.dtype, jnp.integer) else None
        for value, array in zip(
            graph.inputs[len(program.trace.weights.values) :], program.trace.data, strict=True
        )
    ]


def _noise(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Returns noise of variance 1. Along the long axes of an image or a sound, its amplitude falls as 1/f."""
    noise = rng.standard_normal(shape, np.float32)
    axes = [axis for axis in range(1, len(shape)) if shape[axis] >= _SHORTEST_EXTENT]
    if len(shape) < 3 or not axes:
        return noise
    channels = tuple(axis for axis in range(1, len(shape)) if axis not in axes)
    noise += 3 * noise.mean(axis=channels, keepdims=True)  # Colours vary less than brightness.
    lengths = [length if axis in axes else 1 for axis, length in enumerate(shape)]
    squares = sum(np.square(cycles) for cycles in np.ix_(*(np.fft.fftfreq(n, 1 / n) for n in lengths)))
    pink = np.fft.ifftn(np.fft.fftn(noise, axes=axes) / np.sqrt(np.maximum(squares, 1)), axes=axes).real
    return pink / pink.std()


def _is_noise(example: Any) -> bool:
    is_picture = example.dtype == np.uint8 and example.ndim >= 3
    return example.size > 1 and (is_picture or jnp.issubdtype(example.dtype, jnp.floating))


def _draw(rng: np.random.Generator, example: Any, shape: tuple[int, ...], table_size: int | None) -> Any:
    dtype = jax.dtypes.canonicalize_dtype(example.dtype)
    if table_size:
        return jnp.asarray(rng.integers(0, min(table_size, jnp.iinfo(dtype).max), shape), dtype)
    if not _is_noise(example):
        if shape == example.shape and example.ndim < 2 and not isinstance(example, jax.ShapeDtypeStruct):
            return example  # It is a setting, such as a position or a key.
        return jnp.full(shape, example.ndim > 0, dtype)  # A mask hides nothing.
    if shape == example.shape and example.size > _LARGEST_DRAWN:
        return jnp.zeros(shape, dtype) if isinstance(example, jax.ShapeDtypeStruct) else jnp.asarray(example)
    if example.dtype == np.uint8:
        return jnp.asarray((120 + 60 * _noise(rng, shape)).clip(0, 255), np.uint8)
    if not has_data([example]):
        return jnp.asarray(_noise(rng, shape), dtype)
    real = np.asarray(example[:_MOST_ITEMS], np.float32)
    drawn = real.mean() + real.std() * _noise(rng, shape)
    if shape[1:] == real.shape[1:]:  # Up to half of a batch is the example's own items.
        count = min(len(real), shape[0] // 2)
        drawn[:count] = real[rng.permutation(len(real))[:count]]
    return jnp.asarray(drawn, dtype)


def made_up_batches(program: Program, skeleton: Skeleton) -> Iterator[list[Batch]]:
    """Yields lists of batches to try: in the shapes that serve best, and then nearer the example's own."""
    examples, table_sizes = program.trace.data, _table_sizes(program)
    ids = [example for example, size in zip(examples, table_sizes, strict=True) if size]
    main = max(ids or filter(_is_noise, examples), key=lambda example: example.size, default=None)
    if main is None or not main.size:
        return
    longer = (*main.shape[:-1], max(main.shape[-1], _TEXT_LENGTH)) if ids else main.shape
    wanted = _TOKENS if ids else min(_NOISE_VALUES, _MOST_ITEMS * math.prod(main.shape[main.ndim > 1 :]))

    def rebatched(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (max(1, wanted // _BATCHES // math.prod(shape[1:])), *shape[1:]) if len(shape) > 1 else shape

    # State that is larger than the input, such as a cache, is drawn once and shared by all batches.
    state = {
        position: _draw(np.random.default_rng(position), example, example.shape, size)
        for position, (example, size) in enumerate(zip(examples, table_sizes, strict=True))
        if example.size > main.size
    }
    for shape in dict.fromkeys([rebatched(longer), longer, rebatched(main.shape), main.shape]):
        rng, batches = np.random.default_rng(0), []
        for _ in range(np.clip(wanted // math.prod(shape), _BATCHES, _MOST_BATCHES)):
            arrays = [
                state[position]
                if position in state
                else _draw(rng, example, shape if example.shape == main.shape else example.shape, size)
                for position, (example, size) in enumerate(zip(examples, table_sizes, strict=True))
            ]
            batches.append(Batch("compress: a made-up batch", skeleton, arrays, arrays))
        yield batches
