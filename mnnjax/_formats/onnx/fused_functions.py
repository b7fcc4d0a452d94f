"""The operators that ONNX Runtime's optimizer leaves in a saved file, each written as the ones it fused."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from mnnjax._formats.graph import arithmetic, shapes
from mnnjax._formats.graph.values import pixelwise
from mnnjax._formats.onnx import functions
from mnnjax._formats.onnx.integer_functions import dequantize, matmul_to_float, padded

Activations = Mapping[str, Callable[..., Any]]


def conv(
    activations: Activations,
    x: Any,
    weight: Any,
    bias: Any = None,
    residual: Any = None,
    *,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    window: functions.Window,
) -> Any:
    y = arithmetic.scaled(functions.conv(x, weight, bias, window=window), None, residual)
    return pixelwise(lambda y: activations[activation](y, *activation_params))(y)


def gemm(activations: Activations, *operands: Any, activation: str = "Identity", **attributes: Any) -> Any:
    names = [
        name for name in ("activation_alpha", "activation_beta", "activation_gamma") if name in attributes
    ]
    numbers = [attributes.pop(name) for name in names]
    return activations[activation](arithmetic.gemm(*operands, **attributes), *numbers)


def matmul(a: Any, b: Any, *, transBatchA: int = 0, transBatchB: int = 0, **attributes: Any) -> Any:
    a, b = (jnp.moveaxis(x, 0, -2) if moves else x for x, moves in ((a, transBatchA), (b, transBatchB)))
    return arithmetic.gemm(a, b, **attributes)


def skip_layer_norm(
    x: Any, skip: Any, scale: Any, shift: Any = None, bias: Any = None, *, epsilon: float = 1e-12
) -> tuple[Any, ...]:
    total = arithmetic.scaled(x, None, bias) + skip
    return *functions.layer_norm(total, scale, shift, epsilon=epsilon), total


def skip_rms_norm(
    x: Any, skip: Any, scale: Any, bias: Any = None, *, epsilon: float = 1e-12
) -> tuple[Any, ...]:
    total = arithmetic.scaled(x, None, bias) + skip
    y, _, inverse = arithmetic.moments(total, [-1], epsilon, centred=False)
    return y * scale, jnp.zeros_like(inverse), inverse, total


def embed_layer_norm(ids: Any, segment_ids: Any, *inputs: Any, epsilon: float = 1e-12) -> tuple[Any, ...]:
    """Gives the normalized sum of the embeddings, the length of each sequence, and the sum itself."""
    words, positions, segments, scale, shift, mask, position_ids = padded(inputs, 7)
    position_ids = np.arange(ids.shape[1]) if position_ids is None else position_ids
    total = shapes.gather(words, ids) + shapes.gather(positions, position_ids)
    if segments is not None:
        total = total + shapes.gather(segments, segment_ids)
    lengths = np.zeros(len(ids), np.int32) if mask is None else (mask == 1).sum(1, dtype=np.int32)
    return functions.layer_norm(total, scale, shift, epsilon=epsilon)[0], lengths, total


def quantized_embed_layer_norm(
    ids: Any, segment_ids: Any, *inputs: Any, **attributes: Any
) -> tuple[Any, ...]:
    """The five tables and vectors come first, then the mask, their scales and their zero points."""
    parts = zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    floats = [None if part[0] is None else dequantize(*part) for part in parts]
    return embed_layer_norm(ids, segment_ids, *floats, inputs[5], **attributes)


def _visible(mask: Any, batch: int, keys: int) -> Any:
    """Which keys are seen, as [B, 1, queries or 1, keys]. A vector lists ends, and then perhaps starts."""
    if mask.ndim > 1:
        return mask.reshape(batch, 1, -1, keys) > 0
    ends, *starts = mask.reshape(-1, batch, 1, 1, 1)
    places = np.arange(keys)
    return (places < ends) & (places >= starts[0]) if starts else places < ends


def multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    addend: Any = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Any:
    """Operands are [B, T, heads * features]. There is no cache."""
    if bias is not None:
        biases = shapes.split(bias, [x.shape[-1] for x in (query, key, value)], 0)
        query, key, value = map(jnp.add, (query, key, value), biases)
    if mask is not None:
        hidden = jnp.where(_visible(mask, *key.shape[:2]), np.float32(0), np.float32(mask_filter_value))
        addend = hidden if addend is None else addend + hidden
    heads = {"q_num_heads": num_heads, "kv_num_heads": num_heads}
    return functions.attention(
        query, key, value, addend, is_causal=unidirectional, scale=scale or None, **heads
    )


def _self_attention(
    projected: Any, mask: Any, addend: Any, qkv_hidden_sizes: Any = None, **options: Any
) -> Any:
    query, key, value = functions.split(projected, qkv_hidden_sizes, outputs=3, axis=-1)
    return multi_head_attention(query, key, value, None, mask, addend, **options)


def attention(
    x: Any, weight: Any, bias: Any = None, mask: Any = None, past: Any = None, addend: Any = None, **rest: Any
) -> Any:
    if past is not None:
        raise ValueError("attention with a cache is not covered")
    return _self_attention(arithmetic.gemm(x, weight, bias), mask, addend, **rest)


def quantized_attention(x: Any, weight: Any, bias: Any, *inputs: Any, **attributes: Any) -> Any:
    x_scale, weight_scale, mask, x_zero, zero = padded(inputs, 5)
    projected = matmul_to_float(x, weight, x_scale, weight_scale, x_zero, zero, bias)
    return _self_attention(projected, mask, None, **attributes)
