"""`mnnjax compress` on .mnn and ONNX files."""

import re

import numpy as np
import pytest

import mnnjax as mj
from mnnjax._cli.main import main
from support.file_checks import normal
from support.graphs import Builder, convert, text_model, vision_model
from support.paths import MNN_CASES
from support.runtimes import run_mnn, run_ort


def compress(source, *options):
    output = source.with_name(f"small{source.suffix}")
    return main(["compress", str(source), "-o", str(output), *map(str, options)]), output


def decibels(text):
    return float(re.search(r"signal to noise (\S+) dB", text)[1])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".onnx", ".mnn"])
def test_the_report_is_what_the_runtime_gives(tmp_path, capsys, suffix):
    source, _ = vision_model(tmp_path / "a.onnx", save_as_external_data=True)
    source = source if suffix == ".onnx" else convert(source)
    np.savez(tmp_path / "inputs.npz", images=normal(15, 3, 12, 12).astype(np.float64))
    status, output = compress(source, "--calibration", tmp_path / "inputs.npz")
    report = capsys.readouterr().out
    assert status == 0 and "3 held-back batches, of 15" in report and "top-1 agreement" in report
    written, original = map(float, re.search(r": (\S+) kB, from (\S+) kB", report).groups())
    assert written == round(output.stat().st_size / 1000, 1) < 0.3 * original
    inputs = {"x": normal(8, 3, 12, 12, seed=1)}
    want, got = (
        (run_ort(each, inputs) if suffix == ".onnx" else run_mnn(each, inputs, ["y"]))["y"]
        for each in (source, output)
    )
    measured = 20 * np.log10(np.linalg.norm(want) / np.linalg.norm(got - want))
    assert measured > 25 and abs(decibels(report) - measured) < 3


@pytest.mark.slow
def test_a_folder_of_several_inputs_and_sizes(tmp_path, capsys):
    source, inputs = text_model(tmp_path / "a.onnx")
    (folder := tmp_path / "inputs").mkdir()
    for length in (4, 6):
        np.savez_compressed(folder / f"{length}.npz", **{name: x[:, :length] for name, x in inputs.items()})
    status, output = compress(source, "--calibration", folder, "--bits", 8)
    assert status == 0 and decibels(capsys.readouterr().out) > 30
    assert mj.import_model(output)[1]["query"].bits == 8


@pytest.mark.slow
def test_pruning_without_calibration(tmp_path, capsys):
    status, output = compress(convert(vision_model(tmp_path / "a.onnx")[0]), "--sparsity", 0.75)
    assert status == 0 and "On random inputs" in capsys.readouterr().out
    assert any(isinstance(each, mj.SparseResource) for each in mj.import_model(output)[1].values())


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"a": normal(4, 8), "c": normal(4, 8)}, "the model's inputs are ['a', 'b']"),
        ({"a": normal(4, 8), "b": normal(5, 8)}, "the same number of items"),
        ({"a": normal(4, 8), "b": normal(4, 9)}, "'b' is float32[4, 9], but the model takes [1, 8]"),
        ({"a": normal(4, 8), "b": np.ones((4, 8), "u1")}, "Prepare it as the model expects"),
        ({"a": normal(4, 8), "b": normal(4, 8) * np.nan}, "not finite"),
        ({"a": normal(2, 8), "b": normal(2, 8)}, "it gives 2 batches, but at least 3"),
        ({"a": np.array([{}]), "b": normal(4, 8)}, "pickled objects are never read"),
        ({"a": normal(4, 8), "b": normal(4, 1, 8)}, "no layer of 1,024 weights"),
    ],
)
def test_unfit_calibration_is_explained(tmp_path, capsys, arrays, words):
    g = Builder()
    source = g.save(tmp_path / "a.onnx", {"y": g.Add(g.input("a", normal(1, 8)), g.input("b", normal(1, 8)))})
    np.savez(tmp_path / "inputs.npz", **arrays)
    status, output = compress(source, "--calibration", tmp_path / "inputs.npz")
    assert status == 2 and words in capsys.readouterr().err and not output.exists()


@pytest.mark.parametrize(("name", "words"), [("b.onnx", "must end in .mnn"), ("b.mnn", "compressed already")])
def test_an_unfit_model_or_output_is_explained(tmp_path, capsys, name, words):
    assert main(["compress", str(MNN_CASES / "q5_sym.mnn"), "-o", str(tmp_path / name)]) == 2
    assert words in capsys.readouterr().err
