"""`mnnjax compress` on .mnn and ONNX files."""

import re

import numpy as np
import pytest

import mnnjax as mj
from mnnjax._cli.main import main
from mnnjax._compress_file.batches import read_batches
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
    status, output = compress(source, "--calibration", tmp_path / "inputs.npz", "--bits", 4)
    report = capsys.readouterr().out
    assert status == 0 and "3 held-back batches, of 15" in report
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
    status, output = compress(source, "--calibration", folder)
    assert status == 0 and decibels(capsys.readouterr().out) > 30
    assert mj.import_model(output)[1]["query"].bits == 8


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".onnx", ".mnn"])
def test_a_bound_chooses_the_bits(tmp_path, capsys, suffix):
    source, _ = vision_model(tmp_path / "a.onnx")
    source = source if suffix == ".onnx" else convert(source)
    np.save(inputs := tmp_path / "inputs.npy", normal(100, 3, 12, 12))
    sizes = []
    for bound in (15, 40):
        status, output = compress(source, "--calibration", inputs, "--min-snr-db", bound)
        assert status == 0 and decibels(capsys.readouterr().out) > bound - 1.5
        sizes.append(output.stat().st_size)
    assert sizes[0] < sizes[1]
    assert compress(source, "--max-kl", 0.02)[0] != 0
    assert "need --calibration" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".onnx", ".mnn"])
@pytest.mark.parametrize("is_calibrated", [True, False])
def test_int8_gives_a_file_that_the_runtime_runs(tmp_path, capsys, suffix, is_calibrated):
    source, _ = vision_model(tmp_path / "a.onnx")
    source = source if suffix == ".onnx" else convert(source)
    np.save(examples := tmp_path / "inputs.npy", normal(20, 3, 12, 12))
    status, output = compress(source, "--int8", *(["--calibration", examples] if is_calibrated else []))
    assert status == 0 and decibels(capsys.readouterr().out) > 25
    assert output.stat().st_size < 0.5 * source.stat().st_size
    inputs = {"x": normal(8, 3, 12, 12, seed=1)}
    want, got = (
        (run_ort(path, inputs) if suffix == ".onnx" else run_mnn(path, inputs, ["y"]))["y"]
        for path in (source, output)
    )
    assert np.linalg.norm(got - want) < 0.05 * np.linalg.norm(want)
    if suffix == ".onnx" and is_calibrated:
        assert b"QuantizeLinear" in output.read_bytes().replace(b"DynamicQuantizeLinear", b"")


def test_int8_goes_with_no_other_scheme_and_no_language_model(tmp_path, capsys):
    assert compress(tmp_path / "a.onnx", "--int8", "--bits", 4)[0] != 0
    assert "--int8 is a scheme of its own" in capsys.readouterr().err
    assert compress(tmp_path / "a.gguf", "--int8")[0] != 0
    assert "--int8 is for .mnn and ONNX files" in capsys.readouterr().err


def test_a_pytorch_checkpoint_is_sent_to_the_exporter(tmp_path, capsys):
    (tmp_path / "a.pt").touch()
    assert main(["compress", str(tmp_path / "a.pt"), "-o", str(tmp_path / "a.onnx")]) == 2
    assert "torch.onnx.export" in capsys.readouterr().err


@pytest.mark.slow
def test_pruning_without_calibration(tmp_path, capsys):
    status, output = compress(convert(vision_model(tmp_path / "a.onnx")[0]), "--sparsity", 0.75)
    assert status == 0 and "On random inputs" in capsys.readouterr().out
    assert any(isinstance(each, mj.SparseResource) for each in mj.import_model(output)[1].values())


def model_of(path, **inputs):
    """A model that passes on inputs of these types and shapes."""
    g = Builder()
    names = [g.input(name, np.zeros((), dtype), shape) for name, (dtype, shape) in inputs.items()]
    return mj.import_model(g.save(path / "a.onnx", {f"{name}_out": name for name in names}))[0]


IMAGES = normal(6, 3, 4, 5)


@pytest.mark.parametrize("batch", ["n", 1, 2])
@pytest.mark.parametrize(
    "files",
    [
        {f"class{at // 2}/{at}.npy": image for at, image in enumerate(IMAGES)},
        {f"{at}.NPY": image[None] for at, image in enumerate(IMAGES)},
        {"a.npz": {f"arr_{at}": image for at, image in enumerate(IMAGES)}},
        {"a.npz": {"x": np.asfortranarray(IMAGES.astype(">f8")), "labels": np.arange(6)}},
    ],
    ids=["an image in each file", "a batch in each file", "unnamed items", "big-endian, with labels"],
)
def test_inputs_as_people_save_them(tmp_path, files, batch):
    for name, data in files.items():
        (path := tmp_path / "inputs" / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as stream:
            np.savez(stream, **data) if isinstance(data, dict) else np.save(stream, data)
    batches = [x for (x,) in read_batches(tmp_path / "inputs", model_of(tmp_path, x=("f", [batch, 3, 4, 5])))]
    np.testing.assert_array_equal(np.concatenate(batches), IMAGES, strict=True)
    assert batch == "n" or {len(x) for x in batches} == {batch}


def test_a_file_for_each_input_with_grey_images_ids_as_floats_and_a_lone_number(tmp_path):
    model = model_of(tmp_path, x=("f", [1, 1, 4, 5]), ids=("i8", [1, 2]), rate=("i8", []))
    for name, array in {"x": IMAGES[:, 0], "ids": np.full((6, 2), 7.0), "rate": 16000}.items():
        np.save(tmp_path / f"{name}.npy", array)
    x, ids, rate = map(np.stack, zip(*read_batches(tmp_path, model), strict=True))
    np.testing.assert_array_equal(x, IMAGES[:, None, :1])
    assert ids.dtype.kind == "i" and (ids == 7).all() and rate.tolist() == [16000] * 6


@pytest.mark.parametrize(
    ("declared", "array", "words"),
    [
        (("f", ["n", 3, 4, 5]), IMAGES.transpose(0, 2, 3, 1), "channels last, as in NHWC"),
        (("f", ["n", 3, "h", "w"]), IMAGES[0].transpose(1, 2, 0), "channels last, as in NHWC"),
        (("f", [1, 4, 5, 3]), IMAGES, "channels first, as in NCHW"),
        (("u1", ["n", 2]), [[3, 256]], "holds 256, but the model takes uint8"),
        (("i8", ["n", 2]), [[3, 0.5]], "holds 0.5"),
        (("?", ["n", 2]), [[1, 2]], "holds 2"),
        (("f2", ["n", 2]), [[1, 1e5]], "holds 100000"),
    ],
)
def test_the_cause_is_named(tmp_path, declared, array, words):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(ValueError, match=words):
        list(read_batches(tmp_path / "x.npy", model_of(tmp_path, x=declared)))


def test_python_reaches_what_the_command_does(tmp_path):
    g = Builder()
    source = g.save(tmp_path / "a.onnx", {"y": g.MatMul(g.input("x", normal(1, 64)), g.normal(64, 32))})
    report = mj.compress_file(source, tmp_path / "b.onnx")
    assert (tmp_path / "b.onnx").read_bytes() == compress(source)[1].read_bytes()
    assert report.size < report.original_size / 2 and decibels(report.changes["y"]) > 35
    with pytest.raises(ValueError, match="is the model itself"):
        mj.compress_file(source, source)


def test_the_default_has_8_bits_and_each_figure_means_something(tmp_path, capsys):
    g = Builder()
    y = g.MatMul(g.input("x", normal(1, 64)), g.constant(g.normal(64, 32), "w"))
    outputs = {"landmarks": y, "logits": y, "chances": g.Softmax(y), "zeros": g.Relu(g.Sub(y, 100.0))}
    status, output = compress(g.save(tmp_path / "a.onnx", outputs | {"roots": g.Sqrt(y)}))
    lines = dict(re.findall(r"'(\w+)': (.*)", capsys.readouterr().out))
    assert status == 0 and mj.import_model(output)[1]["w"].bits == 8 and decibels(lines["landmarks"]) > 35
    assert [name for name, line in lines.items() if "as classes" in line] == ["logits", "chances"]
    assert "unchanged" in lines["zeros"] and "nothing can be compared" in lines["roots"]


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


def test_named_arrays_are_not_taken_for_examples_of_one_input(tmp_path):
    model, path = model_of(tmp_path, x=("f", ["n", 3, 4, 5])), tmp_path / "inputs.npz"
    np.savez(path, images=IMAGES, masks=-IMAGES)
    with pytest.raises(ValueError, match=re.escape("['images', 'masks'], but the model's inputs are ['x']")):
        list(read_batches(path, model))
    np.savez(path, images=IMAGES)
    np.testing.assert_array_equal(np.concatenate([x for (x,) in read_batches(path, model)]), IMAGES)


def test_sparsity_for_onnx_is_refused_in_the_commands_own_words(tmp_path, capsys):
    g = Builder()
    source = g.save(tmp_path / "a.onnx", {"y": g.MatMul(g.input("x", normal(1, 64)), g.normal(64, 32))})
    assert compress(source, "--sparsity", 0.5)[0] == 2
    assert capsys.readouterr().err.startswith("mnnjax compress: --sparsity is not for ONNX")
