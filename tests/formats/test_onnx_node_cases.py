"""Every standard operator in the table, against the cases that the `onnx` package generates."""

import collections
import functools
import re
import warnings

import jax
import numpy as np
import onnx
import pytest

import mnnjax as mj
from mnnjax._formats.onnx import table
from support.onnx_draws import DRAWS
from support.runtimes import run_ort

pytestmark = pytest.mark.slow

OPERATORS = sorted(
    {kind for domain, kind in DRAWS if not domain} - {"SimplifiedLayerNormalization"}
    | {"Constant", "If", "Loop", "Scan"}
)


def is_refused(case):
    """What the manual says is refused, judged from the case alone, so that no other refusal passes."""
    graph = case.model.graph
    (node,), ends = graph.node, [*graph.input, *graph.output]
    options = {option.name: onnx.helper.get_attribute_value(option) for option in node.attribute}
    types = [onnx.TensorProto.DataType.Name(end.type.tensor_type.elem_type) for end in ends]
    by_operator = {
        "Attention": len(node.input) > 4 or len(node.output) > 1 or any("window" in name for name in options),
        "BatchNormalization": options.get("training_mode"),
        "Cast": types[-1].endswith("INT4"),
        "CastLike": types[-1].endswith("INT4"),
        "Dropout": len(node.output) > 1 or "training" in case.name,
        "Loop": case.name == "test_loop11",  # whose count of results is an input
        "MaxPool": len(node.output) > 1,
        "Resize": options.get("antialias") or "keep_aspect_ratio_policy" in options or "tf_crop" in case.name,
        "Scan": case.model.opset_import[0].version < 9,
    }
    lacks_a_type = any(re.match("FLOAT[468]|U?INT2|STRING|UNDEFINED", name) for name in types)
    return lacks_a_type or by_operator.get(node.op_type) or options.get("reduction") == b"mean"


# The first is written with four digits. The second counts taps past the padding, which ONNX Runtime does not.
FROM_THE_RUNTIME = (
    "test_averagepool_2d_ceil_last_window_starts_on_pad",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    by_operator = collections.defaultdict(list)
    for case in found:
        if len(case.model.graph.node) == 1 and "expanded" not in case.name:
            by_operator[case.model.graph.node[0].op_type].append(case)
    return by_operator


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def imported(case, folder, all_constant):
    """The model, its parameters and its inputs. Those that decide a shape become constants, or all do."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    (node,), inputs = model.graph.node, []
    row = table.OPERATORS.get(("", node.op_type))
    fixed = {name for at, name in enumerate(node.input) if all_constant or (row and at in row.known)}
    for declared, value in zip(model.graph.input, case.data_sets[0][0], strict=True):
        if declared.name in fixed and declared.type.HasField("tensor_type"):
            model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(value), declared.name))
        elif declared.type.HasField("tensor_type"):
            inputs.append(as_array(value))
    onnx.save(model, path := folder / f"{case.name}.{all_constant}.onnx")
    return *mj.import_model(path), inputs


def expected(case):
    inputs, outputs = case.data_sets[0]
    if case.name in FROM_THE_RUNTIME:
        return run_ort(case.model.SerializeToString(), {"x": inputs[0]}).values()
    return map(as_array, outputs)


def is_wide(array):
    """Whether `jit` itself would change an argument, by taking it in 32 bits."""
    return array.dtype in ("i8", "u8") and (array.astype("i4") != array).any()


@pytest.mark.parametrize("operator", OPERATORS)
def test_node_cases(tmp_path, operator):
    runs = []
    for case in cases()[operator]:
        has_integers = any(
            as_array(each).dtype.kind != "f"
            for each in case.data_sets[0][0][:1]
            if isinstance(each, np.ndarray)
        )
        for all_constant in {False, has_integers}:
            try:
                model, params, inputs = imported(case, tmp_path, all_constant)
                jax.eval_shape(model.apply, params, *inputs)
            except ValueError as error:
                assert is_refused(case), f"{case.name}: {error}"
            else:
                runs += [] if any(map(is_wide, inputs)) else [(case, model, params, inputs)]
    assert runs

    @jax.jit  # one program for all, which compiles much sooner
    def run_all(operands):
        return [run[1].apply(params, *inputs) for run, (params, inputs) in zip(runs, operands, strict=True)]

    wrong = {}
    for (case, model, *_), outputs in zip(runs, run_all([run[2:] for run in runs]), strict=True):
        for name, want in zip(model.outputs, expected(case), strict=True):
            got = np.asarray(outputs[name])
            assert got.shape == want.shape, case.name
            assert got.dtype in (want.dtype, jax.dtypes.canonicalize_dtype(want.dtype)), case.name
            is_half = want.dtype.name in ("float16", "bfloat16")
            bound = 2 * float(jax.numpy.finfo(want.dtype).eps) if is_half else 1e-5 * (want.dtype.kind == "f")
            got, want = got.astype(np.float64), want.astype(np.float64)
            largest = np.abs(want[np.isfinite(want)]).max(initial=0)
            if not np.allclose(got, want, rtol=0, atol=bound * largest, equal_nan=True):
                wrong[case.name] = float(np.abs(got - want).max())
    assert not wrong
