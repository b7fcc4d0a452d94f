"""What a call costs besides arithmetic: overhead, memory, start-up, and the lack of tuning.

Each function here is run in a new process.
"""

import dataclasses
import functools
import time

import jax
import numpy as np

import mnnjax as mj
import opencl_ffi
from benchmarks import resident
from benchmarks.layers.engines import mnnjax_op, pack
from benchmarks.layers.work import WORK, Work
from benchmarks.shapes import ConvShape
from benchmarks.turns import warm_seconds

_CHAIN = 200


def _seconds_per_link(step, x, resource):
    chain = jax.jit(lambda x, resource: functools.reduce(lambda h, _: step(h, resource), range(_CHAIN), x))
    return warm_seconds(lambda: chain(x, resource).block_until_ready(), 0.5) / _CHAIN


def _bare_launch(handle):
    import pyopencl as cl

    queue = cl.CommandQueue(cl.Context([handle]))
    kernel = cl.Kernel(cl.Program(queue.context, "kernel void nothing() {}").build(), "nothing")
    return warm_seconds(lambda: (cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,)), queue.finish()), 0.5)


def overhead():
    """Seconds for the smallest op in a chain inside jit, and for a one-row lookup in three tables."""
    identity, x = mj.pack_dense(np.eye(1, dtype=np.float32)), jax.numpy.ones((1, 1))
    result = {"smallest_op": _seconds_per_link(functools.partial(mj.linear, backend="opencl"), x, identity)}

    def next_id(ids, table):
        return mj.shared_gather(ids, table, backend="opencl")[:, 0].astype(np.int32)

    tables = [
        mj.pack_quant(np.ones((rows, 64), np.float32), layout="OI") for rows in (256, 200_000, 1_600_000)
    ]
    result["by_weight_bytes"] = {
        table.nbytes: _seconds_per_link(next_id, jax.numpy.zeros(1, int), table) for table in tables
    }
    device = opencl_ffi.current_device()
    return result | {
        "bare_launch": _bare_launch(device.handle),
        "bare_inline_launch": _bare_launch(device.inline_handle),
    }


def _peak_growth(run):
    """The result of `run`, and how far resident memory rose meanwhile."""
    resident.reset_peak()
    before = resident.now()
    result = jax.block_until_ready(run())
    return result, resident.peak() - before


MEMORY_WORK = [
    dataclasses.replace(work, batch=work.batch * factor)
    for work in (
        Work("memory", ConvShape(1, 4096, 4096), 256, "quant"),
        Work("memory", ConvShape(56, 128, 128, 3), 8, "quant"),
        Work("memory", ConvShape(56, 128, 128, 3), 8, "sparse", 0.9),
    )
    for factor in (1, 10)
]


def call_memory(work):
    """Bytes that the first call needs beyond its operands and result, with the kernel already on disk."""
    weight = np.random.default_rng(0).standard_normal(work.shape.weight, np.float32)
    resource = (
        mj.pack_quant(weight) if work.variant == "quant" else mj.pack_sparse(mj.prune(weight, work.sparsity))
    )
    x = jax.block_until_ready(jax.numpy.array(work.input()))
    compiled = jax.jit(mnnjax_op(work, backend="opencl")).lower(x, resource).compile()
    y, growth = _peak_growth(lambda: compiled(x, resource))
    return max(0, growth - y.nbytes)


def packing():
    table = np.random.default_rng(0).standard_normal((128256, 4096), np.float32)
    mj.pack_quant(table[:16], layout="OI")
    start = time.perf_counter()
    resource, growth = _peak_growth(lambda: mj.pack_quant(table, layout="OI"))
    return {"seconds": time.perf_counter() - start, "extra_bytes": max(0, growth - resource.nbytes)}


def start_up():
    """Seconds to load the driver, and to trace, build and first run every distinct layer of ResNet-50."""
    layers = [(mnnjax_op(work), work.input(), pack(work)) for work in WORK if work.group == "dense-1"]
    start = time.perf_counter()
    for op, x, resource in layers:
        jax.jit(op)(x, resource).block_until_ready()
    stats = opencl_ffi.stats()
    return {
        "seconds": time.perf_counter() - start,
        "builds": stats.builds,
        "launches": stats.launches / len(layers),
    }


def untuned_over_tuned():
    groups = (
        "dense-1",
        "sparse-90",
        "scattered-90",
        "depthwise",
        "int4-1",
        "int4-8",
        "int4-256",
        "gather",
        "strassen",
    )
    ratios = {}
    for work in (work for work in WORK if work.group in groups):
        (outcome,) = mj.tune(mnnjax_op(work, backend="opencl"), work.input(), pack(work))
        ratios[f"{work.group}: {work.name}"] = outcome.default_seconds / outcome.seconds
    return ratios
