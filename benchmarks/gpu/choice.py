"""Whether "auto" takes the better back end with JAX on CUDA, on each layer of the GPU benchmark.

    python -m benchmarks.gpu.choice [--output FILE]

Times are the device's, with a cold cache. The target is 1.1 times the better back end's at most.
"""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
import opencl_ffi
from benchmarks.gpu import command, decoder
from benchmarks.shapes import RESNET50
from opencl_ffi import cuda_clock

INPUTS, BATCH, TARGET = 4096, 32, 1.1
LINEAR = [(1, 4096, "float32"), (1, 14336, "float32"), (1, 128256, "float32")]
LINEAR += [(16, 14336, "float16"), (16, 128256, "float16"), (512, 14336, "float16"), (512, 14336, "float32")]


def _normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def linear(rows, outputs, dtype):
    resource = decoder.random_resource(0, (INPUTS, outputs), "IO")
    return (
        f"int4 {rows} x {INPUTS}>{outputs} {dtype}",
        mj.linear,
        jnp.asarray(_normal(rows, INPUTS), dtype),
        resource,
    )


def convolution(shape, variant, batch=BATCH):
    weight = _normal(shape.kernel, shape.kernel, shape.inputs, shape.outputs)
    if variant == "sparse":
        resource = mj.pack_sparse(mj.prune(weight, 0.9, block_oc=4), block_oc=4)
    else:
        resource = mj.pack_dense(weight, winograd=variant == "winograd")
    op = functools.partial(mj.conv, stride=shape.stride, padding=shape.kernel // 2)
    return (
        f"{variant} {shape}",
        op,
        jnp.asarray(_normal(batch, shape.image, shape.image, shape.inputs)),
        resource,
    )


def layers():
    yield from (functools.partial(linear, *each) for each in LINEAR)
    for shape in RESNET50:
        has_winograd = shape.kernel == 3 and shape.stride == 1
        for variant in ("dense", *(["winograd"] if has_winograd else []), "sparse"):
            yield functools.partial(convolution, shape, variant)


def prepare(layer):
    """The layer's name, the back end that "auto" takes, and a checked run of each back end."""
    name, op, x, resource = layer()
    runs = {
        backend: functools.partial(jax.jit(functools.partial(op, backend=backend)), x, resource)
        for backend in ("opencl", "reference")
    }
    got, expected = (run() for run in runs.values())
    bound = (1e-4 + jnp.finfo(x.dtype).eps) * np.abs(expected).max()
    assert np.abs(np.asarray(got, np.float32) - expected).max() <= bound, f"{name}: the back ends disagree"
    return name, mj.explain(op, x, resource).backend, runs


def measure(prepared):
    clock, rows = cuda_clock.cold_clock(opencl_ffi.current_device(), 1 << 28, repeats=5), {}
    for name, chosen, runs in prepared:
        us = {backend: round(clock(run) * 1e6, 1) for backend, run in runs.items()}
        rows[name] = us | {"auto": chosen, "times_the_better": round(us[chosen] / min(us.values()), 2)}
        print(f"{name:36}{rows[name]}", flush=True)
    worst = max(row["times_the_better"] for row in rows.values())
    return {"reached": worst, "target": TARGET, "device_us": rows}


def main():
    parser = command.new_parser(__doc__, "gpu_choice.json")
    options = parser.parse_args()
    device = command.cuda_device(parser)
    with concurrent.futures.ThreadPoolExecutor() as pool:  # most of the time goes into compiling
        prepared = list(pool.map(prepare, layers()))
    result = {"device": device.name, "jax": jax.__version__} | measure(prepared)
    command.record(options.output, result)


if __name__ == "__main__":
    main()
