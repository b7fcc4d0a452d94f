"""The tuner: what it accepts, remembers and ignores."""

import dataclasses
import functools
import itertools
import math

import jax
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax._ops import kernel_source, planning, winners
from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.epilogue import Clamp
from opencl_ffi import tuning

X = np.random.default_rng(0).standard_normal((1, 9, 17, 32), np.float32)
RESOURCE = mj.pack_dense(np.ones((3, 3, 1, 32), np.float32), groups=32)
conv = functools.partial(mj.conv, backend="opencl", algorithm="depthwise")

pytestmark = pytest.mark.usefixtures("tuned_folder")


def is_tuned():
    planning.select.cache_clear()
    return "tuned plan" in mj.explain(conv, X, RESOURCE).reason


def test_it_runs_only_when_called_and_remembers_by_device_and_source(tuned_folder, monkeypatch, kernels_ran):
    before = conv(X, RESOURCE)
    assert not is_tuned()
    (outcome,) = mj.tune(jax.jit(lambda x: conv(conv(x, RESOURCE), RESOURCE)), X)
    assert [path.read_text() for path in tuned_folder.iterdir()] == [outcome.winner]
    assert is_tuned()
    np.testing.assert_allclose(conv(X, RESOURCE), before, rtol=0, atol=2e-5 * np.abs(before).max())
    with opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), driver="a newer one")):
        assert not is_tuned()
    monkeypatch.setattr(winners, "sources_digest", lambda family: "of edited kernels")
    assert not is_tuned()


@pytest.mark.parametrize(
    ("name", "counts"), [("cpu/direct.cl", True), ("epilogue.h", True), ("gpu/gemv.cl", False)]
)
def test_a_result_goes_with_the_sources_that_its_device_compiles(monkeypatch, name, counts):
    before, source = kernel_source.sources_digest("cpu"), kernel_source._source
    monkeypatch.setattr(kernel_source, "_source", lambda each: "// edited" if each == name else source(each))
    assert (kernel_source.sources_digest.__wrapped__("cpu") != before) == counts


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"depthwise: depthwise(pixels=999)"])
def test_a_damaged_result_is_ignored(tuned_folder, damage):
    mj.tune(conv, X, RESOURCE)
    next(tuned_folder.iterdir()).write_bytes(damage)
    assert not is_tuned()
    mj.testing.assert_backends_close(mj.conv, X, RESOURCE, algorithm="depthwise")


def test_a_wrong_candidate_is_never_accepted(monkeypatch):
    real_candidates = Convolution.candidates

    def with_a_wrong_one_first(op, device):
        right = next(real_candidates(op, device))

        def clamps(op, device, buffers, **settings):
            wrong = {"epilogue": (Clamp(0.0, 1.0),)}
            buffers = dataclasses.replace(buffers, operands=buffers.operands | wrong)
            return right.planner(op.on(op.operands | wrong), device, buffers, **settings)

        return iter([dataclasses.replace(right, planner=clamps), right])

    monkeypatch.setattr(Convolution, "candidates", with_a_wrong_one_first)
    (outcome,) = mj.tune(conv, np.zeros_like(X), RESOURCE)
    assert "clamps" not in outcome.winner
    assert outcome.default_seconds == math.inf


def test_a_lucky_rival_loses_the_rematch(monkeypatch):
    seconds = iter([(1.0, 0.5), (1.0, 1.2)])
    monkeypatch.setattr(
        tuning, "race", lambda runs, *_: dict(itertools.zip_longest(runs, next(seconds), fillvalue=2.0))
    )
    (outcome,) = mj.tune(conv, X, RESOURCE)
    assert outcome.seconds == outcome.default_seconds == 1.0


def test_a_rival_must_win_by_more_than_noise():
    assert tuning.winner_of({"default": 1.0, "rival": 0.99}) == "default"
    assert tuning.winner_of({"default": 1.0, "rival": 0.9}) == "rival"
