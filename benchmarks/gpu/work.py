"""The layers that are timed: for each, our call, its float64 result, and the peers' calls."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import mnnjax as mj
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._weight_spec import WeightSpec

INPUTS, BLOCK, BATCH = 4096, 128, 32
LINEAR = [(1, 4096, "float32"), (1, 14336, "float32"), (1, 128256, "float32")]
LINEAR += [(16, 14336, "float16"), (16, 128256, "float16"), (512, 14336, "float16"), (512, 14336, "float32")]

torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True


@dataclasses.dataclass
class Layer:
    name: str
    op: Callable[..., Any]
    x: np.ndarray
    resource: Any
    expected: torch.Tensor
    peers: dict[
        str, list[Callable[[], torch.Tensor]]
    ]  # each with its ways to run, of which the fastest counts

    def error(self, got):
        """The largest error beyond a unit in the last place of `got`, as a share of the largest output."""
        got = got if isinstance(got, torch.Tensor) else torch.tensor(np.asarray(got), device="cuda")
        excess = (got.double() - self.expected).abs() - torch.finfo(got.dtype).eps * self.expected.abs()
        return float(excess.clamp(min=0).max() / self.expected.abs().max())


def _normal(*shape, seed):
    return torch.randn(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(seed))


@functools.cache
def _int4(outputs):
    """Random asymmetric int4 weights, as a resource, as float32, and in PyTorch's packings."""
    codes = (_normal(outputs, INPUTS, seed=1) * 4).round().clamp(-8, 7).to(torch.int8)
    scale = (_normal(outputs, INPUTS // BLOCK, seed=2).abs() + 1).mul(0.004).bfloat16()
    offset = _normal(outputs, INPUTS // BLOCK, seed=3).mul(0.004).bfloat16()
    scale, offset = scale.half().float(), offset.half().float()
    arrays = {
        "codes": codes[:, None],
        "scale": scale.half(),
        "offset": offset.half(),
        "coefficient": torch.ones(outputs),
    }
    resource = QuantResource._from_canonical(
        WeightSpec((outputs, INPUTS), "OI"),
        {name: array.cpu().numpy() for name, array in arrays.items()},
        bits=4,
        block_size=BLOCK,
        symmetric=False,
    )
    weight = (codes.view(outputs, -1, BLOCK) * scale[..., None] + offset[..., None]).view(outputs, INPUTS)
    unsigned = (codes + 8).to(torch.uint8)
    pairs = unsigned[:, ::2] << 4 | unsigned[:, 1::2]
    packings = [torch._convert_weight_to_int4pack(pairs, inner_tiles) for inner_tiles in (2, 4, 8)]
    return resource, weight, packings, torch.stack([scale.T, offset.T], -1).bfloat16().contiguous()


def linear(rows, outputs, dtype):
    resource, weight, packings, scales = _int4(outputs)
    x = _normal(rows, INPUTS, seed=4).to(getattr(torch, dtype))
    short_x, product = x.bfloat16(), torch.nn.functional.linear
    peers = {
        "int4pack": [
            functools.partial(torch._weight_int4pack_mm, short_x, each, BLOCK, scales) for each in packings
        ],
        "cublas_bf16": [functools.partial(product, short_x, weight.bfloat16())],
        "cublas_f32": [functools.partial(product, x.float(), weight)],
    }
    name = f"int4 {rows} x {INPUTS}>{outputs} {dtype}"
    return Layer(name, mj.linear, x.cpu().numpy(), resource, product(x.double(), weight.double()), peers)


def convolution(shape, variant):
    """A layer of ResNet-50 as "dense", "winograd", or "sparse" with 90% zeros in blocks of 4."""
    weight = _normal(shape.outputs, shape.inputs, shape.kernel, shape.kernel, seed=1)
    x = _normal(BATCH, shape.inputs, shape.image, shape.image, seed=4)
    options = {"stride": shape.stride, "padding": shape.kernel // 2}
    if variant == "sparse":
        pruned = np.array(mj.prune(weight.cpu().numpy(), 0.9, layout="OIHW", block_oc=4))
        resource, weight = (
            mj.pack_sparse(pruned, layout="OIHW", block_oc=4),
            torch.tensor(pruned, device="cuda"),
        )
    else:
        resource = mj.pack_dense(weight.cpu().numpy(), layout="OIHW", winograd=variant == "winograd")

    def cudnn(x, weight):
        return torch.nn.functional.conv2d(x, weight, **options).permute(0, 2, 3, 1)

    formats = (torch.contiguous_format, torch.channels_last)
    ways = [
        functools.partial(cudnn, x.contiguous(memory_format=f), weight.contiguous(memory_format=f))
        for f in formats
    ]
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        expected = cudnn(x.double(), weight.double())
    images = x.permute(0, 2, 3, 1).contiguous().cpu().numpy()
    peers = {"cudnn": ways} if variant == "dense" else {}
    return Layer(
        f"{variant} {shape}", functools.partial(mj.conv, **options), images, resource, expected, peers
    )


def layers(resnet):
    yield from (linear(*each) for each in LINEAR)
    for shape in resnet:
        has_winograd = shape.kernel == 3 and shape.stride == 1
        for variant in ("dense", *(["winograd"] if has_winograd else []), "sparse"):
            yield convolution(shape, variant)
