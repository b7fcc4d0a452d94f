"""Times the calibration of one decoder layer of Llama-3-8B's shape at 4 bits, as `mnnjax compress` does it.

    python -m benchmarks.gpu.calibration [--output FILE]

It needs JAX on a GPU with 40 GB. The first layer also compiles, so the target is for the one after it.
"""

import argparse
import json
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from mnnjax._compress.calibration.streams import Streams
from mnnjax._compress.compress import compress_part
from mnnjax.models import Llama
from mnnjax.models.decoder.layerwise import Parts

TARGET_SECONDS = 30


def _random_layer(random, width, kv_width, hidden):
    shapes = {"q": (width, width), "k": (width, kv_width), "v": (width, kv_width), "o": (width, width)}
    shapes |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    layer = {
        f"{name}_proj": random.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
        for name, shape in shapes.items()
    }
    return layer | dict.fromkeys(("input_layernorm", "post_attention_layernorm"), np.ones(width, np.float32))


def measure(width=4096, kv_width=1024, hidden=14336, head=128, windows=128, length=512):
    """Returns each of two layers' seconds, and its error on another window over that of min/max."""
    heads = {"heads": width // head, "kv_heads": kv_width // head, "head_size": head}
    block = Parts(Llama(layers=2, vocabulary=1, context=length, **heads)).block
    random, streams, found = np.random.default_rng(0), Streams([], []), {}
    # The inputs are correlated, as real ones are, and have drifted already, so every step has work to do.
    mixing = jnp.asarray(random.standard_normal((width // 4, width), np.float32)) / (width // 4) ** 0.5
    unseen, *seen = (
        random.standard_normal((1, length, width // 4), "f") @ mixing for _ in range(1 + windows)
    )
    streams.outputs = [(x, 1.02 * x) for x in seen]
    for index, name in enumerate(("first layer", "next layer")):
        layer, place = _random_layer(random, width, kv_width, hidden), jnp.asarray(index)
        streams.exact, streams.lossy = ([(pair[side], place) for pair in streams.outputs] for side in (0, 1))
        start = time.perf_counter()
        small = compress_part(block, layer, streams, mj.Quant(4))
        jax.block_until_ready((small, streams.outputs))
        seconds = time.perf_counter() - start

        example = jax.ShapeDtypeStruct(unseen.shape, unseen.dtype)
        plain = mj.compress(block, layer, example, index, scheme=mj.Quant(4, method="minmax"), progress=False)
        exact, fitted, rounded = (
            jax.jit(block)(params, unseen, place) for params in (layer, *map(mj.decompress, (small, plain)))
        )
        ratio = float(jnp.square(fitted - exact).sum() / jnp.square(rounded - exact).sum())
        assert ratio < 1, f"{name}: calibration left {ratio:.2f} times the error of min/max"
        found[name] = {"seconds": round(seconds, 1), "error_over_minmax": round(ratio, 3)}
    return found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parents[1] / "results/gpu_calibration.json"
    )
    options = parser.parse_args()
    if jax.default_backend() == "cpu":
        parser.error("this needs JAX on a GPU, but JAX runs on the CPU")
    result = {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "target_seconds": TARGET_SECONDS,
    }
    options.output.write_text(text := json.dumps(result | measure(), indent=1) + "\n", encoding="utf-8")
    print(text, end="")


if __name__ == "__main__":
    main()
