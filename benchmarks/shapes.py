"""Layer shapes of well-known networks."""

from typing import NamedTuple


class ConvShape(NamedTuple):
    """A square convolution on a square image, padded by half its kernel."""

    image: int
    inputs: int
    outputs: int
    kernel: int = 1
    stride: int = 1
    groups: int = 1

    def __str__(self) -> str:
        name = f"{self.kernel}x{self.kernel} {self.inputs}>{self.outputs} at {self.image}"
        return name + (f" /{self.stride}" if self.stride > 1 else "")

    @property
    def weight(self) -> tuple[int, int, int, int]:
        return (self.kernel, self.kernel, self.inputs // self.groups, self.outputs)


def _resnet50() -> list[ConvShape]:
    layers, image, inputs = [ConvShape(224, 3, 64, 7, 2)], 56, 64
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        layers += [
            ConvShape(image, inputs, width),
            ConvShape(image, width, width, 3, stride),
            ConvShape(image, inputs, 4 * width, 1, stride),
        ]
        image, inputs = image // stride, 4 * width
        layers += [
            ConvShape(image, width, inputs),
            ConvShape(image, inputs, width),
            ConvShape(image, width, width, 3),
        ]
    return list(dict.fromkeys(layers))


RESNET50 = _resnet50()  # its distinct layers
MOBILENET_V2_DEPTHWISE = [
    ConvShape(image, channels, channels, 3, stride, channels)
    for image, channels, stride in (
        (112, 32, 1),
        (112, 96, 2),
        (56, 144, 1),
        (56, 144, 2),
        (28, 192, 1),
        (28, 192, 2),
        (14, 384, 1),
        (14, 576, 1),
        (14, 576, 2),
        (7, 960, 1),
    )
]
