"""Reads the graph of a .mnn file, as MNN 3.6 writes it. Bare numbers are the slots of its schema."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from mnnjax._compress.grid import Grid
from mnnjax._formats.checked_file import Source
from mnnjax._formats.contents import (
    Blocks,
    Contents,
    StoredArray,
    StoredLayer,
    UnsupportedLayer,
    bit_fields,
    dense_layer,
    is_matrix,
    quant_layer,
    signed,
    stored_spec,
)
from mnnjax._formats.mnn.flatbuffer import Table
from mnnjax._formats.mnn.weights import stored_weight
from mnnjax._ops.weight_spec import WeightSpec

_CONVOLUTION, _DEPTHWISE, _FUSED_LINEAR = 12, 13, 307  # op types
_BLOB, _CONVOLUTION_2D, _FUSED_LINEAR_PARAMETER = 7, 9, 103  # parameter types
_FLOAT_BLOBS = {1: (7, "<f4"), 19: (3, "<f2")}  # the slot and dtype for each data type
_CAFFE, _VALID, _SAME = 0, 1, 2
_OTHER_LAYERS = {
    17: "Deconvolution",
    18: "DeconvolutionDepthwise",
    33: "InnerProduct",
    38: "LSTM",
    55: "QuantizedDepthwiseConv2D",
    75: "RNN",
    96: "TfQuantizedConv2D",
    105: "RNNSequenceGRU",
    113: "Convolution3D",
    513: "ConvInt8",
    515: "DepthwiseConvInt8",
}


def _pair(common: Table, x_slot: int, default: int) -> tuple[int, int]:
    return common.number(x_slot + 1, default=default), common.number(x_slot, default=default)


def _options(common: Table, kernel: tuple[int, int]) -> dict[str, Any]:
    stride, dilation, mode = _pair(common, 4, 1), _pair(common, 6, 1), common.number(8, "b")
    pads = common.numbers(14) or list(_pair(common, 0, 0))
    if min(*kernel, *stride, *dilation) < 1 or mode not in (_CAFFE, _VALID, _SAME) or len(pads) not in (2, 4):
        raise common.source.damaged(
            f"{common.what} has kernel {kernel}, stride {stride}, dilation {dilation}, padding mode {mode} "
            f"and {len(pads)} pads"
        )
    padding: Any = "SAME"
    if mode == _SAME:
        spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
        if any(step - span > 1 for step, span in zip(stride, spans, strict=True)):
            raise UnsupportedLayer(
                f"with kernel {kernel} and stride {stride}, MNN's SAME padding is negative for some input "
                "sizes, which no fixed padding reproduces"
            )
    else:  # VALID shifts the window by the padding, but leaves it out of the output's size
        back = pads[-2:] if mode == _CAFFE else [-front for front in pads[:2]]
        padding = tuple(zip(pads[:2], back, strict=True))
    activation = "relu6" if common.number(13, "?") else "relu" if common.number(12, "?") else None
    return {"stride": stride, "padding": padding, "dilation": dilation, "activation": activation}


def _convolution(conv: Table, is_depthwise: bool, weight_file: Callable[[], Source]) -> StoredLayer:
    common = conv.table(0)
    kernel, outputs = _pair(common, 2, 1), common.number(10)
    options = _options(common, kernel)

    def spec_for(count: int) -> WeightSpec:
        # inputCount is the total, the count of a group or 0, depending on the converter.
        if outputs < 1 or count < 1 or count % (outputs * math.prod(kernel)):
            raise conv.source.damaged(f"{conv.what} has {count} weights for {outputs} kernels of {kernel}")
        shape = (outputs, count // (outputs * math.prod(kernel)), *kernel)
        groups = outputs if is_depthwise else common.number(9, default=1)
        return stored_spec(conv.source, conv.what, shape, "OIHW", groups=groups)

    return dataclasses.replace(stored_weight(conv, spec_for, weight_file), options=options)


def _add_constant(contents: Contents, name: str, blob: Table, weight_file: Callable[[], Source]) -> None:
    shape, kind = tuple(blob.numbers(0)), blob.number(2, default=1)
    if kind not in _FLOAT_BLOBS:  # mostly shapes and indices
        if is_matrix(shape):
            contents.skip(name, f"it is a constant of shape {shape} whose type is no float")
        return
    slot, dtype = _FLOAT_BLOBS[kind]
    if external := blob.numbers(9, "<i8"):
        tensor = weight_file().tensor(external[0], shape, dtype, blob.what)
    elif (data := blob.array(slot, "u1")).size:
        tensor = blob.source.tensor(data.offset, shape, dtype, blob.what)
    else:
        return
    contents.arrays[name] = StoredArray.of(tensor)


def _quantized_table(source: Source, features: int, layout: Any) -> StoredLayer:
    keys = ["weight_offset", "alpha_offset", "alpha_size", "quant_bit", "quant_block", "alpha_dtype"]
    fields = layout if isinstance(layout, dict) else dict(zip(keys, layout, strict=False))
    start, alpha_start, alpha_size, bits, block = (int(fields[key]) for key in keys[:5])
    dtype = np.dtype("<f2" if fields.get("alpha_dtype") in ("fp16", 1) else "<f4")
    data, block = source.beside(f"embeddings_int{bits}.bin"), block or features
    rows = (alpha_start - start) * 8 // (bits * features)
    values = alpha_size // (rows * features // block * dtype.itemsize)
    if values not in (1, 2) or features % block or not 2 <= bits <= 8:
        raise source.damaged(f"tie_embeddings does not describe a table with {features} features")
    codes = data.tensor(start, (alpha_start - start,), "u1", "the table")
    alpha = data.tensor(alpha_start, (rows, features // block, values), dtype, "the table's scales")

    def read(first: int, last: int) -> Blocks:
        unsigned = bit_fields(codes, first * features, last * features, bits, high_first=True)
        pairs = alpha.rows(first, last).read()
        return Blocks(signed(unsigned, bits), pairs[..., -1], pairs[..., 0] if values == 2 else None)

    spec = stored_spec(data, "the table", (rows, features), "OI")
    return quant_layer(spec, Grid(bits, block, values == 1, dtype), codes.nbytes + alpha.nbytes, read, None)


def _add_embeddings(contents: Contents, model: Source) -> None:
    """Adds a language model's own embedding file. A tied table is the `lm_head` layer, and has none."""
    if model.path.stem.lower() != "llm" or not model.path.with_name("llm_config.json").is_file():
        return
    source = model.beside("llm_config.json")

    def describe() -> StoredLayer:
        if tie:
            return _quantized_table(source, features, tie)
        data = source.beside("embeddings_bf16.bin")
        table = data.tensor(0, (-(-data.size // (2 * features)), features), jnp.bfloat16, "the table")
        return dense_layer(table, "OI")

    try:
        config = json.loads(source.read(0, source.size, "the configuration"))
        features, tie = int(config["hidden_size"]), config.get("tie_embeddings")
        if not tie or (tie["weight_offset"] if isinstance(tie, dict) else tie[0]) == 0:
            contents.add("embeddings", describe)
    except (ValueError, LookupError, TypeError, ArithmeticError) as error:
        contents.skip("embeddings", f"the table that llm_config.json describes cannot be read: {error}")


def read_mnn(source: Source) -> Contents:
    @functools.cache
    def open_weights(name: str) -> Source:
        if not name:
            name = source.path.name + ".weight"
            names = [path.name for path in source.path.parent.iterdir() if path.name.lower() == name.lower()]
            name = name if name in names or not names else names[0]
        return source.beside(name)

    net = Table(source, 0, "the .mnn graph")
    net.string(0)  # written first, so it lies at the very end and shows a truncation
    if not net.has(3):
        raise source.error("this is not a .mnn model, or it is damaged: it has no list of operators.")
    contents = Contents("MNN")
    graphs = itertools.chain([net.tables(3)], (subgraph.tables(4) for subgraph in net.tables(10)))
    for index, op in enumerate(itertools.chain.from_iterable(graphs)):
        if index > source.size // 8:  # lists that overlap could otherwise repeat almost without end
            raise source.damaged("it lists more operators than it has room for")
        name, kind, parameter = op.string(3) or f"op{index}", op.number(5), op.number(1, "B")
        op.what = f"layer {name!r}"
        weight_file = functools.partial(open_weights, op.string(7))
        if kind in (_CONVOLUTION, _DEPTHWISE) and parameter == _CONVOLUTION_2D:
            contents.add(name, _convolution, op.table(2), kind == _DEPTHWISE, weight_file)
        elif kind == _FUSED_LINEAR and parameter == _FUSED_LINEAR_PARAMETER:
            for part, conv in enumerate(op.table(2).tables(0)):
                contents.add(f"{name}/{part}", _convolution, conv, False, weight_file)
        elif parameter == _BLOB:
            _add_constant(contents, name, op.table(2), weight_file)
        elif (
            kind in (*_OTHER_LAYERS, _CONVOLUTION, _DEPTHWISE, _FUSED_LINEAR) or parameter == _CONVOLUTION_2D
        ):
            contents.skip(name, f"no op here computes MNN's {_OTHER_LAYERS.get(kind, f'operator {kind}')}")
    _add_embeddings(contents, source)
    return contents
