"""Runs files on ONNX Runtime and MNN. Neither imports JAX."""

from benchmarks.runtimes import mnn_runner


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


def run_mnn(path, inputs, outputs, **options):
    return mnn_runner(path, inputs, outputs, **options)(*inputs.values())
