"""Runs a batch-sharded and a column-sharded model in two processes, each given `ADDRESS NUMBER`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
import opencl_ffi


def apply(params, x):
    return jax.nn.relu(x @ params["w"] + params["b"])


def check_on_two_devices():
    mesh = jax.sharding.Mesh(jax.devices(), ("devices",))
    assert mesh.size == 2
    launches = opencl_ffi.stats().launches
    whole, rows, columns = jax.P(), jax.P("devices"), jax.P(None, "devices")

    def place(tree, spec):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__),
            tree,
        )

    def assert_local_part(got, want):
        for shard in got.addressable_shards:
            np.testing.assert_allclose(
                shard.data, np.asarray(want)[shard.index], atol=2e-5 * np.abs(want).max()
            )

    random = np.random.default_rng(0)
    x, w, b = (random.standard_normal(shape, np.float32) for shape in ((4, 64), (64, 64), (64,)))
    small = mj.compress(apply, {"w": w, "b": b}, x, scheme=mj.Quant(4, method="minmax"))
    dense, fast = mj.decompress(small), mj.accelerate(apply, backend="opencl")

    by_batch = jax.shard_map(fast, mesh=mesh, in_specs=(whole, rows), out_specs=rows)
    assert_local_part(jax.jit(by_batch)(place(small, whole), place(x, rows)), apply(dense, x))

    @jax.shard_map(mesh=mesh, in_specs=(rows, whole), out_specs=columns)
    def by_column(shards, x):
        return fast({"w": mj.unstack(shards["w"])[0], "b": shards["b"]}, x)

    shards = place({"w": mj.split(small["w"], 2), "b": b}, rows)
    assert_local_part(jax.jit(by_column)(shards, place(x, whole)), apply(dense, x))

    def gradient(function):
        return jax.jit(jax.grad(lambda params, x: jnp.square(function(params, x)).sum(), 1))

    assert_local_part(gradient(by_column)(shards, place(x, whole)), gradient(apply)(dense, x))
    assert opencl_ffi.stats().launches >= launches + 2


if __name__ == "__main__":
    address, process = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        address, 2, int(process), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    check_on_two_devices()
