"""The benchmark of whole models reports only right results, and its peers get the same networks."""

import functools

import numpy as np
import pytest

from benchmarks.models.turns import Engine, Ready, race

pytestmark = pytest.mark.slow


def engine(result):
    return Engine(functools.partial(Ready, {"call": int}, np.array(result)), np.array([3.0, 4.0]), 0.1)


def test_engines_take_the_same_turns_and_report_their_errors():
    rows = race({"exact": engine([3, 4]), "rounded": engine([3, 4.25])}, seconds=0.01)
    assert [row["error"] for row in rows.values()] == [0, 0.05]
    assert [row["turns"] for row in rows.values()] == [{"call": 3}] * 2


@pytest.mark.parametrize("result", [[4, 3], [3, np.nan]])
def test_a_wrong_engine_is_not_timed(result):
    with pytest.raises(RuntimeError, match="wrong: the result is off by"):
        race({"right": engine([3, 4]), "wrong": engine(result)}, seconds=0.01)


def test_onnx_runtime_computes_the_flax_network(tmp_path, monkeypatch):
    from benchmarks.models import cache, networks

    monkeypatch.setattr(cache, "FOLDER", tmp_path)
    rows = race(networks.engines("mobilenet_v2", 1, ["ort"], with_profile=False), seconds=0)
    assert 0 < rows["ort"]["error"] < 1e-5
