"""Find the fastest kernel settings for each distinct layer on this device, and remember them."""

import argparse
import dataclasses
import json
from typing import Any

import mnnjax as mj
import opencl_ffi
from mnnjax._cli.layers import add_layer_arguments, sample_layers, with_weights
from mnnjax._cli.output import print_table

add_arguments = add_layer_arguments


def run(args: argparse.Namespace) -> int:
    layers, device = sample_layers(args), opencl_ffi.current_device()
    rows: list[dict[str, Any]] = []
    for layer, weight in with_weights(layers, "Tuning"):
        x = layer.sample_input(args)
        for variant, pack in layer.packers(args.sparsity).items():
            for outcome in mj.tune(layer.op(backend="opencl"), x, pack(weight)):
                rows.append(dataclasses.asdict(outcome) | {"layer": layer.name, "variant": variant})
    if args.json:
        print(json.dumps({"device": str(device), "rows": rows}, indent=2))
        return 0
    titles = ("layer", "variant", "default ms", "tuned ms", "winner")
    cells = [
        (
            row["layer"],
            row["variant"],
            f"{row['default_seconds'] * 1e3:.3f}",
            f"{row['seconds'] * 1e3:.3f}",
            row["winner"],
        )
        for row in rows
    ]
    print_table(titles, cells, numeric=titles[2:4])
    print(f"\nRemembered for {device}, at these input sizes. To tune a whole model, call mnnjax.tune.")
    return 0
