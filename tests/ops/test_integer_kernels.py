"""The CPU's kernels for int8 inputs: exact sums in each form, and on instructions that this CPU may lack."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax._ops import kernel_source
from mnnjax._ops.convolution.call import RunOptions, fused_linear
from support.cases import Case, assert_within_bound, oracle, weight_with_zeros
from support.devices import cpu_device
from support.emulated_vnni import EMULATED_VNNI
from support.guard_pages import guard_pages

INT8 = {"backend": "opencl", "compute_dtype": jnp.int8}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
rng = np.random.default_rng(0)

PREFIXES = {"own": "", "vnni": EMULATED_VNNI, "portable": "#undef PORTABLE\n#define PORTABLE 1\n"}


@pytest.fixture(autouse=True)
def on_cpu(kernels_ran):
    with opencl_ffi.use_device(cpu_device()):
        yield


@pytest.fixture(params=["own", slow("vnni"), slow("portable")])
def instructions(request, monkeypatch):
    source, prefix = kernel_source._source, PREFIXES[request.param]
    monkeypatch.setattr(
        kernel_source, "_source", lambda name: prefix * ("integer_sums" in name) + source(name)
    )


def run(op, x, resource, **options):
    return np.asarray(jax.jit(lambda *args: op(*args, **INT8, **options))(x, resource))


@pytest.mark.parametrize("bits", [4, 8])
def test_extreme_codes_and_inputs_give_exact_sums(instructions, bits):
    """With steps and scales of 1, every sum is an integer that float32 holds."""
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    weight = np.stack([np.full(200, low), np.full(200, high), *rng.choice([low, high], (17, 200))], axis=1)
    weight[0::64], weight[1::64] = low, high
    resource = mj.pack_quant(np.float32(weight), bits=bits)
    np.testing.assert_array_equal(mj.unpack(resource), weight)
    signed = np.stack([np.full(200, 127), np.full(200, -127), *rng.choice([-127, 127], (21, 200))])
    for x in (signed, np.maximum(signed, 0), signed[:1], signed[1:6]):
        np.testing.assert_array_equal(run(mj.linear, np.float32(x), resource), x @ weight)


@pytest.mark.parametrize("bits", [slow(4), 8])
@pytest.mark.parametrize(
    ("x", "weight", "pack", "call"),
    [
        ((2, 9, 10, 72), (3, 3, 72, 21), {}, {"activation": "relu"}),
        ((1, 11, 7, 48), (2, 3, 24, 38), {"groups": 2, "block_size": 10}, {"stride": 2, "padding": (-1, 2)}),
        ((1, 3, 9, 603), (1, 1, 603, 17), {"block_size": None, "symmetric": True}, {"padding": 1}),
    ],
    ids=["3x3", "groups", "1x1"],
)
def test_signed_and_positive_inputs_match_float64(instructions, bits, x, weight, pack, call):
    x, resource, bias = Case(f"int{bits}", x, weight, {"block_size": 64} | pack).make()
    one_negative = jnp.abs(x).at[-1, -2, -2, -1].set(-3)
    with guard_pages():
        conv = jax.jit(functools.partial(mj.conv, **INT8, **call))
        for each in (x, jnp.abs(x), one_negative):
            assert_within_bound(
                conv(each, resource), *oracle(each, resource, bias, compute_dtype=jnp.int8, **call)
            )


@pytest.mark.parametrize(("inputs", "block_size"), [(3, 64), (19, 9)])
def test_layers_that_integers_do_not_suit_round_their_input_alike(inputs, block_size):
    x, resource, bias = Case("int8", (2, 9, 7, inputs), (3, 3, inputs, 21), {"block_size": block_size}).make()
    x = x.at[0, 0].set(0).at[0, 1, :, :3].set(jnp.array([127, 2.5, -3.5]))  # a step of zero, and ties
    with guard_pages():
        got = run(mj.conv, x, resource)
    assert_within_bound(got, *oracle(x, resource, bias, compute_dtype=jnp.int8))


@pytest.mark.parametrize("poison", [-1, np.nan, np.inf])
def test_one_image_changes_no_bit_of_another(poison):
    x, resource, _ = Case("int8", (2, 5, 6, 40), (3, 3, 40, 21)).make()
    conv = functools.partial(mj.conv, resource=resource, activation="relu", **INT8)
    clean, poisoned = conv(jnp.abs(x)), conv(jnp.abs(x).at[0, -1, -1, 3].set(poison))
    np.testing.assert_array_equal(poisoned[1], clean[1])
    assert np.isnan(poisoned[0, -1, -1]).all() == (poison != -1)


@pytest.mark.parametrize("scale_dtype", [jnp.float16, slow(jnp.float32)])
@pytest.mark.parametrize("bits", [slow(4), 8])
def test_a_large_input_that_meets_zero_weights_leaves_no_trace(bits, scale_dtype):
    resource, meets_zeros = weight_with_zeros(bits, scale_dtype)
    for size in (30, 300, 1e4, 1e29):
        x = np.float32(rng.standard_normal((20, 512)) * np.where(meets_zeros, size, 1))
        assert_within_bound(mj.linear(x, resource, **INT8), *oracle(x, resource, 0, compute_dtype=jnp.int8))


@pytest.mark.slow
@pytest.mark.parametrize("vector_width", [8, 16])
def test_merged_weights_take_one_launch(vector_width):
    made = [Case("int8", (37, 96), (96, outputs)).make() for outputs in (40, 7, 33)]
    x, resources = made[0][0], [resource for _, resource, _ in made]
    device = dataclasses.replace(opencl_ffi.current_device(), vector_width=vector_width, compute_units=3)
    before = opencl_ffi.stats().launches
    with opencl_ffi.use_device(device), guard_pages():
        got = np.asarray(jax.jit(lambda x: fused_linear(x, resources, (), RunOptions(**INT8)))(x))
    assert opencl_ffi.stats().launches == before + 1
    expected = np.hstack([oracle(x, one, bias, compute_dtype=jnp.int8)[0] for _, one, bias in made])
    assert_within_bound(got, expected, np.abs(expected).max())
