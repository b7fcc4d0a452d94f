"""The scheme that names a bound in place of bits."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

from mnnjax._compress.schemes import Layer, LayerData, Quant, Scheme
from mnnjax._ops.resource import Resource


@dataclasses.dataclass(frozen=True, kw_only=True)
class Auto(Scheme):
    """Gives each layer 3 to 8 bits, or leaves it float, for the smallest or fastest model within a bound.

    It needs `calibration=`: about a hundred items, in several batches. The layers are fitted to the first
    three quarters. The bounds are measured on the last quarter, with a margin for chance, and all that are
    named must hold. With none named, the loss is a KL divergence near 0.01 for 1,000 classes, and an error
    near 21 dB for values that are no logits. `summary` shows the choices. Memory holds a `[K, K]` moment for
    each distinct input of the model, and a gradient of the weights.

    Attributes:
        max_kl: The most mean KL divergence, in nats, of the logits or probabilities on the last axis.
        min_snr_db: The least ratio of each float output to its error, in decibels.
        metric: Your own score, `metric(apply, params)`, which must run the `apply` that it is given.
        max_drop: The most that `metric` may move from the original's, so either direction may be the bad one.
        minimize: "bytes", or "time", which measures each form of each layer on this device, at the shapes of
            the example arguments. Layers may then also become `Int8`.

    Example:
        >>> import numpy as np
        >>> from mnnjax import compress
        >>> rng = np.random.default_rng(0)
        >>> params = {name: rng.standard_normal((64, 32), "f") for name in ("major", "minor")}
        >>> def apply(params, x):
        ...     return x @ params["major"] + x @ params["minor"] / 100
        >>> batches = list(rng.standard_normal((4, 128, 64), "f"))
        >>> small = compress(apply, params, scheme=Auto(min_snr_db=30), calibration=batches)
        >>> small["major"].bits, small["minor"].bits
        (6, 3)
    """

    max_kl: float | None = None
    min_snr_db: float | None = None
    metric: Callable[[Callable[..., Any], Any], Any] | None = None
    max_drop: float | None = None
    minimize: str = "bytes"
    _names_bound: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name in ("max_kl", "min_snr_db", "max_drop"):
            value = getattr(self, name)
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if value is not None and not (is_number and 0 < value < math.inf):
                raise ValueError(f"Auto: {name}={value!r} must be None or a finite number above 0.")
        if (self.metric is None) != (self.max_drop is None) or not (
            self.metric is None or callable(self.metric)
        ):
            raise ValueError(
                f"Auto: got metric={self.metric!r} and max_drop={self.max_drop!r}, but they go together: a "
                "function metric(apply, params), and the most that its result may move."
            )
        if self.minimize not in ("bytes", "time"):
            raise ValueError(f'Auto: minimize={self.minimize!r} must be "bytes" or "time".')

    def for_layer(self, layer: Layer) -> Scheme | None:
        return Quant().for_layer(layer) and self

    def _pack(self, layer: LayerData) -> Resource:
        raise ValueError(
            "Auto weighs all layers against each other on real inputs. Pass it to compress as the scheme "
            "itself, with calibration=."
        )

    def _fake(self, weight: Any, spec: Any, sparsity: Any) -> Any:
        raise ValueError(
            'fake_compress: a training step cannot repeat Auto. Use Quant(bits, method="minmax").'
        )
