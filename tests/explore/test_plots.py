import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import mnnjax as mj
from mnnjax import explore

MATH = r"cost $\nosuchsymbol$"  # mathtext would fail on it
TABLE = pd.DataFrame(
    {
        "bytes": [400, 100, 60, 60, 61],
        "kl": [0, 1e-3, 0.1, 0.11, 0.12],
        "top1": [1, 1, 0.9, 0.8, 0.95],
        "speedup": [1, 2, 3, 3, 3],
    },
    ["original", "wide", "narrow", MATH, "other"],
)
WEIGHT = np.random.default_rng(0).standard_normal((128, 32), np.float32)


@pytest.fixture(autouse=True)
def draws_without_a_window():
    plt.switch_backend("agg")
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


@pytest.mark.parametrize(
    ("options", "frontier"),
    [({}, [60, 100, 400]), ({"y": "top1"}, [60, 61, 100]), ({"x": "speedup"}, [3, 2, 1])],
)
def test_frontier_joins_the_unbeaten_rows(options, frontier):
    ax = explore.plot_frontier(TABLE, **options)
    assert ax.lines[0].get_xdata().tolist() == frontier
    labels = [text for text in ax.texts if text.get_text()]
    assert [label.get_text() for label in labels] == list(TABLE.index)
    leaders = [text.xy for text in ax.texts if text.arrow_patch]
    assert leaders == [label.xy for label in labels if label.xyann[1]]
    boxes = [label.get_window_extent() for label in labels]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_frontier_names_what_is_missing():
    with pytest.raises(ValueError, match="no column 'metric'"):
        explore.plot_frontier(TABLE, y="metric")
    with pytest.raises(ValueError, match="no finite value"):
        explore.plot_frontier(TABLE.assign(kl=np.nan))


def test_sensitivity_shows_the_worst_layers_first():
    layers = pd.DataFrame({"sensitivity": [1.0, 6.0, 3.0]}, ["a", MATH, "c"])
    ax = explore.plot_sensitivity(explore.Report(layers, 1, 1, 0, 1, 0), top=2)
    assert [label.get_text() for label in ax.get_yticklabels()] == [MATH, "c"]
    assert [bar.get_width() for bar in ax.patches] == [6, 3] and "90%" in ax.get_title()
    with pytest.raises(ValueError, match="no layer has a sensitivity"):
        explore.plot_sensitivity(explore.Report(layers * np.nan, 1, 1, 0, 1, 0))


def test_sparsity_shows_the_pattern():
    pruned = mj.prune(WEIGHT, 0.75)
    for weight in (pruned, mj.pack_sparse(pruned)):
        ax = explore.plot_sparsity(weight)
        np.testing.assert_array_equal(ax.images[0].get_array(), pruned.T != 0)
        assert ax.get_title().startswith("75%")


def test_large_pattern_is_averaged_down():
    weight = np.tile(np.array([[1], [0], [0], [0]], np.float32), (512, 3))
    image = explore.plot_sparsity(weight).images[0].get_array()
    assert image.shape == (3, 512) and (image == 0.25).all()


def test_quant_errors_overlay():
    ax = Figure().subplots()
    for bits in (3, 4):
        assert explore.plot_quant_error(WEIGHT, mj.pack_quant(WEIGHT, bits=bits), ax=ax) is ax
    coarse, fine = (patch.get_data().edges[-1] for patch in ax.patches)
    assert coarse / fine == pytest.approx(15 / 7, rel=0.1)
    assert len(ax.get_legend().get_texts()) == 2
    with pytest.raises(ValueError, match=r"shape \(32, 128\)"):
        explore.plot_quant_error(WEIGHT.T, mj.pack_quant(WEIGHT))
