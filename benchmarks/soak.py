"""Makes 100,000 calls over 1,000 short-lived resources, and fails if host or device memory grows.

It runs in place and through the upload path, which the default device imitates if it is a CPU.
"""

import dataclasses
import functools
import gc
import json
import pathlib
import sys

import jax
import numpy as np

import mnnjax as mj
import opencl_ffi
from benchmarks import resident
from opencl_ffi.memory import memory_of

RESULTS = pathlib.Path(__file__).parent / "results/soak.json"
RESOURCES, CALLS_EACH, WARM_UP = 1000, 100, 100
ALLOWED_GROWTH = 4 << 20  # the allocator's own drift; leaking each resource would add over 100 MB


def soak():
    rng = np.random.default_rng(0)
    x = jax.device_put(rng.standard_normal((2, 256), np.float32))
    packers = [mj.pack_dense, mj.pack_quant, lambda weight: mj.pack_sparse(mj.prune(weight, 0.5), block_oc=4)]
    eager = functools.partial(mj.linear, backend="opencl")
    memory = memory_of(opencl_ffi.current_device())
    jitted, samples = jax.jit(eager), []
    for index in range(WARM_UP + RESOURCES + 1):
        if index in (WARM_UP, WARM_UP + RESOURCES):
            gc.collect()
            samples.append((resident.now(), memory.resident_bytes(), opencl_ffi.stats().launches))
        resource = packers[index % 3](rng.standard_normal((256, 256), np.float32))
        for call in range(CALLS_EACH):
            y = (jitted if call % 10 else eager)(x, resource).block_until_ready()
        np.testing.assert_allclose(y, np.asarray(x) @ np.asarray(mj.unpack(resource)), atol=1e-3)
        del resource
    growth = np.subtract(samples[1], samples[0]).tolist()
    return dict(zip(("host_growth_bytes", "device_growth_bytes", "launches"), growth, strict=True))


if __name__ == "__main__":
    results = {"default device": soak()}
    with opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), shares_memory=False)):
        results["upload path"] = soak()
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    print(RESULTS.read_text())
    sys.exit(
        any(
            each["host_growth_bytes"] > ALLOWED_GROWTH or each["device_growth_bytes"] > 0
            for each in results.values()
        )
    )
