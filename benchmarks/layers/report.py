"""Turns the results into the tables and the plot of docs/figures.md."""

import json
import pathlib
import statistics

ROOT = pathlib.Path(__file__).parents[2]

_VECTORS = {4: "128-bit", 8: "AVX2", 16: "AVX-512"}  # each has its own results, and a column of the tables
_INT8_PEERS = ("ort:int8", "mnn:int8")
_PEER_NAMES = {
    ("xla",): "dense XLA",
    ("ort",): "ORT, float activations",
    ("mnn",): "MNN",
    ("ort", "mnn"): "faster of ORT and MNN",
    _INT8_PEERS: "faster of ORT and MNN",
    ("machine:read",): "reading its bytes",
    ("mnnjax:dense",): "our dense",
    ("mnnjax:wide",): "held in 4 or 8 bits",
    ("mnnjax:wide-int8",): "held in 4 or 8 bits",
}
# Work, group of layers, peers (the fastest counts, layer by layer), and the target ratio if there is one.
COMPARISONS = [
    ("int4, 1 row, 4096 to 65536", "stream-int4", ("machine:read",), 0.85),
    ("int8, 1 row, 4096 to 65536", "stream-int8", ("machine:read",), 0.85),
    ("bfloat16, 1 row, 4096 to 16384", "stream-bfloat16", ("machine:read",), 0.85),
    ("2 and 3 bits in planes, 1 row, 4096 to 65536", "planes-under-4", ("mnnjax:wide",), 1),
    ("2 and 3 bits in planes x int8, 1 row", "planes-under-4", ("mnnjax:wide-int8",), 1),
    ("5 and 6 bits in planes, 1 row, 4096 to 65536", "planes-under-8", ("mnnjax:wide",), 1),
    ("5 and 6 bits in planes x int8, 1 row", "planes-under-8", ("mnnjax:wide-int8",), 1),
    ("int4 4096 x 4096, 1 row", "int4-1", ("xla",), 4),
    ("int4 4096 x 4096, 1 row", "int4-1", ("ort",), 2.5),
    ("int4 4096 x 4096, 8 rows", "int4-8", ("ort",), 1.7),
    ("int4 4096 x 4096, 256 rows", "int4-256", ("xla",), 1),
    ("int4 x int8, 1 row", "int4-1", _INT8_PEERS, 1.1),
    ("int4 x int8, 8 rows", "int4-8", _INT8_PEERS, 1.1),
    ("int4 x int8, 256 rows", "int4-256", _INT8_PEERS, 1.1),
    ("sparse 90%, 1x1 512 to 512 at 28", "floor-sparse", ("xla",), 3.5),
    ("sparse 90%, ResNet-50", "sparse-90", ("xla",), 5),
    ("sparse 90%, ResNet-50", "sparse-90", ("mnn",), 1.2),
    ("sparse 70%, ResNet-50", "sparse-70", ("xla",), 2.3),
    ("sparse 50%, ResNet-50", "sparse-50", ("xla",), 1.4),
    ("sparse 90%, blocks of 1, ResNet-50", "scattered-90", ("xla",), 3),
    ("dense, 1x1 512 to 512 at 28", "floor-dense", ("xla",), 0.9),
    ("dense, ResNet-50, batch 1", "dense-1", ("xla",), 1.3),
    ("dense, ResNet-50, batch 1", "dense-1", ("ort", "mnn"), 1),
    ("dense, ResNet-50, batch 8", "dense-8", ("xla",), 1.3),
    ("dense, ResNet-50, batch 8", "dense-8", ("ort", "mnn"), 1),
    ("depthwise, MobileNetV2", "depthwise", ("xla",), 1.5),
    ("depthwise, MobileNetV2", "depthwise", ("ort", "mnn"), None),
    ("Strassen, 4096 pixels, 2048 to 2048", "strassen", ("mnnjax:dense",), 1.15),
    ("Strassen, 4096 pixels, 2048 to 2048", "strassen", ("ort", "mnn"), None),
    ("Strassen, other large layers", "strassen-other", ("mnnjax:dense",), 1),
    ("gather, 4096 ids, 49152 x 576", "gather", ("xla",), 1),
]


def results_path(vector_width):
    return ROOT / f"benchmarks/results/layers-{_VECTORS[vector_width]}.json"


def markdown_table(titles, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, ["---"] * len(titles), *rows])


def _peer_name(group, peers):
    return "`jnp.take`, float table" if group == "gather" else _PEER_NAMES[peers]


def _comparisons(results):
    """Our seconds and speed ratio by layer for each comparison, which are empty if it has not run."""
    for _, group, peers, _ in COMPARISONS:
        ours = "mnnjax:int8" if peers[0].endswith("int8") else "mnnjax"
        rows = [row for row in results["layers"] if row["group"] == group]
        ratios = [min(row["seconds"][peer] for peer in peers) / row["seconds"][ours] for row in rows]
        yield [row["seconds"][ours] for row in rows], ratios


def _speed_cell(seconds, ratios):
    if not ratios:
        return ""
    ratio, losses = statistics.geometric_mean(ratios), sum(each < 1 for each in ratios)
    cell = f"**{ratio:.2f}** in {statistics.geometric_mean(seconds) * 1e3:.3g} ms"
    if len(ratios) > 1:
        cell += f"; {min(ratios):.2f} to {max(ratios):.2f}"
        cell += f", slower on {losses} of {len(ratios)}" if losses else ""
    return cell


def _speed_table(machines):
    columns = [[_speed_cell(*each) for each in _comparisons(results)] for results in machines.values()]
    rows = [
        [work, _peer_name(group, peers), *cells]
        for (work, group, peers, _), *cells in zip(COMPARISONS, *columns, strict=True)
    ]
    return markdown_table(["work", "against", *machines], rows)


def _costs(results):
    """Lists the name, the measurement and the target of each cost."""
    handler, callback = (results["overhead"][name] for name in ("handler", "callback"))
    empty, warm = (results["start-up"][name] for name in ("empty", "warm"))
    tuning, packing = list(results["tuning"].values()), results["packing"]
    auto = [
        row["seconds"]["mnnjax"]
        / min(
            row["seconds"].get(f"mnnjax:{name}", row["seconds"]["mnnjax"]) for name in ("opencl", "reference")
        )
        for row in results["layers"]
    ]
    sizes = ", ".join(f"{int(nbytes) / 1e6:.2g}" for nbytes in handler["by_weight_bytes"])

    def micros(*seconds):
        return ", ".join(f"{each * 1e6:.1f}" for each in seconds) + " µs"

    return [
        [
            "A bare launch and finish: PoCL's threaded device, its inline device",
            micros(handler["bare_launch"], handler["bare_inline_launch"]),
            "",
        ],
        [
            "The smallest op in a chain inside `jit`: compiled handler, callback",
            micros(handler["smallest_op"], callback["smallest_op"]),
            "twice a bare launch",
        ],
        [
            f"A one-row gather in a chain, from weights of {sizes} MB",
            micros(*handler["by_weight_bytes"].values()),
            "no growth",
        ],
        [
            f"ResNet-50's layers ready ({empty['builds']} builds, "
            f"{empty['launches']:g} launch a layer): empty cache, warm",
            f"{empty['seconds']:.1f} s, {warm['seconds']:.1f} s",
            "20 s, 4 s",
        ],
        [f'`"auto"` over the better back end, worst of {len(auto)} layers', f"{max(auto):.2f}", "1.10"],
        [
            f"Untuned over tuned on {len(tuning)} layers: geometric mean, worst",
            f"{statistics.geometric_mean(tuning):.2f}, {max(tuning):.2f}",
            "1.15",
        ],
        [
            "Memory of a quantized or sparse call beyond operands and result: "
            "worst of six, three at ten times the batch",
            f"{max(results['memory'].values()) / 1e6:.1f} MB",
            "32 MB",
        ],
        [
            "Min/max packing of 128256 x 4096: time, memory beyond input and result",
            f"{packing['seconds']:.1f} s, {packing['extra_bytes'] / 1e6:.0f} MB",
            "15 s, 1 GB",
        ],
    ]


def _has_costs(results):
    return {"overhead", "start-up", "tuning", "packing", "memory"} <= results.keys()


def targets(results):
    """Each figure that has a target, beside it, for the results file."""
    speeds = [
        {
            "name": f"{work}, against {_peer_name(group, peers)}",
            "measured": round(statistics.geometric_mean(ratios), 2),
            "at_least": least,
            "met": statistics.geometric_mean(ratios) >= least,
        }
        for (work, group, peers, least), (_, ratios) in zip(COMPARISONS, _comparisons(results), strict=True)
        if least and ratios
    ]
    costs = _costs(results) if _has_costs(results) else []
    return speeds + [
        {"name": name, "measured": measured, "at_most": most} for name, measured, most in costs if most
    ]


def _cost_table(machines):
    complete = {name: _costs(results) for name, results in machines.items() if _has_costs(results)}
    rows = [
        [costs[0][0], *(measured for _, measured, _ in costs)]
        for costs in zip(*complete.values(), strict=True)
    ]
    return markdown_table(["cost", *complete], rows)


def _machine_table(machines):
    rows = []
    for name, results in machines.items():
        machine, versions = results["machine"], results["versions"]
        reads = f"{machine['read_gb_per_s']:.0f} GB/s"
        rows.append([name, machine["device"], str(machine["cores"]), reads, *versions.values()])
    titles = ["machine", "device", "cores", "reads", "jax", "ONNX Runtime (ORT)", "MNN"]
    return markdown_table(titles, rows)


def _draw(axes, results):
    handles = []
    for y, (_, ratios) in enumerate(_comparisons(results)):
        if not ratios:
            continue
        ratio = statistics.geometric_mean(ratios)
        axes.barh(y, ratio - 1, left=1, color="#4878a8" if ratio >= 1 else "#c85250")
        handles = axes.plot(ratios, [y] * len(ratios), ".", color="#222", markersize=3)
    if handles:
        axes.legend(handles, ["one layer"], loc="upper right")
    axes.set(xscale="log", xlabel="times as fast as the peer", ylim=(len(COMPARISONS) - 0.4, -0.6))
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16, 32], map(str, ticks))
    axes.minorticks_off()
    axes.axvline(1, color="#222", linewidth=0.8)


def plot(path):
    from matplotlib.figure import Figure

    machines = _machines()
    figure = Figure((4 + 4 * len(machines), 0.3 * len(COMPARISONS) + 1), layout="constrained")
    panels = figure.subplots(1, len(machines), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (name, results) in zip(panels, machines.items(), strict=True):
        _draw(axes, results)
        axes.set_title(name)
    labels = [
        f"{work}  vs  {_peer_name(group, peers)}".replace("`", "") for work, group, peers, _ in COMPARISONS
    ]
    panels[0].set_yticks(range(len(labels)), labels, size=8)
    figure.savefig(path, dpi=110)


def _machines():
    paths = {name: results_path(width) for width, name in _VECTORS.items()}
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}


def tables():
    machines = _machines()
    return {
        "layer machines": _machine_table(machines),
        "layer speeds": _speed_table(machines),
        "layer costs": _cost_table(machines),
    }
