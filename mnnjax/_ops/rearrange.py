"""Functions on resources of any type: unpack, stack, split and pin."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._ops.resource import Resource, ResourceT, check_resource, is_resource
from mnnjax._weight_spec import whole_number
from opencl_ffi import pinned


def check_single(op: str, resource: Resource) -> None:
    check_resource(op, resource)
    if resource.stack_shape:
        raise ValueError(
            f"{op}: {resource} is a stack, but one resource is needed. Take it apart with unstack, "
            "or map over it with jax.vmap or jax.lax.scan."
        )


def check_layer(op: str, resource: Resource, layer: Any) -> jax.Array | None:
    """Checks a resource and an op's `layer` option, which it returns as the op's operand."""
    if layer is None:
        check_single(op, resource)
        return None
    check_resource(op, resource)
    if len(resource.stack_shape) != 1:
        raise ValueError(f"{op}: layer= picks from a stack with one leading axis, but got {resource}.")
    if jnp.ndim(layer) or not jnp.issubdtype(jnp.result_type(layer), jnp.integer):
        raise ValueError(f"{op}: layer={layer!r} must be one integer. To use several, map with jax.vmap.")
    count = resource.stack_shape[0]
    if not isinstance(layer, jax.core.Tracer) and not -count <= layer < count:
        raise ValueError(f"{op}: layer={layer} is outside {resource}. Pass 0 to {count - 1}.")
    return jnp.asarray(layer, jnp.int32)


def unpack(resource: Resource, *, layout: str | None = None) -> jax.Array:
    """Returns the float32 weight that a resource stands for.

    Args:
        resource: Any resource. A stack gives a weight with the same leading axes.
        layout: The order of the result's axes. The default is the one it was packed with.
    """
    check_resource("unpack", resource)
    if resource.stack_shape:
        return jax.vmap(lambda single: unpack(single, layout=layout))(resource)
    return _unpack(resource, resource.layout if layout is None else layout)


@jax.jit(static_argnums=1)
def _unpack(resource: Resource, layout: str) -> jax.Array:
    return resource.spec.with_layout(layout).from_matrix(resource._matrix())


def canonical(resource: Resource) -> dict[str, np.ndarray]:
    """Returns a resource's arrays in an order that no device or kernel affects.

    O is the output channels, I the input channels of a group, and T the taps in H, W order.

    Returns:
        For every resource that has one, `bias` float32[O]. With a fixed grid for its input, `byte_grids`
        float32[4] has that grid's step and zero point, and then those for its result. Then, by type:

        - Dense and Strassen: `weight` [O, T, I], in its `storage_dtype`.
        - Quantized: signed `codes` int8[O, T, I], `scale` and `offset` [O, blocks], and `coefficient`
          float32[O]. A weight is `(code * scale + offset) * coefficient`; the coefficient is a
          power of two, and 1 with float32 scales.
        - Sparse: `values` float32[blocks, block_oc], `nnz_map` int32[bands] with the number of blocks
          in each band of `block_oc` channels, and `data_offset_map` int32[blocks] with each block's
          position `t * I + i`. The last band of each group is padded with zeros. With `bits`, `values`
          is int8, and a weight is its code times its channel's entry in `scale` float32[O].
    """
    check_single("canonical", resource)
    arrays = resource._all_arrays() | ({"byte_grids": resource.byte_grids} if resource._has_grid else {})
    return {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def _stack_leaves(*leaves: jax.Array) -> jax.Array:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return jnp.stack(leaves)
    stacked = pinned.allocate((len(leaves), *leaves[0].shape), leaves[0].dtype)
    np.stack(leaves, out=stacked)
    return pinned.freeze(stacked)


def stack(resources: Sequence[ResourceT]) -> ResourceT:
    """Gives every leaf a leading axis, for `scan` and `vmap`. Sparse resources are padded to one size."""
    resources = list(resources)
    if not resources:
        raise ValueError("stack: got no resources. Pass at least one.")

    def check_alike(describe: Any) -> None:
        for index, other in enumerate(resources):
            check_resource("stack", other)
            if describe(other) != describe(resources[0]):
                raise ValueError(
                    f"stack: resource {index} is {other}, but resource 0 is {resources[0]}. Pack all from "
                    "one shape and dtype with the same options, and with a bias for all or for none."
                )

    check_alike(jax.tree.structure)
    resources = list(type(resources[0])._align(resources))
    check_alike(lambda resource: [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(resource)])
    return jax.tree.map(_stack_leaves, *resources)


def unstack(resource: ResourceT) -> list[ResourceT]:
    """The inverse of `stack`. Inside `shard_map`, `unstack(shards)[0]` is the device's own shard."""
    check_resource("unstack", resource)
    if not resource.stack_shape:
        raise ValueError(f"unstack: {resource} is not a stack. Pass the result of stack or split.")

    def take(leaf: jax.Array, index: int) -> jax.Array:
        return (
            leaf[index] if isinstance(leaf, jax.core.Tracer) else pinned.pinned_copy(np.asarray(leaf)[index])
        )

    count = resource.stack_shape[0]
    return [jax.tree.map(lambda leaf, i=index: take(leaf, i), resource) for index in range(count)]


def split(resource: ResourceT, n: int) -> ResourceT:
    """Cuts the output channels into `n` equal shards and stacks them, for `shard_map`.

    With groups, each shard takes whole groups, and so its own share of the input channels.
    """
    check_single("split", resource)
    spec, n = resource.spec, whole_number("split", "n", n)
    axis = spec.layout.index("O")
    count, what = (spec.groups, "groups") if spec.groups > 1 else (spec.shape[axis], "output channels")
    if count % n or spec.shape[axis] % n:
        raise ValueError(f"split: n={n} must divide the {count} {what} of {resource}. Choose another n.")
    shape = (*spec.shape[:axis], spec.shape[axis] // n, *spec.shape[axis + 1 :])
    shard = dataclasses.replace(spec, shape=shape, groups=max(1, spec.groups // n))
    shards = (resource._shard(shard, index * shard.out_channels) for index in range(n))
    return stack([part._with_rounding(resource.input_rounding, resource.byte_grids) for part in shards])


def pin(tree: Any) -> Any:
    """Copies the resources in `tree` into memory that cannot change, so that a GPU can keep them.

    Packed, loaded and compressed resources are pinned already. One that was computed, say by an
    optimizer step, is uploaded on every call until it is pinned. Other leaves are left as they are.
    """
    copies: dict[int, jax.Array] = {}  # by identity, so that shared arrays stay shared

    def pin_leaf(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.core.Tracer):
            raise ValueError("pin: the tree is traced, but its values are needed. Call pin outside jit.")
        if id(leaf) not in copies:
            already = isinstance(leaf, jax.Array) and pinned.allocation_at(np.asarray(leaf).ctypes.data)
            copies[id(leaf)] = leaf if already else pinned.pinned_copy(leaf)
        return copies[id(leaf)]

    return jax.tree.map(
        lambda node: jax.tree.map(pin_leaf, node) if is_resource(node) else node, tree, is_leaf=is_resource
    )
