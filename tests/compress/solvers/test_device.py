"""The solvers' steps on JAX's device."""

import jax
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._compress.solvers.device import Rounding, exact_jit, tile_rows
from mnnjax._ops.quant.grid import make_grid

WEIGHT = np.random.default_rng(0).standard_normal((300, 140), "f")


def test_parameters_are_rounded_as_float16_does():
    values = WEIGHT.ravel() * np.geomspace(1e-9, 1e6, WEIGHT.size, dtype="f")
    grid = make_grid("test", 64, 4, 64, False, "float16")
    np.testing.assert_array_equal(exact_jit(Rounding.stored)(Rounding.of(grid), values), grid.stored(values))


def test_a_trace_around_the_call_changes_nothing(calibration):
    def packed():
        return mj.pack_quant(WEIGHT[:64], method="gptq", input_moment=calibration(64)[0])

    with jax.default_matmul_precision("bfloat16"):
        traced = jax.jit(packed)()
    jax.tree.map(np.testing.assert_array_equal, traced, packed())


def test_tiles_that_are_fitted_side_by_side_give_what_each_does_alone(calibration):
    def packed(weight):
        return mj.unpack(mj.pack_quant(weight, method="gptq", input_moment=calibration(64)[0]))

    parts = [packed(part) for part in np.split(WEIGHT[:64], [tile_rows()], axis=1)]
    np.testing.assert_array_equal(packed(WEIGHT[:64]), np.concatenate(parts, axis=1))


def test_other_small_layers_and_grids_compile_nothing(calibration, caplog):
    mj.pack_quant(WEIGHT[:64], method="gptq", input_moment=calibration(64)[0])
    with jax.log_compiles():
        mj.pack_quant(WEIGHT[:150, :9], bits=3, symmetric=True, method="gptq", input_moment=np.eye(150))
    assert not caplog.records


@pytest.mark.slow
def test_rows_and_inputs_past_a_whole_tile_and_panel_are_fitted_as_well(calibration):
    moment, x = calibration(len(WEIGHT))
    errors = [
        x @ (np.asarray(mj.unpack(mj.pack_quant(WEIGHT, method=method, input_moment=moment))) - WEIGHT)
        for method in ("gptq", "search")
    ]
    fed_back, searched = np.square(errors).mean(axis=1)
    assert (fed_back < 0.7 * searched).all()
