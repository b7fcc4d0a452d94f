"""How each library runs a layer. Each returns a function to time, and its result as NHWC."""

import dataclasses
import functools
import pathlib
import tempfile

import numpy as np

from benchmarks.layers.work import BLOCK, Work
from benchmarks.runtimes import convert, ort_session
from benchmarks.turns import CORES


def pack(work: Work, variant: str | None = None):
    import mnnjax as mj

    quant = functools.partial(mj.pack_quant, bits=work.bits, block_size=BLOCK)
    packer = {
        "dense": functools.partial(mj.pack_dense, groups=work.shape.groups, winograd=True),
        "bfloat16": functools.partial(mj.pack_dense, storage_dtype="bfloat16"),
        "strassen": mj.pack_strassen,
        "sparse": functools.partial(mj.pack_sparse, block_oc=work.block_oc),
        "wide": quant,
    }.get(variant or work.variant, functools.partial(quant, storage_bits=work.bits))
    resource = packer(work.weight(), work.bias(), layout="OIHW")
    # Codes that are said to fill their 4 bits take a faster loop.
    return dataclasses.replace(resource, bits=max(work.bits, 4)) if variant == "wide" else resource


def mnnjax_op(work: Work, **options):
    import mnnjax as mj

    if work.variant == "gather":
        return functools.partial(mj.shared_gather, **options)
    return functools.partial(mj.conv, stride=work.shape.stride, padding=work.shape.kernel // 2, **options)


def _jitted(function, *arguments, **compiler_options):
    import jax

    compiled, arguments = jax.jit(function, compiler_options=compiler_options), jax.device_put(arguments)
    return lambda: compiled(*arguments).block_until_ready(), np.asarray(compiled(*arguments))


def mnnjax(work: Work, mode: str):
    """Modes: a back end (the default is "auto"), "int8" activations, our own "dense" kernel, or the same
    codes held "wide" in 4 or 8 bits, also as "wide-int8"."""
    backend = mode if mode in ("opencl", "reference") else "auto"
    options = {"compute_dtype": np.int8} if mode.endswith("int8") else {}
    resource = pack(work, {"dense": "dense", "wide": "wide", "wide-int8": "wide"}.get(mode))
    return _jitted(mnnjax_op(work, backend=backend, **options), work.input(), resource)


def xla(work: Work, mode: str):
    """Mode "eigen" turns XLA's newer kernel library off, which is faster for some layers."""
    import jax

    shape, weight = work.shape, work.weight()
    if work.variant == "gather":
        return _jitted(
            lambda ids, table: jax.numpy.take(table, ids, axis=0), work.input(), weight[:, :, 0, 0]
        )

    def layer(x, weight, bias):
        if shape.kernel == shape.stride == 1:
            return (x.reshape(-1, shape.inputs) @ weight[0, 0] + bias).reshape(*x.shape[:-1], -1)
        geometry = ((shape.stride,) * 2, [(shape.kernel // 2,) * 2] * 2)
        axes = ("NHWC", "HWIO", "NHWC")
        return bias + jax.lax.conv_general_dilated(
            x, weight, *geometry, dimension_numbers=axes, feature_group_count=shape.groups
        )

    options = {"xla_cpu_experimental_ynn_fusion_type": ""} if mode == "eigen" else {}
    return _jitted(
        layer, work.input(), np.ascontiguousarray(weight.transpose(2, 3, 1, 0)), work.bias(), **options
    )


def _onnx_model(operator: str, x: np.ndarray, constants: dict, inputs: list[str], **attributes) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *inputs], ["y"], **attributes)],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def _onnx_conv(work: Work, x: np.ndarray) -> bytes:
    shape = work.shape
    geometry = {
        "kernel_shape": [shape.kernel] * 2,
        "strides": [shape.stride] * 2,
        "pads": [shape.kernel // 2] * 4,
    }
    constants = {"w": work.weight(), "b": work.bias()}
    return _onnx_model("Conv", x, constants, ["w", "b"], group=shape.groups, **geometry)


def ort(work: Work, mode: str):
    import onnxruntime

    if work.variant == "quant":
        x, (codes, scales) = work.input()[:, 0, 0], work.codes()
        fields = codes.view(np.uint8) + np.uint8(2 ** (work.bits - 1))
        fields = fields[:, ::2] | fields[:, 1::2] << 4 if work.bits == 4 else fields
        constants = {"w": fields.reshape(*scales.shape, -1), "s": scales, "b": work.bias()}
        sizes = {"K": work.shape.inputs, "N": work.shape.outputs, "bits": work.bits, "block_size": BLOCK}
        sizes["accuracy_level"] = 4 if mode == "int8" else 0
        model = _onnx_model(
            "MatMulNBits", x, constants, ["w", "s", "", "", "b"], domain="com.microsoft", **sizes
        )
    else:
        x = np.ascontiguousarray(work.input().transpose(0, 3, 1, 2))
        model = _onnx_conv(work, x)
    session = ort_session(model, CORES)
    y = session.run(None, {"x": x})[0]
    binding = session.io_binding()  # spares it allocating and copying the result
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(y.copy()))
    return lambda: session.run_with_iobinding(binding), np.moveaxis(y, 1, -1)


def _mnn_block_pruning(block_oc: int) -> bytes:
    """The converter's compression parameters, a protocol buffer: one PRUNE step of type SIMD_OC."""

    def nested(number: int, payload: bytes) -> bytes:
        return bytes([number << 3 | 2, len(payload)]) + payload

    first_field_is_1 = bytes([1 << 3, 1])
    pruner = nested(3, first_field_is_1 + nested(3, bytes([4 << 3, block_oc])))
    return nested(1, b"0.0.0") + nested(2, first_field_is_1 + pruner) + nested(3, b"benchmark")


def mnn(work: Work, mode: str):
    import MNN

    x = work.input().transpose(0, 3, 1, 2)
    # Its low-memory kernels are fastest with the rows as pixels of one image.
    x = np.ascontiguousarray(x.swapaxes(0, 2) if work.is_matrix else x)
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "m.onnx").write_bytes(_onnx_conv(work, x))
        pathlib.Path(folder, "prune.bin").write_bytes(_mnn_block_pruning(work.block_oc))
        flags = {
            "quant": ["--weightQuantBits", str(work.bits), "--weightQuantBlock", str(BLOCK)],
            "sparse": ["--detectSparseSpeedUp", "--compressionParamsFile", "prune.bin"],
        }.get(work.variant, [])
        convert(pathlib.Path(folder, "m.onnx"), "--keepInputFormat=0", *flags)
        settings = {"backend": 0, "numThread": CORES, "precision": 1, "memory": 2 if mode == "int8" else 0}
        runtime = MNN.nn.create_runtime_manager((settings,))
        # Input and output stay in MNN's own packed layout, as they would inside a network.
        module = MNN.nn.load_module_from_file(f"{folder}/m.mnn", ["x"], ["y"], runtime_manager=runtime)
    packed = MNN.expr.convert(MNN.expr.const(x, x.shape, MNN.expr.NCHW), MNN.expr.NC4HW4)
    packed.fix_as_const()
    y = np.array(MNN.expr.convert(module.forward(packed), MNN.expr.NCHW).read())
    return lambda: (runtime, module.forward(packed)), np.moveaxis(y, 1, -1)


def machine(work: Work, mode: str):
    """Reads as many bytes as the layer's resource has, as fast as the machine can."""
    from benchmarks.layers.machine import reader

    return reader(pack(work).nbytes), None


LIBRARIES = {"mnnjax": mnnjax, "xla": xla, "ort": ort, "mnn": mnn, "machine": machine}
