"""Measures how long a layer takes on this device in a given form, and how long a whole model takes."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._accelerate.accelerate import accelerate
from mnnjax._compress.batches import Arguments, StaticJit
from mnnjax._compress.packer import Packer
from mnnjax._compress.schemes import LayerData
from mnnjax._graph.uses import Use
from mnnjax._ops.convolution.api import conv, linear
from mnnjax._params.skeleton import Skeleton
from opencl_ffi.tuning import best_times


def model_seconds(
    apply: Callable[..., Any], models: list[Any], example: Arguments, kwargs: Mapping[str, Any]
) -> list[float]:
    """Times the accelerated function on each of these parameters, in turns. Zeros stand in for a shape."""
    example = jax.tree.map(
        lambda leaf: jnp.zeros_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf, example
    )
    accelerated = accelerate(apply)
    # A result may hold more than arrays, which jit cannot return.
    run = StaticJit(lambda *args, **kwargs: Skeleton.split(accelerated(*args, **kwargs))[1], kwargs)
    times = best_times({str(at): run.bind(small, *example) for at, small in enumerate(models)})
    return [times[str(at)] for at in range(len(models))]


class LayerTimer:
    """Times each distinct layer once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, np.ndarray] = {}

    def _measure(self, use: Use, forms: list[Packer]) -> np.ndarray:
        x = jnp.ones(use.x_shape, use.dtype)
        window = {name: use.options[name] for name in ("stride", "padding", "dilation") if use.is_conv}
        op = jax.jit(functools.partial(conv if use.is_conv else linear, **window))
        first = LayerData(np.asarray(forms[0].weight)[(0,) * len(forms[0].stack_shape)], forms[0].spec)
        resources = [form.scheme._without_data()._pack(first) for form in forms]
        times = best_times(
            {str(at): functools.partial(op, x, form) for at, form in enumerate(resources)}, 0.05
        )
        return np.array([times[str(at)] for at in range(len(forms))])

    def seconds(self, uses: list[Use], forms: list[Packer]) -> np.ndarray:
        """Returns the time of all layers of a weight in each form. A lookup's is too short to count."""
        products = [use for use in uses if use.kind != "lookup" and use.fits(forms[0].spec)]
        if not products:
            return np.zeros(len(forms))
        use = max(products, key=lambda use: math.prod(use.x_shape))
        key = use.spec, use.x_shape, use.dtype, *use.options.items(), *(form.scheme for form in forms)
        if key not in self._known:
            self._known[key] = self._measure(use, forms)
        return self._known[key] * max(len(products), math.prod(forms[0].stack_shape))
