"""The layers that `compare` and `tune` work on: a checkpoint's distinct shapes, or built-in ones."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import mnnjax as mj
from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.importing import iter_float_layers, summarize
from mnnjax._ops.resource import Resource
from mnnjax._progress import track
from mnnjax._weight_spec import WeightSpec, whole_number

_BUILT_IN = {
    "language model, 4096 to 4096": WeightSpec((4096, 4096), "IO"),
    "ResNet 1x1": WeightSpec((1, 1, 512, 512), "HWIO"),
    "ResNet 3x3": WeightSpec((3, 3, 128, 128), "HWIO"),
    "MobileNet depthwise": WeightSpec((3, 3, 1, 192), "HWIO", groups=192),
}


@dataclasses.dataclass
class SampleLayer:
    """The first layer of its shape, standing for `count` of them."""

    name: str
    spec: WeightSpec
    read_weight: Callable[[], np.ndarray]
    options: dict[str, Any]
    count: int = 1

    def op(self, **options: Any) -> Callable[..., jax.Array]:
        if not self.spec.kernel:
            return functools.partial(mj.linear, **options)
        geometry = {key: value for key, value in self.options.items() if key != "activation"}
        return functools.partial(mj.conv, **geometry, **options)

    def sample_input(self, args: argparse.Namespace) -> jax.Array:
        shape = (args.batch, *(args.image for _ in self.spec.kernel), self.spec.in_channels)
        return jax.device_put(np.random.default_rng(0).standard_normal(shape, np.float32))

    def packers(self, sparsity: float) -> dict[str, Callable[[np.ndarray], Resource]]:
        """Returns a packer for each variant that this layer can take, by the variant's name."""
        axes: dict[str, Any] = {"layout": self.spec.layout, "groups": self.spec.groups}
        block_oc = 4 if self.spec.group_outputs >= 4 else 1

        def pack_pruned(weight: np.ndarray) -> Resource:
            return mj.pack_sparse(mj.prune(weight, sparsity, block_oc=block_oc, **axes), **axes)

        packers: dict[str, Any] = {"dense": functools.partial(mj.pack_dense, winograd=True, **axes)}
        if self.spec.is_pointwise:
            packers["strassen"] = functools.partial(mj.pack_strassen, layout=self.spec.layout)
        packers[f"sparse {sparsity:.0%}"] = pack_pruned
        return packers | {
            f"int{bits}": functools.partial(mj.pack_quant, bits=bits, **axes) for bits in (8, 4)
        }


def add_layer_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        nargs="?",
        help="a safetensors, .mnn, GGUF or ONNX file, a folder or a hub name (default: built-in layers)",
    )
    parser.add_argument("--batch", type=int, default=1, help="images, or rows of a linear layer (default: 1)")
    parser.add_argument("--image", type=int, default=28, help="side of a convolution's input (default: 28)")
    parser.add_argument("--sparsity", type=float, default=0.9, help="share of blocks pruned (default: 0.9)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _random_weight(spec: WeightSpec) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(spec.shape, np.float32)


def sample_layers(args: argparse.Namespace) -> list[SampleLayer]:
    whole_number("options", "--batch", args.batch)
    whole_number("options", "--image", args.image)
    if not 0 <= args.sparsity < 1:
        raise ValueError(f"--sparsity={args.sparsity} must be at least 0 and below 1. For 90%, pass 0.9.")
    if args.checkpoint is None:
        return [
            SampleLayer(name, spec, functools.partial(_random_weight, spec), {})
            for name, spec in _BUILT_IN.items()
        ]
    distinct: dict[Any, SampleLayer] = {}
    skipped: dict[str, str] = {}
    for name, spec, read_weight, options in iter_float_layers(args.checkpoint, skipped):
        key = (spec.matrix_shape, spec.kernel, spec.groups, options.get("stride"), options.get("dilation"))
        distinct.setdefault(key, SampleLayer(name, spec, read_weight, options, count=0)).count += 1
    if skipped:
        print(f"Left out of {args.checkpoint}:{summarize(skipped, most_lines=4)}", file=sys.stderr)
    if not distinct:
        raise ValueError(
            f"{args.checkpoint} has no matrix or convolution weight to work on. See `mnnjax inspect`."
        )
    return list(distinct.values())


def with_weights(layers: list[SampleLayer], activity: str) -> Iterator[tuple[SampleLayer, np.ndarray]]:
    """Reads one weight at a time, showing progress. One that cannot be read is skipped, unless all are."""
    failures = 0
    for layer in track(layers, activity):
        try:
            weight = layer.read_weight()
        except UnsupportedLayer as reason:
            failures += 1
            if failures == len(layers):
                raise
            print(f"Left out {reason}", file=sys.stderr)
        else:
            yield layer, weight
