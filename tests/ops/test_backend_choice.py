"""What "auto" chooses, where it falls back, and what exports."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax._ops import planning
from mnnjax._ops.target import Target, use_target
from support.cases import PACKERS, Case, assert_within_bound, oracle

each_variant = pytest.mark.parametrize("variant", ["dense", "strassen", "sparse", "int4"])


@pytest.fixture
def beside_a_gpu():
    """The default device is a large GPU with its own memory, and the host has 16 cores."""
    host = dataclasses.replace(opencl_ffi.host_device(), compute_units=16, vector_width=16)
    gpu = dataclasses.replace(host, name="Large", is_gpu=True, shares_memory=False, compute_units=132)
    with use_target(target := Target(device=gpu, alternative=host)):
        yield target


def reason(op, shape, resource, **options):
    found = []
    jax.eval_shape(
        lambda x: found.append(mj.explain(op, x, resource, **options)), jax.ShapeDtypeStruct(shape, "f")
    )
    return f"{found[0].backend}: {found[0].reason}"


def test_auto_counts_the_bytes_that_would_cross_the_bus(beside_a_gpu):
    thin, images = mj.pack_dense(np.ones((1, 1, 64, 256), np.float32)), (32, 56, 56, 64)
    heavy = mj.pack_dense(np.ones((4096, 4096), np.float32))
    on_the_host = reason(mj.conv, images, thin)
    assert "opencl: 128,450,560 bytes would cross the bus to Large" in on_the_host
    assert "plan on Large" not in on_the_host
    assert "plan on Large" in reason(mj.linear, (1, 4096), heavy)
    assert "plan on Large" in reason(mj.conv, images, thin, backend="opencl")
    with use_target(dataclasses.replace(beside_a_gpu, alternative=None)):
        assert reason(mj.conv, images, thin).startswith("reference: 128,450,560 bytes")
    with use_target(dataclasses.replace(beside_a_gpu, is_chosen=True)):
        assert "plan on Large" in reason(mj.conv, images, thin)


def test_a_build_that_fails_leaves_auto_the_reference(monkeypatch):
    def refuse(*_, **__):
        raise opencl_ffi.DeviceError("It does not build.")

    monkeypatch.setattr(opencl_ffi, "call", refuse)
    x, resource, bias = Case("int4", (3, 1001), (1001, 803)).make()
    with opencl_ffi.use_device(opencl_ffi.current_device()):
        with pytest.warns(RuntimeWarning, match="takes the slower reference. It does not build"):
            assert_within_bound(mj.linear(x, resource), *oracle(x, resource, bias))
        with pytest.raises(opencl_ffi.DeviceError, match="does not build"):
            mj.linear(x, resource, backend="opencl")


def test_another_candidate_stands_in_for_one_that_does_not_fit(monkeypatch, kernels_ran):
    plan, tried = planning.plan, []

    def refuse_the_first(chosen, op, device):
        tried.append(chosen)
        if len(tried) == 1:
            raise opencl_ffi.DeviceError("Its groups are too large.")
        return plan(chosen, op, device)

    monkeypatch.setattr(planning, "plan", refuse_the_first)
    x, resource, bias = Case("dense", (13, 101), (101, 83)).make()
    assert_within_bound(mj.linear(x, resource, backend="opencl"), *oracle(x, resource, bias))
    assert len(set(tried)) == 2


@each_variant
def test_a_resource_and_a_symbolic_batch_export(variant):
    x, resource, bias = Case(variant, (3, 5, 5, 24), (1, 1, 24, 20)).make()
    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 5, 24"), x.dtype)
    exported = jax.export.export(jax.jit(functools.partial(mj.conv, activation="relu")))(images, resource)
    got = jax.export.deserialize(exported.serialize()).call(x, resource)
    assert_within_bound(got, *oracle(x, resource, bias, activation="relu"), variant)


def test_auto_exports_the_reference_and_opencl_says_what_to_do():
    x, resource, bias = Case("int4", (8, 1024), (1024, 256)).make()
    with opencl_ffi.use_device(opencl_ffi.current_device()):
        exported = jax.export.export(jax.jit(mj.linear))(x, resource)
    assert "custom_call" not in exported.mlir_module()
    assert_within_bound(exported.call(x, resource), *oracle(x, resource, bias))
    with pytest.raises(opencl_ffi.DeviceError, match='backend="reference"'):
        jax.export.export(jax.jit(functools.partial(mj.linear, backend="opencl")))(x, resource)


@pytest.mark.parametrize("variant", ["sparse", "int4"])
def test_a_gradient_keeps_no_float_weight(backend, variant):
    resource = PACKERS[variant](np.random.default_rng(0).standard_normal((96, 96), np.float32))
    layer = functools.partial(mj.linear, resource=resource, activation="relu", backend=backend)
    kept = jax.tree.leaves(jax.vjp(layer, jnp.ones((2, 96)))[1])
    assert max(leaf.nbytes for leaf in kept) < 96 * 96 * 2


@pytest.mark.parametrize("variant", ["dense", "sparse"])
def test_a_huge_dilation_is_planned_at_once_or_refused(every_backend, variant):
    x, resource, bias = Case(variant, (1, 8, 8, 4), (3, 3, 4, 4)).make()
    expected = np.float64(x) @ np.float64(mj.unpack(resource)[1, 1]) + bias
    dilation = 9 if every_backend == "reference" else 2**30
    got = mj.conv(x, resource, dilation=dilation, backend=every_backend)
    assert_within_bound(got, expected, np.abs(expected).max())
    with pytest.raises(opencl_ffi.DeviceError, match=r"dilation and padding of at most 2\^30"):
        mj.conv(x, resource, dilation=2**40, backend="opencl")


def test_the_bound_allows_for_an_output_that_cancels_and_no_more(kernels_ran):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((1, 4096), np.float32), rng.standard_normal((4096, 1), np.float32)
    weight -= np.float32(x @ weight / (x @ x.T)) * x.T
    resource, terms = mj.pack_dense(weight), (np.abs(x) @ np.abs(weight)).item()

    def off_by(error, backend):
        return mj.linear(x, resource, backend=backend) + error * (backend == "opencl")

    mj.testing.assert_backends_close(off_by, 0.5e-7 * terms)
    with pytest.raises(AssertionError, match="differ in 1 of 1"):
        mj.testing.assert_backends_close(off_by, 2e-7 * terms)


def test_a_closed_gate_does_not_loosen_the_bound():
    x, gate = np.ones((2, 8), "f"), mj.pack_dense(-4 * np.ones((8, 8), "f"))

    def wrong(backend):
        return mj.linear(x, gate, activation="sigmoid", backend=backend) + (2 if backend == "opencl" else 1)

    with pytest.raises(AssertionError):
        mj.testing.assert_backends_close(wrong)
