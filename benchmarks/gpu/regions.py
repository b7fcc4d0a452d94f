"""Whole models as regions, from host to host, with JAX on the CPU and a GPU behind OpenCL.

    JAX_PLATFORMS=cpu python -m benchmarks.gpu.regions [WORK ...] [--output FILE]

Each result is compared with that of the CPU's kernels. The first call's time includes tracing and building,
so give the driver an empty cache. For NVIDIA's, set CUDA_CACHE_DISABLE=1.
"""

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
import opencl_ffi
from benchmarks.gpu import command, decoder
from benchmarks.models import flax_models
from benchmarks.turns import median_seconds
from opencl_ffi import host_device

SECONDS, CACHE, TOKENS = 1, 256, 32
EXACT, IN_BFLOAT16 = 1e-4, 0.1


def _seconds(run, duration=0):
    return median_seconds(lambda: jax.block_until_ready(run()), duration)


def _error(got, apply, *arguments, bound):
    with opencl_ffi.use_device(host_device()):
        expected = jax.jit(mj.accelerate(apply))(*arguments)
    got, expected = (np.asarray(each, np.float64) for each in (got, expected))
    error = float(np.linalg.norm(got - expected) / np.linalg.norm(expected))
    assert error < bound, f"the results differ by {error}"
    return error


def _timed(apply, *arguments, per=1):
    ours = jax.jit(mj.accelerate(apply))
    row = {"first_call_s": round(_seconds(lambda: ours(*arguments)), 1)}
    before = opencl_ffi.stats()
    jax.block_until_ready(ours(*arguments))
    after = opencl_ffi.stats()
    row |= {
        "launches": after.launches - before.launches,
        "uploaded_bytes": after.uploaded_bytes - before.uploaded_bytes,
        "ms": round(_seconds(lambda: ours(*arguments), SECONDS) / per * 1e3, 3),
    }
    return row | {"regions": mj.summary(apply, *arguments).regions}, ours


def _network(name, batch):
    apply, x = flax_models.NETWORKS[name][0].apply, jnp.asarray(flax_models.example(name, batch))
    small = jax.device_put(mj.compress(apply, flax_models.random_variables(name), x, scheme=mj.Dense()))
    row, ours = _timed(apply, small, x)
    return row | {"error": _error(ours(small, x), apply, small, x, bound=EXACT)}


def _decoder(model=decoder.Decoder()):  # noqa: B008
    small, token = mj.pin(model.quantized()), jnp.ones((1, 1), jnp.int32)

    def logits(params, token):
        return model.step(params, token, model.new_cache(1, CACHE, scan=True), 128)[0]

    def generate(params, token):
        return model.generate(params, token, model.new_cache(1, CACHE, scan=True), 128, TOKENS)[0]

    error = _error(jax.jit(mj.accelerate(logits))(small, token), logits, small, token, bound=IN_BFLOAT16)
    return _timed(generate, small, token, per=TOKENS)[0] | {"error": error}


# name: (what it is, how it is measured, the target in ms)
WORK = {
    "resnet": ("ResNet-50, dense, batch 1", lambda: _network("resnet50", 1), 2),
    "batch": ("ResNet-50, dense, batch 32", lambda: _network("resnet50", 32), 14),
    "bert": ("BERT-base, 128 tokens", lambda: _network("bert_base", 1), 3),
    "mobilenet": ("MobileNetV2, dense, batch 1", lambda: _network("mobilenet_v2", 1), None),
    "decoder": ("an 8B decoder at 4 bits, a token of 32 in a loop", _decoder, 5),
}


def main():
    parser = command.new_parser(__doc__, "gpu_regions.json")
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(WORK)}; by default all")
    options, device = parser.parse_args(), opencl_ffi.current_device()
    if not device.is_gpu or jax.default_backend() != "cpu":
        parser.error(f"this needs JAX on the CPU and a GPU as the device, but the device is {device}")
    result = {"device": device.name, "driver": device.driver, "jax": jax.__version__, "work": {}}
    for name in options.work or WORK:
        title, measure, target = WORK[name]
        result["work"][title] = row = measure() | {"target_ms": target}
        print(f"{title:52}{row}", flush=True)
        command.record(options.output, result)


if __name__ == "__main__":
    main()
