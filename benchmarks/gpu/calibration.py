"""Times the calibration of one decoder layer of Llama-3-8B's shape at 4 bits, as `mnnjax compress` does it.

    python -m benchmarks.gpu.calibration [--output FILE]

It needs JAX on a GPU with 40 GB. The first layer also compiles, so the target is for the one after it.
"""

import contextlib
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from benchmarks.gpu import command
from mnnjax._compress.calibration import sequence
from mnnjax._compress.calibration.accumulator import MomentAccumulator
from mnnjax._compress.calibration.streams import Streams
from mnnjax._compress.compress import compress_part
from mnnjax._compress.packer import Packer
from mnnjax._compress.solvers.device import exact_jit
from mnnjax._compress.solvers.gptq import ErrorFeedback
from mnnjax.models import Llama
from mnnjax.models.decoder.layerwise import Parts

TARGET_SECONDS = 30

_STAGES = (  # Each ends when this function returns.
    (MomentAccumulator, "finish", "running and summing"),
    (sequence, "corrected", "correcting a weight"),
    (ErrorFeedback, "__init__", "factoring a moment"),
    (Packer, "pack_layer", "rounding and packing"),
)


def _random_layer(random, width, kv_width, hidden):
    shapes = {"q": (width, width), "k": (width, kv_width), "v": (width, kv_width), "o": (width, width)}
    shapes |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    layer = {
        f"{name}_proj": random.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
        for name, shape in shapes.items()
    }
    return layer | dict.fromkeys(("input_layernorm", "post_attention_layernorm"), np.ones(width, np.float32))


@contextlib.contextmanager
def _printing_stages():
    """Prints each stage as it ends, so that a run that is cut short still tells where the time went."""
    start = last = time.perf_counter()
    compilations = []

    def note_compilation(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            compilations.append(seconds)

    def printing(function, stage):
        def run(*args, **kwargs):
            nonlocal last
            result = jax.block_until_ready(function(*args, **kwargs))
            before, last = last, time.perf_counter()
            compiling = f"{len(compilations)} compilations in {sum(compilations):.1f} s"
            print(f"{last - start:6.1f} s: {stage} took {last - before:.2f} s, with {compiling}", flush=True)
            compilations.clear()
            return result

        return run

    with contextlib.ExitStack() as undo:
        jax.monitoring.register_event_duration_secs_listener(note_compilation)
        undo.callback(jax.monitoring.unregister_event_duration_listener, note_compilation)
        for owner, name, stage in _STAGES:
            undo.enter_context(mock.patch.object(owner, name, printing(getattr(owner, name), stage)))
        yield


def measure(width=4096, kv_width=1024, hidden=14336, head=128, windows=128, length=512):
    """Returns each of two layers' seconds, and the second's error on another window over min/max's."""
    heads = {"heads": width // head, "kv_heads": kv_width // head, "head_size": head}
    block = Parts(Llama(layers=2, vocabulary=1, context=length, **heads)).block
    random, streams, found = np.random.default_rng(0), Streams([], []), {}
    # The inputs are correlated, as real ones are, and have drifted already, so every step has work to do.
    mixing = jnp.asarray(random.standard_normal((width // 4, width), np.float32)) / (width // 4) ** 0.5
    mix = exact_jit(jnp.matmul)
    unseen, *seen = (
        mix(x, mixing) for x in random.standard_normal((1 + windows, 1, length, width // 4), "f")
    )
    streams.outputs = [(x, 1.02 * x) for x in seen]
    for index, name in enumerate(("first layer", "next layer")):
        layer, place = _random_layer(random, width, kv_width, hidden), jnp.asarray(index)
        streams.exact, streams.lossy = ([(pair[side], place) for pair in streams.outputs] for side in (0, 1))
        start = time.perf_counter()
        with _printing_stages():
            small = compress_part(block, layer, streams, mj.Quant(4))
        jax.block_until_ready((small, streams.outputs))
        found[name] = {"seconds": round(time.perf_counter() - start, 1)}
        print(f"The {name} took {found[name]['seconds']} s.", flush=True)

    example = jax.ShapeDtypeStruct(unseen.shape, unseen.dtype)
    plain = mj.compress(block, layer, example, index, scheme=mj.Quant(4, method="minmax"), progress=False)
    run, unpacked = exact_jit(block), jax.jit(mj.decompress)
    exact, fitted, rounded = (
        run(params, unseen, place) for params in (layer, unpacked(small), unpacked(plain))
    )
    ratio = float(jnp.square(fitted - exact).sum() / jnp.square(rounded - exact).sum())
    assert ratio < 1, f"calibration left {ratio:.2f} times the error of min/max"
    found["next layer"]["error_over_minmax"] = round(ratio, 3)
    return found


def main():
    parser = command.new_parser(__doc__, "gpu_calibration.json")
    options = parser.parse_args()
    if jax.default_backend() == "cpu":
        parser.error("this needs JAX on a GPU, but JAX runs on the CPU")
    result = {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "target_seconds": TARGET_SECONDS,
    }
    command.record(options.output, result | measure())


if __name__ == "__main__":
    main()
