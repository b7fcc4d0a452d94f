"""`checkify` finds in an accelerated function what it finds in the original, wherever its ops run."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import mnnjax as mj
import opencl_ffi
from mnnjax._ops.target import Target, use_target
from support.model_checks import assert_close, normal

SMALL = {
    "w": mj.pack_dense(np.eye(16, dtype=np.float32)),
    "table": mj.pack_quant(normal(8, 16), layout="OI"),
    "stack": mj.stack([mj.pack_dense(normal(16, 16, seed=seed)) for seed in range(2)]),
    "experts": mj.stack([mj.pack_dense(normal(16, 16, seed=seed)) for seed in range(2)]),
}
ONES = np.ones((2, 16), np.float32)

# The function, a good argument, a bad one, and what is said of that.
FAULTS = {
    "hidden NaN": (lambda params, x: jnp.nan_to_num(jnp.log(x @ params["w"])), ONES, -ONES, "nan"),
    "NaN in an op": (lambda params, x: jax.nn.relu(x @ params["w"]), ONES, ONES * np.inf, "nan"),
    "id": (lambda params, ids: params["table"][ids], np.int32([1, -8]), np.int32([1, 8]), "out-of-bounds"),
    "layer": (lambda params, at: ONES @ params["stack"][at], np.int32(1), np.int32(2), "out-of-bounds"),
    "expert": (
        lambda params, ids: jnp.einsum("ti,tio->to", ONES, params["experts"][ids]),
        np.int32([1, 0]),
        np.int32([1, 2]),
        "out-of-bounds",
    ),
}


@pytest.fixture(
    params=["ops", *(pytest.param(name, marks=pytest.mark.gpu_cases) for name in ("regions", "cuda"))]
)
def device(request, kernels_ran):
    device = opencl_ffi.current_device()
    if request.param != "ops":
        device = dataclasses.replace(device, is_gpu=True, shares_memory=False)
    cuda = Target("gpu", dataclasses.replace(device, runs_in_xla=True))
    with use_target(cuda) if request.param == "cuda" else opencl_ffi.use_device(device):
        yield


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_and_a_good_call_passes(fault, device):
    apply, good, bad, words = FAULTS[fault]
    checked = jax.jit(checkify.checkify(mj.accelerate(apply, backend="opencl"), checkify.automatic_checks))
    error, y = checked(SMALL, good)
    assert error.get() is None
    assert_close(y, apply(mj.decompress(SMALL), good))
    assert words in checked(SMALL, bad)[0].get()


def test_a_callback_runs_once_and_no_witness_is_compiled(device):
    seen = []

    def apply(params, x):
        def step(x, _):
            jax.debug.callback(seen.append, x[0, 0])
            return jnp.cbrt(x @ params["w"]), None

        return jax.lax.scan(step, x, length=2)[0]

    fast = jax.jit(mj.accelerate(apply, backend="opencl"))
    assert "dot_general" not in fast.lower(SMALL, ONES).as_text()
    jax.block_until_ready([fast(SMALL, ONES), checkify.checkify(fast, checkify.float_checks)(SMALL, ONES)])
    jax.effects_barrier()
    assert len(seen) == 4
