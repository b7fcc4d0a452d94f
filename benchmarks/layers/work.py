"""The layers that are timed, their data, and the engines that run each."""

import dataclasses

import ml_dtypes
import numpy as np

from benchmarks.shapes import MOBILENET_V2_DEPTHWISE, RESNET50, ConvShape

BLOCK = 64


@dataclasses.dataclass(frozen=True)
class Work:
    """A layer. A matrix product is a 1x1 convolution over `batch` images of one pixel."""

    group: str
    shape: ConvShape
    batch: int = 1
    variant: str = "dense"  # or bfloat16, strassen, sparse, quant, gather
    sparsity: float = 0.0
    block_oc: int = 4
    bits: int = 4
    engines: tuple[str, ...] = ("xla",)  # beside mnnjax; a name is a library, then perhaps a mode

    @property
    def is_matrix(self) -> bool:
        return self.shape.image == 1

    @property
    def name(self) -> str:
        if self.is_matrix:
            return f"{self.batch} x {self.shape.inputs}>{self.shape.outputs}"
        return f"{self.shape}" + (f", batch {self.batch}" if self.batch > 1 else "")

    def codes(self) -> tuple[np.ndarray, np.ndarray]:
        """Codes [O, I] and scales [O, blocks] that every library's own quantizer recovers exactly."""
        rng, half = np.random.default_rng(1), 2 ** (self.bits - 1)
        codes = rng.integers(-half, half, (self.shape.outputs, self.shape.inputs), np.int8)
        codes[:, ::BLOCK], codes[:, 1::BLOCK] = -half, half - 1
        scales = rng.integers(8, 16, (self.shape.outputs, self.shape.inputs // BLOCK)) / (256 * half)
        return codes, scales.astype(np.float32)

    def weight(self) -> np.ndarray:
        """The float32 weight as OIHW."""
        kernel, _, inputs, outputs = self.shape.weight
        if self.variant in ("quant", "gather"):
            codes, scales = self.codes()
            return (codes.reshape(outputs, -1, BLOCK) * scales[..., None]).reshape(outputs, inputs, 1, 1)
        rng = np.random.default_rng(1)
        weight = rng.standard_normal((outputs, inputs, kernel, kernel), np.float32) / np.float32(
            kernel * inputs**0.5
        )
        if self.sparsity:
            blocks = (outputs // self.block_oc, inputs, kernel, kernel)
            kept = rng.permutation(np.prod(blocks)).reshape(blocks) >= self.sparsity * np.prod(blocks)
            weight *= np.repeat(kept, self.block_oc, axis=0)
        return weight.astype(ml_dtypes.bfloat16).astype(np.float32) if self.variant == "bfloat16" else weight

    def bias(self) -> np.ndarray:
        return np.random.default_rng(2).standard_normal(self.shape.outputs, np.float32)

    def input(self) -> np.ndarray:
        """NHWC, or ids."""
        rng, shape = np.random.default_rng(3), self.shape
        if self.variant == "gather":
            return rng.integers(0, shape.outputs, self.batch, np.int32)
        return rng.standard_normal((self.batch, shape.image, shape.image, shape.inputs), np.float32)


def _all_work() -> list[Work]:
    peers, square = ("xla", "ort", "mnn"), ConvShape(1, 4096, 4096)
    quant_peers = ("xla", "ort", "mnnjax:int8", "ort:int8", "mnn:int8")
    floor, prunable = ConvShape(28, 512, 512), [shape for shape in RESNET50 if shape.kernel < 7]
    work = [Work("floor-dense", floor), Work("floor-sparse", floor, variant="sparse", sparsity=0.9)]
    work += [
        Work(
            f"stream-int{bits}",
            ConvShape(1, 4096, 65536),
            1,
            "quant",
            bits=bits,
            engines=("ort", "machine:read"),
        )
        for bits in (4, 8)
    ]
    work += [
        Work("stream-bfloat16", ConvShape(1, 4096, 16384), 1, "bfloat16", engines=("xla", "machine:read"))
    ]
    held_wide = ("mnnjax:int8", "mnnjax:wide", "mnnjax:wide-int8")
    work += [
        Work(f"planes-under-{wide}", ConvShape(1, 4096, 65536), 1, "quant", bits=bits, engines=held_wide)
        for bits, wide in ((2, 4), (3, 4), (5, 8), (6, 8))
    ]
    work += [Work(f"int4-{rows}", square, rows, "quant", engines=quant_peers) for rows in (1, 8, 256)]
    work += [Work("sparse-90", shape, 1, "sparse", 0.9, engines=("xla", "mnn")) for shape in prunable]
    work += [
        Work(f"sparse-{share}", shape, 1, "sparse", share / 100) for share in (70, 50) for shape in prunable
    ]
    work += [Work("scattered-90", shape, 1, "sparse", 0.9, block_oc=1) for shape in prunable]
    work += [Work(f"dense-{batch}", shape, batch, engines=peers) for batch in (1, 8) for shape in RESNET50]
    work += [Work("depthwise", shape, engines=peers) for shape in MOBILENET_V2_DEPTHWISE]
    ours = ("mnnjax:dense", "xla")
    work += [Work("strassen", ConvShape(64, 2048, 2048), 1, "strassen", engines=(*ours, "ort", "mnn"))]
    others = ((64, 1024, 1024), (28, 2048, 2048), (45, 2048, 2048), (56, 3072, 3072), (45, 8192, 2048))
    work += [Work("strassen-other", ConvShape(*sizes), 1, "strassen", engines=ours) for sizes in others]
    work += [Work("gather", ConvShape(1, 576, 49152), 4096, "gather")]
    tiny = [
        (ConvShape(1, 8, 8), 1),
        (ConvShape(1, 64, 64), 1),
        (ConvShape(1, 128, 128), 4),
        (ConvShape(8, 8, 8, 3), 1),
    ]
    work += [Work("tiny", shape, batch) for shape, batch in tiny]
    work += [Work("tiny", shape, batch, "quant") for shape, batch in tiny[1:3]]
    work += [Work("tiny", shape, batch, "sparse", 0.9) for shape, batch in tiny]
    return work


WORK = _all_work()
