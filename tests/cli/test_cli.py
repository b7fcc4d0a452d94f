"""`mnnjax devices`, `compare` and `tune`."""

import contextlib
import importlib.metadata
import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import opencl_ffi
from mnnjax._cli.main import main
from mnnjax._ops import primitive
from support.paths import MNN_CASES

NAME = "[bold]layer[/] é.weight"


@pytest.fixture
def checkpoint(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "my model.safetensors"
    save_file({name: rng.standard_normal((48, 64), np.float32) for name in (NAME, "z.weight")}, path)
    return str(path)


@pytest.mark.whole_program
def test_devices_lists_launches_and_checks(capsys, kernels_ran):
    assert main(["devices", "--check"]) == 0
    output = capsys.readouterr().out
    assert "A test launch works" in output
    assert "ok      int4 gather" in output
    assert "FAILED" not in output


@pytest.mark.whole_program
def test_compare_runs_its_built_in_layers(capsys, kernels_ran):
    assert main(["compare", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert {row["variant"] for row in rows} == {"dense", "strassen", "sparse 90%", "int8", "int4"}
    for row in rows:
        assert row["backend_difference"] < 1e-4
        assert (row["variant"] == "strassen") == (row["algorithm"] == "strassen")
        assert row["error"] < {"int8": 0.01, "int4": 0.15, "sparse 90%": 1}.get(row["variant"], 1e-4)


def test_compare_prints_each_shape_once_with_its_name_as_text(checkpoint, capsys):
    assert main(["compare", checkpoint]) == 0
    assert f"{NAME.removesuffix('.weight')}" in (output := capsys.readouterr().out)
    assert "and 1 like it" in output
    assert "kernel error" in output and "compression loss" in output


def test_compare_times_the_kernels_that_it_names_against_one_time_for_xla(checkpoint, capsys, monkeypatch):
    kernels, call = [], opencl_ffi.call

    def noting(plan, *operands, **options):
        kernels.append(plan.launches[-1].kernel)
        return call(plan, *operands, **options)

    monkeypatch.setattr(opencl_ffi, "call", noting)
    assert main(["compare", checkpoint, "--batch", "2", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["algorithm"] for row in rows] == ["direct", "strassen", "direct", *["batched_gemv"] * 2]
    assert kernels == ["direct", "strassen", "sparse", "quant_rows", "quant_rows"]
    assert len({row["xla_seconds"] for row in rows}) == 1


def test_compare_takes_the_geometry_of_an_mnn_file(capsys):
    assert main(["compare", str(MNN_CASES / "f32_3x3_dilated.mnn"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"][0]["error"] < 1e-5


def test_compare_fails_when_the_back_ends_disagree(checkpoint, capsys, monkeypatch):
    evaluate = primitive.evaluate
    monkeypatch.setattr(primitive, "evaluate", lambda *arguments: evaluate(*arguments) * 1.001)
    assert main(["compare", checkpoint]) != 0
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./none.safetensors"], "none.safetensors"),
        (["--sparsity", "90"], "pass 0.9"),
        (["--batch", "0"], "--batch"),
    ],
)
def test_compare_names_bad_input(arguments, message, capsys):
    assert main(["compare", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_closed_pipe_ends_a_command_quietly(checkpoint, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert main(["inspect", checkpoint, "--json"]) == 141
    assert capsys.readouterr().err == ""


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"mnnjax {importlib.metadata.version('mnnjax')}\n"


def test_generate_checks_its_seed_before_it_loads_a_model(capsys):
    assert main(["generate", "./none", "text", "--seed", "-1"]) == 2
    assert "--seed=-1" in capsys.readouterr().err


@pytest.mark.whole_program
def test_tune_remembers_every_variant(checkpoint, tuned_folder, capsys):
    assert main(["tune", checkpoint, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["rows"]) == len(list(tuned_folder.iterdir())) == 5


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("name", "shapes"), [("timm/resnet18.a1_in1k", 12), ("HuggingFaceTB/SmolLM2-135M", 5)]
)
def test_compare_real_checkpoints(name, shapes, capsys, kernels_ran):
    assert main(["compare", name, "--json"]) == 0
    assert len({row["layer"] for row in json.loads(capsys.readouterr().out)["rows"]}) == shapes
