"""Times one row of 4-bit weights with each table of levels on the CPU, beside evenly spaced codes."""

import functools

import jax
import numpy as np

import mnnjax as mj
from benchmarks import turns
from benchmarks.layers.report import markdown_table

LEVELS = (None, "iq4", "fp4", "nf4")
# The inputs, the outputs, and how many such layers a call runs, each with weights of its own.
CHAINS = {"in the cache": (1024, 1024, 8), "from memory": (4096, 4096, 12)}
_BOUND = 2e-5  # of the largest output


def _run_all(resources, x):
    """Each layer waits for the one before, as in a decoder."""
    for resource in resources:
        y = mj.linear(x, resource, backend="opencl")
        x = x + 0 * y[:, :1]
    return y


def runner(inputs, outputs, layers, levels):
    """Gives a checked function that runs the layers once."""
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((inputs, outputs), np.float32)
    x = rng.standard_normal((1, inputs), np.float32)
    resource = mj.pack_quant(weight, bits=4, block_size=64, symmetric=True, levels=levels, method="minmax")
    resources = [jax.tree.map(jax.numpy.copy, resource) for _ in range(layers)]
    compiled, expected = jax.jit(_run_all).lower(resources, x).compile(), x @ np.float64(mj.unpack(resource))
    error = np.abs(compiled(resources, x) - expected).max() / np.abs(expected).max()
    if not error <= _BOUND:
        raise RuntimeError(f"levels={levels!r}: the result is off by {error:.2g}, more than {_BOUND}.")
    return lambda: compiled(resources, x).block_until_ready()


def main():
    rows = []
    for title, chain in CHAINS.items():
        runs = {levels: runner(*chain, levels) for levels in LEVELS}
        clocks = {levels: functools.partial(turns.warm_seconds, run, 0.05) for levels, run in runs.items()}
        seconds = turns.medians(turns.take_turns(clocks, rounds=9))
        ratios = [f"{seconds[levels] / seconds[None]:.2f}" for levels in LEVELS[1:]]
        rows.append([f"{chain[0]} x {chain[1]}, {title}", f"{1e6 * seconds[None] / chain[2]:.0f}", *ratios])
    titles = [
        "one row",
        "evenly spaced, microseconds",
        *(f"{levels}, times as long" for levels in LEVELS[1:]),
    ]
    print(markdown_table(titles, rows))


if __name__ == "__main__":
    main()
