"""The GPU kernels beside PyTorch, cuBLAS and cuDNN, against their targets.

    JAX_PLATFORMS=cpu python -m benchmarks.gpu [--output FILE]

It needs an NVIDIA GPU, its OpenCL driver, and PyTorch for CUDA. Every result is checked against float64.
"""

import functools
import statistics

import jax
import jax.numpy as jnp
import torch

import opencl_ffi
from benchmarks.gpu import clocks, command, work
from benchmarks.shapes import RESNET50
from benchmarks.turns import medians, take_turns
from mnnjax._ops import primitive
from mnnjax._ops.planning import select

ROUNDS = 3
PEER_ERROR = 0.02  # they round their operands to bfloat16


def _call(layer):
    """The op, the device and the operands."""
    found = []
    with primitive.observe(lambda *call: found.append(call)), jax.disable_jit():
        layer.op(layer.x, layer.resource, backend="opencl")
    return found[0]


def _check(layer, got, algorithm):
    error = layer.error(got)
    assert error <= (1e-4 if algorithm == "winograd" else 2e-5), (
        f"{layer.name}: {algorithm} is off by {error}"
    )
    return error


def measure(layer):
    op = functools.partial(layer.op, backend="opencl")
    run = functools.partial(jax.jit(op), jnp.asarray(layer.x), layer.resource)
    chosen, _ = select(*_call(layer)[:2])
    error = _check(layer, run(), chosen.algorithm)
    for name, ways in layer.peers.items():
        assert all(layer.error(way()) < PEER_ERROR for way in ways), f"{layer.name}: {name} is wrong"
    peers = {
        name: lambda ways=ways: min(map(clocks.cuda_seconds, ways)) for name, ways in layer.peers.items()
    }
    seconds = medians(take_turns({"mnnjax": lambda: clocks.opencl_seconds(run)} | peers, ROUNDS))
    before = opencl_ffi.stats().uploaded_bytes
    run().block_until_ready()
    uploaded = opencl_ffi.stats().uploaded_bytes - before
    return {
        "plan": chosen.name,
        "device_us": {name: round(median * 1e6, 2) for name, median in seconds.items()},
        "host_us": round(statistics.median(clocks.host_seconds(run) for _ in range(ROUNDS)) * 1e6, 1),
        "input_bytes": layer.x.nbytes,
        "uploaded_bytes": uploaded,
        "weight_bytes": layer.resource.nbytes,
        "error": error,
    }


def targets(layers, bandwidth):
    """{target: (what was reached, what is wanted)}. Larger is better, except for the last two."""

    def linear(rows, outputs, dtype):
        return layers[f"int4 {rows} x {work.INPUTS}>{outputs} {dtype}"]

    def speed(peer, *key):
        return linear(*key)["device_us"][peer] / linear(*key)["device_us"]["mnnjax"]

    def mean(variant, engine="mnnjax"):
        names = [
            f"{variant} {shape}" if f"{variant} {shape}" in layers else f"dense {shape}" for shape in RESNET50
        ]
        return statistics.geometric_mean(layers[name]["device_us"][engine] for name in names)

    head, middle = linear(1, 128256, "float32"), linear(1, 14336, "float32")
    streamed = head["weight_bytes"] / head["device_us"]["mnnjax"] * 1e6
    return {
        "1 row, 128256: share of read bandwidth": (streamed / bandwidth, 0.9),
        **{
            f"1 row, {n}: times int4pack": (speed("int4pack", 1, n, "float32"), 1.1)
            for n in (4096, 14336, 128256)
        },
        **{
            f"16 rows, {n}: times cuBLAS bf16": (speed("cublas_bf16", 16, n, "float16"), 2)
            for n in (14336, 128256)
        },
        "512 rows, float16: times cuBLAS bf16": (speed("cublas_bf16", 512, 14336, "float16"), 0.5),
        "512 rows, float32: times cuBLAS float32": (speed("cublas_f32", 512, 14336, "float32"), 0.5),
        "dense: times cuDNN": (mean("dense", "cudnn") / mean("dense"), 0.7),
        "dense with winograd=True: times cuDNN": (mean("dense", "cudnn") / mean("winograd"), 0.7),
        "sparse: times our dense": (mean("dense") / mean("sparse"), 2.5),
        "sparse: times our dense with winograd=True": (mean("winograd") / mean("sparse"), None),
        "1 row, 14336: host to host, µs": (middle["host_us"], 120),
        "1 row, 14336: uploaded bytes": (middle["uploaded_bytes"], middle["input_bytes"]),
    }


def main():
    parser = command.new_parser(__doc__, "gpu.json")
    options = parser.parse_args()
    device = opencl_ffi.current_device()
    if jax.default_backend() != "cpu" or "NVIDIA" not in device.platform:
        parser.error(f"this needs JAX_PLATFORMS=cpu and an NVIDIA OpenCL device, but the device is {device}")
    bandwidth = clocks.read_bandwidth()
    layers = {layer.name: measure(layer) for layer in work.layers(RESNET50)}
    reached = targets(layers, bandwidth)
    result = {
        "device": device.name,
        "driver": device.driver,
        "versions": {
            "jax": jax.__version__,
            "torch": torch.__version__,
            "cudnn": torch.backends.cudnn.version(),
        },
        "read_gb_per_s": round(bandwidth / 1e9),
        "floor_us": {name: round(seconds * 1e6, 2) for name, seconds in clocks.floors().items()},
        "targets": {
            name: {"reached": round(got, 3), "target": wanted} for name, (got, wanted) in reached.items()
        },
        "layers": layers,
    }
    command.record(options.output, result)
    for name, (got, wanted) in reached.items():
        print(f"{name:46}{got:10.2f}   target {wanted}")


if __name__ == "__main__":
    main()
