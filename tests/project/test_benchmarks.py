"""The benchmarks start, report only right results, and give their peers the same networks."""

import functools
import importlib
import sys

import numpy as np
import pytest

import mnnjax as mj
from benchmarks.layers.racing import Engines
from benchmarks.layers.work import Work
from benchmarks.shapes import ConvShape
from benchmarks.turns import Engine, Ready, race
from support.paths import ROOT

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
    rows = race(networks.engines("mobilenet_v2", ["ort"], with_profile=False), seconds=0)
    assert 0 < rows["ort"]["error"] < 1e-5


ENTRY_POINTS = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "benchmarks").rglob("*.py"))
    if '__name__ == "__main__"' in path.read_text()
]


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_every_entry_point_imports_and_explains_itself(name, monkeypatch, capsys):
    if name == "benchmarks.gpu.__main__":
        pytest.importorskip("torch")  # Its peers run through PyTorch.
    module = importlib.import_module(name)
    assert module.__doc__
    if hasattr(module, "argparse"):
        monkeypatch.setattr(sys, "argv", [name, "--help"])
        with pytest.raises(SystemExit, match="0"):
            module.main()
        assert "usage:" in capsys.readouterr().out


def test_a_decoder_layer_is_calibrated_against_minmax():
    from benchmarks.gpu import calibration

    rows = calibration.measure(width=64, kv_width=32, hidden=96, head=16, windows=4, length=128)
    assert list(rows) == ["first layer", "next layer"] and rows["next layer"]["error_over_minmax"] < 0.7


@pytest.mark.parametrize("form", ["4 bits", "2 bits", "nf4", "iq4"])
def test_the_weights_of_a_chain_have_no_mean_that_would_grow_with_depth(form):
    from benchmarks.gpu import chains

    weight = mj.unpack(chains.random_weight(form, 0, (2048, 512), "float32"))
    assert abs(weight.mean()) < 0.005 * weight.std()


def test_the_libraries_race_on_a_layer():
    with Engines() as engines:
        row = engines.race(Work("tiny", ConvShape(4, 16, 16)), ("mnnjax:opencl", "ort", "mnn"), turns=1)
    assert list(row["seconds"]) == ["mnnjax:opencl", "ort", "mnn"] and min(row["seconds"].values()) > 0
    assert max(row["error"].values()) < 1e-5


@pytest.mark.parametrize("suffix", [".onnx", ".mnn"])
def test_the_cost_of_a_graph_is_measured(tmp_path, suffix):
    from benchmarks.graphs import cost

    rows = cost._in_and_out(cost._write(tmp_path / f"model{suffix}", 2, 64), quantize=True)
    assert list(rows) == ["import", "export", "export, 4 bits"]


def test_every_file_of_the_memory_benchmark_imports(tmp_path, monkeypatch):
    from benchmarks import import_memory

    monkeypatch.setattr(import_memory, "SIZE", 200_000)
    for name, write in import_memory.CASES.items():
        (tmp_path / name).mkdir()
        row = import_memory._measure(write(tmp_path / name))
        assert row["resource_bytes"] > 0


def test_the_soak_runs(monkeypatch):
    from benchmarks import soak

    for name, count in {"RESOURCES": 3, "CALLS_EACH": 2, "WARM_UP": 3}.items():
        monkeypatch.setattr(soak, name, count)
    assert soak.soak()["launches"] >= 6
