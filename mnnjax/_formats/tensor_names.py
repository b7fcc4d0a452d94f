"""What the names and shapes of a checkpoint's tensors say about a weight's axes and its bias.

Safetensors and GGUF record neither. A layout is taken only from a framework's convention, and only
if the weight's shape and its bias agree with that convention.
"""

import functools
import math
import re
from collections.abc import Mapping

from mnnjax._formats.contents import OUTPUT_FIRST, OUTPUT_LAST, UnsupportedLayer, is_matrix_shape

Shape = tuple[int, ...]

_PYTORCH = re.compile(r".*weight|weight_(ih|hh|hr)(_l\d+(_reverse)?)?")
_TABLES = ("embedding", "embeddings")
_DATA = re.compile(
    r"(bias|biases|scale|scales|scale_inv|scale_2|shift|zero|zeros|zero_point|absmax|gamma|beta|mean|var)$"
    r"|pos|mask|table|cache|freq|token|A_log|^ssm_[ad]$|^bias_"
)
_NORM = re.compile(r"norm[^./]*[./]$", re.IGNORECASE)
_EXPERTS = re.compile(r"expert|moe|switch_mlp", re.IGNORECASE)
_EXPERT_PAIRS = (("gate_up_proj", "down_proj"), ("input_linear.weight", "output_linear.weight"))
_TRANSPOSED = re.compile(
    r"deconv|conv(\dd)?_?t(r|ranspose|ransposed)?(\dd)?(?![a-z])|trans(pose|posed)?_?conv|(?<![a-z])t_?conv"
    r"|upconv|upscale_conv|(^|\.)(ups|upsampler)\.\d+\.$",
    re.IGNORECASE,
)
_ORDINARY = re.compile(r"conv|stem|patch|embed|down|shortcut|depthwise|pointwise", re.IGNORECASE)
_UPSAMPLING = re.compile(r"(?<![a-z])(up|dec|gen)", re.IGNORECASE)  # as in "up1", "decoder" and "generator"
_GPT2 = re.compile(r"(^|.*\.)(c_attn|q_attn|kv_attn|c_proj|c_fc)\.weight", re.DOTALL)
_IN_SEQUENCE = re.compile(r"(.*\.|)(\d{1,9})\.weight", re.DOTALL)
_LARGEST_KERNEL = 32  # that of a vision transformer's patches; a longer axis is more likely channels


def split_name(name: str) -> tuple[str, str, str]:
    """Splits a name into the module with its last separator, the tensor's own name, and any common suffix."""
    suffix = re.search(r"(:0|(?<=.)[./](raw_)?value)?\Z", name)
    assert suffix
    rest = name[: suffix.start()]
    start = max(rest.rfind("."), rest.rfind("/")) + 1
    return rest[:start], rest[start:], suffix[0]


def _is_haiku(module: str, leaf: str) -> bool:
    return leaf == "w" and module.endswith("/")


def is_weight_name(name: str) -> bool:
    """Whether some framework gives this name to a layer's weight."""
    module, leaf, _ = split_name(name)
    return (
        bool(_PYTORCH.fullmatch(leaf))
        or leaf.endswith("kernel")
        or leaf in _TABLES
        or _is_haiku(module, leaf)
    )


def _doubt(shape: Shape, what: str) -> UnsupportedLayer:
    return UnsupportedLayer(f"the file does not say what the axes of its shape {shape} are: {what}")


class TensorNames:
    """The shapes of all tensors by name. `framework` is the header's word for what saved them, if any."""

    def __init__(self, shapes: Mapping[str, Shape], framework: str = "") -> None:
        self._shapes, self._framework = shapes, framework

    def bias(self, name: str) -> str | None:
        module, leaf, suffix = split_name(name)
        if _is_haiku(module, leaf):
            bias = "b"
        elif leaf in _EXPERT_PAIRS[0]:
            bias = f"{leaf}_bias"
        elif leaf in ("depthwise_kernel", "pointwise_kernel"):  # Keras: the bias comes after both
            is_last = leaf == "pointwise_kernel" or f"{module}pointwise_kernel{suffix}" not in self._shapes
            bias = "bias" if is_last else leaf
        else:
            bias = re.sub("weight|kernel", "bias", leaf)
        return module + bias + suffix if bias != leaf and module + bias + suffix in self._shapes else None

    def _bias_shape(self, name: str) -> Shape | None:
        """Gives the bias's shape without its axes of size 1, which Equinox adds for broadcasting."""
        bias = self.bias(name)
        return None if bias is None else _long_axes(self._shapes[bias])

    def may_be_weight(self, name: str) -> bool:
        """False for biases, scales, norms, position tables and the like, whatever their rank."""
        shape, (module, leaf, _) = self._shapes[name], split_name(name)
        if not is_weight_name(name):
            return is_matrix_shape(shape) and not _DATA.search(leaf) and (len(shape) == 2 or shape[0] > 1)
        bias = self.bias(name)
        is_elementwise = (
            bias is not None
            and self._shapes[bias] == shape
            and (is_matrix_shape(shape) or shape[-1:] != (1,))
        )
        return (
            len(shape) >= 2
            and not is_elementwise
            and not (_NORM.search(module) and bias is None and leaf == "weight")
        )

    def _bias_follows_columns(self, name: str) -> bool | None:
        """Whether a matrix's bias is as long as its last axis; None if that shows nothing."""
        shape, bias = self._shapes[name], self._bias_shape(name)
        fits = [bias == _long_axes(shape[at : at + 1]) for at in (0, 1)]
        return fits[1] if len(shape) == 2 and fits[0] != fits[1] else None

    def _gpt2_evidence(self, name: str) -> bool | None:
        """GPT-2's projections are [inputs, outputs], unlike those of later models with its names."""
        if name not in self._shapes or not name.endswith(("c_attn.weight", "c_fc.weight")):
            return None
        shape, shown = self._shapes[name], self._bias_follows_columns(name)
        return shape[:1] < shape[1:] if shown is None else shown  # these two widen their input

    @functools.cached_property
    def _has_gpt2_layers(self) -> bool:
        return any(map(self._gpt2_evidence, self._shapes))

    @functools.cached_property
    def _has_other_outputs_last(self) -> bool:
        names = (name for name in self._shapes if name.endswith("weight") and not _GPT2.fullmatch(name))
        return any(map(self._bias_follows_columns, names))

    def _matrix_layout(self, name: str) -> str:
        outputs_last = self._bias_follows_columns(name)
        if outputs_last is None and (match := _GPT2.fullmatch(name)):
            nearby = (self._gpt2_evidence(f"{match[1]}{each}.weight") for each in ("c_attn", "c_fc"))
            outputs_last = next((each for each in nearby if each is not None), self._has_gpt2_layers)
        elif outputs_last is None and not re.search(r"emb[^./]*[./]weight|wte|wpe", name):
            outputs_last = self._framework in ("pd", "paddle")
            if self._has_other_outputs_last and not outputs_last:
                raise _doubt(self._shapes[name], "other matrices in it have their outputs last")
        return "IO" if outputs_last else "OI"

    def _pytorch_layout(self, name: str) -> str:
        shape = self._shapes[name]
        if len(shape) == 2:
            return self._matrix_layout(name)
        if self._framework == "mlx":
            return "OHWI" if len(shape) == 4 else "OWI"
        _, inputs, *kernel = shape
        is_long = max(kernel) > _LARGEST_KERNEL
        if len(kernel) == 2:
            looks_ohwi = 1 < inputs == kernel[0] != kernel[1]
            looks_hwio = shape[0] == inputs < 8 and max(kernel) >= 16
            is_unlikely = is_long or looks_ohwi or looks_hwio
        else:
            looks_stacked = "conv" not in name.lower() and not self.bias(name)
            is_unlikely = is_long and (1 < inputs < 8 or looks_stacked)
        if is_unlikely:
            raise _doubt(shape, f"as {OUTPUT_FIRST[len(shape)]}, its kernel would be {tuple(kernel)}")
        return OUTPUT_FIRST[len(shape)]

    def _flax_layout(self, name: str) -> str:
        shape, bias = self._shapes[name], self._bias_shape(name)
        if len(shape) == 2 or "conv" in name.lower():
            return OUTPUT_LAST[len(shape)]
        if len(shape) == 3 and bias == shape[1:]:  # [features, heads, head size]
            return "IOO"
        module = split_name(name)[0]
        is_attention = re.search(r"att(n|ention)|query|key|value|(^|[./])out[./]$", module, re.IGNORECASE)
        if len(shape) == 3 and (is_attention or bias is None):
            raise _doubt(shape, "it may be a 1-D kernel, a projection of heads, or a stack of matrices")
        if max(shape[:-2]) > _LARGEST_KERNEL:
            raise _doubt(shape, f"as {OUTPUT_LAST[len(shape)]}, its kernel would be {shape[:-2]}")
        return OUTPUT_LAST[len(shape)]

    def _experts_layout(self, name: str) -> str:
        """Models differ in the order of an expert's axes. Its gated projection shows it by doubling."""
        for pair in _EXPERT_PAIRS:
            prefix = next((name.removesuffix(end) for end in pair if name.endswith(end)), None)
            up, down = (self._shapes.get(f"{prefix}{end}", ()) for end in pair)
            if prefix is not None and len(down) == 3:
                orders = {(down[0], 2 * down[2], down[1]): "OOI", (down[0], down[2], 2 * down[1]): "OIO"}
                if up in orders:
                    return orders[up]
        raise _doubt(self._shapes[name], "an expert's matrix may have its inputs or its outputs first")

    def _next_norm_shape(self, name: str) -> Shape | None:
        """Gives the shape of the norm that follows a layer in a sequence, as "main.1" follows "main.0"."""
        if not (match := _IN_SEQUENCE.fullmatch(name)):
            return None
        following = f"{match[1]}{int(match[2]) + 1}."
        return self._shapes.get(following + "running_mean") or self._shapes.get(following + "weight")

    def _is_plainly_transposed(self, name: str) -> bool:
        """Whether a kernel's name says so, or its bias follows its second axis, as in PyTorch's."""
        follows = [self._bias_shape(name) == _long_axes((size,)) for size in self._shapes[name][:2]]
        return follows == [False, True] or bool(_TRANSPOSED.search(split_name(name)[0]))

    @functools.cached_property
    def _has_transposed_kernel(self) -> bool:
        kernels = (name for name, shape in self._shapes.items() if len(shape) > 2 and name.endswith("weight"))
        return any(map(self._is_plainly_transposed, kernels))

    def _may_be_transposed(self, name: str, layout: str) -> bool:
        """Whether neither the name, the bias nor the neighbours show a kernel to be an ordinary one."""
        shape, module = self._shapes[name], split_name(name)[0]
        kernel = [size for size, role in zip(shape, layout, strict=True) if role in "HW"]
        if math.prod(kernel) == 1 or _ORDINARY.search(module):
            return False
        is_upsampling = bool(_UPSAMPLING.search(module))
        if not layout.startswith("OI"):  # Flax and MLX lay both kinds out alike
            return is_upsampling
        outputs, inputs = shape[:2]
        if not self.bias(name):
            return outputs == inputs or self._next_norm_shape(name) != (outputs,)
        if outputs != inputs:  # `check_bias` notices if they are swapped.
            return False
        # Such kernels fill networks like VGG and EDSR, so they are doubted only on a sign of upsampling.
        return is_upsampling or max(kernel) % 2 == 0 or self._has_transposed_kernel

    def layout(self, name: str) -> str:
        """A weight's layout. Raises `UnsupportedLayer` where the file leaves doubt."""
        shape, (module, leaf, _) = self._shapes[name], split_name(name)
        if len(shape) == 3 and _EXPERTS.search(name) and "conv" not in name.lower():
            return self._experts_layout(name)
        if not is_weight_name(name) or (leaf in _TABLES and len(shape) != 2):
            raise _doubt(shape, f"no framework's layer has a parameter called {leaf!r:.80}")
        if len(shape) > 4:
            raise UnsupportedLayer(f"its shape {shape} has more than two spatial axes, or is a stack")
        if len(shape) > 2 and _TRANSPOSED.search(module):
            raise UnsupportedLayer("its name is that of a transposed convolution, which is not read")
        if leaf in _TABLES:
            return "OI"
        layout = self._pytorch_layout(name) if _PYTORCH.fullmatch(leaf) else self._flax_layout(name)
        if self._may_be_transposed(name, layout):
            raise _doubt(shape, "nothing shows whether it is an ordinary or a transposed convolution")
        return layout

    def check_bias(self, name: str, layout: str) -> None:
        shape, bias = self._shapes[name], self._bias_shape(name)
        outputs = tuple(size for size, role in zip(shape, layout, strict=True) if role == "O")
        if bias not in (None, _long_axes(outputs), _long_axes((math.prod(outputs),))):
            raise _doubt(
                shape,
                f"its bias of shape {bias} does not fit {layout}, as in a transposed convolution or a stack",
            )


def _long_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
