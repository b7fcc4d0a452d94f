"""Every row of the ONNX table against ONNX Runtime, on seeded random nodes."""

import itertools
import zlib

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidGraph, RuntimeException
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

import mnnjax as mj
from mnnjax._formats.onnx.table import OPERATORS
from support.onnx_draws import DRAWS, Draw
from support.runtimes import run_ort


def accepted_draws(row, count):
    """Draws with their results. The runtime lacks some types and operator sets, so those are passed over."""
    onnxruntime.set_default_logger_severity(4)
    found = []
    for seed in range(30 * count + 50):
        draw = Draw(*row, np.random.default_rng([zlib.crc32(repr(row).encode()), seed]))
        DRAWS[row](draw)
        try:
            results = run_ort(draw.model().SerializeToString(), draw.inputs, optimize=False, quiet=True)
        except (Fail, InvalidArgument, InvalidGraph, NoKernel, RuntimeException) as error:
            refusal = error
            continue
        found.append((draw, results))
        if len(found) == count:
            return found
    raise AssertionError(f"ONNX Runtime runs only {len(found)} draws of {row}: {refusal}")


def fault_of(draw, got, want):
    got = np.asarray(got)
    if got.shape != want.shape or got.dtype not in (want.dtype, jax.dtypes.canonicalize_dtype(want.dtype)):
        return f"is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
    if want.dtype.kind == "f":
        # Sums cancel, so rounding is measured against the operands, which are of the order of 1.
        largest = np.abs(want[np.isfinite(want)]).max(initial=1)
        bound = float(largest) * (1e-3 if want.dtype == np.float16 else 1e-5)
        is_right = np.isclose(np.float64(got), np.float64(want), rtol=0, atol=bound, equal_nan=True)
    else:
        is_right = got == want
        if draw.rounds_to_codes and (~is_right).sum() <= 1 + want.size // 50:  # near a tie
            is_right = abs(np.int64(got) - want) <= 1
    return None if is_right.all() else f"has {got[~is_right][:4]}, not {want[~is_right][:4]}"


def race(folder, entries):
    models = []
    for number, (draw, _) in enumerate(entries):
        onnx.save(draw.model(), path := folder / f"{draw.kind}{number}.onnx")
        models.append(mj.import_model(path))

    @jax.jit  # one program for all, which compiles much sooner
    def run_all(operands):
        return [
            model.apply(params, **inputs)
            for (model, _), (params, inputs) in zip(models, operands, strict=True)
        ]

    results = run_all([(params, draw.inputs) for (_, params), (draw, _) in zip(models, entries, strict=True)])
    faults = [
        f"{name} {fault} in set {draw.opset}: {onnx.printer.to_text(draw.model().graph)[:900]}"
        for (draw, wanted), got in zip(entries, results, strict=True)
        for name, want in wanted.items()
        if (fault := fault_of(draw, got[name], want))
    ]
    assert not faults, f"{len(faults)} differ:\n" + "\n".join(faults[:3])


def test_every_row_is_drawn():
    assert DRAWS.keys() == OPERATORS.keys()


def test_one_draw_of_every_row(tmp_path):
    race(tmp_path, list(itertools.chain.from_iterable(accepted_draws(row, 1) for row in DRAWS)))


@pytest.mark.slow
@pytest.mark.parametrize("row", DRAWS, ids=lambda row: ".".join(filter(None, row)))
def test_many_draws(tmp_path, row):
    has_many_cases = row[1] in ("AveragePool", "ConvTranspose", "MaxPool", "Pad", "Pow", "Resize", "Slice")
    race(tmp_path, accepted_draws(row, 100 if has_many_cases else 20))
