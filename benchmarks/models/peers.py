"""How ONNX Runtime, OpenVINO and MNN convert and run a network. Their processes never import JAX."""

import importlib.metadata

import numpy as np

from benchmarks.runtimes import mnn_tool, ort_session
from benchmarks.turns import CORES, Ready


def prepare(runner, package, files):
    """`files` has a path and an input for each phase. The result is that of all the phases, in a row."""
    phases = {phase: runner(path, x) for phase, (path, x) in files.items()}
    nbytes = min(path.stat().st_size for path, _ in files.values())
    facts = {"version": importlib.metadata.version(package), "bytes": nbytes}
    return Ready(phases, np.concatenate([np.ravel(run()) for run in phases.values()]), facts)


def ort(path, x):
    session = ort_session(path, CORES)
    return lambda: session.run(None, {"x": x})[0]


def openvino(path, x, *, group_size=None):
    """Where the CPU has VNNI, it rounds the inputs of 8-bit weights in groups of `group_size`."""
    import openvino

    # Left alone, it computes in bfloat16 on a CPU that has it.
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": CORES,
        "INFERENCE_PRECISION_HINT": "f32",
    }
    if group_size:
        settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = group_size
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]


def mnn(path, x, *, int8=False):
    """Its low-memory mode rounds activations to int8."""
    import MNN

    settings = {"backend": 0, "numThread": CORES, "precision": 1, "memory": 2 if int8 else 0}
    runtime = MNN.nn.create_runtime_manager((settings,))
    module = MNN.nn.load_module_from_file(str(path), ["x"], ["y"], runtime_manager=runtime)
    given = MNN.expr.const(x, x.shape, MNN.expr.NCHW, MNN.expr.int if x.dtype == np.int32 else MNN.expr.float)

    def run(runtime=runtime):  # which must outlive the module
        y = module.forward(given)
        return y.read().copy()

    return run


def convert_for_mnn(source, path, *, int8=False):
    flags = ["--weightQuantBits", "8"] if int8 else []
    mnn_tool("mnnconvert", "-f", "ONNX", "--modelFile", source, "--MNNModel", path, *flags, makes=path)


def quantize_for_ort(source, path, calibration=None):
    """As ONNX Runtime advises: static for convolutions, given calibration, and dynamic for transformers."""
    from onnx import TensorProto
    from onnxruntime import quantization

    class Batches(quantization.CalibrationDataReader):
        remaining = iter(calibration or ())

        def get_next(self):
            return next(({"x": x} for x in self.remaining), None)

    # Without VNNI, its sums of 8-bit weights saturate. Seven bits avoid that, at the same speed.
    options = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
    if calibration:
        folded = path.with_suffix(".folded.onnx")
        quantization.quant_pre_process(source, folded, skip_symbolic_shape=True)
        quantization.quantize_static(
            folded, path, Batches(), activation_type=quantization.QuantType.QUInt8, **options
        )
    else:
        untyped = {"DefaultTensorType": TensorProto.FLOAT}  # ONNX cannot infer through a fused attention
        quantization.quantize_dynamic(source, path, ["MatMul"], extra_options=untyped, **options)
    if path.stat().st_size > 0.6 * source.stat().st_size:
        raise RuntimeError(f"Quantizing {source} left most of its weights in float.")
