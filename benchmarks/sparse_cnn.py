"""Runs the notebook on sparsity in place, and records its last table: a CNN pruned on Fashion-MNIST.

It needs the notebooks extra, and Debian's dataset-fashion-mnist or a folder named by $FASHION_MNIST.
"""

import json
import os
import sys

from benchmarks.accuracy import target
from benchmarks.layers.report import ROOT

NOTEBOOK = ROOT / "notebooks/3-sparsity.ipynb"


def main() -> int:
    import nbclient
    import nbformat

    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # They are widgets, which a saved notebook cannot show.
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell('print(table.to_json(orient="index"))'))
    nbclient.execute(notebook, record_timing=False, store_widget_state=False)
    rows = json.loads(notebook.cells.pop().outputs[0].text)
    nbformat.write(notebook, NOTEBOOK)
    dense, sparse = rows["dense"], rows["pruned in training"]
    targets = [
        target("zeros", sparse["zeros"], 0.9, at_least=True),
        target("loss of accuracy", dense["accuracy"] - sparse["accuracy"], 0.01),
        target("speed over the dense kernels", dense["ms"] / sparse["ms"], 3, at_least=True),
    ]
    results = json.dumps({"rows": rows, "targets": targets}, indent=1)
    (ROOT / "benchmarks/results/sparse_cnn.json").write_text(results + "\n")
    print(results)
    return 0 if all(goal["met"] for goal in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
