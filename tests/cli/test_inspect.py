import json

import numpy as np
from gguf import GGMLQuantizationType

import mnnjax as mj
from mnnjax._cli.main import main
from support.file_checks import normal
from support.paths import DATA, MNN_CASES
from support.writers import write_gguf


def test_json(capsys):
    assert main(["inspect", str(MNN_CASES / "f32_depthwise_relu6.mnn"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (layer,) = report["layers"]
    assert (report["format"], report["skipped"]) == ("MNN", {})
    assert (layer["shape"], layer["groups"], layer["encoding"], layer["bytes"]) == (
        [10, 1, 3, 3],
        10,
        "float32",
        360,
    )
    assert layer["options"] == {
        "stride": [2, 2],
        "padding": [[1, 1], [1, 1]],
        "dilation": [1, 1],
        "activation": "relu6",
    }


def test_a_saved_file(capsys):
    assert main(["inspect", str(DATA / "version1.safetensors")]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "quant/1 3x5x4 WIO int3 symmetric, block 2 96 B groups=2" in lines
    assert lines[-1].startswith("mnnjax, version 1. Layers: 11,")


def test_a_saved_layer_that_rounds_its_inputs(tmp_path, capsys):
    mj.save(
        path := tmp_path / "a.safetensors", {"w": mj.pack_quant(normal(8, 4), bits=8, input_range=(0, 6))}
    )
    assert main(["inspect", str(path)]) == 0
    assert "block 8, int8 grid" in capsys.readouterr().out


def test_names_stay_text(tmp_path, capsys):
    other = (np.zeros((1, 50), np.uint8), GGMLQuantizationType.IQ1_S)
    path = write_gguf(
        tmp_path / "a.gguf", {"[/b]:smile:": normal(2, 2), "\x1b[2J": normal(2, 2), "[red]": other}
    )
    assert main(["inspect", str(path)]) == 0
    out = capsys.readouterr().out
    assert "[/b]:smile:" in out and "\x1b" not in out
    assert "Skipped '[red]': IQ1_S is not a uniform grid." in out


def test_errors_are_one_line(tmp_path, capsys):
    assert main(["inspect", str(tmp_path / "absent.mnn")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "no such file" in line
