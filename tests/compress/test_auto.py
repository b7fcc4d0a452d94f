"""`Auto` keeps its bound on inputs that it never saw, in few bytes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._compress.auto import search, timing

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
GAINS = {"major": 1, "middle": 0.2, "minor": 0.01}
PARAMS = {name: RNG.standard_normal((64, 32), "f") / 4 for name in GAINS}
BATCHES, UNSEEN = list(RNG.standard_normal((4, 128, 64), "f")), RNG.standard_normal((2048, 64), "f")


def apply(params, x):
    return sum(gain * x @ params[name] for name, gain in GAINS.items())


def auto(function=apply, **bounds):
    return mj.compress(function, PARAMS, scheme=mj.Auto(**bounds), calibration=BATCHES)


def kl(small):
    want, got = (jax.nn.log_softmax(apply(tree, UNSEEN)) for tree in (PARAMS, mj.decompress(small)))
    return (np.exp(want) * (want - got)).sum(axis=1).mean()


def noise(function, params):
    want, got = function(PARAMS, UNSEEN), function(params, UNSEEN)
    return float(np.square(got - want).sum() / np.square(want).sum())


@pytest.mark.parametrize("max_kl", [0.003, pytest.param(0.03, marks=slow)])
def test_a_kl_bound_holds_and_the_bits_go_where_they_matter(max_kl):
    small = auto(max_kl=max_kl)
    assert max_kl / 5 < kl(small) < max_kl
    assert small["major"].bits > small["minor"].bits == 3


@slow
def test_probabilities_count_as_their_logits():
    assert 0.0006 < kl(auto(lambda params, x: jax.nn.softmax(apply(params, x)), max_kl=0.003)) < 0.003


@slow
def test_every_output_keeps_its_signal_to_noise():
    def faint(params, x):
        return x @ params["minor"] / 1e6

    small = mj.decompress(
        auto(lambda *args: (apply(*args), faint(*args), apply(*args).argmax()), min_snr_db=30)
    )
    assert 1e-4 < noise(apply, small) < 1e-3 and 1e-4 < noise(faint, small) < 1e-3


@slow
def test_a_metric_bounds_it():
    assert 1e-4 < noise(apply, mj.decompress(auto(metric=noise, max_drop=1e-3))) <= 1e-3


@slow
def test_the_default_allows_a_classifier_a_small_share_of_what_it_knows():
    log_p = jax.nn.log_softmax(apply(PARAMS, UNSEEN))
    from_uniform = (np.exp(log_p) * (log_p + np.log(log_p.shape[1]))).sum(axis=1).mean()
    assert 0.0004 < kl(auto()) / from_uniform < 0.002


@slow
def test_the_default_is_no_looser_for_small_values_than_for_logits():
    assert 5e-4 < noise(apply, mj.decompress(auto(lambda *args: apply(*args) / 100))) < 0.007


@slow
def test_a_function_without_a_gradient_is_measured_by_swapping():
    def looped(params, x):
        return jax.lax.while_loop(lambda y: jnp.abs(y).max() > 1e3, lambda y: y / 2, apply(params, x))

    assert 0.0006 < kl(auto(looped, max_kl=0.003)) < 0.003


@slow
def test_floats_meet_any_bound_and_are_reported():
    with pytest.warns(UserWarning, match="only by leaving 100% of the weights as floats") as caught:
        small = auto(min_snr_db=120)
    assert caught[0].filename == __file__
    assert all(small[name] is PARAMS[name] for name in PARAMS)


@slow
def test_time_takes_the_forms_that_were_measured_fastest(monkeypatch):
    def times(runs, seconds):
        found = {name: run.args[1] for name, run in runs.items() if run().shape == (128, 32)}
        wanted = {name: (getattr(form, "bits", 32), form.input_rounding) for name, form in found.items()}
        return {name: 1.0 if wanted[name] == (7, None) else 2.0 for name in found}

    monkeypatch.setattr(timing, "best_times", times)
    monkeypatch.setattr(search, "model_seconds", lambda apply, models, *args: [1.0] * len(models))
    assert {form.bits for form in auto(max_kl=0.03, minimize="time").values()} == {7}


FILTERS = {name: RNG.standard_normal((3, 3, 16, 16), "f") / 8 for name in ("first", "second", "side")}
FILTERS["depthwise"] = RNG.standard_normal((3, 3, 1, 16), "f") / 3
IMAGES = list(RNG.standard_normal((5, 4, 8, 8, 16), "f"))


def chain(params, x):
    def convolve(x, name):
        options = {
            "dimension_numbers": ("NHWC", "HWIO", "NHWC"),
            "feature_group_count": 16 // params[name].shape[2],
        }
        return jax.lax.conv_general_dilated(x, params[name], (1, 1), "SAME", **options)

    hidden = jax.nn.relu(convolve(convolve(x, "first"), "depthwise"))
    return convolve(hidden, "second") + convolve(hidden, "side") / 1000


def fastest_chain(monkeypatch, seconds_in_bytes, **bounds):
    """Alone, a layer is fastest as floats. As a whole, a model without grids takes 1 second."""

    def layer_seconds(self, use, forms):
        return np.array([1.0 if isinstance(form.scheme, mj.Dense) else 2.0 for form in forms])

    def model_seconds(apply, models, example, kwargs):
        assert min(timing.model_seconds(apply, models, example, kwargs)) > 0
        return [seconds_in_bytes if on_grids(small) else 1 for small in models]

    monkeypatch.setattr(timing.LayerTimer, "_measure", layer_seconds)
    monkeypatch.setattr(search, "model_seconds", model_seconds)
    scheme, example = mj.Auto(minimize="time", **bounds), jax.ShapeDtypeStruct((1, 8, 8, 16), np.float32)
    return mj.compress(chain, FILTERS, example, scheme=scheme, calibration=IMAGES[:4])


def on_grids(small):
    return {name for name, resource in small.items() if getattr(resource, "_shares_grid", False)}


def chain_snr_db(apply, small):
    want, got = chain(FILTERS, IMAGES[4]), apply(small, IMAGES[4])
    return min(100, 10 * np.log10(np.square(want).sum() / (np.square(got - want).sum() + 1e-20)))


@slow
@pytest.mark.parametrize(
    ("seconds_in_bytes", "min_snr_db", "expected"),
    [(0.5, 20, set(FILTERS)), (2, 20, set()), (0.5, 60, {"side"})],
)
def test_grids_are_taken_where_the_bound_allows_if_the_whole_model_gains(
    monkeypatch, seconds_in_bytes, min_snr_db, expected
):
    small = fastest_chain(monkeypatch, seconds_in_bytes, min_snr_db=min_snr_db)
    assert on_grids(small) == expected
    assert chain_snr_db(mj.accelerate(chain), small) > min_snr_db


@slow
def test_time_is_measured_on_convolutions_even_with_two_batches():
    scheme = mj.Auto(min_snr_db=20, minimize="time")
    small = mj.compress(chain, FILTERS, scheme=scheme, calibration=IMAGES[:2])
    assert chain_snr_db(mj.accelerate(chain), small) > 20


@slow
def test_a_metric_sees_the_rounding_of_inputs(monkeypatch):
    scores = []

    def metric(apply, params):
        scores.append(chain_snr_db(apply, params))
        return scores[-1]

    small = fastest_chain(monkeypatch, 0.5, metric=metric, max_drop=80)
    assert on_grids(small) == set(FILTERS)
    assert scores[-1] == pytest.approx(chain_snr_db(mj.accelerate(chain), small), abs=0.01)
    assert scores[-1] < chain_snr_db(chain, mj.decompress(small))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mj.Auto(max_kl=0), "max_kl=0"),
        (lambda: mj.Auto(min_snr_db="30"), "min_snr_db='30'"),
        (lambda: mj.Auto(max_drop=0.01), "go together"),
        (lambda: mj.Auto(minimize="size"), "minimize='size'"),
        (lambda: mj.compress(apply, PARAMS, UNSEEN, scheme=mj.Auto()), "with calibration="),
        (lambda: mj.compress(apply, PARAMS, scheme=mj.Auto(), calibration=[UNSEEN[:4]] * 4), "gives 4 rows"),
        (lambda: auto(lambda *args: apply(*args)[:, :1], max_kl=0.1), "one output with classes"),
        (lambda: auto(lambda *args: apply(*args).argmax(axis=1)), "float outputs"),
    ],
)
def test_what_cannot_be_measured_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_large_columns_do_not_hide_the_others_from_the_default():
    def detector(params, x):
        y = apply(params, x)
        return jnp.concatenate([np.array([100, 200, 400, 500]) + 20 * y[:, :4], y[:, 4:]], axis=-1)

    assert noise(lambda *args: detector(*args)[:, 4:], mj.decompress(auto(detector))) < 0.007
