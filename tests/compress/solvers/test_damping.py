"""Held-back batches keep pruning from trusting narrow data."""

import jax
import numpy as np
import pytest

import mnnjax as mj
from mnnjax import explore

RNG = np.random.default_rng(0)
W, MIXING = RNG.standard_normal((2, 64, 64), "f")
VARIED = RNG.standard_normal((3, 256, 64), "f")
NARROW = VARIED[0, :, :4] @ MIXING[:4] * np.logspace(-2, 0, 64, dtype="f")


def apply(w, x):
    return x @ w


def error(**options):
    small = mj.compress(apply, W, NARROW, scheme=mj.Sparse(0.5), **options)
    return np.square(VARIED[2] @ (np.asarray(mj.unpack(small)) - W)).mean()


def test_narrow_data_is_damped():
    plain, damped = (mj.calibrate(apply, W, [NARROW], held_back=each) for each in (None, [VARIED[1]]))
    np.testing.assert_array_equal(damped[""] > plain[""], np.eye(64, dtype=bool))
    assert error(moments=damped) < 0.8 * error(moments=plain)


def test_calibration_in_sequence_damps_too():
    batches = [NARROW, NARROW, NARROW, VARIED[1] / 100]
    assert error(calibration=batches) < 0.8 * error(moments=mj.calibrate(apply, W, batches))


@pytest.mark.slow
def test_a_sweep_calibrates_every_scheme_from_one_generator():
    schemes = [mj.Sparse(0.5), mj.Quant(3)]
    table = explore.sweep(apply, W, schemes, [VARIED[2]], calibration=iter(VARIED[:2]), backend="reference")
    for scheme, kl in zip(schemes, table.kl.iloc[1:], strict=True):
        small = mj.compress(apply, W, scheme=scheme, calibration=list(VARIED[:2]))
        report = explore.compare(apply, W, small, [VARIED[2]], sensitivity=None, backend="reference")
        assert kl == pytest.approx(report.kl)


def test_typical_data_is_not():
    seen, other = VARIED[:2, :, :16] @ MIXING[:16]
    moments = (mj.calibrate(apply, W, [seen], held_back=each) for each in (None, [other]))
    jax.tree.map(np.testing.assert_array_equal, *moments)


@pytest.mark.parametrize(
    ("held_back", "message"),
    [([], "held_back is empty"), ([NARROW * np.nan], "held_back: batch 0 .* not finite")],
)
def test_bad_batches_are_refused_by_name(held_back, message):
    with pytest.raises(ValueError, match=message):
        mj.calibrate(apply, W, [NARROW], held_back=held_back)
