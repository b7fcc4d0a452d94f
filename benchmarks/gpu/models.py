"""Whole models through `accelerate` with JAX on CUDA, beside plain JAX in the same run.

    python -m benchmarks.gpu.models [WORK ...] [--output FILE]

The two take turns, and their results are compared first. The decoder's peer does every product in bfloat16,
and ResNet's in TF32, which is XLA's default.
"""

import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from benchmarks.gpu import command, decoder
from benchmarks.turns import medians, take_turns
from mnnjax.models import ResNet

ROUNDS, CACHE, TOKENS = 5, 256, 32
MODEL = decoder.Decoder()
DECODER_ERROR, RESNET_ERROR = 0.1, 0.01  # the peers round every weight and activation


@dataclasses.dataclass
class Side:
    """`compiled` takes `args`. If it is a decoder, its second result is the next call's cache."""

    compiled: jax.stages.Compiled
    args: list
    calls: int = 1

    def run(self):
        result = self.compiled(*self.args)
        if isinstance(result, tuple):
            result, self.args[2] = result
        return result

    def seconds(self):
        start = time.perf_counter()
        for _ in range(self.calls):
            result = self.run()
        result.block_until_ready()
        return (time.perf_counter() - start) / self.calls


def _race(ours, peer, per=1):
    clocks = {"mnnjax_ms": ours.seconds, "jax_ms": peer.seconds}
    take_turns(clocks, 1)
    row = {
        name: round(seconds / per * 1e3, 3) for name, seconds in medians(take_turns(clocks, ROUNDS)).items()
    }
    return row | {"reached": round(row["jax_ms"] / row["mnnjax_ms"], 2)}


def _error(ours, peer, bound):
    got, expected = (np.asarray(side.run(), np.float64) for side in (ours, peer))
    error = float(np.linalg.norm(got - expected) / np.linalg.norm(expected))
    assert error < bound, f"the results differ by {error}"
    return round(error, 5)


@functools.cache
def _decoder_weights(scan):
    if not scan:
        return [decoder.unrolled(params) for params in _decoder_weights(True)]
    small = MODEL.quantized()
    return [small, decoder.in_bfloat16(small)]


def decoder_sides(function, batch, length, scan, calls=1, cache_length=CACHE):
    tokens = jax.random.randint(jax.random.key(0), (batch, length), 0, MODEL.vocabulary)
    sides = []
    for apply, params in zip((mj.accelerate(function), function), _decoder_weights(scan), strict=True):
        cache = MODEL.new_cache(batch, max(cache_length, length), scan)
        args = [
            params,
            tokens,
            cache,
            jnp.int32(0 if length > 1 else 128 if cache_length == CACHE else cache_length - TOKENS),
        ]
        sides.append(Side(jax.jit(apply, donate_argnums=2).lower(*args).compile(), args, calls))
    return sides


def _loop(batch, cache_length=CACHE):
    """A cache that is longer than the usual one is full by the last token."""
    sides = functools.partial(decoder_sides, batch=batch, length=1, cache_length=cache_length)
    error = _error(*sides(MODEL.step, scan=True), DECODER_ERROR)
    return _race(*sides(MODEL.generate, scan=False), per=TOKENS) | {"error": error}


def _calls(length, calls):
    sides = decoder_sides(MODEL.step, 1, length, scan=True, calls=calls)
    return {"error": _error(*sides, DECODER_ERROR)} | _race(*sides)


def _memory():
    """All that XLA holds for a step, as a multiple of the weights and the cache."""
    sizes = decoder_sides(MODEL.step, 1, 1, scan=True)[0].compiled.memory_analysis()
    extra = sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    held = sizes.argument_size_in_bytes
    return {"weights_and_cache_bytes": held, "extra_bytes": extra, "reached": round(1 + extra / held, 4)}


def _resnet50():
    rng = np.random.default_rng(0)

    def conv(size, inputs, outputs):
        kernel = rng.standard_normal((size, size, inputs, outputs), np.float32) / (size * inputs**0.5)
        return {"kernel": kernel, "bias": rng.standard_normal(outputs, np.float32) / 10}

    params, inputs = {"conv1": conv(7, 3, 64)}, 64
    for stage, count in enumerate((3, 4, 6, 3), 1):
        width, blocks = 32 << stage, params.setdefault(f"layer{stage}", [])
        for index in range(count):
            block = {"conv1": conv(1, inputs, width), "conv2": conv(3, width, width)}
            block["conv3"] = conv(1, width, 4 * width)
            blocks.append(block | ({} if index else {"downsample": conv(1, inputs, 4 * width)}))
            inputs = 4 * width
    classifier = conv(1, inputs, 1000)
    return jax.device_put(params | {"fc": classifier | {"kernel": classifier["kernel"][0, 0]}})


def resnet_sides(scheme, batch):
    apply, x = ResNet().apply, jax.random.normal(jax.random.key(0), (batch, 224, 224, 3))
    small = mj.compress(apply, _resnet50(), x, scheme=scheme)
    pairs = [(mj.accelerate(apply), small), (apply, jax.jit(mj.decompress)(small))]
    return [Side(jax.jit(f).lower(params, x).compile(), [params, x], calls=20) for f, params in pairs]


def _resnet(scheme, batch):
    sides = resnet_sides(scheme, batch)
    return {"error": _error(*sides, RESNET_ERROR)} | _race(*sides)


# name: (what it is, how it is measured, the target)
WORK = {
    "loop": ("one sequence, 32 tokens in a loop", lambda: _loop(1), 3.3),
    "calls": ("one sequence, a call for each token, scanned", lambda: _calls(1, TOKENS), 2.5),
    "batch": ("16 sequences, 32 tokens in a loop", lambda: _loop(16), 2),
    "long": ("16 sequences with full caches of 4,096", lambda: _loop(16, 4096), 1.15),
    "wide": ("64 sequences with full caches of 1,024", lambda: _loop(64, 1024), 1.05),
    "prompt": ("a prompt of 2,048 tokens", lambda: _calls(2048, 1), 0.8),
    "memory": ("device memory while decoding, at most", _memory, 1.1),
    "dense": ("ResNet-50, dense, batch 1", lambda: _resnet(mj.Dense(), 1), 1.5),
    "sparse": ("ResNet-50, 90% sparse, batch 32", lambda: _resnet(mj.Sparse(0.9), 32), 1.1),
}


def main():
    parser = command.new_parser(__doc__, "gpu_models.json")
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(WORK)}; by default all")
    options = parser.parse_args()
    device = command.cuda_device(parser)
    result = {"device": device.name, "driver": device.driver, "jax": jax.__version__, "work": {}}
    for name in options.work or WORK:
        title, measure, target = WORK[name]
        result["work"][title] = row = measure() | {"target": target}
        print(f"{title:48}{row}", flush=True)
        command.record(options.output, result)


if __name__ == "__main__":
    main()
