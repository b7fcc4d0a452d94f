"""The initializers and nodes that stand for a weight in a written ONNX file, with its values exactly.

A quantized weight is its codes with one block to a row, a Cast, a Mul by the scales, an Add of the offsets
and a Reshape. A runtime folds those as it loads the file, which then runs as fast as the float one. With a
DequantizeLinear it would not: ONNX Runtime runs that on every call. Its own operators for codes are slower
than floats too, except for a few rows by a large matrix of 4 bits. So they get only such matrices, if they
are symmetric, and those too large to fold.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from mnnjax._formats.graph.exact_weights import code_stream, equal_block, float_chunks, grid_of, stored_type
from mnnjax._formats.graph.imported_graph import UniqueNames
from mnnjax._formats.onnx.nodes import RUNTIME, Node
from mnnjax._formats.onnx.parse import OnnxFile, defined_names
from mnnjax._formats.onnx.weight_paths import NIBBLES
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.rearrange import unstack

_BLOCKS = (16, 256)  # the sizes that ONNX Runtime's operators take are the powers of two between these
_FEWEST_FOR_KERNELS = 1 << 20  # Fewer weights than this stay in the cache even as floats.
MOST_FOLDED = 1 << 27  # ONNX Runtime folds no node whose result passes 1 GB, so no more weights than this.
_IN_INT8 = 4  # the accuracy level at which MatMulNBits has fast kernels

_codes = functools.partial(code_stream, high_first=False)


class Initializer(NamedTuple):
    name: str
    shape: Sequence[int]
    type: int
    nbytes: int
    chunks: Iterable[np.ndarray]  # worked out only as they are written


def kernel_for(node: Node, name: str, layout: str) -> str | None:
    """ONNX Runtime's operator for what a node does with the matrix `name`, if it has one."""
    options, places = node.attributes, [at for at, read in enumerate(node.inputs) if read == name]
    if node.kind == "Gather" and (places, layout, options.get("axis", 0)) == ([0], "OI", 0):
        return "GatherBlockQuantized"
    is_plain = not options.get("transA") and options.get("alpha", 1) == options.get("beta", 1) == 1
    is_product = node.kind in ("MatMul", "Gemm") and is_plain and places == [1]
    return "MatMulNBits" if is_product and layout == ("OI" if options.get("transB") else "IO") else None


def _layers_in(resource: QuantResource) -> list[QuantResource]:
    if not resource.stack_shape:
        return [resource]
    return [layer for part in unstack(resource) for layer in _layers_in(part)]


class WeightNodes:
    """Collects what replaces a graph's weights. `nodes` come first, and others stand for `replaced` ones."""

    def __init__(self, file: OnnxFile) -> None:
        self.initializers: list[Initializer] = []
        self.nodes: list[Any] = []
        self.replaced: dict[Node, list[Any]] = {}
        self._file, self.fresh = file, UniqueNames([*defined_names(file.proto.graph), *file.constants]).fresh

    @functools.cached_property
    def _nibbles(self) -> str:
        return self.array("nibbles", NIBBLES)

    def store(self, name: str, shape: Sequence[int], dtype: Any, chunks: Iterable[np.ndarray]) -> str:
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        self.initializers.append(Initializer(name, shape, kind, nbytes, chunks))
        return name

    def array(self, name: str, array: np.ndarray) -> str:
        return self.store(self.fresh(name), array.shape, array.dtype, [array])

    def _node(self, kind: str, first: str, *inputs: str, **attributes: Any) -> str:
        output = self.fresh(f"{kind}_{len(self.nodes)}")
        self.nodes.append(onnx.helper.make_node(kind, [first, *inputs], [output], **attributes))
        return output

    def _reshaped(self, value: str, shape: Sequence[int]) -> str:
        return self._node("Reshape", value, self.array(f"{value}/shape", np.array(shape, np.int64)))

    def _finish(self, name: str, value: str, dtype: np.dtype, wanted: np.dtype) -> None:
        """Gives the last node's result the weight's name and type."""
        if dtype != wanted:
            self._node("Cast", value, to=onnx.helper.np_dtype_to_tensor_dtype(wanted))
        self.nodes[-1].output[0] = name

    @functools.singledispatchmethod
    def add(self, value: Any, name: str) -> None:
        """Writes a value in place of the weight `name`: as floats, unless its type has a form of its own."""
        dtype = self._file.constants[name].data.dtype
        own = stored_type(value)
        if own.name == "bfloat16" and self._file.opset < 13:  # which cannot cast it
            own = np.dtype("f4")
        stored = name if own == dtype else self.fresh(f"{name}_stored")
        self.store(stored, self._file.constants[name].shape, own, float_chunks(value, own))
        if own != dtype:
            self._finish(name, stored, own, dtype)

    def _grid_parts(
        self, name: str, resource: QuantResource, block: int
    ) -> Callable[[str, Sequence[int]], str]:
        """Makes the float32 scales or offsets of equal blocks of this size, in a given shape."""
        grid, inputs = grid_of(resource), resource.spec.group_inputs
        has_coefficient = (grid["coefficient"] != 1).any()
        coefficient = has_coefficient and self.array(f"{name}_coefficient", grid["coefficient"][:, None])
        owners = np.arange(0, inputs, block, dtype=np.int32) // resource.block_size
        picks = block != resource.block_size and self.array(f"{name}_blocks", owners)

        def grid_part(part: str, shape: Sequence[int]) -> str:
            values = grid[part] if coefficient or picks else grid[part].reshape(shape)
            value = self.array(f"{name}_{part}", values)
            value = value if values.dtype == np.float32 else self._node("Cast", value, to=TensorProto.FLOAT)
            value = self._node("Mul", value, coefficient) if coefficient else value
            value = self._node("Gather", value, picks, axis=1) if picks else value
            return self._reshaped(value, shape) if coefficient or picks else value

        return grid_part

    def _signed_codes(self, name: str, resource: QuantResource, bits: int, shape: Sequence[int]) -> str:
        """Makes int8 codes. Few operator sets have a type of 4 bits, so pairs are looked up by their byte."""
        name, size = self.fresh(f"{name}_quantized"), math.prod(shape)
        if bits == 8 or size % 2:
            return self.store(name, shape, "i1", _codes(resource, 8, signed=True))
        pairs = self.store(name, [size // 2], "u1", _codes(resource, 4, signed=True))
        indices = self._node("Cast", pairs, to=TensorProto.INT32)
        return self._reshaped(self._node("Gather", self._nibbles, indices), shape)

    def _add_kernels(self, kind: str, name: str, resource: QuantResource, bits: int, block: int) -> None:
        outputs, inputs = resource.spec.out_channels, resource.spec.group_inputs
        is_lookup, blocks = kind == "GatherBlockQuantized", inputs // block
        shape = (outputs, inputs * bits // 8) if is_lookup else (outputs, blocks, block * bits // 8)
        codes = self.store(self.fresh(f"{name}_quantized"), shape, "u1", _codes(resource, bits, signed=False))
        scale = self._grid_parts(name, resource, block)("scale", (outputs, blocks))
        options: dict[str, Any] = {"domain": RUNTIME, "bits": bits, "block_size": block}
        options |= {} if is_lookup else {"K": inputs, "N": outputs, "accuracy_level": _IN_INT8}
        for node in self._file.scope.consumers[name]:
            result, bias = node.outputs[0], node.input(2)
            product = self.fresh(f"{result}/product") if bias else result
            operands = [codes, node.input(1), scale] if is_lookup else [node.input(0), codes, scale]
            self.replaced[node] = [onnx.helper.make_node(kind, operands, [product], node.name, **options)]
            if bias:
                self.replaced[node].append(onnx.helper.make_node("Add", [product, bias], [result]))

    @add.register
    def _add_quantized(self, resource: QuantResource, name: str) -> None:
        spec, bits, block = resource.spec, 4 if resource.bits <= 4 else 8, equal_block(resource)
        dtype, size = self._file.constants[name].data.dtype, math.prod(spec.shape)
        kernel_block = math.gcd(block, _BLOCKS[1])
        fits_kernels = resource.symmetric and dtype == np.float32 and kernel_block >= _BLOCKS[0]
        gains = size > MOST_FOLDED or (bits == 4 and size >= _FEWEST_FOR_KERNELS)
        kinds = {kernel_for(node, name, spec.layout) for node in self._file.scope.consumers[name]}
        if fits_kernels and gains and not resource.stack_shape and len(kinds) == 1 and (kind := kinds.pop()):
            return self._add_kernels(kind, name, resource, bits, kernel_block)
        if resource.stack_shape:
            layers = [self._dequantized(name, layer, bits) for layer in _layers_in(resource)]
            value = self._reshaped(self._node("Concat", *layers, axis=0), self._file.constants[name].shape)
        else:
            value = self._dequantized(name, resource, bits)
        self._finish(name, value, np.dtype("f4"), dtype)

    def _dequantized(self, name: str, resource: QuantResource, bits: int) -> str:
        spec, block = resource.spec, equal_block(resource)
        count = spec.out_channels * spec.group_inputs // block
        grid_part = self._grid_parts(name, resource, block)
        codes = self._signed_codes(name, resource, bits, (count, block * spec.taps))
        floats = self._node("Cast", codes, to=TensorProto.FLOAT)
        value = self._node("Mul", floats, grid_part("scale", (count, 1)))
        if not resource.symmetric:
            value = self._node("Add", value, grid_part("offset", (count, 1)))
        order = sorted(range(len(spec.shape)), key=lambda axis: "OIHW".index(spec.layout[axis]))
        value = self._reshaped(value, [spec.shape[axis] for axis in order])
        if order != sorted(order):
            value = self._node("Transpose", value, perm=np.argsort(order).tolist())
        return value
