"""Chooses a decoder's bits within the bounds of an `Auto`, with one layer in memory at a time.

A projection gets the same bits in every layer, since generating stacks the layers and would widen all to the
widest. So there are only a few weights to choose for: each kind of projection, and the tables.

A short calibration at 4 bits shows the loss that each of those causes alone. From there the search is that
of any other model, and each of its tries is a whole calibration, scored on the windows that were kept out.
"""

import collections
import math
import warnings
from collections.abc import Iterable, Mapping

import jax
import numpy as np

from mnnjax._compress.auto.allowance import Choices, cheapest_within, squared_step
from mnnjax._compress.auto.bound import margin
from mnnjax._compress.auto.scheme import Auto
from mnnjax._compress.measuring.agreement import Agreement
from mnnjax._compress.schemes import Layer, Scheme
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._params.weights import restore
from mnnjax._progress import track
from mnnjax.models.decoder.checkpoint import Checkpoint
from mnnjax.models.decoder.layerwise import Chooser, Compressed, Parts, agreement, calibrated
from mnnjax.models.decoder.model import Params

Form = tuple[str, Scheme]  # a weight's name within its layer, and its scheme in all layers

_PROBE_BITS = 4
_PROBE_WINDOWS, _SWAPPED_WINDOWS = 16, 2  # to fit the probe to, and to measure its weights on
_FLOAT = ""  # It names no weight, and so stands for the float model.

_restore = jax.jit(restore)


def check_auto(op: str, auto: Auto) -> None:
    if auto.metric or auto.minimize != "bytes" or (auto.max_kl is None and auto.min_snr_db is None):
        raise ValueError(
            f"{op}: a decoder is never whole in memory here, so Auto takes only max_kl and min_snr_db, and "
            "needs one of them. Pass, say, Auto(max_kl=0.03), or use mnnjax.compress."
        )


def packed_by_name(small: Params) -> dict[str, list[QuantResource]]:
    """Returns each packed table, and each packed projection's resources in all layers."""
    found = collections.defaultdict(list)
    for part in (small, *small["layers"]):
        for name, value in part.items():
            if isinstance(value, QuantResource):
                found[name].append(value)
    return found


def _name(layer: Layer) -> str:
    return layer.path.rpartition("/")[2]


def _used(auto: Auto, found: Agreement | Compressed) -> float:
    """Returns the share of the tightest bound that a model uses."""
    shares = [found.kl / auto.max_kl] if auto.max_kl else []
    if auto.min_snr_db:
        shares.append(10 ** ((auto.min_snr_db - found.snr_db) / 10))
    return float(np.nan_to_num(np.max(shares), nan=np.inf, posinf=np.inf))


def _alone(checkpoint: Checkpoint, small: Params, windows: np.ndarray) -> dict[str, Agreement]:
    """Returns, by name, how the float model fares if it takes only those weights from `small`."""
    model, (outer, layers) = checkpoint.model, checkpoint.read()
    outer, run, names = jax.device_put(outer), jax.jit(Parts(model).block), list(packed_by_name(small))

    def swapped(floats: Params, packed: Params, name: str) -> Params:
        return (
            floats | {name: _restore(packed[name])}
            if name in floats and isinstance(packed[name], QuantResource)
            else floats
        )

    states = {name: model._embed(swapped(outer, small, name), windows) for name in (_FLOAT, *names)}
    for index, layer in enumerate(track(layers, "Measuring sensitivity", model.layers)):
        layer, packed = jax.device_put(layer), small["layers"][index]
        states = {name: run(swapped(layer, packed, name), x, index) for name, x in states.items()}
        jax.block_until_ready(states)

    def compared(name: str) -> Agreement:
        pairs = list(zip(states[_FLOAT][:, None], states[name][:, None], strict=True))
        return agreement(model, outer, swapped(outer, small, name), pairs)

    return {name: compared(name) for name in names}


def _choices(
    layer: Layer, schemes: Iterable[Scheme | None], probes: list[QuantResource], loss: float
) -> Choices[Form]:
    """Prices a weight's schemes, from the `loss` and the bytes of its `probes` at the first scheme."""
    by_bits = {scheme._code_bits: scheme for scheme in schemes if scheme}
    bits, count = np.array(list(by_bits)), math.prod(layer.shape) * len(probes)
    sizes = sum(probe.nbytes for probe in probes) + (bits - bits[0]) * count / 8
    losses = max(loss, 1e-30) * squared_step(bits) / squared_step(bits[0])
    forms = [(_name(layer), scheme) for scheme in by_bits.values()]
    return Choices([*forms, None], np.append(losses, 0), np.append(sizes, 4 * count))


def within_bounds(
    checkpoint: Checkpoint, auto: Auto, by_bits: Mapping[int, Chooser], windows: np.ndarray, held_out: int
) -> Compressed:
    """Returns the smallest model found, as `calibrated` gives it. `by_bits` has a chooser for each width."""
    choosers, seen = [by_bits[_PROBE_BITS], *by_bits.values()], dict[str, Layer]()

    def probing(layer: Layer) -> Scheme | None:
        return choosers[0](seen.setdefault(_name(layer), layer))

    probe = calibrated(checkpoint, probing, windows[held_out - 1 :][: 1 + _PROBE_WINDOWS], 1, corrects=False)
    alone = _alone(checkpoint, probe.params, windows[: min(held_out, _SWAPPED_WINDOWS)])
    weights = [
        _choices(seen[name], (choose(seen[name]) for choose in choosers), own, _used(auto, alone[name]))
        for name, own in packed_by_name(probe.params).items()
    ]
    del probe
    best: Compressed | None = None

    def fit(schemes: Mapping[str, Scheme]) -> Compressed:
        return calibrated(checkpoint, lambda layer: schemes.get(_name(layer)), windows, held_out)

    def measure(forms: list[Form]) -> float:
        nonlocal best
        result = fit(dict(forms))
        if (used := _used(auto, result) * margin(result.scored_tokens)) <= 1:
            best = result  # Only what is smaller than the best is tried.
        return used

    chosen = dict(cheapest_within(measure, weights, allowance=1.0))
    if floats := [name for name in alone if name not in chosen]:
        warnings.warn(
            f"Auto meets its bound only by leaving {', '.join(floats)} as floats. Loosen the bound for a "
            "smaller model.",
            stacklevel=4,
        )
    return best or fit(chosen)
