"""The weights that PyTorch computes from other tensors: weight norm, spectral norm and pruning masks."""

import functools
import re
from collections.abc import Callable, Mapping

import numpy as np

from mnnjax._formats.checked_file import Tensor
from mnnjax._formats.contents import is_float
from mnnjax._formats.named_weights import NamedWeight, computed_weight, unread_weight

Shape = tuple[int, ...]


def _normalized(direction: np.ndarray, gain: np.ndarray) -> np.ndarray:
    axes = tuple(at for at in range(direction.ndim) if not gain.ndim or gain.shape[at] == 1)
    return direction * (gain / np.sqrt(np.square(direction).sum(axes, keepdims=True)))


def _fits_gain(direction: Shape, gain: Shape) -> bool:
    """Whether the gain is one number, or varies along just one of the direction's axes."""
    axes = range(len(direction))
    return gain in [(), *(tuple(direction[at] if at == axis else 1 for at in axes) for axis in axes)]


def _spectral(weight: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Takes the singular vectors as they were saved, as PyTorch does in evaluation."""
    return weight / (left @ weight.reshape(len(left), -1) @ right)


def _fits_vectors(weight: Shape, left: Shape, right: Shape) -> bool:
    return (left, right) == (weight[:1], (np.prod(weight[1:]),))


# The name of the main tensor that stands in for a parameter, in PyTorch's old spelling and in its new one.
# Either has two groups, the module and the parameter. Attention's own `bias_v` stands in for nothing.
_STAND_IN = re.compile(
    r"(|.*[./])(?!bias_v$)((?:weight|in_proj_|bias)[^./]*)_(?:v|orig)|(.*)parametrizations\.(.*)\.original1?"
)
_NEW = "parametrizations.{}."
# The names of the parts, where {} is the parameter's; whether their shapes fit; and the formula.
_FORMS: list[tuple[str, list[str], Callable[..., bool], Callable[..., np.ndarray]]] = [
    ("weight norm", ["{}_v", "{}_g"], _fits_gain, _normalized),
    ("weight norm", [_NEW + "original1", _NEW + "original0"], _fits_gain, _normalized),
    ("spectral norm", ["{}_orig", "{}_u", "{}_v"], _fits_vectors, _spectral),
    ("spectral norm", [_NEW + "original", _NEW + "0._u", _NEW + "0._v"], _fits_vectors, _spectral),
    ("pruning mask", ["{}_orig", "{}_mask"], tuple.__eq__, np.multiply),
]


def _compute(formula: Callable[..., np.ndarray], parts: list[Tensor]) -> np.ndarray:
    with np.errstate(all="ignore"):
        return formula(*(part.read().astype(np.float64) for part in parts)).astype(np.float32)


def reparametrized(tensors: Mapping[str, Tensor]) -> tuple[dict[str, NamedWeight], dict[str, Tensor]]:
    """Gives the weights and the vectors that PyTorch would compute. The vectors are computed at once."""
    weights, vectors = {}, {}
    for name, main in tensors.items():
        if not (match := _STAND_IN.fullmatch(name)):
            continue
        module, parameter = (group for group in match.groups() if group is not None)
        for encoding, patterns, fits, formula in _FORMS:
            names = tuple(module + pattern.format(parameter) for pattern in patterns)
            parts = [tensors[part] for part in names if part in tensors]
            is_whole = names[0] == name and len(parts) == len(names) and is_float(main.dtype)
            if not is_whole or not fits(*(part.shape for part in parts)):
                continue
            compute, nbytes = functools.partial(_compute, formula, parts), sum(part.nbytes for part in parts)
            if len(main.shape) < 2:
                vectors[module + parameter] = main.source.hold(compute(), name)
            else:
                weight = computed_weight(main.source, main.shape, names, encoding, nbytes, compute)
                weights[module + parameter] = weight
            break
        else:
            if len(main.shape) >= 2:
                reason = "PyTorch computes the weight from it by an unknown formula"
                weights[name] = unread_weight(name, reason)
    return weights, vectors
