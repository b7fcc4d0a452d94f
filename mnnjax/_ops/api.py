"""The public ops. Each checks its arguments, describes the call as a `Problem`, and dispatches it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._ops.dense.resource import DenseResource
from mnnjax._ops.dispatch import dispatch
from mnnjax._ops.geometry import Geometry, make_clamp, make_geometry
from mnnjax._ops.problem import FLOAT_TYPES, Problem
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.rearrange import check_single
from mnnjax._ops.resource import Resource, check_resource
from mnnjax._ops.sparse.resource import SparseResource
from mnnjax._ops.strassen.resource import StrassenResource

_FORMATS = {2: ("NHWC", "NCHW"), 1: ("NWC", "NCW")}  # channels last, then first, by spatial rank


def _dtype_name(dtype: Any) -> str:
    try:
        return jnp.dtype(dtype).name
    except TypeError:
        return repr(dtype)


def _float_input(op: str, x: Any) -> jax.Array:
    x = jnp.asarray(x)
    if x.dtype.name not in FLOAT_TYPES:
        raise ValueError(f"{op}: x is {x.dtype}, but must be float32, float16 or bfloat16. Cast it first.")
    return x


def _check_stack(op: str, resource: Resource, layer: Any) -> None:
    if layer is None:
        check_single(op, resource)
        return
    check_resource(op, resource)
    if len(resource.stack_shape) != 1:
        raise ValueError(f"{op}: layer= picks from a stack with one leading axis, but got {resource}.")
    if jnp.ndim(layer) or not jnp.issubdtype(jnp.result_type(layer), jnp.integer):
        raise ValueError(f"{op}: layer={layer!r} must be one integer. To use several, map with jax.vmap.")
    count = resource.stack_shape[0]
    if not isinstance(layer, jax.core.Tracer) and not -count <= layer < count:
        raise ValueError(f"{op}: layer={layer} is outside {resource}. Pass 0 to {count - 1}.")


def check_compute_dtype(op: str, compute_dtype: Any) -> str | None:
    compute = None if compute_dtype is None else _dtype_name(compute_dtype)
    if compute not in (None, "float32", "float16", "int8"):
        raise ValueError(f"{op}: compute_dtype={compute} must be None, jnp.float16 or jnp.int8.")
    return compute


def _convolution(
    op: str,
    geometry: Geometry,
    resources: Sequence[Resource],
    x: jax.Array,
    activation: Any,
    compute_dtype: Any,
) -> Problem:
    compute = check_compute_dtype(op, compute_dtype)
    if compute == "int8" and not isinstance(resources[0], QuantResource):
        raise ValueError(
            f"{op}: compute_dtype=int8 needs a QuantResource, but got {resources[0]}. Use pack_quant, or "
            "leave compute_dtype out."
        )
    compute = None if compute in ("float32", x.dtype.name) else compute
    return Problem.of(
        geometry, resources, x.dtype.name, clamp=make_clamp(op, activation), compute_dtype=compute
    )


def _channels_first(op: str, x: jax.Array, resource: Resource, data_format: str | None) -> bool:
    """Checks the rank and the channels of an image against the resource."""
    rank = len(resource.spec.kernel) or x.ndim - 2
    if rank not in _FORMATS or x.ndim != rank + 2:
        wanted = " or ".join(
            f'"{_FORMATS[each][0]}"' for each in _FORMATS if each == rank or rank not in _FORMATS
        )
        raise ValueError(
            f"{op}: x has shape {x.shape}, but {resource} takes an input laid out as {wanted}. Add a "
            "missing batch axis with x[None], or use linear for a matrix."
        )
    last, first = _FORMATS[rank]
    if data_format not in (None, last, first):
        raise ValueError(
            f'{op}: data_format={data_format!r} must be "{last}" or "{first}" for x of shape {x.shape}.'
        )
    is_first, wanted_channels = data_format == first, resource.spec.in_channels
    channels, other = (x.shape[1], x.shape[-1]) if is_first else (x.shape[-1], x.shape[1])
    if channels != wanted_channels:
        way_out = "Check the layout and groups that the weight was packed with."
        if other == wanted_channels:
            position, other_format = ("last", last) if is_first else ("first", first)
            way_out = f'For channels-{position} input, pass data_format="{other_format}".'
        raise ValueError(
            f'{op}: x of shape {x.shape} has {channels} channels as "{data_format or last}", but the '
            f"resource takes {wanted_channels}. {way_out}"
        )
    return is_first


_CONV_DOC = """Computes `activation(convolution(x, unpack(resource)) + bias)`, accumulating in float32.

    Args:
        x: Images in float32, float16 or bfloat16, with one or two spatial axes.
        resource: {resource}
        stride: An int, or one for each spatial axis.
        padding: "SAME", "VALID", an int, or one entry a spatial axis, each an int or `(low, high)`.
        dilation: The kernel's dilation: an int, or one for each spatial axis.
        activation: None, "relu", "relu6" or `(low, high)`.
        data_format: "NHWC" (the default) or "NCHW"; in 1-D, "NWC" or "NCW".
        backend: "reference", "opencl", or "auto" to choose between them.
        algorithm: "auto", or the kernel family to force. One that does not apply raises.
        compute_dtype: `jnp.float16` or `jnp.int8` rounds `x` to that type first.
        layer: For a stack, the index of the resource to use. It may be traced, and copies no weight.

    Returns:
        Images in the format and dtype of `x`.
    """


def _conv_op(op: str, kind: type[Resource], accepts: str) -> Callable[..., jax.Array]:
    def conv(
        x: Any,
        resource: Resource,
        *,
        stride: int | Sequence[int] = 1,
        padding: str | int | Sequence[int | tuple[int, int]] = "SAME",
        dilation: int | Sequence[int] = 1,
        activation: str | tuple[float, float] | None = None,
        data_format: str | None = None,
        backend: str = "auto",
        algorithm: str = "auto",
        compute_dtype: Any = None,
        layer: Any = None,
    ) -> jax.Array:
        _check_stack(op, resource, layer)
        if not isinstance(resource, kind):
            raise TypeError(f"{op}: expected a {kind.__name__}, but got {resource}. conv takes any resource.")
        x = _float_input(op, x)
        channels_first = _channels_first(op, x, resource, data_format)
        x = jnp.moveaxis(x, 1, -1) if channels_first else x
        image = x.shape[1:-1]
        kernel = resource.spec.kernel or (1,) * len(image)
        geometry = make_geometry(op, len(x), image, kernel, stride, padding, dilation)
        problem = _convolution(op, geometry, [resource], x, activation, compute_dtype)
        shape = (len(x), *geometry.output[-len(image) :], resource.spec.out_channels)
        y = dispatch(op, problem, x, [resource], layer, shape, backend, algorithm)
        return jnp.moveaxis(y, -1, 1) if channels_first else y

    conv.__name__ = conv.__qualname__ = op
    conv.__doc__ = _CONV_DOC.format(resource=accepts)
    return conv


conv = _conv_op("conv", Resource, "Any resource; its type picks the variant.")
dense_conv = _conv_op("dense_conv", DenseResource, "A weight from `pack_dense`.")
strassen_conv = _conv_op("strassen_conv", StrassenResource, "A weight from `pack_strassen`.")
sparse_conv = _conv_op("sparse_conv", SparseResource, "A weight from `pack_sparse`.")
quant_conv = _conv_op("quant_conv", QuantResource, "A weight from `pack_quant`.")


def linear(
    x: Any,
    resource: Resource,
    *,
    activation: str | tuple[float, float] | None = None,
    backend: str = "auto",
    algorithm: str = "auto",
    compute_dtype: Any = None,
    layer: Any = None,
) -> jax.Array:
    """Computes `activation(x @ unpack(resource, layout="IO") + bias)`, accumulating in float32.

    Args:
        x: Activations `[..., I]` in float32, float16 or bfloat16.
        resource: A matrix or a 1x1 kernel, from any packer.
        activation: None, "relu", "relu6" or `(low, high)`.
        backend: "reference", "opencl", or "auto" to choose between them.
        algorithm: "auto", or the kernel family to force. One that does not apply raises.
        compute_dtype: `jnp.float16` or `jnp.int8` rounds `x` to that type first.
        layer: For a stack, the index of the resource to use. It may be traced, and copies no weight.

    Returns:
        `[..., O]`, in the dtype of `x`.

    Example:
        >>> from mnnjax import pack_quant
        >>> linear(jnp.ones((2, 64)), pack_quant(jnp.ones((64, 8)), block_size=32)).shape
        (2, 8)
    """
    options = {"backend": backend, "algorithm": algorithm, "compute_dtype": compute_dtype, "layer": layer}
    return merged_linear(x, [resource], activation=activation, **options)


def merged_linear(
    x: Any,
    resources: Sequence[Resource],
    *,
    activation: Any = None,
    backend: str = "auto",
    algorithm: str = "auto",
    compute_dtype: Any = None,
    layer: Any = None,
) -> jax.Array:
    """`linear` on each resource, concatenated: in one launch where a kernel can take them together."""
    for resource in resources:
        _check_stack("linear", resource, layer)
    x = _float_input("linear", x)
    for resource in resources:
        spec = resource.spec
        if spec.taps != 1:
            raise ValueError(f"linear: {resource} has a kernel of {spec.kernel}, not a matrix. Use conv.")
        if x.shape[-1:] != (spec.in_channels,):
            raise ValueError(
                f"linear: x has shape {x.shape}, but {resource} takes {spec.in_channels} features in the "
                'last axis. A weight of shape [outputs, inputs] is packed with layout="OI".'
            )
    problem = _convolution(
        "linear", Geometry(math.prod(x.shape[:-1])), resources, x, activation, compute_dtype
    )
    shape = (*x.shape[:-1], problem.result_shape[-1])
    return dispatch("linear", problem, x, resources, layer, shape, backend, algorithm)


def _int32_ids(ids: Any, count: int) -> jax.Array:
    """Narrows ids so that those outside the table stay outside it."""
    ids = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"shared_gather: ids are {ids.dtype}, but must be integers. Cast them to int32.")
    limits = np.iinfo(ids.dtype)
    if limits.max > np.iinfo(np.int32).max:
        ids = ids.clip(max(limits.min, -count - 1), count)
    return jnp.asarray(ids, jnp.int32)


def shared_gather(
    ids: Any, resource: QuantResource, *, dtype: Any = jnp.float32, backend: str = "auto", layer: Any = None
) -> jax.Array:
    """Looks up rows of a quantized table: `jnp.take(unpack(resource, layout="OI"), ids, axis=0)`.

    It reads the very resource that `linear` uses as an output head, and applies no bias. As in
    `jnp.take`, negative ids count from the end and ids outside the table give rows of NaN.

    Args:
        ids: Integers of any shape.
        resource: A `[vocabulary, features]` table from `pack_quant(table, layout="OI")`.
        dtype: The result's type: float32, float16 or bfloat16.
        backend: "reference", "opencl", or "auto" to choose between them.
        layer: For a stack, the index of the resource to use.

    Returns:
        `[*ids.shape, features]`.

    Example:
        >>> from mnnjax import pack_quant
        >>> shared_gather(jnp.array([[0, 9]]), pack_quant(jnp.ones((10, 64)), layout="OI")).shape
        (1, 2, 64)
    """
    op = "shared_gather"
    _check_stack(op, resource, layer)
    if not isinstance(resource, QuantResource):
        raise TypeError(
            f'{op}: expected a QuantResource, but got {resource}. Use pack_quant(table, layout="OI").'
        )
    if not resource.spec.is_pointwise:
        raise ValueError(f"{op}: {resource} is not a table. It needs a 1x1 weight without groups.")
    if _dtype_name(dtype) not in FLOAT_TYPES:
        raise ValueError(f"{op}: dtype={_dtype_name(dtype)} must be float32, float16 or bfloat16.")
    ids = _int32_ids(ids, resource.spec.out_channels)
    problem = Problem.of(Geometry(ids.size), [resource], _dtype_name(dtype), is_gather=True)
    return dispatch(
        op, problem, ids, [resource], layer, (*ids.shape, resource.spec.in_channels), backend, "auto"
    )
