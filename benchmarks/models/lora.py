"""A LoRA step on SmolLM2-135M: its time and its peak memory, over 4-bit weights and over float ones."""

import ctypes
import functools
import gc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from benchmarks import resident
from benchmarks.models import cache
from benchmarks.models.generation import load, random_tokens
from benchmarks.models.jax_engines import NO_YNNPACK, nbytes, profile
from benchmarks.turns import Engine, Ready

NAMES = ["4bit", "xla", "xla:no-ynnpack"]
TOKENS, RANK, ADAPTED = 128, 8, ("q_proj", "v_proj")
_GRADIENT_BOUND = 1e-3


class _Adapted(NamedTuple):
    """Stands in a layer for its weight, in `x @ weight`."""

    weight: jax.Array
    down: jax.Array
    up: jax.Array

    def __rmatmul__(self, x):
        return x @ self.weight + x @ self.down @ self.up


def _adapters(params):
    rng = np.random.default_rng(0)

    def pair(layers, inputs, outputs):
        shapes = (layers, inputs, RANK), (layers, RANK, outputs)
        return [jnp.asarray(0.02 * rng.standard_normal(shape, np.float32)) for shape in shapes]

    layers = jax.eval_shape(mj.decompress, params)["layers"]
    return {name: pair(*layers[name].shape) for name in ADAPTED}


def _step(model, transform=lambda loss: loss, **compiler_options):
    """The adapters' gradient. An optimizer's update of so few weights takes no time beside it."""

    def loss(params, adapters, tokens):
        adapted = {name: _Adapted(params["layers"][name], *pair) for name, pair in adapters.items()}
        logits = model.apply(params | {"layers": params["layers"] | adapted}, tokens[:, :-1])
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], axis=-1).mean()

    return jax.jit(jax.grad(transform(loss), argnums=1), compiler_options=compiler_options)


def _flat(gradient):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradient)])


def _peak_bytes(run):
    """The whole process's resident memory during `run`, after freeing what loading and compiling left."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    resident.reset_peak()
    run()
    return resident.peak()


def _prepare(engine, with_profile):
    model, params = load(scan=True, quantized=engine == "4bit")
    options = NO_YNNPACK if "no-ynnpack" in engine else {}
    step = _step(model, mj.accelerate) if engine == "4bit" else _step(model, **options)
    arguments = params, _adapters(params), random_tokens(TOKENS + 1)

    def run():
        return jax.block_until_ready(step(*arguments))

    ready = Ready({"step": run}, _flat(run()), {"version": jax.__version__, "bytes": nbytes(params)})
    ready.facts["peak_bytes"] = _peak_bytes(run)
    if with_profile:
        ready.facts["profile"] = {"step": profile(step.lower(*arguments).compile(), run, 1)}
    return ready


def engines(chosen, with_profile):
    @functools.cache
    def expected(quantized):
        model, params = load(scan=True, quantized=quantized)
        inputs = _adapters(params), random_tokens(TOKENS + 1)
        name = f"lora-{cache.digest(*jax.tree.leaves((params, inputs)))}"
        return cache.array(name, lambda: _flat(_step(model)(mj.decompress(params), *inputs)))

    return {
        name: Engine(
            functools.partial(_prepare, name, with_profile), expected(name == "4bit"), _GRADIENT_BOUND
        )
        for name in chosen
    }
