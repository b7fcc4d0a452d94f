"""What a weight format declares, and the one registry of formats."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic

import jax
import numpy as np

from mnnjax._ops.kernel_source import Group
from mnnjax._ops.op import Candidate, Run
from mnnjax._ops.resource import ResourceT
from mnnjax._weight_spec import WeightSpec
from opencl_ffi import Device

if TYPE_CHECKING:
    from mnnjax._ops.convolution.byte_op import ByteConvolution
    from mnnjax._ops.convolution.op import Convolution
    from mnnjax._ops.gather import Gather
    from mnnjax._ops.unpacking import Unpacking

NOT_A_WEIGHT = "Gradients and optimizer state are no weights; keep them with Orbax."


Arrays = Mapping[str, np.ndarray]
Shapes = dict[str, tuple[tuple[int, ...], str]]  # a shape and a dtype, by name


@dataclasses.dataclass(frozen=True)
class SavedForm(abc.ABC, Generic[ResourceT]):
    """How a file holds one resource, as docs/reference/files.md has it. `where` starts the error messages.

    The names and options are part of the file format, whatever the classes' fields become.
    """

    OPTIONS: ClassVar[dict[str, type]]
    LATER_OPTIONS: ClassVar[dict[str, type]] = {}  # those that only some resources have

    where: str
    spec: WeightSpec
    options: dict[str, Any]

    @property
    def has_codes(self) -> bool:
        """Whether the weights are integers with scales. Only then may their inputs be rounded."""
        return False

    def check_options(self) -> None:
        """Checks the values of the options, whose names and types are checked already."""

    @abc.abstractmethod
    def shapes(self, arrays: Mapping[str, Any]) -> Shapes:
        """What the arrays other than the bias must be, given their own shapes and dtypes."""

    def check_values(self, arrays: Arrays) -> None:
        """Checks all that kernels trust, other than that floats are finite."""

    @abc.abstractmethod
    def to_arrays(self, resource: ResourceT) -> dict[str, np.ndarray]:
        """The arrays other than the bias."""

    @abc.abstractmethod
    def to_resource(self, arrays: Arrays) -> ResourceT:
        """Packs checked arrays."""

    @abc.abstractmethod
    def encoding(self, arrays: Mapping[str, Any]) -> str:
        """A few words for `mnnjax inspect`."""

    def version(self, arrays: Mapping[str, Any]) -> int:
        """The first version of the file format that holds these arrays."""
        return 1


class WeightFormat(abc.ABC, Generic[ResourceT]):
    """All that shared code knows of a kind of resource. Its class declares the leaves."""

    name: ClassVar[str]  # as saved files have it
    resource_type: type[ResourceT]
    saved_form: type[SavedForm[ResourceT]]
    # What each of its own algorithms needs, for the message that refuses one.
    ALGORITHMS: ClassVar[dict[str, str]] = {}
    unpacks: ClassVar[bool] = True  # whether the reference decodes the weight, rather than reorders it
    has_reader: ClassVar[bool] = True
    is_quantized: ClassVar[bool] = False  # whether its weights are integer codes with scales
    has_lookup: ClassVar[bool] = False  # whether it has `rows` and `gather_candidates`
    prefers_strassen: ClassVar[bool] = False  # whether "auto" may recurse

    @abc.abstractmethod
    def candidates(self, op: "Convolution[ResourceT]", device: Device) -> Iterator[Candidate]:
        """Gives at least one candidate for each algorithm that applies, with the best guess first.

        For several resources there may be none, and then each runs by itself.
        """

    def algorithms(self, op: "Convolution[ResourceT]") -> list[str]:
        """The names in `ALGORITHMS` that apply to this layer."""
        return []

    def options(self, resource: ResourceT) -> dict[str, Any]:
        """The static fields other than `spec`."""
        return {name: getattr(resource, name) for name in self.saved_form.OPTIONS}

    def summary(self, resource: ResourceT) -> list[str]:
        """The options that a table of many layers shows."""
        return resource._details()

    def tuning_traits(self, resource: ResourceT) -> dict[str, Any]:
        """What the best kernel depends on, beside the weight's shape."""
        return resource._options()

    def density(self, resource: ResourceT) -> float:
        """The share of the weights that the kernels multiply."""
        return 1.0

    def cuda_seconds(self, op: "Convolution[ResourceT]", device: Device) -> float | None:
        """Estimates the kernels' time for a matrix with JAX on CUDA. None leaves the choice to thresholds."""
        return None

    def can_unpack(self, resource: ResourceT) -> bool:
        """Whether `unpacking_candidates` has a GPU kernel for this resource."""
        return False

    def unpacking_candidates(self, op: "Unpacking[ResourceT]", device: Device) -> Iterator[Candidate]:
        raise NotImplementedError

    def int8_block_size(self, resource: ResourceT) -> int | None:
        """The input channels that share a step when they are rounded to int8. None refuses that."""
        return None

    def multiplies_bytes(self, resource: ResourceT) -> bool:
        """Whether `byte_candidates` has a CPU kernel for this weight."""
        return False

    def byte_candidates(self, op: "ByteConvolution[ResourceT]", device: Device) -> Iterator[Candidate]:
        """The CPU kernels that read an input in bytes. Without any, the op decodes it for the others."""
        return iter(())

    def strassen_depths(self, resource: ResourceT) -> tuple[int, int]:
        """The fewest and the most levels of Strassen's recursion on a 1x1 weight. Any needs `reader`."""
        return 0, 0

    def reader(self, resource: ResourceT, buffers: Any, family: str, image: bool = False) -> Group:
        """The header and arguments with which the kernels that formats share read this one as floats."""
        raise NotImplementedError

    def with_taps(self, resource: ResourceT, kernel: tuple[int, int], taps: tuple[int, ...]) -> ResourceT:
        """For a format without a reader: the weight whose kernel has these of the stored taps."""
        raise NotImplementedError

    def in_floats(self, op: "Convolution[ResourceT]", product: Candidate) -> Candidate:
        """Puts a kernel that rounds to `compute_dtype` before a CPU's float product, if that beats XLA."""
        return product

    def input_cotangent(
        self, op: "Convolution[ResourceT]", run: Run, resource: ResourceT, layer: Any, cotangent: jax.Array
    ) -> jax.Array | None:
        """The float32 gradient of `op`'s input through `resource`. None leaves it to the reference."""
        return None

    def image_size(self, resource: ResourceT) -> tuple[int, int] | None:
        """The width and height of the image that a GPU's `reader` could take, if any."""
        return None

    def rows(self, resource: ResourceT, channels: jax.Array) -> jax.Array:
        """The float32 `[n, I]` rows of a table."""
        raise NotImplementedError

    def gather_candidates(self, op: "Gather[ResourceT]", device: Device) -> Iterator[Candidate]:
        raise NotImplementedError


FORMATS: dict[str, WeightFormat[Any]] = {}


def register(*formats: WeightFormat[Any]) -> None:
    FORMATS.update({weight_format.name: weight_format for weight_format in formats})


def format_of(resource: ResourceT) -> WeightFormat[ResourceT]:
    return next(known for known in FORMATS.values() if isinstance(resource, known.resource_type))
