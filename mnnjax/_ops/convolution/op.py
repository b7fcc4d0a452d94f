"""The op behind `conv` and `linear`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Generic, Self

import jax
import jax.numpy as jnp

from mnnjax._ops import epilogue
from mnnjax._ops.convolution.geometry import Geometry, Pair
from mnnjax._ops.convolution.reference import biased_product, convolve
from mnnjax._ops.convolution.rounding import rounded
from mnnjax._ops.epilogue import Epilogue
from mnnjax._ops.kernel_source import Buffer, Group, family_of
from mnnjax._ops.op import Buffers, Candidate, Op, Operands, Run
from mnnjax._ops.resource import TILE, ResourceT, round_up
from mnnjax._ops.strassen.reference import worthwhile_depth
from mnnjax._ops.target import Target
from mnnjax._ops.weight_format import FORMATS, WeightFormat, format_of
from opencl_ffi import Constant, Device, DeviceError

_LARGEST_SIZE = 2**30  # kernels count pixels, channels and reduction steps in 32 bits
_SHARED_ALGORITHMS = {
    "direct": "any resource",
    "strassen": "a dense, Strassen or quantized 1x1 weight without groups, and a max_depth above 0",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convolution(Op, Generic[ResourceT]):
    """`epilogue(convolution(x, weight) + bias)`.

    Operands:
        x: `[batch, H, W, I]`.
        weights: A tuple of resources. Several read the same input, and their outputs lie side by side.
        epilogue: A tuple of steps.

    With `may_round`, kernels may round as a GPU does in a model's own product: the weight to the input's 16
    bits, or both operands to TF32.
    """

    BATCHED = ("x",)
    STACKED = ("weights",)
    LINEAR_IN = "x"

    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))
    compute_dtype: str | None = None
    may_round: bool = False

    @property
    def resources(self) -> tuple[ResourceT, ...]:
        """The weights, with shapes and dtypes in place of their leaves."""
        return self.operands["weights"]

    @property
    def resource(self) -> ResourceT:
        return self.resources[0]

    @property
    def format(self) -> WeightFormat[ResourceT]:
        return format_of(self.resource)

    @property
    def epilogue(self) -> Epilogue:
        return self.operands["epilogue"]

    @property
    def dtype(self) -> str:
        """The type of the input and of the result."""
        return self.operands["x"].dtype.name

    @property
    def out_channels(self) -> int:
        return sum(resource.spec.out_channels for resource in self.resources)

    @functools.cached_property
    def geometry(self) -> Geometry:
        batch, height, width, _ = self.operands["x"].shape
        *_, kernel_height, kernel_width = (1, 1, *self.resource.spec.kernel)
        kernel = (kernel_height, kernel_width)
        return Geometry(batch, (height, width), kernel, self.stride, self.dilation, self.padding)

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (self.geometry.batch, *self.geometry.output, self.out_channels), self.dtype
        )

    def _rounded_input(self, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        if self.compute_dtype is None:
            return x
        return rounded(
            x, self.compute_dtype, self.resource.groups, self.format.int8_block_size(self.resource)
        )

    def reference(self, operands: Operands) -> jax.Array:
        x, depth = self._rounded_input(operands["x"]), self.strassen_depth(None)
        y = jnp.concatenate(
            [biased_product(x, one, self.geometry, depth) for one in operands["weights"]], axis=-1
        )
        return epilogue.apply(operands["epilogue"], y).astype(self.dtype)

    def largest_terms(self, operands: Operands) -> jax.Array:
        x = jnp.nan_to_num(jnp.abs(operands["x"].astype(jnp.float32)), posinf=0)
        sums = [convolve(x, jnp.abs(one._matrix()), one.groups, self.geometry) for one in operands["weights"]]
        return jnp.concatenate(sums, axis=-1).max(initial=0)

    @property
    def work(self) -> int:
        return self.geometry.rows * self.resource.spec.depth * self.out_channels

    @property
    def density(self) -> float:
        return self.format.density(self.resource)

    @property
    def unpacks(self) -> bool:
        return self.format.unpacks

    def suits_cuda_libraries(self, target: Target) -> bool:
        """cuBLAS wins the widest float32 products. Sparsity and tensor cores beat it even there."""
        if self.may_round and self.format.is_quantized:
            return False
        is_float32 = self.density == 1 and (self.compute_dtype or self.dtype) == "float32"
        return (
            is_float32
            and self.resource.spec.is_pointwise
            and self.out_channels >= target.crossovers.float32_outputs
            and self.work >= target.crossovers.float32_work
        )

    def algorithms(self) -> list[str]:
        """The algorithms that a caller may name for this layer."""
        recurses = self.resource.spec.is_pointwise and self.format.strassen_depths(self.resource)[1] > 0
        return ["direct", *(["strassen"] if recurses else []), *self.format.algorithms(self)]

    def check_algorithm(self, caller: str) -> None:
        if self.algorithm == "auto" or self.algorithm in self.algorithms():
            return
        choices = ", ".join(f'"{name}"' for name in ["auto", *self.algorithms()])
        declared = [_SHARED_ALGORITHMS, *(weight_format.ALGORITHMS for weight_format in FORMATS.values())]
        needs = [need for table in declared for name, need in table.items() if name == self.algorithm]
        if not needs:
            raise ValueError(f"{caller}: algorithm={self.algorithm!r} is unknown. Here it can be {choices}.")
        raise ValueError(
            f"{caller}: algorithm={self.algorithm!r} needs {'; or '.join(needs)}, but got {self.resource} "
            f"and {self.geometry.rows} rows with stride {self.stride}. Here it can be {choices}."
        )

    def strassen_depth(self, device: Device | None) -> int:
        """The levels of recursion: none unless the format or `algorithm` asks for Strassen."""
        is_named, spec = self.algorithm == "strassen", self.resource.spec
        if not is_named and not (self.algorithm == "auto" and self.format.prefers_strassen):
            return 0
        fewest, most = self.format.strassen_depths(self.resource)
        if jax.export.is_symbolic_dim(self.geometry.rows):
            return 0
        wide_vectors = device is not None and not device.is_gpu and device.vector_width >= 16
        best = worthwhile_depth(self.geometry.rows, spec.in_channels, spec.out_channels, most, wide_vectors)
        return max(best, fewest, int(is_named))

    def candidates(self, device: Device) -> Iterator[Candidate]:
        allowed = self.algorithms() if self.algorithm == "auto" else [self.algorithm]
        if len({format_of(resource).name for resource in self.resources}) > 1:
            return iter(())  # No kernel reads two formats, so each weight runs by itself.
        return (found for found in self.format.candidates(self, device) if found.algorithm in allowed)

    @property
    def tuning_key(self) -> str:
        """The epilogue, the bias and the layout that the weight came in do not matter."""
        geometry = self.geometry
        weights = [
            (one.spec.matrix_shape, one.groups, format_of(one).tuning_traits(one)) for one in self.resources
        ]
        sizes = (geometry.batch, geometry.image, geometry.kernel, self.stride, self.dilation, geometry.output)
        words = (self.format.name, *(word for weight in weights for word in weight), *sizes, self.dtype)
        return " ".join(map(str, (*words, *filter(None, [self.compute_dtype]))))

    def check_kernel_limits(self) -> None:
        geometry = self.geometry
        pixels = max(geometry.rows, geometry.batch * math.prod(geometry.image))
        if max(pixels, self.resource.spec.depth, self.out_channels) >= _LARGEST_SIZE:
            raise DeviceError(
                "The kernels take at most 2^30 pixels, channels or steps of a sum. Split the batch."
            )
        sides = (abs(side) for pair in self.padding for side in pair)
        if max(*self.stride, *self.dilation, *sides) > _LARGEST_SIZE:
            raise DeviceError(
                f"The kernels take a stride, dilation and padding of at most 2^30, but these are "
                f'{self.stride}, {self.dilation} and {self.padding}. Pass backend="reference".'
            )
        if 0 in geometry.image and geometry.rows:
            raise DeviceError(f'The image {geometry.image} is empty, so only backend="reference" can pad it.')

    def outline(self, device: Device | None) -> tuple[str, str]:
        depth = self.strassen_depth(device)
        return ("strassen", f"Strassen recurses to depth {depth}") if depth else ("direct", "")

    def adapted(self, chosen: Candidate, operands: Operands) -> tuple[Op, Operands]:
        if chosen.reads_halves and (chosen.rounds_input or not self.compute_dtype):
            return self, operands
        steps = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), operands["epilogue"])
        operands = {**operands, "x": self._rounded_input(operands["x"]), "epilogue": steps}
        return dataclasses.replace(self, compute_dtype=None).on(operands), operands

    def in_parts(self, run: Run, operands: Operands) -> jax.Array | None:
        if len(self.resources) == 1:
            return None
        results, start = [], 0
        for resource in operands["weights"]:
            own = slice(start, start + resource.spec.out_channels)
            start = own.stop
            steps = epilogue.map_operands(lambda leaf, own=own: leaf[..., own], operands["epilogue"])
            results.append(run(self, {**operands, "weights": (resource,), "epilogue": steps}))
        return jnp.concatenate(results, axis=-1)

    def tuning_operands(self, operands: Operands) -> Operands:
        x = jax.random.normal(jax.random.key(0), operands["x"].shape, self.dtype)
        return {**operands, "x": x, "epilogue": ()}

    def batch_positions(self) -> list[int]:
        per_element = [at for at in self.positions(["epilogue"]) if self.types.leaves[at].ndim > 1]
        return [*super().batch_positions(), *per_element]

    def batched(self) -> Self:
        return dataclasses.replace(self, algorithm="batched_gemv") if self.algorithm == "gemv" else self

    @property
    def is_fused(self) -> bool:
        return bool(self.epilogue)

    def unfused(self, run: Run, operands: Operands) -> jax.Array:
        y = run(self, {**operands, "x": operands["x"].astype(jnp.float32), "epilogue": ()})
        return epilogue.apply(operands["epilogue"], y).astype(self.dtype)

    def linearized(self, run: Run, operands: Operands) -> jax.Array:
        weights = tuple(dataclasses.replace(resource, bias=None) for resource in operands["weights"])
        return run(dataclasses.replace(self, compute_dtype=None), {**operands, "weights": weights})

    def transposed(self, run: Run, operands: Operands, cotangent: jax.Array) -> jax.Array | None:
        ends = list(itertools.accumulate(resource.spec.out_channels for resource in self.resources))
        shares = jnp.split(cotangent.astype(jnp.float32), ends[:-1], axis=-1)
        terms: list[Any] = [
            format_of(resource).input_cotangent(self, run, resource, operands["layer"], share)
            for resource, share in zip(operands["weights"], shares, strict=True)
        ]
        return None if any(term is None for term in terms) else sum(terms[1:], terms[0]).astype(self.dtype)

    def check_linear(self) -> None:
        if self.is_fused or self.compute_dtype:
            raise ValueError(
                "With an activation, residual or compute_dtype, an op is not linear, so it has no transpose."
            )

    # What planners hand to kernels

    def weight_group(self, device: Device, buffers: Buffers, index: int = 0, image: bool = False) -> Group:
        return self.format.reader(self.resources[index], buffers["weights"][index], family_of(device), image)

    def bias_buffer(self, buffers: Buffers, index: int = 0) -> Buffer:
        """A missing bias is a constant of zeros."""
        zeros = Constant(bytes(4 * round_up(self.resources[index].spec.out_channels, TILE)))
        return Buffer("float", buffers["weights"][index].bias or zeros)

    def epilogue_group(self, device: Device, buffers: Buffers) -> Group:
        return epilogue.kernel_group(self.epilogue, buffers["epilogue"], family_of(device))


def convolution_operands(
    x: Any, resources: Sequence[Any], steps: Sequence[Any] = (), layer: Any = None
) -> Operands:
    return {"x": x, "weights": tuple(resources), "epilogue": tuple(steps), "layer": layer}
