"""Writes .mnn, GGUF and ONNX files, through the formats' own libraries where there is one."""

import flatbuffers
import gguf
import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    """`g.Conv(x, weight, pads=...)` adds a node. A value is a name, and any other operand a constant."""

    def __init__(self, opset=17):
        self.opset, self.rng = opset, np.random.default_rng(0)
        self.nodes, self.constants, self.declared, self.inputs = [], [], [], {}

    def normal(self, *shape, scale=None):
        scale = scale or np.prod(shape[1:]) ** -0.5
        return self.rng.standard_normal(shape, np.float32) * np.float32(scale)

    def input(self, name, value, shape=None):
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.declared.append(helper.make_tensor_value_info(name, kind, shape or value.shape))
        self.inputs[name] = value
        return name

    def constant(self, value, name=None):
        if isinstance(value, str):
            return value
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        self.constants.append(numpy_helper.from_array(value, name or f"c{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, kind):
        def add(*operands, outputs=1, **attributes):
            names = [f"{kind}{len(self.nodes)}{'_' * at}" for at in range(outputs)]
            self.nodes.append(
                helper.make_node(kind, list(map(self.constant, operands)), names, names[0], **attributes)
            )
            return names[0] if outputs == 1 else names

        return add

    def conv(self, x, *shape, name=None, **attributes):
        weight = self.constant(self.normal(*shape), name)
        return self.Conv(x, weight, self.normal(shape[0], scale=0.2), kernel_shape=shape[2:], **attributes)

    def save(self, path, outputs, **options):
        """`outputs` maps the names that the file gives them to values."""
        nodes = [
            *self.nodes,
            *(helper.make_node("Identity", [value], [name]) for name, value in outputs.items()),
        ]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(nodes, "test", self.declared, results, self.constants)
        domains = {"": self.opset} | {node.domain: 1 for node in nodes if node.domain}
        opsets = [helper.make_opsetid(*each) for each in domains.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8 if self.opset < 19 else 10)
        model = onnx.shape_inference.infer_shapes(model)
        for output in model.graph.output:  # nothing is inferred through ONNX Runtime's operators
            output.type.tensor_type.elem_type = output.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
        onnx.save(model, path, **options)
        return path


def _table(builder, fields):
    """A table from {slot: value}. The value's Python type picks the field's: see `_reference`."""
    references = {slot: _reference(builder, value) for slot, value in fields.items()}
    builder.StartObject(max(fields, default=0) + 1)
    for slot, value in fields.items():
        if references[slot] is not None:
            builder.PrependUOffsetTRelativeSlot(slot, references[slot], 0)
        else:
            kinds = {bool: "Bool", int: "Int32", float: "Float32", np.int8: "Int8", np.uint32: "Uint32"}
            getattr(builder, f"Prepend{kinds[type(value)]}Slot")(slot, np.asarray(value).item(), None)
    return builder.EndObject()


def _reference(builder, value):
    if isinstance(value, dict):
        return _table(builder, value)
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, bytes):
        return builder.CreateByteVector(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value.ravel())
    if isinstance(value, list):
        tables = [_reference(builder, each) for each in value]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()
    return None


def write_mnn(path, ops, subgraphs=()):
    builder = flatbuffers.Builder()
    builder.Finish(_table(builder, {0: "test", 3: list(ops), 10: [{4: nodes} for nodes in subgraphs]}))
    path.write_bytes(builder.Output())
    return path


def mnn_conv(shape, fields, common=()):
    """A Convolution2D table for an OIHW shape."""
    return {0: {2: shape[3], 3: shape[2], 10: shape[0], **dict(common)}, **fields}


def mnn_op(name, parameter, kind=12, parameter_kind=9):
    return {1: np.int8(parameter_kind), 2: parameter, 3: name, 5: kind}


def gguf_blocks(rng, kind, shape):
    """Random bytes of a quantized tensor, with moderate scales of either sign."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (int(np.prod(shape)) // weights, size), np.uint8)
    halves = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208]}.get(kind.name, [0])
    for start in [0, 2] if kind.name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K") else halves:
        scales = rng.standard_normal((len(blocks), 1)) / 100
        blocks[:, start : start + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(path, tensors, alignment=None, lists=(), **options):
    """`tensors` maps names to arrays, or to pairs of bytes and their type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list(["a", "é", "[bold]"])
    writer.add_token_scores([0.0, 1.0, 2.0])
    for key, values in dict(lists).items():
        writer.add_array(key, list(values))
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_onnx(
    path, nodes, constants, x_type=onnx.TensorProto.FLOAT, y_type=onnx.TensorProto.FLOAT, **options
):
    """A graph from the input "x" to the output "y"."""
    graph = onnx.helper.make_graph(
        nodes,
        "test",
        [onnx.helper.make_tensor_value_info("x", x_type, None)],
        [onnx.helper.make_tensor_value_info("y", y_type, None)],
        [
            value if isinstance(value, onnx.TensorProto) else onnx.numpy_helper.from_array(value, name)
            for name, value in constants.items()
        ],
    )
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), path, format="protobuf", **options
    )
    return path
