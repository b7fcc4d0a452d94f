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
from mnnjax._ops.resource import format_bytes
from mnnjax._ops.tolerance import agrees, largest_finite
from opencl_ffi import tuning

add_arguments = add_layer_arguments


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


def _compare_layer(
    layer: SampleLayer, weight: np.ndarray, args: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    x = layer.sample_input(args)
    plain = jax.device_put(np.ascontiguousarray(layer.spec.to_matrix(weight).transpose(1, 2, 0)))
    xla = functools.partial(jax.jit(functools.partial(_dense_xla, layer)), x, plain)
    with jax.default_matmul_precision("highest"):  # on a GPU, the default that is timed rounds to TF32
        exact = np.asarray(xla(), np.float64).ravel()
    if not exact.size:
        raise ValueError(f"the kernel of {layer.name!r} does not fit an input of {x.shape}. Raise --image.")
    for variant, pack in layer.packers(args.sparsity).items():
        resource, op = pack(weight), layer.op(backend="opencl")
        ours = functools.partial(jax.jit(op), x, resource)
        algorithm = mj.explain(op, x, resource).algorithm
        got, expected = np.asarray(ours()), np.asarray(layer.op(backend="reference")(x, resource))
        seconds = tuning.race({"ours": ours, "xla": xla}, lambda _: True)
        yield {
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
            "seconds": seconds["ours"],
            "xla_seconds": seconds["xla"],
        }


def _print_layer(rows: list[dict[str, Any]]) -> None:
    first = rows[0]
    others = f" and {first['count'] - 1} like it" if first["count"] > 1 else ""
    shape, x = ("x".join(map(str, first[key])) for key in ("shape", "input"))
    print(f"\n{first['layer']!r}{others}: weight {shape}, input {x}")
    titles = ("variant", "kernel", "size", "error", "back ends", "ms", "XLA ms", "speed-up")
    cells = [
        (
            row["variant"],
            row["algorithm"],
            format_bytes(row["bytes"]),
            f"{row['error']:.2%}",
            f"{row['backend_difference']:.0e}" + ("" if row["backends_agree"] else " DIFFER"),
            f"{row['seconds'] * 1e3:.3f}",
            f"{row['xla_seconds'] * 1e3:.3f}",
            f"{row['xla_seconds'] / row['seconds']:.1f}x",
        )
        for row in rows
    ]
    print_table(titles, cells, numeric=titles[2:])


def run(args: argparse.Namespace) -> int:
    layers, device = sample_layers(args), opencl_ffi.current_device()
    by_layer = [list(_compare_layer(*each, args)) for each in with_weights(layers, "Comparing")]
    rows = [row for each in by_layer for row in each]
    if args.json:
        print(json.dumps({"device": str(device), "rows": rows}, indent=2))
    else:
        print(f"OpenCL on {device}, through jit, beside dense float32 XLA.")
        print("error: RMS against the float layer. back ends: OpenCL against the JAX reference.")
        for each in by_layer:
            _print_layer(each)
    if all(row["backends_agree"] for row in rows):
        return 0
    raise opencl_ffi.DeviceError("the back ends disagree. Please report it, with `mnnjax devices --check`.")
