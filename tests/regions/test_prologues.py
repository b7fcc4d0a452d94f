"""Which steps become prologues with JAX on CUDA. Oclgrind and a real GPU check what those compute."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning

import mnnjax as mj
from mnnjax._ops import primitive
from mnnjax._ops.target import Target, use_target
from opencl_ffi import fitting
from support import decoding_steps
from support.emulated_cuda import emulate_launches, hopper

PROLOGUES = ("COMPUTE_X", "COMPUTE_GATE", "QUERY_ELEMENT", "UPDATE_KEY", "UPDATE_VALUE")
ATTENTION = "attention_warps QUERY_ELEMENT UPDATE_KEY UPDATE_VALUE"
WEIGHT = mj.pack_quant(np.random.default_rng(0).standard_normal((64, 64), np.float32))


@pytest.fixture
def launches(monkeypatch):
    """Lowers a function for CUDA, and gives each launch's kernel with its prologues. Nothing is built."""
    found = []

    def note(kernel_data, name, grid, block, operands, results, aliases):
        defined = re.findall(r"^#define (\w+)", kernel_data[0].source.partition("#line")[0], re.MULTILINE)
        found.append(" ".join([name, *(macro for macro in PROLOGUES if macro in defined)]))
        return [jnp.zeros(result.shape, result.dtype) for result in results]

    def lower(function, *arguments, platform="cuda"):
        with use_target(Target("gpu", hopper())):
            jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,))
        return found

    emulate_launches(monkeypatch.setattr, note)
    monkeypatch.setattr(fitting, "_fitted_group", lambda device, launch: launch.local_size)
    return lower


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        ("llama", [ATTENTION]),
        ("scanned", [ATTENTION]),
        ("gpt-j", [ATTENTION]),
        ("normed heads", ["generated", "generated", ATTENTION]),
        ("own places", ["attention_warps QUERY_ELEMENT"]),
    ],
)
def test_a_layer_of_a_decoder_is_five_launches(launches, name, attention):
    ways, sizes = decoding_steps.STEPS[name]
    got = launches(mj.accelerate(decoding_steps.decoder(*ways)), *decoding_steps.arguments(ways[-1], *sizes))
    products = ["staged_gemv COMPUTE_X", "staged_gemv", "staged_gemv COMPUTE_X COMPUTE_GATE", "staged_gemv"]
    assert sorted(got) == sorted(products + attention)


def test_a_step_that_is_needed_elsewhere_stays_with_xla(launches):
    def apply(weight, x):
        normed = decoding_steps.rms_norm(x, 2)
        return normed @ weight, normed

    assert launches(mj.accelerate(apply), WEIGHT, jnp.ones((1, 64))) == ["staged_gemv"]


def test_a_gate_whose_half_is_needed_elsewhere_stays_with_xla(launches):
    def apply(weights, x):
        first, second = (x @ weight for weight in weights)
        return jnp.tanh(first) * second, second

    assert launches(mj.accelerate(apply), [WEIGHT, jax.tree.map(jnp.copy, WEIGHT)], jnp.ones((1, 64))) == [
        "staged_gemv"
    ]


def test_a_cache_that_is_read_before_attention_is_updated_by_xla(launches):
    def apply(params, query, cache):
        keys, values = (decoding_steps.by_slice(cache + at, query, None, 3) for at in (0, 1))
        return jax.nn.dot_product_attention(query + keys.mean(), keys, values), values

    got = launches(mj.accelerate(apply), {}, jnp.ones((1, 1, 2, 16)), jnp.ones((1, 40, 2, 16)))
    assert got == ["attention_warps QUERY_ELEMENT UPDATE_VALUE"]


def test_a_cache_that_is_cut_from_the_array_of_its_new_entry(launches):
    def apply(params, query, both):
        new, old = jnp.split(both, [1], axis=1)
        return jax.nn.dot_product_attention(
            query, decoding_steps.by_slice(old, new * 2, None, 1), both[:, :3] + 1
        )

    got = launches(mj.accelerate(apply), {}, jnp.ones((1, 1, 2, 16)), jnp.ones((1, 4, 2, 16)))
    assert got == ["attention_warps UPDATE_KEY"]


def test_no_rows_and_arrays_on_the_cpu_launch_nothing_through_cuda(launches, monkeypatch):
    run = mj.accelerate(lambda weight, x: jnp.sin(x) @ weight)
    assert launches(run, WEIGHT, jnp.ones((0, 64))) == []
    monkeypatch.setattr(primitive, "run_kernels", lambda op, device, operands, **_: op.reference(operands))
    assert launches(run, WEIGHT, jnp.ones((1, 64)), platform="cpu") == []


def test_a_primitive_that_needs_its_devices_gets_them(launches):
    """cuDNN's attention is one."""
    doubled = custom_partitioning(lambda x: 2 * x)
    doubled.def_partition(lambda *_: None, sharding_rule="i j -> i j")
    run = mj.accelerate(lambda weight, x: doubled(jnp.sin(x) @ weight))
    assert launches(run, WEIGHT, jnp.ones((1, 64))) == ["staged_gemv COMPUTE_X"]


def test_vmap_keeps_a_prologue_and_a_gradient_has_none(launches):
    run = mj.accelerate(lambda weight, x: (jnp.sin(x) @ weight).sum())
    assert launches(jax.vmap(run, (None, 0)), WEIGHT, jnp.ones((2, 64))) == ["staged_gemv COMPUTE_X"]
    assert not any("COMPUTE_X" in launch for launch in launches(jax.grad(run, 1), WEIGHT, jnp.ones(64))[1:])
