"""`mnnjax compress` makes up inputs for a streaming model, whose state has its batch on an inner axis."""

import pytest

from mnnjax._cli.main import main
from support.graphs import Builder


@pytest.mark.slow
def test_a_streaming_model_needs_no_calibration(tmp_path):
    g = Builder()
    x, state = (
        g.input("x", g.normal(1, 64), ["batch", 64]),
        g.input("h", g.normal(1, 1, 32), [1, "batch", 32]),
    )
    y = g.GRU(g.Unsqueeze(x, [0]), g.normal(1, 96, 64), g.normal(1, 96, 32), "", "", state, hidden_size=32)
    source, small = g.save(tmp_path / "a.onnx", {"y": y}), tmp_path / "small.onnx"
    assert main(["compress", str(source), "-o", str(small)]) == 0
    assert small.stat().st_size < source.stat().st_size / 2
