"""Recurrent layers. Arguments are named and laid out as in ONNX.

With D directions, G gates and H hidden features, `x` is [T, B, I], the weights `w` are [D, G * H, I] and `r`
[D, G * H, H], and the bias is [D, 2 * G * H]: that of `w`, then that of `r`. A state is [D, B, H]. All give
the hidden state of every step, as [T, D, B, H], and then their last states.

Each weight enters one plain product, with all of its gates, so that `compress` can pack it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Activation = Callable[[Any], Any]
DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}  # True is backwards.


class Direction(NamedTuple):
    """What a cell needs of one direction. `feedback` multiplies a hidden state by `r` and adds its bias."""

    number: int
    feedback: Callable[[Any], Any]
    activations: Sequence[Activation]
    clip: float | None

    def activate(self, which: int, sums: Any) -> Any:
        return self.activations[which](sums if self.clip is None else jnp.clip(sums, -self.clip, self.clip))


# From a step's products with `w`, and the states, a cell works out the next states. The hidden one is first.
Cell = Callable[..., tuple[Any, ...]]


def _affine(weights: Any, biases: Any, number: int, x: Any) -> Any:
    y = jnp.matmul(x, weights[number].T)
    return y if biases is None else y + biases[number]


def _over_time(cell: Cell, inputs: Any, states: Any, lengths: Any, is_backwards: bool) -> tuple[Any, ...]:
    """Past the end of its sequence, an item keeps its states and gives zeros."""

    def step(old: Any, item: Any) -> tuple[Any, Any]:
        time, products = item
        new = cell(products, *old)
        if lengths is None:
            return new, new[0]
        is_live = (time < lengths)[:, None]
        return jax.tree.map(functools.partial(jnp.where, is_live), new, old), jnp.where(is_live, new[0], 0)

    if len(inputs) == 1:  # as in a stream, where a loop would only keep the products from being fused
        states, hidden = step(states, (0, inputs[0]))
        return hidden[None], *states
    times = np.arange(len(inputs), dtype=np.int32)
    states, hidden = jax.lax.scan(step, states, (times, inputs), reverse=is_backwards)
    return hidden, *states


def _layer(
    cell: Cell,
    operands: Sequence[Any],
    states: Sequence[Any],
    *,
    activations: Sequence[Activation],
    clip: float | None = None,
    direction: str = "forward",
    layout: int = 0,
) -> list[Any]:
    """`activations` lists those of one direction after those of the other. A `layout` of 1 puts B first."""
    x, w, r, bias, lengths = operands
    if layout:
        x, *states = (value if value is None else value.swapaxes(0, 1) for value in (x, *states))
    orders, (_, batch, _) = DIRECTIONS[direction], x.shape
    if not len(w) == len(r) == len(orders):
        raise ValueError(f"it runs {direction}, but has weights for {len(w)} directions")
    zeros = jnp.zeros((len(orders), batch, r.shape[2]), x.dtype)
    states = [zeros if state is None else jnp.asarray(state) for state in states]
    w_bias, r_bias = (None, None) if bias is None else jnp.split(bias, 2, axis=1)
    count, results = len(activations) // len(orders), []
    for number, is_backwards in enumerate(orders):
        feedback = functools.partial(_affine, r, r_bias, number)
        own = Direction(number, feedback, activations[number * count :][:count], clip)
        products, first = _affine(w, w_bias, number, x), tuple(state[number] for state in states)
        results.append(_over_time(functools.partial(cell, own), products, first, lengths, is_backwards))
    hidden, *last = (jnp.stack(parts, -3) for parts in zip(*results, strict=True))
    if lengths is not None:  # as in ONNX Runtime, an empty sequence ends with zeros
        last = [jnp.where(lengths[:, None] > 0, state, 0) for state in last]
    return [jnp.moveaxis(value, -2, 0) for value in (hidden, *last)] if layout else [hidden, *last]


def rnn(x: Any, w: Any, r: Any, bias: Any = None, lengths: Any = None, h: Any = None, **options: Any) -> Any:
    """It has one activation for each direction, usually tanh."""

    def cell(own: Direction, products: Any, h: Any) -> tuple[Any]:
        return (own.activate(0, products + own.feedback(h)),)

    return _layer(cell, (x, w, r, bias, lengths), [h], **options)


def gru(
    x: Any,
    w: Any,
    r: Any,
    bias: Any = None,
    lengths: Any = None,
    h: Any = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> Any:
    """The gates are update, reset and candidate. The activations are usually sigmoid and tanh."""

    def cell(own: Direction, products: Any, h: Any) -> tuple[Any]:
        fresh, past = (jnp.split(sums, 3, axis=1) for sums in (products, own.feedback(h)))
        update, reset = (own.activate(0, fresh[gate] + past[gate]) for gate in (0, 1))
        if linear_before_reset:
            recalled = reset * past[2]
        else:
            recalled = jnp.split(own.feedback(reset * h), 3, axis=1)[2]
        return ((1 - update) * own.activate(1, fresh[2] + recalled) + update * h,)

    return _layer(cell, (x, w, r, bias, lengths), [h], **options)


def lstm(
    x: Any,
    w: Any,
    r: Any,
    bias: Any = None,
    lengths: Any = None,
    h: Any = None,
    c: Any = None,
    peepholes: Any = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> Any:
    """The gates are input, output, forget and candidate. The activations are usually sigmoid, tanh, tanh."""

    def cell(own: Direction, products: Any, h: Any, c: Any) -> tuple[Any, Any]:
        sums = jnp.split(products + own.feedback(h), 4, axis=1)

        def gate(which: int, c: Any) -> Any:
            if peepholes is None:
                return own.activate(0, sums[which])
            return own.activate(0, sums[which] + peepholes[own.number].reshape(3, -1)[which] * c)

        admitted = gate(0, c)
        c = (1 - admitted if input_forget else gate(2, c)) * c + admitted * own.activate(1, sums[3])
        return gate(1, c) * own.activations[2](c), c

    return _layer(cell, (x, w, r, bias, lengths), [h, c], **options)
