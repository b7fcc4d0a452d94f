"""timm's ResNets for inference, with batch norm folded into the convolutions."""

import dataclasses
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._formats.json_settings import Settings
from mnnjax._formats.locating import locate
from mnnjax.models._pretrained import Pretrained

Params = dict[str, Any]

# The convolutions in a block, and the blocks in each stage.
_ARCHITECTURES = {
    "resnet18": (2, (2, 2, 2, 2)),
    "resnet34": (2, (3, 4, 6, 3)),
    "resnet50": (3, (3, 4, 6, 3)),
    "resnet101": (3, (3, 4, 23, 3)),
    "resnet152": (3, (3, 8, 36, 3)),
}
# Arguments of timm's constructor that only training reads, or that the tensors' shapes give.
_HARMLESS_ARGUMENTS = (
    "drop_block_rate",
    "drop_path_rate",
    "drop_rate",
    "in_chans",
    "num_classes",
    "zero_init_last",
)
_NORM_EPSILON = 1e-5


def _conv(layer: Params, x: jax.Array, stride: int = 1) -> jax.Array:
    padding = [(size // 2, size // 2) for size in layer["kernel"].shape[:2]]
    dtype = jnp.result_type(x, layer["kernel"])
    x, kernel = jnp.asarray(x, dtype), jnp.asarray(layer["kernel"], dtype)
    y = jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return y + layer["bias"]


def _max_pool(x: jax.Array) -> jax.Array:
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


def _block(block: Params, x: jax.Array, stride: int) -> jax.Array:
    if "conv3" in block:
        y = jax.nn.relu(_conv(block["conv1"], x))
        y = _conv(block["conv3"], jax.nn.relu(_conv(block["conv2"], y, stride)))
    else:
        y = _conv(block["conv2"], jax.nn.relu(_conv(block["conv1"], x, stride)))
    shortcut = _conv(block["downsample"], x, stride) if "downsample" in block else x
    return jax.nn.relu(y + shortcut)


@dataclasses.dataclass(frozen=True)
class ResNet:
    """A ResNet from `load_resnet`. Its weights are passed to `apply`.

    Attributes:
        image_size: The height and width that it was trained for. `apply` takes any.
        mean, std: Of each colour in the training images, on a scale from 0 to 1.
    """

    image_size: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def normalize(self, images: Any) -> jax.Array:
        """Turns RGB images `[..., 3]`, as uint8 or as floats from 0 to 1, into what `apply` takes."""
        images = jnp.asarray(images)
        if images.dtype != jnp.uint8 and jnp.issubdtype(images.dtype, jnp.integer):
            raise ValueError(
                f"ResNet.normalize: images are {images.dtype}, whose range is unknown. Cast values from 0 to "
                "255 to uint8, or divide by the value of white."
            )
        images = images.astype(jnp.float32) / (255 if images.dtype == jnp.uint8 else 1)
        return (images - jnp.array(self.mean)) / jnp.array(self.std)

    def apply(self, params: Params, images: Any) -> jax.Array:
        """Returns the logits `[batch, classes]` of normalized images `[batch, height, width, 3]`."""
        if images.ndim != 4 or images.shape[-1] != len(self.mean):
            raise ValueError(
                f"ResNet.apply: images have shape {images.shape}, but must be [batch, height, width, "
                f"{len(self.mean)}]. Add a batch axis with images[None], or move the colours last."
            )
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise ValueError(
                f"ResNet.apply: images are {images.dtype}, but must be normalized floats. Pass "
                "normalize(images)."
            )
        x = _max_pool(jax.nn.relu(_conv(params["conv1"], images, stride=2)))
        for stage in range(1, 5):
            for index, block in enumerate(params[f"layer{stage}"]):
                x = _block(block, x, stride=2 if stage > 1 and index == 0 else 1)
        return x.mean(axis=(1, 2)) @ params["fc"]["kernel"] + params["fc"]["bias"]


def _folded(source: Pretrained, conv: str, norm: str) -> Params:
    kernel = source.tensor(f"{conv}.weight").transpose(2, 3, 1, 0)
    weight, bias, mean, variance = (
        source.tensor(f"{norm}.{name}", kernel.shape[-1:])
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    gain = weight / np.sqrt(variance + _NORM_EPSILON)
    return {"kernel": jax.device_put(kernel * gain), "bias": jax.device_put(bias - mean * gain)}


def _load_block(source: Pretrained, prefix: str, convs: int) -> Params:
    block = {f"conv{n}": _folded(source, f"{prefix}.conv{n}", f"{prefix}.bn{n}") for n in range(1, convs + 1)}
    if f"{prefix}.downsample.0.weight" in source.tensors:
        block["downsample"] = _folded(source, f"{prefix}.downsample.0", f"{prefix}.downsample.1")
    return block


def _describe(config: Settings, channels: int) -> ResNet:
    # Older configurations are flat.
    training = config.section("pretrained_cfg") if "pretrained_cfg" in config else config
    size = training.indices("input_size", (channels, ResNet.image_size, ResNet.image_size))
    if len(size) != 3 or not all(size):
        raise training.refusal("input_size", "it must be [channels, height, width]")

    def by_channel(key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        values = training.numbers(key, default)
        if len(values) not in (1, channels):
            raise training.refusal(key, f"it needs a value for each of the model's {channels} input channels")
        return values * (channels // len(values))

    mean, std = by_channel("mean", ResNet.mean), by_channel("std", ResNet.std)
    if min(std) <= 0:
        raise training.refusal("std", "it must be positive")
    return ResNet(image_size=size[-1], mean=mean, std=std)


def _architecture(source: Pretrained) -> str:
    """Names the ResNet that the configuration describes, and refuses any other model."""
    architecture = source.config.text("architecture", "") or source.config.text("model_type", "")
    if architecture not in _ARCHITECTURES:
        raise source.refusal(
            f"has the architecture {architecture!r}, but only timm's {', '.join(_ARCHITECTURES)} are "
            'supported. Try "timm/resnet18.a1_in1k".'
        )
    arguments = source.config.section("model_args")
    for settings in (source.config, arguments):
        settings.require(global_pool="avg")
    for key in arguments.values:
        if key not in (*_HARMLESS_ARGUMENTS, "global_pool"):
            raise arguments.refusal(key, "only timm's default for it is supported")
    return architecture


def load_resnet(name: str | os.PathLike[str]) -> tuple[ResNet, Params]:
    """Loads one of timm's plain ResNets: 18, 34, 50, 101 or 152.

    Args:
        name: A hub name, such as "timm/resnet50.a1_in1k", or a folder with the same files.

    Returns:
        The model, and its float32 parameters under timm's names, with kernels as HWIO.
    """
    location = locate(name, lambda folder: _architecture(Pretrained("load_resnet", name, folder)))
    source = Pretrained("load_resnet", name, location)
    convs, stages = _ARCHITECTURES[_architecture(source)]
    params: Params = {"conv1": _folded(source, "conv1", "bn1")}
    for stage, blocks in enumerate(stages, 1):
        params[f"layer{stage}"] = [_load_block(source, f"layer{stage}.{n}", convs) for n in range(blocks)]
    params["fc"] = jax.device_put({"kernel": source.tensor("fc.weight").T, "bias": source.tensor("fc.bias")})
    return _describe(source.config, params["conv1"]["kernel"].shape[2]), params
