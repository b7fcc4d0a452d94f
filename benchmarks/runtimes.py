"""Runs and converts files with ONNX Runtime and MNN. Neither imports JAX."""

import subprocess
import sys

import numpy as np


def ort_session(model, threads=1):
    """`model` is a path, or a file's bytes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def ort_runner(path, threads=1):
    """A function from the inputs, in the file's order, to the outputs by name."""
    session = ort_session(path, threads)
    names = [value.name for value in session.get_inputs()]
    outputs = [value.name for value in session.get_outputs()]
    return lambda *inputs: dict(
        zip(outputs, session.run(None, dict(zip(names, inputs, strict=True))), strict=True)
    )


def mnn_runner(path, names, outputs, *, threads=1, low_memory=False, winograd=False):
    """Returns a function of the inputs. MNN's Winograd is less exact than the tests ask, so it is opt-in."""
    import MNN

    settings = {"backend": 0, "numThread": threads, "precision": 1, "memory": 2 if low_memory else 0}
    runtime = MNN.nn.create_runtime_manager((settings,))
    if not winograd:
        runtime.set_hint(3, 0)
    module = MNN.nn.load_module_from_file(str(path), list(names), list(outputs), runtime_manager=runtime)
    layouts = [each.data_format for each in module.get_info()["inputs"]]

    def given(x, layout):
        plain = MNN.expr.NHWC if layout == MNN.expr.NHWC else MNN.expr.NCHW
        x = np.ascontiguousarray(x, np.float32 if x.dtype.kind == "f" else np.int32)
        return MNN.expr.convert(
            MNN.expr.const(x, x.shape, plain, MNN.expr.float if x.dtype.kind == "f" else MNN.expr.int), layout
        )

    def taken(y):
        y = MNN.expr.convert(y, MNN.expr.NCHW) if y.data_format == MNN.expr.NC4HW4 else y
        return np.array(y.read()).reshape(y.shape)

    def run(*inputs, runtime=runtime):  # The default keeps the runtime alive as long as the module.
        results = module.forward(list(map(given, inputs, layouts)))
        return dict(zip(outputs, map(taken, results), strict=True))

    return run


def mnn_tool(name, *arguments, makes):
    """Runs an MNN tool directly, since the commands that wrap it install a package and upload usage data."""
    command = [sys.executable, "-c", f"import sys, _tools; _tools.{name}(sys.argv)", *arguments]
    done = subprocess.run(command, cwd=makes.parent, capture_output=True, text=True)
    assert makes.exists(), done.stdout[-500:]


def convert(source, *flags, name=None):
    path = source.with_name(f"{name or source.stem}.mnn")
    mnn_tool("mnnconvert", "-f", "ONNX", "--modelFile", source, "--MNNModel", path, *flags, makes=path)
    return path
