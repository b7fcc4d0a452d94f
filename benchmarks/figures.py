"""Rewrites the tables of docs/figures.md and the README from benchmarks/results. It measures nothing.

A table stands between `<!-- its name -->` and `<!-- end -->`.
"""

import collections
import json
import math
import re
import statistics

from benchmarks.layers import report as layers
from benchmarks.layers.report import ROOT, markdown_table
from benchmarks.models import report as models
from benchmarks.shapes import RESNET50

PAGES = (ROOT / "README.md", ROOT / "docs/figures.md")


def _results(name):
    return json.loads((ROOT / f"benchmarks/results/{name}.json").read_text())


def _mb(nbytes):
    return f"{nbytes / 1e6:.1f}"


def _number(value):
    """Three digits, without an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _sparse_headline(rows):
    dense, sparse = rows["dense"], rows["pruned in training"]
    accuracy = f"{sparse['accuracy']:.1%} on Fashion-MNIST, from {dense['accuracy']:.1%}"
    return f"A CNN trained {sparse['zeros']:.0%} sparse", [sparse["speedup"], None], accuracy


def _headline():
    speeds = models.headline_speeds(_results("models"))
    rise = _results("accuracy")["four_bits"]["rows"]["in sequence"]["rise"]
    rows = [
        ("SmolLM2-135M at 4 bits, decoding", speeds["4 bits"], f"Perplexity +{rise:.1%}, calibrated"),
        ("ResNet-50 in float32", speeds["float32"], "Random weights"),
        ("ResNet-50 in int8", speeds["int8"], "Random weights"),
        _sparse_headline(_results("sparse_cnn")["rows"]),
    ]
    return markdown_table(
        ["Model", "Speed over plain JAX", "Speed over the fastest peer", "Accuracy"],
        [
            [model, *(f"{ratio:.2f}" if ratio else "" for ratio in ratios), accuracy]
            for model, ratios, accuracy in rows
        ],
    )


def _measured(accuracy, titles):
    """Yields the title and row for each `(part, row's name)` that has been run."""
    for (part, name), title in titles.items():
        if part in accuracy:
            yield title, accuracy[part]["rows"][name]


def _decoder_accuracy(accuracy):
    titles = {
        ("eight_bits", "without data"): "8 bits, the default",
        ("without_data", "without data"): "4 bits, without data",
        ("own_text", "in sequence"): "4 bits, calibrated on text that the model writes",
        ("four_bits", "in sequence"): "4 bits, calibrated on other WikiText",
    }
    rows = []
    for title, row in _measured(accuracy, titles):
        cost = f"{row['cpu_seconds']:,.0f}", f"{row['peak_bytes'] / 1e9:.1f}"
        rows.append([title, _mb(row["bytes"]), f"{row['rise']:.1%}", f"{row['kl']:.3f}", *cost])
    columns = ["Weights", "MB", "Rise in perplexity", "KL divergence", "CPU seconds", "Peak memory, GB"]
    return markdown_table(columns, rows)


def _photo_row(title, row):
    scores = f"{row['top1']:.1%}", f"{row['agreement']:.1%}", f"{row['kl']:.3f}"
    return [title, _mb(row["bytes"]), *scores, f"{row['cpu_seconds']:,.0f}" if "cpu_seconds" in row else ""]


def _photo_accuracy(accuracy):
    rows = []
    for key, model in {"resnet18": "ResNet-18", "resnet50": "ResNet-50", "vit": "ViT-base"}.items():
        titles = {
            (f"auto_{key}", "float"): f"**{model}**, float32",
            (f"top1_{key}", "default"): "8 bits, the default",
            (f"top1_{key}", "int8"): "`mj.Int8()`, on 64 photos",
            (f"auto_{key}", "auto"): "`mj.Auto()`, on 128 photos",
            (f"calibrated_{key}", "calibrated"): "4 bits, on 32 photos",
            (f"top1_{key}", "4 bits without data"): "4 bits, without data",
        }
        rows += [_photo_row(title, row) for title, row in _measured(accuracy, titles)]
    return markdown_table(["Weights", "MB", "Top-1", "Agreement", "KL divergence", "CPU seconds"], rows)


def _bounds(accuracy):
    bounds = {
        "bound_kl": ("`max_kl=0.1`", "A KL divergence of {kl:.3f}"),
        "bound_snr": ("`min_snr_db=30`", "{snr_db:.1f} dB"),
        "bound_metric": ("Top-1 as `metric`, with `max_drop=0.02`", "A drop of {drop:.3f}"),
    }
    rows = []
    for part, (bound, reached) in bounds.items():
        if part in accuracy:
            exact, row = (accuracy[part]["rows"][name] for name in ("float", "auto"))
            derived = {"snr_db": -10 * math.log10(row["squared_error"]), "drop": exact["top1"] - row["top1"]}
            rows.append([bound, _mb(row["bytes"]), reached.format(**row, **derived)])
    return markdown_table(["Bound", "MB", "On the scored photos"], rows)


def _agreement(first_title, rows):
    return markdown_table(
        [first_title, "MB", "KL divergence", "Top-1 agreement"],
        [[name, _mb(row["bytes"]), f"{row['kl']:.2f}", f"{row['top1']:.0%}"] for name, row in rows.items()],
    )


def _sparse_cnn():
    rows = _results("sparse_cnn")["rows"]
    return markdown_table(
        ["Weights", "Zeros", "MB", "Accuracy", "ms", "Speed over our dense kernels"],
        [
            [
                name,
                f"{row['zeros']:.1%}",
                f"{row['MB']:.2f}",
                f"{row['accuracy']:.1%}",
                _number(row["ms"]),
                f"{rows['dense']['ms'] / row['ms']:.2f}",
            ]
            for name, row in rows.items()
            if row["accuracy"] is not None
        ],
    )


def _exported_accuracy(graphs):
    runtimes = graphs["accuracy"]["rows"]
    rows = {f"{runtime}: {name}": row for runtime in runtimes for name, row in runtimes[runtime].items()}
    return _agreement("Runtime and quantizer", rows)


def _graph_speeds(graphs):
    rows = []
    for file, race in graphs["speed"]["rows"].items():
        theirs = [race[name]["ms"]["call"] for name in ("runtime", "runtime, on the file written back")]
        for ours, ratio in race["times_its_speed"].items():
            times = map(_number, [race[ours]["ms"]["call"], *theirs])
            rows.append([file + ours.removeprefix("ours"), *times, f"**{ratio:.2f}**"])
    titles = ["File", "mnnjax, ms", "Its runtime, ms", "The same after `export_model`, ms"]
    return markdown_table([*titles, "Our speed over the faster"], rows)


def _integer_graphs(graphs):
    rows = []
    for file, race in graphs["integers"]["rows"].items():
        engines = race["ours"], race["runtime"]
        errors = [f"{engine['error']:.3f}" for engine in engines]
        for phase, ratio in race["times_its_speed"].items():
            times = [_number(engine["ms"][phase]) for engine in engines]
            rows.append([f"{file}, {phase}", *times, f"**{ratio:.2f}**", *errors])
    titles = ["File", "Ours, ms", "ONNX Runtime's, ms", "Our speed over its", "Our error", "Its error"]
    return markdown_table(titles, rows)


def _graph_costs(graphs):
    cost = graphs["cost"]
    formats = [cost[".onnx"], cost[".mnn"]]
    rows = [
        [
            f"Peak memory over file size: {name}",
            *(f"{costs['peak_over_file'][name]:.2f}" for costs in formats),
        ]
        for name in sorted(formats[0]["peak_over_file"])
    ] + [
        [f"CPU seconds to {name} {nodes:,} nodes", *(f"{costs['seconds'][name][i]:.1f}" for costs in formats)]
        for name in ("import", "export")
        for i, nodes in enumerate(cost["nodes"])
    ]
    return markdown_table(["Cost", "ONNX", "`.mnn`"], rows)


def _import_memory():
    rows = [
        [name, f"{row['peak_over_file']:.2f}", f"{row['resource_bytes'] / row['file_bytes']:.2f}"]
        for name, row in _results("import_memory").items()
    ]
    return markdown_table(["File", "Peak memory over file size", "The resources alone"], rows)


def _cuda_models():
    results = _results("gpu_models")
    rows = [
        [name, _number(row["mnnjax_ms"]), _number(row["jax_ms"]), f"**{row['reached']:.2f}**"]
        for name, row in results["work"].items()
        if "mnnjax_ms" in row
    ]
    table = markdown_table(["Work", "mnnjax, ms", "Plain JAX, ms", "Speed-up"], rows)
    return f"On an {results['device']}, with jax {results['jax']}.\n\n{table}"


def _cuda_chains():
    """A cell has the lowest and the highest ratio among the shapes."""
    results, ratios = _results("gpu_chains"), collections.defaultdict(dict)
    for title, forms in results["work"].items():
        _, dtype, rows = title.split(", ")
        for form, row in forms.items():
            if form != "plain_ms":
                ratios[f"{form}, {dtype}"].setdefault(rows.split()[0], []).append(row["reached"])
    counts = list(next(iter(ratios.values())))
    rows = [
        [
            name,
            *(
                f"{min(found[count]):.2f}-{max(found[count]):.2f}" if count in found else ""
                for count in counts
            ),
        ]
        for name, found in ratios.items()
    ]
    return markdown_table(["Our speed over the plain model, by rows", *counts], rows)


def _gpu_calibration():
    results = _results("gpu_calibration")
    first, later = (results[name]["seconds"] for name in ("first layer", "next layer"))
    return (
        f"On an {results['device']}, calibrating one layer of an 8B decoder on 128 windows takes {later} s. "
        f"The first layer also compiles, and takes {first} s."
    )


def _regions():
    results = _results("gpu_regions")
    rows = [[name, _number(row["ms"]), f"{row['first_call_s']:.1f}"] for name, row in results["work"].items()]
    table = markdown_table(["Work", "ms", "First call, s"], rows)
    return f"On an {results['device']}, with jax {results['jax']}.\n\n{table}"


def _gpu_layers():
    results = _results("gpu")
    peers = {"int4pack": "PyTorch's int4", "cublas_bf16": "cuBLAS, bfloat16", "cublas_f32": "cuBLAS, float32"}
    products = [
        [name, *(_number(row["device_us"][engine]) for engine in ("mnnjax", *peers)), _number(row["host_us"])]
        for name, row in results["layers"].items()
        if name.startswith("int4")
    ]

    def mean(variant, engine):
        """A layer that the variant does not apply to counts as dense."""
        found = results["layers"]
        rows = [found.get(f"{variant} {shape}", found[f"dense {shape}"]) for shape in RESNET50]
        return statistics.geometric_mean(row["device_us"][engine] for row in rows)

    variants = {"dense": "dense", "winograd": "dense, `winograd=True`", "sparse": "90% sparse"}
    convolutions = [[title, _number(mean(variant, "mnnjax"))] for variant, title in variants.items()]
    convolutions.append(["cuDNN, dense float32", _number(mean("dense", "cudnn"))])
    titles = ["Rows x inputs>outputs, µs", "mnnjax", *peers.values(), "mnnjax, host to host"]
    return "\n\n".join(
        [
            f"On an {results['device']}, with jax {results['versions']['jax']} and "
            f"PyTorch {results['versions']['torch']}.",
            markdown_table(titles, products),
            markdown_table(["ResNet-50's layers at batch 32", "Geometric mean, µs"], convolutions),
        ]
    )


def _tables():
    accuracy, graphs = _results("accuracy"), _results("graphs")
    return layers.tables() | {
        "headline": _headline(),
        "models": models.tables(_results("models")),
        "decoder accuracy": _decoder_accuracy(accuracy),
        "photo accuracy": _photo_accuracy(accuracy),
        "bounds": _bounds(accuracy),
        "sparse cnn": _sparse_cnn(),
        "exported accuracy": _exported_accuracy(graphs),
        "graph speeds": _graph_speeds(graphs),
        "integer graphs": _integer_graphs(graphs),
        "graph costs": _graph_costs(graphs),
        "import memory": _import_memory(),
        "cuda models": _cuda_models(),
        "cuda chains": _cuda_chains(),
        "gpu calibration": _gpu_calibration(),
        "regions": _regions(),
        "gpu layers": _gpu_layers(),
    }


def filled(page):
    """The page's text, with every table as the results now have it."""
    tables = _tables()
    return re.sub(
        r"<!-- ([\w ]+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n\n{tables[match[1]]}\n\n<!-- end -->",
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


def write():
    for page in PAGES:
        page.write_text(filled(page), encoding="utf-8")
    layers.plot(ROOT / "docs/figures.png")


if __name__ == "__main__":
    write()
