"""Whatever is wrong with a file, only a ValueError that names it comes out, and quickly."""

import shutil
import tracemalloc
import warnings
from pathlib import Path

import gguf
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from onnx.helper import make_node

import mnnjax as mj
from support.file_checks import assert_same, normal
from support.paths import DATA, MNN_CASES
from support.writers import (
    gguf_blocks,
    mnn_conv,
    mnn_op,
    mutations,
    nf4_tensors,
    write_gguf,
    write_mnn,
    write_onnx,
)

MNN = ["f32_1x1_odd", "f16_3x3", "f32_external", "q5_sym", "q4_llm_layout", "sparse_b4_3x3", "sparse_q4_asym"]
FORMATS = ["q5_sym", "gguf", "onnx", "safetensors", "saved"]


def valid_file(kind, folder):
    rng = np.random.default_rng(0)
    if kind == "gguf":
        blocks = (gguf_blocks(rng, gguf.GGMLQuantizationType.Q4_K, (2, 256)), gguf.GGMLQuantizationType.Q4_K)
        return write_gguf(folder / "a.gguf", {"a.weight": blocks, "a.bias": normal(2), "b": normal(4, 8)})
    if kind == "onnx":
        runtime = {"domain": "com.microsoft", "block_size": 16}
        nodes = [
            make_node("Conv", ["x", "w", "b"], ["c"], pads=[1] * 4, group=2),
            make_node("MatMulNBits", ["c", "q", "s", "", "", "b"], ["m"], K=16, N=2, **runtime),
            make_node("GatherBlockQuantized", ["t", "x", "s"], ["g"], **runtime),
            make_node("DequantizeLinear", ["t", "b"], ["d"], axis=0),
            make_node("Gemm", ["m", "d", "b"], ["y"], transB=1),
        ]
        constants = {
            "w": normal(2, 16, 3, 3),
            "b": normal(2),
            "q": np.ones((2, 1, 8), np.uint8),
            "s": normal(2, 1),
        }
        return write_onnx(folder / "a.onnx", nodes, constants | {"t": np.ones((2, 16), jnp.int4)})
    if kind == "onnx int8":
        nodes = [
            make_node("Gather", ["t", "x"], ["g"]),
            make_node("MatMulInteger", ["g", "t", "z", "z"], ["m"]),
            make_node("Mul", ["x", "s"], ["k"]),
            make_node("Mul", ["m", "k"], ["n"]),
            make_node("QLinearConv", ["n", "s", "z", "q", "s", "z", "s", "z", "b"], ["c"]),
            make_node("QuantizeLinear", ["w", "s", "z"], ["r"], axis=0),
            make_node("DequantizeLinear", ["r", "s", "z"], ["d"], axis=0),
            make_node("MatMul", ["c", "d"], ["y"]),
        ]
        constants = {"t": np.ones((2, 2), "i1"), "q": np.ones((2, 2, 1, 1), "i1"), "w": normal(2, 2)}
        constants |= {"s": np.ones((), "f"), "z": np.ones((), "i1"), "b": np.ones(2, "i4")}
        return write_onnx(folder / "a.onnx", nodes, constants)
    if kind == "mnn graph":
        int8 = {4: {0: bytes(4), 1: np.int32([1, 2]), 2: normal(2), 6: np.int8(1)}}
        ops = [
            mnn_op("w", {0: np.int32([2, 2]), 7: normal(2, 2)}, 11, 7) | {4: np.int32([0])},
            mnn_op("m", {2: True}, 39, 25) | {0: np.int32([1, 0])},
            mnn_op("g", {0: 0}, 31, 4) | {0: np.int32([0, 1])},
            mnn_op("c", mnn_conv((2, 2, 1, 1), int8), 513),
        ]
        return write_mnn(folder / "a.mnn", ops)
    if kind == "safetensors":
        safetensors.numpy.save_file({"a.weight": normal(2, 3), "a.bias": normal(2)}, folder / "a.safetensors")
        return folder / "a.safetensors"
    if kind == "levels":
        experts = {
            "up_blocks": np.full((2, 2, 1, 16), 0x9A, "u1"),
            "up_scales": np.full((2, 2, 1), 125, "u1"),
        }
        safetensors.numpy.save_file(nf4_tensors() | experts, folder / "a.safetensors")
        return folder / "a.safetensors"
    if kind == "gguf levels":
        types = {name: gguf.GGMLQuantizationType[name] for name in ("MXFP4", "IQ4_NL", "IQ4_XS")}
        tensors = {name: (gguf_blocks(rng, kind, (2, 256)), kind) for name, kind in types.items()}
        return write_gguf(folder / "a.gguf", tensors)
    if kind == "saved":
        return Path(shutil.copyfile(DATA / "version1.safetensors", folder / "a.safetensors"))
    for source in MNN_CASES.glob(f"{kind}.mnn*"):
        shutil.copyfile(source, folder / source.name)
    return folder / f"{kind}.mnn"


@pytest.mark.parametrize(
    "kind",
    [
        *MNN,
        "gguf",
        "onnx",
        "safetensors",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("onnx int8", "mnn graph", "levels", "gguf levels")
        ),
    ],
)
def test_mutated_models(tmp_path, kind):
    path, refused = valid_file(kind, tmp_path), 0
    for mutant in mutations(path.read_bytes(), 400):
        path.write_bytes(mutant)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                warnings.filterwarnings("ignore", "(?s).*left out")
                mj.import_weights(path)
        except ValueError as error:
            assert str(error).startswith(str(tmp_path))
            refused += 1
    assert 0 < refused < 400


def test_a_mutated_save_is_refused_or_unchanged(tmp_path):
    path = valid_file("saved", tmp_path)
    tree = mj.load(path)
    for mutant in mutations(path.read_bytes(), 600):
        path.write_bytes(mutant)
        try:
            loaded = mj.load(path)
        except ValueError as error:
            assert str(error).startswith(str(path))
        else:
            assert_same(loaded, tree)


@pytest.mark.parametrize("kind", FORMATS)
def test_truncation_is_named(tmp_path, kind):
    path = valid_file(kind, tmp_path)
    data = path.read_bytes()
    for size in [0, 3, *range(10, len(data) - 8, len(data) // 40), len(data) - 8]:
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"truncated|empty"):
            (mj.load if kind == "saved" else mj.import_weights)(path)


@pytest.mark.parametrize("name", ["a.mnn", "a.gguf", "a.onnx", "a.safetensors", "f32_external.mnn.weight"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    valid_file("f32_external", tmp_path)
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(ValueError, match=f"{name}: this is a Git LFS pointer"):
        mj.import_weights(tmp_path / name.removesuffix(".weight"))


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("f32_1x1_odd", np.uint32([91]), np.uint32([2**30])),
        ("f32_external", np.int64([2268]), np.int64([2**40])),
        ("gguf", np.uint64([256, 2]), np.uint64([256, 2**32])),
        ("gguf", np.uint32([3, 3, 0]), np.uint32([3, 3, 1])),
        ("onnx", np.uint8([8, 2, 8, 16, 8, 3, 8, 3]), np.uint8([8, 127] * 4)),
    ],
)
def test_a_size_past_the_file_allocates_nothing(tmp_path, kind, old, new):
    path = valid_file(kind, tmp_path)
    mj.import_weights(path)
    path.write_bytes(path.read_bytes().replace(old.tobytes(), new.tobytes(), 1))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="but the file has"):
            mj.import_weights(path)
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


def test_other_files(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"PK\3\4")
    with pytest.raises(ValueError, match=r"no \.mnn, \.gguf, \.onnx or \.safetensors file"):
        mj.import_weights(tmp_path / "model.pt")
    with pytest.raises(FileNotFoundError, match="pickled"):
        mj.import_weights(tmp_path)
