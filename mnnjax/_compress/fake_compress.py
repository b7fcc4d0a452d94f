"""Lets a whole model train with the weights that `compress` will give it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from mnnjax._compress.calibration.without_data import scheme_without_data
from mnnjax._compress.packer import choose_scheme, describe_layer
from mnnjax._compress.schemes import Layer, Quant, Scheme, check_scheme
from mnnjax._graph.program import check_function, float_program
from mnnjax._graph.usage import usage_of
from mnnjax._params.weights import Weights


@jax.custom_jvp
def _straight_through(weight: jax.Array, replacement: jax.Array) -> jax.Array:
    return replacement


_straight_through.defjvp(lambda primals, tangents: (_straight_through(*primals), tangents[0]))


def fake_compress(
    apply: Callable[..., Any],
    params: Any,
    *example_args: Any,
    scheme: Scheme | Callable[[Layer], Scheme | None] = Quant(8),  # noqa: B008
    sparsity: float | jax.Array | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Returns `decompress(compress(apply, params, ...))`, with the gradient of the identity.

    Call it on the parameters inside the loss, train, and then `compress` with the same scheme, no data, and
    only the shapes of the example arguments. It finds each weight's layout as `compress` does, so training
    and packing round the same blocks. Pruned weights get gradients too, and may grow back. It works under
    `jit` and `grad`.

    Args:
        apply, params, example_args, kwargs: As for `compress`. The function is traced, and not run.
        scheme: As for `compress`, with a method that a training step can repeat: `Quant(8)`,
            `Quant(bits, method="minmax")` or `"squant"`, `Sparse(sparsity)` by magnitude, or `Dense`.
        sparsity: Takes the place of that of every `Sparse`. It may be traced, as a schedule's is.

    Example:
        >>> import numpy as np
        >>> from mnnjax import Sparse
        >>> params, x = {"w": jnp.arange(1.0, 1025).reshape(32, 32)}, jnp.ones(32)
        >>> pruned = fake_compress(lambda p, x: x @ p["w"], params, x, scheme=Sparse(0.9), sparsity=0.25)
        >>> np.mean(pruned["w"] == 0).item()
        0.25
    """
    op = "fake_compress"
    check_function(op, apply)
    check_scheme(op, scheme, example_args)
    weights = Weights.of(op, params)
    weights.check_uncompressed(op)
    usages = usage_of(float_program(apply, weights, example_args, kwargs).graph)
    values, is_sparsity_used = list(weights.values), False
    for at, path in enumerate(weights.paths):
        if path not in usages or not usages[path].uses:
            continue
        if (chosen := choose_scheme(scheme, describe_layer(path, usages[path]))) is None:
            continue
        weight, spec = jnp.asarray(values[at]), usages[path].main.spec
        chosen = scheme_without_data(chosen, spec, weights)
        layers = jax.lax.stop_gradient(weight).reshape(-1, *spec.shape)
        faked = jax.vmap(functools.partial(chosen._fake, spec=spec, sparsity=sparsity))(layers)
        values[at] = _straight_through(weight, faked.reshape(weight.shape))
        is_sparsity_used |= chosen._prunes
    if sparsity is not None and not is_sparsity_used:
        raise ValueError(f"{op}: got sparsity=, but the scheme prunes no layer. Pass scheme=Sparse(...).")
    return weights.fill(values)
