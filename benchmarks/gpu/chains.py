"""Chains of MLPs through `accelerate` with JAX on CUDA, over the plain model in the same type.

    python -m benchmarks.gpu.chains [--model NAME ...] [--dtype NAME ...] [--rows N ...] [--output FILE]

Every layer has random weights of its own, so neither a cache nor XLA can share work between layers. The
shapes are those of published models, and the library's estimates were fitted on others. Results are
compared first.
"""

import concurrent.futures
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from benchmarks.gpu import command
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
# These forms are timed at fewer row counts. A table of levels may take 1.25 times as long as 4 bits.
FEWER_ROWS = {**dict.fromkeys(("2 bits", "5 bits", "6 bits"), (1, 8, 64, 320)), "nf4": (1,), "iq4": (1,)}
ERRORS = {"bfloat16": 0.03, "float32": 0.005}  # Both sides round, in every layer.
ROUNDS, TURN_SECONDS = 5, 0.03  # A long enough turn hides the time that its first call takes to start.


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
        options = {"bits": int(form[0])} if form.endswith("bits") else {"levels": form}
        return random_resource(seed, shape, "IO", dtype=dtype, **options)
    pattern = jax.tree.map(jnp.array, _sparse_pattern(shape))
    values = jax.random.normal(jax.random.key(seed, impl="rbg"), pattern.values.shape) * 3 / shape[0] ** 0.5
    return dataclasses.replace(pattern, spec=dataclasses.replace(pattern.spec, dtype=dtype), values=values)


def compiled_sides(sizes, dtype, row_counts, layers, forms):
    """For each row count, the plain model and each compressed one, and the errors of the latter."""
    inputs = {rows: jax.random.normal(jax.random.key(0), (rows, sizes[0]), dtype) for rows in row_counts}
    shapes, decompress = list(enumerate([sizes, sizes[::-1]])), jax.jit(mj.decompress)
    weights = {
        form: [[random_weight(form, 2 * n + at, shape, dtype) for at, shape in shapes] for n in range(layers)]
        for form in forms
    }
    weights = {"plain": [decompress(layer) for layer in weights[forms[0]]], **weights}
    compiling = {}
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for form, params in weights.items():
            run = jax.jit(apply if form == "plain" else mj.accelerate(apply))
            for rows in (rows for rows in inputs if rows in FEWER_ROWS.get(form, inputs)):
                compiling[form, rows] = pool.submit(run.lower(params, inputs[rows]).compile)
    sides = {rows: {} for rows in inputs}
    for (form, rows), compiled in compiling.items():
        sides[rows][form] = Side(compiled.result(), [weights[form], inputs[rows]])
    errors = {rows: {} for rows in inputs}
    for form in reversed(forms):  # The plain model holds one form's weights at a time, and keeps the first's.
        weights["plain"].clear()
        weights["plain"] += map(decompress, weights[form])
        for rows in (rows for rows in inputs if form in sides[rows]):
            got, expected = (np.float64(sides[rows][name].run()) for name in (form, "plain"))
            errors[rows][form] = error = float(np.linalg.norm(got - expected) / np.linalg.norm(expected))
            assert error < ERRORS[dtype], f"{sizes}, {form}, {rows} rows: the results differ by {error}"
    return sides, errors


def measure(sides, errors, rows):
    clocks = {name: side.seconds for name, side in sides.items()}
    for _ in range(2):  # A single call takes far longer than each of many, so its count would be too low.
        for name, seconds in medians(take_turns(clocks, 1)).items():
            sides[name].calls = 1 + int(TURN_SECONDS / seconds)
    seconds, column = medians(take_turns(clocks, ROUNDS)), sum(rows > most for most in (1, 8, 64))
    plain = seconds.pop("plain")
    found = {
        form: {"reached": round(plain / seconds[form], 2), "error": round(errors[form], 5)}
        for form in sides
        if form != "plain"
    }
    for form in found.keys() & TARGETS:
        found[form]["target"] = TARGETS[form][column]
    return {"plain_ms": round(plain * 1e3, 3)} | found


def main():
    parser = command.new_parser(__doc__, "gpu_chains.json")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtype", nargs="+", choices=ERRORS, default=list(ERRORS))
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--layers", type=int, default=24)
    options, device = parser.parse_args(), command.cuda_device(parser)
    result = {"device": device.name, "jax": jax.__version__, "layers": options.layers, "work": {}}
    for model in options.model:
        for dtype in options.dtype:
            sides, errors = compiled_sides(
                MODELS[model], dtype, options.rows, options.layers, [*TARGETS, *FEWER_ROWS]
            )
            for rows in options.rows:
                title = f"{model}, {dtype}, {rows} rows"
                result["work"][title] = row = measure(sides.pop(rows), errors[rows], rows)
                print(
                    f"{title:36}",
                    *(f"{form}: {row[form]['reached']:<5}" for form in list(row)[1:]),
                    flush=True,
                )
            command.record(options.output, result)


if __name__ == "__main__":
    main()
