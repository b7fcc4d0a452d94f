"""A tree with every kind of resource and leaf. Its values follow from formulas, so they never change.

`version1.safetensors` is this tree as saved in format version 1. Add to neither; start another pair.
"""

import gguf
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from mnnjax._params.alias import Alias
from mnnjax._weight_spec import WeightSpec


def ramp(*shape, period=29, start=0):
    """Multiples of 1/8 that no axis repeats."""
    return np.float32((np.arange(start, start + np.prod(shape)) * 7 % period - period // 2) / 8).reshape(
        shape
    )


def sparse_ramp(*shape, start=0):
    return ramp(*shape, start=start) * (ramp(*shape, period=11, start=start) > 0.4)


def quant_arrays(outputs, taps, inputs, bits, block_size, symmetric, dtype):
    scale = ramp(outputs, -(-inputs // block_size), start=3).astype(dtype)
    return {
        "codes": np.int8(8 * ramp(outputs, taps, inputs, period=2**bits)),
        "scale": scale,
        "offset": np.zeros_like(scale) if symmetric else ramp(*scale.shape, start=5).astype(dtype),
        "coefficient": np.float32(2.0 ** -(np.arange(outputs) % 3 * (dtype == "float16"))),
        "bias": ramp(outputs),
    }


def quant(spec, bits, block_size, symmetric, dtype, **options):
    """Built from its arrays, so that a change to a quantizer does not change the sample."""
    arrays = quant_arrays(*spec.matrix_shape, bits, block_size, symmetric, dtype)
    return mj.QuantResource._from_canonical(
        spec, arrays, bits=bits, block_size=block_size, symmetric=symmetric, **options
    )


def every_kind():
    matrix = mj.pack_dense(ramp(5, 17), ramp(17))
    table = quant(WeightSpec((17, 9), "OI"), 4, 4, False, "float16")
    return {
        "dense": matrix,
        "winograd": mj.pack_dense(ramp(3, 3, 2, 3).astype(jnp.bfloat16), winograd=True),
        "strassen": mj.pack_strassen(matrix, min_depth=1, max_depth=2),
        "sparse": mj.pack_sparse(sparse_ramp(10, 3, 2, 2), ramp(10), layout="OIHW", groups=2, block_oc=2),
        "quant": [
            table,
            quant(WeightSpec((3, 5, 4), "WIO", groups=2), 3, 2, True, "float32"),
            quant(WeightSpec((6, 2, 3), "IOO"), 8, 6, False, "float32"),
            quant(WeightSpec((7, 3), "IO"), 5, 4, True, "float16"),
        ],
        "stacks": (
            mj.stack([mj.pack_sparse(sparse_ramp(4, 4, start=start), block_oc=1) for start in (0, 4)]),
            mj.stack([mj.stack([table] * 2)]),
        ),
        "tied": table,
        "alias": Alias("quant/0"),
        "arrays": {
            "bfloat16": jnp.asarray(ramp(2, 3), jnp.bfloat16),
            "int64": np.int64([2**40, -1]),
            "complex": np.complex64([1 + 2j]),
            "scalar": np.float16(0.5),
        },
        "values": {1: None, 2: True, 3: 7, 4: 0.1, 5: "é", 6: [], 7: {}},
        "tuple keys": {("a", 1): 1},
    }


def sixteen_bit_kinds():
    """`version2.safetensors`, likewise."""
    matrix = mj.pack_dense(ramp(5, 17), ramp(17), storage_dtype=jnp.bfloat16)
    kernel = mj.pack_dense(ramp(3, 3, 2, 3), winograd=True, storage_dtype=jnp.float16)
    return {
        "bfloat16": matrix,
        "float16": kernel,
        "strassen": mj.pack_strassen(matrix, max_depth=1),
        "stack": mj.stack([kernel] * 2),
        "float32": mj.pack_dense(ramp(2, 3)),
    }


def kinds_in_planes():
    """`version3.safetensors`, likewise. Rows end in a short group, or in a short word."""
    rows, kernel = WeightSpec((17, 70), "OI"), WeightSpec((3, 21, 4), "WIO", groups=2)
    tree = {
        f"{bits} bits": quant(rows, bits, 32, False, "float16", storage_bits=bits) for bits in range(2, 9)
    }
    grouped = quant(kernel, 3, 8, True, "float32", storage_bits=3)
    return tree | {
        "grouped": grouped,
        "stack": mj.stack([grouped] * 2),
        "wide": quant(kernel, 3, 8, True, "float32"),
    }


def kinds_with_levels():
    """`version4.safetensors`, likewise."""
    rows = WeightSpec((3, 40), "OI")
    return {name: quant(rows, 4, 16, True, "float16", levels=name) for name in ("nf4", "iq4", "fp4")}


def kinds_with_rounded_inputs():
    """`version5.safetensors`, likewise."""
    weight = quant(WeightSpec((3, 3, 5, 18), "HWIO"), 8, 5, True, "float32")
    grids = np.float32([0.125, 7, 0.5, 255])
    shared = weight._with_rounding("shared grid", grids)
    return {
        "rows": weight._with_rounding("rows"),
        "grid": weight._with_rounding("grid", grids),
        "stack": mj.stack([shared, shared._with_rounding("shared grid", grids[[2, 3, 0, 1]])]),
        "sparse": mj.pack_sparse(sparse_ramp(6, 9), block_oc=4, bits=8, input_range=(-1, 254)),
    }


def documented_words(codes, bits):
    """One channel's stored words, a bit at a time as docs/reference/files.md has them."""
    per_byte = 8 // bits
    planes, words = per_byte * bits, [0] * -(-len(codes) // (4 * per_byte))
    for k, code in enumerate(codes):
        byte, place = divmod(k, per_byte)
        words[byte // 4] |= int(code) + 2 ** (bits - 1) << byte % 4 * 8 + place * bits
    size, kept = {8: (1, 1), 6: (4, 3), 5: (8, 5), 7: (8, 7)}[planes]
    result = []
    for start in range(0, len(words), size):
        group = (words[start : start + size] + [0] * size)[:size]
        for joined, plane, byte in np.ndindex(size - kept, planes, 4):
            shifts = {i: s for i in range(kept) if 0 < (s := (joined + 1) * planes - i * (8 - planes)) < 8}
            bit = byte * 8 + plane
            if sum(group[i] >> bit + s & 1 for i, s in shifts.items()) % 2 != group[kept + joined] >> bit & 1:
                holder, spare = divmod(joined * planes + plane, 8 - planes)
                group[holder] |= 1 << byte * 8 + planes + spare
        result += group[: min(kept, len(words) - start)]
    return np.array(result, "<u4")


def write_iq4_gguf(path):
    """Writes an IQ4_NL and an IQ4_XS matrix, with scales of 1/2, and a fixed pattern in their other bytes."""
    writer = gguf.GGUFWriter(path, "llama")
    for name, nbytes, blocks in [("IQ4_NL", 18, 8), ("IQ4_XS", 136, 1)]:
        data = (np.arange(16 * blocks * nbytes) * 37 % 251).astype(np.uint8).reshape(16, blocks, nbytes)
        data[..., :2] = [0, 0x38]
        writer.add_tensor(f"{name}.weight", data.reshape(16, -1), raw_dtype=gguf.GGMLQuantizationType[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
