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
from support.runtimes import run_ort

pytestmark = pytest.mark.slow

OPERATORS = sorted({*table._STANDARD, "Constant"} - {"SimplifiedLayerNormalization"})
# What the manual says is refused.
REFUSED = re.compile(
    "|".join(
        [
            r"the type (FLOAT[468]|U?INT2|STRING)|input that is no tensor|Cast with to=|with output_dtype=",
            r"BatchNormalization with|Dropout with 2 outputs|MaxPool with 2 outputs|training mode",
            r"Resize with (antialias|keep_aspect_ratio_policy|coordinate_transformation_mode='tf_crop)",
            r"Attention with|reduction='mean'|a cast to the type U?INT4",
        ]
    )
)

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
    row = table.operator_of("", node.op_type)
    fixed = {name for at, name in enumerate(node.input) if all_constant or at in row.known}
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


def is_wide(case):
    """Whether it has integers that need more than the 32 bits that JAX has."""
    arrays = [as_array(each) for part in case.data_sets[0] for each in part if isinstance(each, np.ndarray)]
    return any(each.dtype in ("i8", "u8") and (each.astype("i4") != each).any() for each in arrays)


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
                assert REFUSED.search(str(error)), case.name
            else:
                runs += [] if is_wide(case) else [(case, model, params, inputs)]
    assert runs

    @jax.jit  # one program for all, which compiles much sooner
    def run_all(operands):
        return [run[1].apply(params, *inputs) for run, (params, inputs) in zip(runs, operands, strict=True)]

    wrong = {}
    for (case, model, *_), outputs in zip(runs, run_all([run[2:] for run in runs]), strict=True):
        for name, want in zip(model.outputs, expected(case), strict=True):
            got = np.asarray(outputs[name])
            assert (got.shape, got.dtype) == (want.shape, jax.dtypes.canonicalize_dtype(want.dtype)), (
                case.name
            )
            is_half = want.dtype.name in ("float16", "bfloat16")
            bound = 2 * float(jax.numpy.finfo(want.dtype).eps) if is_half else 1e-5 * (want.dtype.kind == "f")
            got, want = got.astype(np.float64), want.astype(np.float64)
            largest = np.abs(want[np.isfinite(want)]).max(initial=0)
            if not np.allclose(got, want, rtol=0, atol=bound * largest, equal_nan=True):
                wrong[case.name] = float(np.abs(got - want).max())
    assert not wrong
