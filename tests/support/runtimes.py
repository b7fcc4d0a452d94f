"""Runs files on ONNX Runtime and MNN. Neither imports JAX."""

import numpy as np


def ort_runner(path, *, threads=1, optimize=True, quiet=False):
    """A function of the inputs, in the file's order or by name."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4 if quiet else 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names, outputs = (
        [each.name for each in values] for values in (session.get_inputs(), session.get_outputs())
    )

    def run(*inputs, **named):
        return dict(
            zip(outputs, session.run(None, dict(zip(names, inputs, strict=False)) | named), strict=True)
        )

    return run


def run_ort(path, inputs, **options):
    return ort_runner(path, **options)(**inputs)


def mnn_runner(path, names, outputs, *, threads=1, low_memory=False, winograd=False):
    """A function of the inputs. Its Winograd is less exact than the tests ask, so by default it is off."""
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

    def run(*inputs, runtime=runtime):  # which must outlive the module
        results = module.forward(list(map(given, inputs, layouts)))
        return dict(zip(outputs, map(taken, results), strict=True))

    return run


def run_mnn(path, inputs, outputs, **options):
    return mnn_runner(path, inputs, outputs, **options)(*inputs.values())
