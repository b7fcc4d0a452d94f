import json

import numpy as np
import pytest

from support.paths import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


def plots(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def test_notebooks_are_saved_with_the_outputs_of_one_clean_run():
    assert len(NOTEBOOKS) >= 7
    for path in NOTEBOOKS:
        notebook = json.loads(path.read_text(encoding="utf-8"))
        counts = [cell["execution_count"] for cell in notebook["cells"] if cell["cell_type"] == "code"]
        assert counts == list(range(1, len(counts) + 1)), path.name
        assert plots(notebook), path.name
        assert not [o for o in outputs(notebook) if o["output_type"] == "error" or o.get("name") == "stderr"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Stands in for a folder of labelled photos. Its labels are wrong, but its pictures are real."""
    import skimage.data
    from PIL import Image

    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    sources = [getattr(skimage.data, name)() for name in ("astronaut", "chelsea", "coffee", "rocket")]
    for label in range(1000):
        top, left = rng.integers(150, size=2)
        Image.fromarray(sources[label % 4][top : top + 150, left : left + 200]).save(
            folder / f"{label:03}.jpg"
        )
    return folder


@pytest.mark.real_model
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs(path, photos, monkeypatch):
    import nbclient  # from the notebooks extra, which the other tests do without
    import nbformat

    monkeypatch.setenv("PHOTOS", str(photos))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    saved_plots = plots(notebook)
    assert plots(nbclient.execute(notebook, timeout=1200)) == saved_plots
