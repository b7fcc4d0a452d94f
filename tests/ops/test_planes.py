"""Codes held in just their own bits: the same weights as in 4 or 8, in less memory, on every kernel."""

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
from support.cases import Case, assert_within_bound, oracle, pack_planes, weight_with_zeros
from support.emulated_vnni import EMULATED_VNNI
from support.guard_pages import guard_pages

WIDTHS = (2, 3, 5, 6, 7)
each_width = pytest.mark.parametrize("bits", WIDTHS)
NVIDIA = {"is_gpu": True, "shares_memory": False, "platform": "NVIDIA CUDA"}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def on_device(**traits):
    return opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), **traits))


def check(case):
    x, resource, bias = case.make()
    with guard_pages():
        got = np.asarray(jax.jit(functools.partial(case.op, backend="opencl", **case.call))(x, resource))
    assert_within_bound(got, *oracle(x, resource, bias, **case.call))


@each_width
def test_the_codes_are_those_of_nibbles_or_bytes_in_fewer_bytes(bits):
    for inputs in (1, 12, 13, 21, 25, 32, 33, 63, 256):
        wide, tight = (
            mj.pack_quant(normal(inputs, 32), bits=bits, storage_bits=each)
            for each in (4 if bits < 4 else 8, None)
        )
        np.testing.assert_equal(mj.canonical(tight), mj.canonical(wide))
        assert tight.codes.nbytes <= wide.codes.nbytes
    assert (wide.storage_bits, tight.storage_bits) == (4 if bits < 4 else 8, bits)
    assert tight.codes.nbytes == 256 * 32 * bits // 8
    assert f"storage_bits={wide.storage_bits}" in repr(wide)
    codes = mj.canonical(wide)["codes"][:, 0].T
    ones = jnp.ones_like(tight.scale)
    plain = dataclasses.replace(tight, scale=ones, offset=0 * ones, coefficient=jnp.ones(32))
    np.testing.assert_array_equal(mj.unpack(plain), codes)


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_naming_the_default_storage_changes_nothing(bits):
    default = mj.pack_quant(normal(40, 8), bits=bits)
    named = mj.pack_quant(normal(40, 8), bits=bits, storage_bits=np.int64(default.storage_bits))
    assert jax.tree.structure(named) == jax.tree.structure(default)
    assert "storage_bits" not in repr(named)


@pytest.mark.parametrize(
    ("bits", "storage_bits"), [(3, 2), (3, 8), (4, 8), (5, 6), (3, 16), (3, True), (3, "3")]
)
def test_other_storage_is_refused(bits, storage_bits):
    with pytest.raises(ValueError, match=f"pack_quant: storage_bits={storage_bits!r}"):
        mj.pack_quant(normal(8, 8), bits=bits, storage_bits=storage_bits)
    with pytest.raises(ValueError, match=f"Quant: storage_bits={storage_bits!r}"):
        mj.Quant(bits, storage_bits=storage_bits)


@pytest.mark.parametrize("storage_bits", [3, 4])
def test_a_lookup_exports_with_a_symbolic_batch(storage_bits):
    table = mj.pack_quant(normal(9, 70), layout="OI", bits=3, storage_bits=storage_bits)
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.int32)
    exported = jax.export.export(jax.jit(mj.shared_gather))(ids, table)
    np.testing.assert_allclose(exported.call(jnp.arange(9), table), mj.unpack(table), rtol=0, atol=1e-6)


def test_a_stack_has_one_storage():
    with pytest.raises(ValueError, match="storage_bits=4"):
        mj.stack([pack_planes(normal(8, 8)), mj.pack_quant(normal(8, 8), bits=3, storage_bits=4)])


def test_a_tied_table_keeps_8_bits():
    def apply(params, ids):
        return params["table"][ids] @ params["inner"] @ params["table"].T

    params = {"table": jnp.asarray(normal(40, 32)), "inner": jnp.asarray(normal(32, 32))}
    small = mj.compress(apply, params, jnp.arange(3), scheme=mj.Quant(3))
    assert {name: each.storage_bits for name, each in small.items()} == {"table": 8, "inner": 3}


@pytest.mark.slow
def test_allocate_bits_holds_every_width_in_its_own_bits():
    from mnnjax import explore

    def apply(params, x):
        return x @ params["loud"] / 10 + x @ params["quiet"] / 100

    params, batches = {name: normal(64, 32) for name in ("loud", "quiet")}, [normal(50, 64)]
    chosen = explore.allocate_bits(apply, params, batches, 2600, bits=(2, 3, 6))
    for small in (chosen.small, mj.compress(apply, params, batches[0], scheme=chosen)):
        assert {name: each.storage_bits for name, each in small.items()} == {"loud": 6, "quiet": 2}


@pytest.mark.slow
@each_width
def test_the_cpu_kernels_match_float64(bits, kernels_ran):
    """Blocks of 64 and 32 are whole groups, those of 16 may be halves, and those of 21 split words."""
    shapes = [(1, 224, 64), (7, 96, 32), (1, 48, 16), (1, 147, 21), (40, 147, 21)]
    is_thorough = bits < 6  # 6 bits have the groups of 3, and 7 the sums of 5
    for call in ({}, {"compute_dtype": jnp.int8}):
        for rows, inputs, block_size in shapes if is_thorough else shapes[:1]:
            pack = {"bits": bits, "block_size": block_size}
            check(Case("planes", (rows, inputs), (inputs, 37), pack, call))
        if is_thorough:
            check(Case("planes", (1, 5, 6, 48), (3, 3, 48, 21), {"bits": bits}, call))


@pytest.mark.slow
@each_width
def test_the_one_row_kernel_of_a_gpu_matches_float64(bits, kernels_ran):
    with on_device(**NVIDIA):
        check(Case("planes", (1, 576), (576, 37), {"bits": bits, "block_size": 64}))
        if bits in (3, 5):  # a word at a time
            check(Case("planes", (1, 160), (160, 37), {"bits": bits, "block_size": 16}))


@pytest.mark.slow
@each_width
@pytest.mark.parametrize("every_backend", ["opencl", "gpu"], indirect=True)
def test_gather_gives_the_table(every_backend, bits):
    table = pack_planes(normal(19, 157), bits=bits, block_size=44, layout="OI")
    got = mj.shared_gather(np.arange(19), table, backend=every_backend)
    np.testing.assert_allclose(got, mj.unpack(table), rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "prefix"), [*((bits, "") for bits in WIDTHS), (2, "vnni"), (6, "vnni")])
def test_extreme_codes_and_int8_inputs_give_exact_sums(bits, prefix, monkeypatch, kernels_ran):
    source, text = kernel_source._source, EMULATED_VNNI * bool(prefix)
    monkeypatch.setattr(kernel_source, "_source", lambda name: text * ("integer_sums" in name) + source(name))
    rng, ends = np.random.default_rng(0), [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1]
    weight = np.stack([*np.repeat(ends, 192).reshape(2, -1), *rng.choice(ends, (15, 192))], axis=1)
    weight[0::64], weight[1::64] = ends
    resource = pack_planes(np.float32(weight), bits=bits, block_size=64)
    signed = np.stack([np.full(192, 127), np.full(192, -127), *rng.choice([-127, 127], (21, 192))])
    linear = jax.jit(lambda x: mj.linear(x, resource, backend="opencl", compute_dtype=jnp.int8))
    for x in (signed, np.maximum(signed, 0), signed[:1], signed[1:2], signed[2:3], signed[:5]):
        np.testing.assert_array_equal(linear(np.float32(x)), x @ weight)


@pytest.mark.slow
@each_width
@pytest.mark.parametrize("traits", [{}, NVIDIA], ids=["own", "nvidia"])
def test_one_row_loses_no_digits_to_the_bias_of_its_codes(bits, traits, kernels_ran):
    resource, meets_zeros = weight_with_zeros(bits, jnp.float16, storage_bits=bits)
    level = pack_planes(normal(512, 20), bits=bits, block_size=64)
    linear = jax.jit(functools.partial(mj.linear, backend="opencl"))
    with on_device(**traits):
        for size in (*2.0 ** np.arange(14), 1e29):
            x = np.float32(normal(1, 512) * np.where(meets_zeros, size, 1))
            assert_within_bound(linear(x, resource), *oracle(x, resource, 0))
        for value in (0.1, 1 / 3, 1.7):
            x = np.full((1, 512), value, np.float32)
            assert_within_bound(linear(x, level), *oracle(x, level, 0))


@pytest.mark.slow
@pytest.mark.parametrize(("storage", "launches"), [((3, 3), 1), ((3, 4), 2)])
@pytest.mark.parametrize("every_backend", ["opencl", "gpu"], indirect=True)
def test_stacked_weights_merge_only_with_the_same_storage(every_backend, storage, launches):
    x, weights = normal(1, 192), [normal(192, 64), normal(192, 33)]
    parts = [mj.pack_quant(w, bits=3, storage_bits=bits) for w, bits in zip(weights, storage, strict=True)]
    stacks = [mj.stack([jax.tree.map(jnp.zeros_like, part), part]) for part in parts]
    before = opencl_ffi.stats().launches
    got = np.asarray(fused_linear(jnp.asarray(x), stacks, (), RunOptions(every_backend, layer=1)))
    assert opencl_ffi.stats().launches == before + launches
    expected = np.hstack([oracle(x, part, 0)[0] for part in parts])
    assert_within_bound(got, expected, np.abs(expected).max())
