"""List the layers of a .mnn, GGUF, ONNX or safetensors model, or of a file from mnnjax.save."""

import argparse
import json
import math
from typing import Any

from mnnjax._cli.output import plain_text, print_table
from mnnjax._formats.contents import Contents
from mnnjax._formats.importing import read_contents
from mnnjax._ops.resource import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a model file, or the folder or hub name of a safetensors checkpoint")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _report(contents: Contents) -> dict[str, Any]:
    layers = [
        {
            "name": name,
            "shape": layer.spec.shape,
            "layout": layer.spec.layout,
            "groups": layer.spec.groups,
            "stack": layer.stack_shape,
            "encoding": layer.encoding,
            "bytes": layer.nbytes,
            "options": layer.options,
        }
        for name, layer in contents.layers.items()
    ]
    arrays = [
        {"name": name, "shape": array.shape, "dtype": array.dtype, "bytes": array.nbytes}
        for name, array in contents.arrays.items()
    ]
    return {"format": contents.format, "layers": layers, "arrays": arrays, "skipped": contents.skipped}


def _settings(layer: dict[str, Any]) -> str:
    """The settings in which a layer differs from a plain product."""
    settings = {"stack": layer["stack"], "groups": layer["groups"], **layer["options"]}
    plain = (None, (), 1, (1,), (1, 1), ((0, 0),), ((0, 0), (0, 0)))
    return " ".join(
        f"{name}={value}".replace(" ", "") for name, value in settings.items() if value not in plain
    )


def run(args: argparse.Namespace) -> int:
    contents = read_contents(args.file)
    report = _report(contents)
    if args.json:
        print(json.dumps(report, indent=2))
        return 0
    rows = [
        (
            layer["name"],
            f"{'x'.join(map(str, layer['shape']))} {layer['layout']}",
            layer["encoding"],
            format_bytes(layer["bytes"]),
            _settings(layer),
        )
        for layer in report["layers"]
    ]
    print_table(("layer", "shape", "encoding", "size", "settings"), rows, numeric=["size"])
    # Layers that share a weight share the function that builds it, and are counted once.
    distinct = {layer.build: layer for layer in contents.layers.values()}.values()
    weights = sum(math.prod((*layer.stack_shape, *layer.spec.shape)) for layer in distinct)
    print(
        f"\n{contents.format}. Layers: {len(contents.layers)}, with {weights:,} weights in "
        f"{format_bytes(sum(layer.nbytes for layer in distinct))}. Other arrays: {len(contents.arrays)}, in "
        f"{format_bytes(sum(array.nbytes for array in contents.arrays.values()))}."
    )
    for name, reason in contents.skipped.items():
        print(plain_text(f"Skipped {name!r}: {reason}."))
    return 0
