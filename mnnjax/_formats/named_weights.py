"""Makes layers of the weights in a file that only names its tensors, as safetensors and GGUF do."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, NoReturn

import numpy as np

from mnnjax._formats.checked_file import DamagedError, Source, Tensor
from mnnjax._formats.contents import (
    Contents,
    StoredArray,
    StoredLayer,
    UnsupportedLayer,
    dense_layer,
    float_layer,
    is_float,
    stored_spec,
    weights_as,
)
from mnnjax._formats.tensor_names import TensorNames


class NamedWeight(NamedTuple):
    shape: tuple[int, ...]
    parts: tuple[str, ...]  # the tensors that it is made of, the main one first
    describe: Callable[[str, Tensor | None], StoredLayer]  # from its layout and bias
    layout: str | None = None  # if its encoding says


def computed_weight(
    source: Source,
    shape: tuple[int, ...],
    parts: tuple[str, ...],
    encoding: str,
    nbytes: int,
    compute: Callable[[], np.ndarray],
    dtype: str = "float32",
) -> NamedWeight:
    """A float weight that is worked out whole from what the file holds."""

    def describe(layout: str, bias: Tensor | None) -> StoredLayer:
        spec = stored_spec(source, parts[0], shape, layout, dtype)

        def matrix(dtype: np.dtype) -> np.ndarray:
            with np.errstate(all="ignore"):
                return weights_as(dtype, spec.to_matrix(compute().reshape(shape)))

        return float_layer(spec, encoding, nbytes, matrix, bias)

    return NamedWeight(shape, parts, describe)


def float_weight(name: str, tensor: Tensor) -> NamedWeight:
    def describe(layout: str, bias: Tensor | None) -> StoredLayer:
        if layout not in ("OWI", "OHWI", "OIO"):
            return dense_layer(tensor, layout, bias)
        stored = tensor.dtype.name
        dtype = stored if tensor.dtype.itemsize == 2 else "float32"
        whole = computed_weight(
            tensor.source, tensor.shape, (name,), stored, tensor.nbytes, tensor.read, dtype
        )
        return whole.describe(layout, bias)

    return NamedWeight(tensor.shape, (name,), describe)


def unread_weight(name: str, reason: str) -> NamedWeight:
    def describe(layout: str, bias: Tensor | None) -> NoReturn:
        raise UnsupportedLayer(reason)

    return NamedWeight((), (name,), describe, "")


def add_named_tensors(
    contents: Contents, tensors: Mapping[str, Tensor], weights: Mapping[str, NamedWeight], framework: str = ""
) -> None:
    """Adds the weights as layers, with the biases that are named after them, and the rest as arrays."""
    shapes = {name: each.shape for group in (tensors, weights) for name, each in group.items()}
    names, taken = TensorNames(shapes, framework), set()

    def describe(name: str, weight: NamedWeight) -> StoredLayer:
        if not weight.shape:
            return weight.describe("", None)
        layout, bias = weight.layout or names.layout(name), names.bias(name)
        names.check_bias(name, layout)
        if bias and not (bias in tensors and is_float(tensors[bias].dtype)):
            raise UnsupportedLayer("its bias is no float of 16, 32 or 64 bits")
        try:
            layer = weight.describe(layout, tensors[bias] if bias else None)
        except DamagedError as error:
            raise UnsupportedLayer(f"its parts do not fit together: {error.fault}") from None
        taken.update([*weight.parts, bias])
        return layer

    for name, weight in weights.items():
        main = weight.parts[0]
        is_layer = contents.add(name, describe, name, weight)
        if not is_layer and main in tensors and not is_float(tensors[main].dtype):
            taken.add(main)  # floats stay among the arrays, for a caller who knows their layout
    contents.arrays.update(
        {name: StoredArray.of(each) for name, each in tensors.items() if name not in taken}
    )
