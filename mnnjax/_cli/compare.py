"""Pack each distinct layer as every variant, and print its size, error and speed beside dense XLA."""

import argparse
import functools
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import mnnjax as mj
import opencl_ffi
from mnnjax._cli.layers import SampleLayer, add_layer_arguments, sample_layers, with_weights
from mnnjax._cli.output import print_table
from mnnjax._ops.convolution.geometry import make_geometry
from mnnjax._ops.resource import Resource, format_bytes
from mnnjax._ops.tolerance import agrees, largest_finite
from opencl_ffi import tuning

add_arguments = add_layer_arguments

_LEGEND = """
ms: the fastest of many calls, for which a layer's variants and XLA take turns.
kernel error: the largest difference from plain JAX on the same packed weight, over the largest output."""
_LOSS = """\
compression loss: how far the packed weight itself moves the output, as RMS on random inputs, on any back end.
  This is plain rounding and pruning. Calibration lowers it, and a model this sparse needs training."""
_RANDOM_WEIGHTS = """\
These weights are random. To see what compressing costs real ones, name a checkpoint."""


def _dense_xla(layer: SampleLayer, x: jax.Array, weight: jax.Array) -> jax.Array:
    """The layer as a JAX user would write it, on a `[taps, I, O]` weight."""
    spec, options = layer.spec, {"stride": 1, "padding": "SAME", "dilation": 1} | layer.options
    image, kernel = (x.shape[1:-1], spec.kernel) if spec.kernel else ((1,), (1,))
    geometry = make_geometry(
        "compare", len(x), image, kernel, options["stride"], options["padding"], options["dilation"]
    )
    if spec.is_pointwise and geometry.is_plain_product:
        return x.reshape(-1, spec.in_channels) @ weight[0]
    return jax.lax.conv_general_dilated(
        x.reshape(len(x), *geometry.image, spec.in_channels),
        weight.reshape(*geometry.kernel, *weight.shape[1:]),
        geometry.stride,
        geometry.padding,
        rhs_dilation=geometry.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=spec.groups,
    )


def _variants(
    layer: SampleLayer, weight: np.ndarray, x: jax.Array, sparsity: float
) -> Iterator[tuple[str, Resource, str]]:
    """Each variant's name, its packed weight, and the algorithm that it runs."""
    for variant, pack in layer.packers(sparsity).items():
        if variant != "strassen":
            resource = pack(weight)
            yield variant, resource, mj.explain(layer.op(backend="opencl"), x, resource).algorithm
        elif x.size > layer.spec.in_channels:  # Strassen halves the rows, so it needs more than one.
            yield variant, pack(weight), "strassen"


def _compare_layer(layer: SampleLayer, weight: np.ndarray, args: argparse.Namespace) -> list[dict[str, Any]]:
    x = layer.sample_input(args)
    plain = jax.device_put(np.ascontiguousarray(layer.spec.to_matrix(weight).transpose(1, 2, 0)))
    runs = {"xla": functools.partial(jax.jit(functools.partial(_dense_xla, layer)), x, plain)}
    with jax.default_matmul_precision("highest"):  # On a GPU, the default that is timed rounds to TF32.
        exact = np.asarray(runs["xla"](), np.float64).ravel()
    if not exact.size:
        raise ValueError(f"the kernel of {layer.name!r} does not fit an input of {x.shape}. Raise --image.")
    rows: list[dict[str, Any]] = []
    for variant, resource, algorithm in _variants(layer, weight, x, args.sparsity):
        # A back end and an algorithm that are named run or raise, so the row times what it says.
        op = layer.op(backend="opencl", algorithm=algorithm)
        assert mj.explain(op, x, resource).algorithm == algorithm
        runs[variant] = functools.partial(jax.jit(op), x, resource)
        got, expected = np.asarray(runs[variant]()), np.asarray(layer.op(backend="reference")(x, resource))
        rows.append(
            {
                "layer": layer.name,
                "count": layer.count,
                "shape": layer.spec.shape,
                "input": x.shape,
                "variant": variant,
                "algorithm": algorithm,
                "bytes": resource.nbytes,
                "error": float(np.linalg.norm(got.ravel() - exact) / (np.linalg.norm(exact) or 1)),
                "backend_difference": float(np.abs(got - expected).max() / (largest_finite(expected) or 1)),
                "backends_agree": agrees(got, expected, algorithm),
            }
        )
    seconds = tuning.best_times(runs)
    return [row | {"seconds": seconds[row["variant"]], "xla_seconds": seconds["xla"]} for row in rows]


def _print_layer(rows: list[dict[str, Any]], shows_loss: bool) -> None:
    first = rows[0]
    others = f" and {first['count'] - 1} like it" if first["count"] > 1 else ""
    shape, x = ("x".join(map(str, first[key])) for key in ("shape", "input"))
    print(f"\n{first['layer']!r}{others}: weight {shape}, input {x}, XLA {first['xla_seconds'] * 1e3:.3f} ms")
    titles = ["variant", "kernel", "size", "ms", "speed-up", "kernel error"]
    if shows_loss:
        titles.append("compression loss")
    cells = []
    for row in rows:
        speed_up = row["xla_seconds"] / row["seconds"]
        line = (
            row["variant"],
            row["algorithm"],
            format_bytes(row["bytes"]),
            f"{row['seconds'] * 1e3:.3f}",
            f"{speed_up:.1f}x" if speed_up < 10 else f"{speed_up:.0f}x",
            f"{row['backend_difference']:.0e} {'ok' if row['backends_agree'] else 'WRONG'}",
            f"{row['error']:.1%}",
        )
        cells.append(line[: len(titles)])
    print_table(titles, cells, numeric=titles[2:])


def run(args: argparse.Namespace) -> int:
    layers, device = sample_layers(args), opencl_ffi.current_device()
    by_layer = [_compare_layer(layer, weight, args) for layer, weight in with_weights(layers, "Comparing")]
    rows = [row for layer_rows in by_layer for row in layer_rows]
    if args.json:
        print(json.dumps({"device": str(device), "rows": rows}, indent=2))
    else:
        print(f"OpenCL on {device}, through jit, beside dense float32 XLA.")
        for layer_rows in by_layer:
            _print_layer(layer_rows, shows_loss=args.checkpoint is not None)
        print(_LEGEND, _RANDOM_WEIGHTS if args.checkpoint is None else _LOSS, sep="\n")
    if all(row["backends_agree"] for row in rows):
        return 0
    raise opencl_ffi.DeviceError("a kernel is wrong. Please report it, with `mnnjax devices --check`.")
