"""Writes small files in the formats that are imported, and damages them."""

import json

import flatbuffers
import numpy as np

from benchmarks.writers import _table
from benchmarks.writers import gguf_blocks as gguf_blocks
from benchmarks.writers import mnn_conv as mnn_conv
from benchmarks.writers import mnn_op as mnn_op
from benchmarks.writers import write_gguf as write_gguf
from benchmarks.writers import write_mnn as write_mnn
from benchmarks.writers import write_onnx as write_onnx
from mnnjax._formats.mnn.schema import OPERATORS
from mnnjax._ops.quant.levels import LEVELS


class MnnGraph:
    """Collects the operators of a whole .mnn graph. A value is a tensor's number."""

    def __init__(self):
        self.ops, self.names = [], []

    def op(self, kind, inputs, parameter_kind=0, parameter=None, outputs=1, name=None):
        number = next(number for number, known in OPERATORS.items() if known == kind)
        results = list(range(len(self.names), len(self.names) + outputs))
        self.names += [name or f"{kind}_{result}" for result in results]
        self.ops.append({0: np.int32(inputs), 3: self.names[results[0]], 4: np.int32(results), 5: number})
        if parameter is not None:
            self.ops[-1] |= {1: np.int8(parameter_kind), 2: parameter}
        return results[0] if outputs == 1 else results

    def input(self, name, shape, layout=0):
        return self.op("Input", [], 21, {0: np.int32(shape), 2: np.int8(layout)}, name=name)

    def constant(self, value):
        data = {7: np.asarray(value)} if value.dtype == np.float32 else {2: 3, 5: np.asarray(value)}
        return self.op("Const", [], 7, {0: np.int32(value.shape), 1: np.int8(1), **data})

    def save(self, path, release="3.6.1"):
        builder = flatbuffers.Builder()
        builder.Finish(_table(builder, {0: "test", 2: {2: release}, 3: self.ops, 7: self.names}))
        path.write_bytes(builder.Output())
        return path


def bit_stream(values, width):
    """Fields of `width` bits, the highest bit first."""
    bits = np.ravel(values).astype(np.int64)[:, None] >> np.arange(width)[::-1] & 1
    return np.packbits(bits.astype(np.uint8)).tobytes()


def mnn_buffer(codes, codebook, *, wide=False, listed=None, step_bits=None):
    """A buffer of type 1, or with the flat positions `listed`, of type 2."""
    dims = np.array([len(codes), codes[0].size], "<u4" if wide else "<u2")
    head, values = b"\2" + dims.tobytes(), codes.ravel()
    if listed is not None:
        head += len(listed).to_bytes(4, "little") + bytes([step_bits])
        head += bit_stream(np.diff(listed, prepend=0), step_bits)
        values = values[listed]
    head += bytes([len(codebook) % 256]) + np.array(codebook, np.int8).tobytes()
    return head + bit_stream(
        np.searchsorted(sorted(codebook), values), max(1, (len(codebook) - 1).bit_length())
    )


def int32_words(values, bits):
    """Each row's values as one little-endian number of `bits` bits a value, cut into 32-bit words."""
    size = -(-values.shape[1] * bits // 32) * 4
    numbers = [sum(int(value) << bits * at for at, value in enumerate(row)) for row in values]
    return np.stack([np.frombuffer(number.to_bytes(size, "little"), "<i4") for number in numbers])


def quantized_module(method, codes, scales, zeros, bits, order=None):
    """The tensors of unsigned `codes[O, I]`, with `scales` and unsigned `zeros`, both `[O, groups]`."""
    if method == "awq":
        columns = np.arange(len(codes)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
        tensors = {"qweight": int32_words(codes[columns].T, 4), "qzeros": int32_words(zeros[columns].T, 4)}
        tensors["scales"] = scales.T
    elif method.startswith("gptq"):
        stored = (zeros - (method == "gptq")) % 2**bits
        tensors = {"qweight": int32_words(codes, bits).T, "qzeros": int32_words(stored.T, bits)}
        tensors |= {"scales": scales.T, "g_idx": order}
    else:
        tensors = {"weight_packed": int32_words(codes, bits), "weight_shape": np.int64(codes.shape)}
        tensors |= {"weight_scale": scales, "weight_g_idx": order}
        if (zeros != 2 ** (bits - 1)).any():
            tensors["weight_zero_point"] = int32_words(zeros.T, bits).T
    return {name: np.ascontiguousarray(each) for name, each in tensors.items() if each is not None}


def nf4_tensors(**state):
    """A 3 x 32 matrix of all 16 codes in turn, whose first block of 64 spans two rows."""
    text = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": [3, 32]} | state).encode()
    return {
        "fc.weight": np.tile(np.arange(1, 256, 34, dtype="u1"), 6)[:, None],
        "fc.weight.absmax": np.float32([0.3, 7]),
        "fc.weight.quant_map": LEVELS["nf4"],
        "fc.weight.quant_state.bitsandbytes__nf4": np.frombuffer(text, "u1"),
    }


def quantization_config(method, bits, group):
    if method == "compressed-tensors":
        weights = {"num_bits": bits, "group_size": group, "type": "int", "strategy": "group"}
        return {"quant_method": method, "config_groups": {"group_0": {"weights": weights}}}
    version = {"version": "GEMM"} if method == "awq" else {"checkpoint_format": method}
    return {"quant_method": method.removesuffix("_v2"), "bits": bits, "group_size": group, **version}


def mutations(data, count):
    """Flipped bits, random bytes, extreme counts and deletions, mostly at the ends where headers are."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        mutant, kind = bytearray(data), rng.integers(8)
        at = rng.choice(
            [rng.integers(len(data)), *rng.integers(-min(len(data), 500), min(len(data), 500), 2)]
        ) % len(data)
        if kind < 3:
            mutant[at] ^= 1 << rng.integers(8)
        elif kind < 5:
            mutant[at] = rng.integers(256)
        elif kind < 7:
            mutant[at // 4 * 4 : at // 4 * 4 + 4] = int(
                rng.choice([0, 1, 2**24, 2**31 - 1, 2**31, 2**32 - 1])
            ).to_bytes(4, "little")
        else:
            del mutant[at : at + rng.integers(1, 9)]
        yield mutant
