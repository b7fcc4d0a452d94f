"""The memory that `import_weights` needs, as a multiple of the file's size, on files of 1 GB.

Each file is written to a temporary folder and imported by a fresh process. The figure is that
process's peak resident memory (Linux's VmHWM, which counts mapped files too) less its resident
memory before the call. Run as `python -m benchmarks.import_memory [CASE ...]`.
"""

import argparse
import functools
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy
from onnx.helper import make_node

import mnnjax as mj
from benchmarks import resident, writers
from benchmarks.turns import in_new_process

RESULTS = Path(__file__).with_name("results") / "import_memory.json"
SIZE, WIDTH = 10**9, 4096
LAYERS = 4  # few and large, so that a second copy of one would show
RNG = np.random.default_rng(0)


def _rows(row_bytes: float) -> int:
    return int(SIZE / LAYERS / row_bytes) + 1


def _floats(dtype: str) -> np.ndarray:
    row = RNG.standard_normal(WIDTH).astype(dtype)
    return np.tile(row, (_rows(row.nbytes), 1))


def _gguf(name: str, folder: Path) -> Path:
    kind = gguf.GGMLQuantizationType[name]
    row = writers.gguf_blocks(RNG, kind, (1, WIDTH))
    data = np.tile(row, (_rows(row.nbytes), 1))
    return writers.write_gguf(folder / "a.gguf", {f"w{i}": (data, kind) for i in range(LAYERS)})


def _mnn_int4(folder: Path) -> Path:
    """The layout of MNN's language models: 4 bits in blocks of 64, float16 pairs, external."""
    rows = _rows(WIDTH / 2 + WIDTH / 16)
    header = b"\2" + np.uint32([rows, WIDTH]).tobytes() + b"\x10" + np.arange(-8, 8, dtype=np.int8).tobytes()
    buffer, alpha = header + RNG.bytes(WIDTH // 2) * rows, np.ones((rows, WIDTH // 32), np.float16).tobytes()
    (folder / "a.mnn.weight").write_bytes((buffer + alpha) * LAYERS)
    quan = {2: 1, 4: 1.0, 8: 1, 9: 1, 11: True, 15: np.int8(1)}
    places = [
        np.int64([i * (len(buffer) + len(alpha)), len(buffer), len(alpha), 0, 0]) for i in range(LAYERS)
    ]
    convs = [writers.mnn_conv((rows, WIDTH, 1, 1), {3: quan, 6: place}) for place in places]
    return writers.write_mnn(folder / "a.mnn", [writers.mnn_op("w", conv) for conv in convs])


def _mnn_float32(folder: Path) -> Path:
    weight = _floats("float32")
    conv = writers.mnn_conv((*weight.shape, 1, 1), {1: weight})
    return writers.write_mnn(folder / "a.mnn", [writers.mnn_op("w", conv)] * LAYERS)


def _onnx_float32(folder: Path) -> Path:
    nodes = [make_node("MatMul", ["x", f"w{i}"], [f"y{i}"]) for i in range(LAYERS)]
    return writers.write_onnx(folder / "a.onnx", nodes, {f"w{i}": _floats("float32") for i in range(LAYERS)})


def _onnx_int4(folder: Path) -> Path:
    rows, blocks = _rows(WIDTH / 2 + WIDTH / 16), WIDTH // 32
    codes = np.tile(RNG.integers(0, 256, (blocks, 16), np.uint8), (rows, 1, 1))
    sizes = {"domain": "com.microsoft", "K": WIDTH, "N": rows, "block_size": 32}
    nodes = [make_node("MatMulNBits", ["x", f"w{i}", f"s{i}"], [f"y{i}"], **sizes) for i in range(LAYERS)]
    parts = {"w": codes, "s": np.ones((rows, blocks), np.float16)}
    constants = {f"{name}{i}": part for name, part in parts.items() for i in range(LAYERS)}
    return writers.write_onnx(folder / "a.onnx", nodes, constants)


def _safetensors(dtype: str, folder: Path) -> Path:
    safetensors.numpy.save_file(
        {f"{i}.weight": _floats(dtype) for i in range(LAYERS)}, folder / "a.safetensors"
    )
    return folder / "a.safetensors"


CASES: dict[str, Callable[[Path], Path]] = {
    "mnn-int4": _mnn_int4,
    "mnn-float32": _mnn_float32,
    **{f"gguf-{name}": functools.partial(_gguf, name) for name in ("Q4_0", "Q4_K", "Q5_K", "Q2_K")},
    "onnx-int4": _onnx_int4,
    "onnx-float32": _onnx_float32,
    **{f"safetensors-{dtype}": functools.partial(_safetensors, dtype) for dtype in ("float32", "bfloat16")},
}


def _measure(path: Path) -> dict[str, float]:
    mj.pack_dense(np.ones((1, 1), np.float32))  # starts JAX, which any use of the result needs anyway
    size = sum(file.stat().st_size for file in path.parent.iterdir())
    before, start = resident.now(), time.process_time()
    layers = mj.import_weights(path)
    seconds, peak = time.process_time() - start, resident.peak() - before
    assert len({id(layer.resource) for layer in layers.values()}) == LAYERS
    return {
        "file_bytes": size,
        "resource_bytes": sum(layer.resource.nbytes for layer in layers.values()),
        "peak_bytes": peak,
        "peak_over_file": round(peak / size, 3),
        "resident_before_bytes": before,
        "cpu_seconds": round(seconds, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; default: all")
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in parser.parse_args().cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = in_new_process(_measure, CASES[name](Path(folder)))
        print(name, results[name], flush=True)
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
