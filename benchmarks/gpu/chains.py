"""Chains of MLPs through `accelerate` with JAX on CUDA, over the plain model in the same type.

    python -m benchmarks.gpu.chains [--model NAME ...] [--dtype NAME ...] [--rows N ...] [--output FILE]

Every layer has random weights of its own, so neither a cache nor XLA can share work between layers. The
shapes are those of published models. Plans are ranked by figures from other shapes, but the point at which
the policy unpacks was set with these in view. Results are compared first.
"""

import argparse
import dataclasses
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
import opencl_ffi
from benchmarks.gpu.decoder import random_resource
from benchmarks.gpu.models import Side
from benchmarks.turns import medians, take_turns

MODELS = {"Llama-3.2-1B": (2048, 8192), "Llama-3-8B": (4096, 14336), "Qwen2.5-7B": (3584, 18944)}
ROWS = (1, 8, 24, 64, 160, 320, 600, 2048)
# The speeds that are wanted at one row, up to 8, up to 64, and any.
TARGETS = {
    "4 bits": (2, 1.8, 1, 0.7),
    "8 bits": (1.3, 1.2, 1, 0.7),
    "3 bits": (2, 1.2, 0.5, 0.5),
    "90% sparse": (1.3, 0.35, 0.35, 0.35),
}
ERRORS = {"bfloat16": 0.03, "float32": 0.005}  # Both sides round, in every layer.
ROUNDS, CALLS = 3, 16  # Enough calls in a turn hide the time that the first takes to start.


def apply(params, x):
    for up, down in params:
        x = x + jax.nn.gelu(x @ up) @ down
    return x


@functools.cache
def _sparse_pattern(shape):
    kept = np.random.default_rng(0).random((shape[0], shape[1] // 4), np.float32) < 0.1
    return mj.pack_sparse(np.float32(kept).repeat(4, axis=1), block_oc=4)


def random_weight(form, seed, shape, dtype):
    if form != "90% sparse":
        return random_resource(seed, shape, "IO", bits=int(form[0]), dtype=dtype)
    pattern = jax.tree.map(jnp.array, _sparse_pattern(shape))
    values = jax.random.normal(jax.random.key(seed, impl="rbg"), pattern.values.shape) * 3 / shape[0] ** 0.5
    return dataclasses.replace(pattern, spec=dataclasses.replace(pattern.spec, dtype=dtype), values=values)


def compiled_sides(model, dtype, row_counts, layers):
    """For each row count, the plain model and each compressed one, compiled and checked."""
    (width, hidden), sides = MODELS[model], {rows: {} for rows in row_counts}
    inputs = {rows: jax.random.normal(jax.random.key(0), (rows, width), dtype) for rows in row_counts}
    run_plain, decompress = jax.jit(apply), jax.jit(mj.decompress)
    for form in TARGETS:
        shapes = list(enumerate([(width, hidden), (hidden, width)]))
        small = [
            [random_weight(form, 2 * n + at, shape, dtype) for at, shape in shapes] for n in range(layers)
        ]
        plain = [decompress(layer) for layer in small]
        for rows, x in inputs.items():
            sides[rows][form] = side = Side(
                jax.jit(mj.accelerate(apply)).lower(small, x).compile(), [small, x], CALLS
            )
            got, expected = np.float64(side.run()), np.float64(run_plain(plain, x))
            error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
            assert error < ERRORS[dtype], f"{model}, {form}, {rows} rows: the results differ by {error}"
        if form == "4 bits":
            for rows, x in inputs.items():
                sides[rows]["plain"] = Side(run_plain.lower(plain, x).compile(), [plain, x], CALLS)
    return sides


def measure(sides, rows):
    clocks = {name: side.seconds for name, side in sides.items()}
    take_turns(clocks, 1)
    seconds, column = medians(take_turns(clocks, ROUNDS)), sum(rows > most for most in (1, 8, 64))
    return {"plain_ms": round(seconds["plain"] * 1e3, 3)} | {
        form: {"reached": round(seconds["plain"] / seconds[form], 2), "target": wanted[column]}
        for form, wanted in TARGETS.items()
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtype", nargs="+", choices=ERRORS, default=list(ERRORS))
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "results/gpu_chains.json")
    options, device = parser.parse_args(), opencl_ffi.current_device()
    if not device.runs_in_xla:
        parser.error(f"this needs JAX on CUDA and its GPU as the device, but the device is {device}")
    result = {"device": device.name, "jax": jax.__version__, "layers": options.layers, "work": {}}
    for model in options.model:
        for dtype in options.dtype:
            for rows, sides in compiled_sides(model, dtype, options.rows, options.layers).items():
                title = f"{model}, {dtype}, {rows} rows"
                result["work"][title] = row = measure(sides, rows)
                print(f"{title:36}", *(f"{form}: {row[form]['reached']:<5}" for form in TARGETS), flush=True)
    options.output.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
