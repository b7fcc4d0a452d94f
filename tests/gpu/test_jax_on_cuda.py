"""With JAX on an accelerator, "auto" takes the reference, and "opencl" goes through the host."""

import functools

import jax
import pytest
from cases import Case, assert_within_bound, op_of, oracle

import mnnjax as mj
import opencl_ffi
from mnnjax._ops.planning import run_kernels

CASES = [Case("int4", (1, 256), (256, 40)), Case("dense", (3, 64), (64, 40), dtype="bfloat16")]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_copying_callback_is_right(use_gpu, case):
    """On the CPU, this is the lowering that an accelerator gets."""
    device, (x, resource, bias) = use_gpu(), case.make()
    op, operands = op_of(x, resource)
    got = jax.jit(functools.partial(run_kernels, op, device, jax_platform="accelerator"))(operands)
    assert_within_bound(got[:, 0, 0], *oracle(x, resource, bias))


def test_auto_takes_the_reference(monkeypatch):
    x, resource, bias = Case("int4", (64, 1024), (1024, 512)).make()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    before = opencl_ffi.stats().launches
    assert_within_bound(jax.jit(functools.partial(mj.linear))(x, resource), *oracle(x, resource, bias))
    assert opencl_ffi.stats().launches == before
    assert "JAX runs on a gpu" in mj.explain(mj.linear, x, resource).reason
