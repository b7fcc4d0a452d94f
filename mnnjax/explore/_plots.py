"""Four plots. Each draws on the axes given, or on a new figure, and returns the axes."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from mnnjax._compress.solvers.knapsack import undominated
from mnnjax._divergence import decibels
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.rearrange import check_single, unpack
from mnnjax._ops.resource import ceil_div, is_resource
from mnnjax._weight_spec import host_matrix, whole_number

_AXIS_LABELS = {
    "kl": "KL divergence from the original (nats)",
    "top1": "top-1 agreement with the original",
    "snr_db": "output signal-to-noise ratio (dB)",
    "speedup": "speed, relative to the original",
    "bytes": "size",
}
_MOST_PIXELS = 512  # along a side of a sparsity pattern


def _axes(ax: Axes | None, height: float = 4.2) -> Axes:
    return plt.subplots(figsize=(7.5, height), layout="constrained")[1] if ax is None else ax


def _label_points(ax: Axes, names: Any, xs: np.ndarray, ys: np.ndarray) -> None:
    """Puts each name at the nearest spot by its point that is inside the axes and covers nothing."""
    ax.figure.canvas.draw()
    frame, points = ax.get_window_extent(), ax.transData.transform(np.column_stack([xs, ys]))
    spots = [(side * 8, rise) for rise in (0, 16, -16, 28, -28, 40, -40, 52, -52) for side in (1, -1)]
    taken: list[Any] = []
    for name, x, y in zip(names, xs, ys, strict=True):
        for spot in [*spots, spots[0]]:
            text = ax.annotate(
                str(name),
                (x, y),
                spot,
                textcoords="offset points",
                ha="left" if spot[0] > 0 else "right",
                va="center",
                fontsize="small",
                parse_math=False,
                in_layout=False,
            )
            box = text.get_window_extent().padded(1)
            inside = frame.contains(*box.min) and frame.contains(*box.max)
            if inside and not box.count_overlaps(taken) and not box.padded(4).count_contains(points):
                break
            text.remove()
        else:
            ax.add_artist(text)
        taken.append(box)
        if spot[1]:  # away from its point, a name could pass for a neighbour's
            line = {"arrowstyle": "-", "linewidth": 0.6, "shrinkA": 0, "shrinkB": 4}
            ax.annotate("", (x, y), spot, textcoords="offset points", arrowprops=line, in_layout=False)


def plot_frontier(
    table: pd.DataFrame,
    *,
    x: str = "bytes",
    y: str = "kl",
    higher_is_better: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots accuracy against size, coloured by speed, with a line through the Pareto frontier.

    Args:
        table: From `sweep`.
        x: "bytes", "seconds" or "speedup". With the last two, the colour shows the size.
        y: "kl", "top1", "snr_db" or "metric". Rows where it is not finite are left out.
        higher_is_better: For `y`. The default is True for "top1" and "snr_db" only.
        ax: The axes to draw on.
    """
    shade = "speedup" if x == "bytes" else "bytes"
    for column in (x, y, shade):
        if column not in table:
            raise ValueError(f"plot_frontier: the table has no column {column!r}, only {list(table)}.")
    table = table[np.isfinite(table[y])]
    if table.empty:
        raise ValueError(f'plot_frontier: {y!r} has no finite value. Without logits, pass y="snr_db".')
    ax, xs, ys = _axes(ax), table[x].to_numpy(float), table[y].to_numpy(float)
    rising = y in ("top1", "snr_db") if higher_is_better is None else higher_is_better
    best = undominated(-xs if x == "speedup" else xs, -ys if rising else ys)
    ax.plot(xs[best], ys[best], color="0.75", zorder=1)
    dots = ax.scatter(xs, ys, 60, table[shade], edgecolors="0.2", zorder=2)
    units = {"bytes": EngFormatter("B"), "seconds": EngFormatter("s"), "top1": PercentFormatter(1)}
    ax.figure.colorbar(dots, ax=ax, label=_AXIS_LABELS[shade], format=units.get(shade, "{x:.3g}x"))
    if y == "kl" and ys.max() > 0:  # it spans decades, and the original's is 0
        ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(max(ys[ys > 0].min(), ys.max() * 1e-4))))
    for axis, column in ((ax.xaxis, x), (ax.yaxis, y)):
        axis.set_label_text(_AXIS_LABELS.get(column, column), parse_math=False)
        if column in units:
            axis.set_major_formatter(units[column])
    ax.margins(0.1)
    ax.autoscale_view()
    if x == "bytes":
        ax.set_xlim(left=0)
    ax.grid(color="0.92")
    ax.set_axisbelow(True)
    _label_points(ax, table.index, xs, ys)
    return ax


def plot_sensitivity(report: Any, *, top: int = 20, ax: Axes | None = None) -> Axes:
    """Plots the `top` most sensitive layers of a `Report`, a `BitAllocation` or a `SparsityAllocation`."""
    values = report.layers.sensitivity.dropna()
    if values.empty:
        raise ValueError(
            "plot_sensitivity: no layer has a sensitivity. Call compare without sensitivity=None."
        )
    shown = values.nlargest(whole_number("plot_sensitivity", "top", top))
    ax = _axes(ax, 1.2 + 0.21 * len(shown))
    ax.barh(range(len(shown)), shown)
    ax.set_yticks(range(len(shown)), shown.index, fontsize="small", parse_math=False)
    ax.set_ylim(len(shown) - 0.4, -0.6)
    ax.set_xlabel("loss in the output when only this layer is compressed")
    if len(shown) < len(values) and values.sum() > 0:
        ax.set_title(
            f"{len(shown)} of {len(values)} layers cause {shown.sum() / values.sum():.0%} of the loss"
        )
    return ax


def plot_sparsity(weight: Any, *, layout: str | None = None, ax: Axes | None = None) -> Axes:
    """Plots where a resource or a weight is not zero: output channels down, inputs in H, W, I order across.

    A side of over 512 is averaged down, so grey shows the share that is kept.
    """
    if is_resource(weight):
        check_single("plot_sparsity", weight)
        weight, layout = unpack(weight), weight.layout
    matrix = host_matrix("plot_sparsity", weight, layout)[1]
    kept = (matrix != 0).reshape(len(matrix), -1)
    image = kept
    for axis, size in enumerate(kept.shape):
        starts = np.arange(0, size, ceil_div(size, _MOST_PIXELS))
        counts = np.expand_dims(np.diff(starts, append=size), 1 - axis)
        image = np.add.reduceat(image, starts, axis, np.float32) / counts
    ax = _axes(ax)
    extent = (0, kept.shape[1], len(kept), 0)
    ax.imshow(image, "Greys", Normalize(0, 1), aspect="auto", interpolation="auto", extent=extent)
    for side in (ax.xaxis, ax.yaxis):
        side.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 4, 8, 10]))
    ax.set(xlabel="input", ylabel="output channel", title=f"{1 - kept.mean():.0%} zeros, in white")
    return ax


def plot_quant_error(
    weight: Any, resource: QuantResource, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plots how a quantized weight's errors are spread. Call it again with the same `ax` to overlay another.

    Errors are in units of the weight's root mean square. The legend gives `label`, by default the bits
    and block size, and the weight's signal-to-noise ratio.
    """
    op = "plot_quant_error"
    if not isinstance(resource, QuantResource):
        raise TypeError(f"{op}: expected a QuantResource, but got {type(resource).__name__}. Use pack_quant.")
    weight, got = np.asarray(weight, np.float32), np.asarray(unpack(resource))
    if weight.shape != got.shape:
        raise ValueError(f"{op}: the weight has shape {weight.shape}, but {resource} came from {got.shape}.")
    error = (got - weight).ravel()
    signal, noise = (float(np.square(each).mean(dtype=np.float64)) for each in (weight, error))
    error /= np.sqrt(signal) or 1
    reach = float(np.quantile(np.abs(error), 0.999)) or 1e-6
    counts, edges = np.histogram(error, 40, (-reach, reach))
    label = f"{resource.bits} bits, blocks of {resource.block_size}" if label is None else label
    label = f"{label}: {decibels(signal, noise):.1f} dB"
    ax = _axes(ax)
    ax.stairs(counts / error.size / np.diff(edges), edges, label=label, linewidth=1.5)
    ax.set(xlabel="error, over the weight's root mean square", ylabel="density")
    drawn = list(ax.patches)  # passed by hand, since a legend skips labels that start with "_"
    for text in ax.legend(drawn, [str(each.get_label()) for each in drawn], fontsize="small").get_texts():
        text.set_parse_math(False)
    return ax
