"""The embedding file that MNN keeps beside a language model."""

import jax.numpy as jnp
import numpy as np

from mnnjax._formats.bit_fields import bit_fields, signed
from mnnjax._formats.checked_file import Source
from mnnjax._formats.contents import Blocks, Contents, StoredLayer, dense_layer, quant_layer, stored_spec
from mnnjax._formats.json_settings import Settings
from mnnjax._ops.quant.grid import Grid

_TIE_KEYS = ("weight_offset", "alpha_offset", "alpha_size", "quant_bit", "quant_block", "alpha_dtype")


def _quantized_table(source: Source, features: int, tie: Settings) -> StoredLayer:
    alpha_start, alpha_size, bits = (tie.size(key) for key in _TIE_KEYS[1:4])
    block, kind = tie.size("quant_block", low=0) or features, tie.values.get("alpha_dtype")
    if kind not in ("fp16", 1, "fp32", 0, None):
        raise tie.refusal("alpha_dtype", 'it must be "fp16" or "fp32"')
    dtype, rows = np.dtype("<f2" if kind in ("fp16", 1) else "<f4"), alpha_start * 8 // (bits * features)
    one_a_block = rows * features // block * dtype.itemsize
    if alpha_size not in (one_a_block, 2 * one_a_block) or features % block or not 2 <= bits <= 8:
        raise source.damaged(f"tie_embeddings does not describe a table with {features} features")
    data, values = source.beside(f"embeddings_int{bits}.bin"), alpha_size // one_a_block
    codes = data.tensor(0, (alpha_start,), "u1", "the table")
    alpha = data.tensor(alpha_start, (rows, features // block, values), dtype, "the table's scales")

    def read(first: int, last: int) -> Blocks:
        unsigned = bit_fields(codes, first * features, last * features, bits, high_first=True)
        pairs = alpha.rows(first, last).read()
        return Blocks(signed(unsigned, bits), pairs[..., -1], pairs[..., 0] if values == 2 else None)

    spec = stored_spec(data, "the table", (rows, features), "OI")
    return quant_layer(spec, Grid(bits, block, values == 1, dtype), codes.nbytes + alpha.nbytes, read, None)


def add_embeddings(contents: Contents, model: Source) -> None:
    """Adds a language model's own embedding file. A tied table is the `lm_head` layer, and has none."""
    if model.path.stem.lower() != "llm" or not model.path.with_name("llm_config.json").is_file():
        return
    try:
        source = model.beside("llm_config.json")
        config = Settings.read(source)
        if isinstance(listed := config.values.get("tie_embeddings"), list):  # as older exports have it
            config.values["tie_embeddings"] = dict(zip(_TIE_KEYS, listed, strict=False))
        features = config.size("hidden_size")
        if not config.values.get("tie_embeddings"):
            data = source.beside("embeddings_bf16.bin")
            table = data.tensor(0, (-(-data.size // (2 * features)), features), jnp.bfloat16, "the table")
            contents.add("embeddings", dense_layer, table, "OI")
        elif (tie := config.section("tie_embeddings")).size("weight_offset", low=0) == 0:
            contents.add("embeddings", _quantized_table, source, features, tie)
    except ValueError as error:
        contents.skip("embeddings", f"the table that llm_config.json describes cannot be read: {error}")
