import json
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from support.paths import MNN_CASES

METHODS = ["minmax", "squant", "hqq", "search", "gptq"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dequantized(resource):
    """The `[K, O]` weight in float64, from the documented formula."""
    arrays = mj.canonical(resource)
    block = np.arange(arrays["codes"].shape[2]) // resource.block_size
    scale, offset = (arrays[name].astype(np.float64)[:, None, block] for name in ("scale", "offset"))
    weight = (arrays["codes"] * scale + offset) * arrays["coefficient"][:, None, None]
    return weight.reshape(len(weight), -1).T


def output_error(x, weight, **options):
    difference = dequantized(mj.pack_quant(weight, **options)) - weight.reshape(-1, weight.shape[-1])
    return np.square(x @ difference).mean(axis=0)


def quantized_mnn_cases():
    cases = json.loads((MNN_CASES / "cases.json").read_text())["cases"]
    return [pytest.param(case, id=case["name"]) for case in cases if "--weightQuantBits" in case["flags"]]


@pytest.mark.parametrize("case", quantized_mnn_cases())
def test_codes_equal_those_of_mnn(case):
    flags = case["flags"]

    def flag(name):
        return int(flags[flags.index(name) + 1]) if name in flags else None

    ours = mj.pack_quant(
        np.load(MNN_CASES / case["arrays"])["weight"],
        layout="OIHW",
        bits=flag("--weightQuantBits"),
        block_size=flag("--weightQuantBlock"),
        symmetric="--weightQuantAsymmetric=0" in flags,
        scale_dtype=jnp.float32,
        method="hqq" if "--hqq" in flags else "minmax",
    )
    (layer,) = mj.import_weights(MNN_CASES / case["model"]).values()

    np.testing.assert_array_equal(mj.canonical(ours)["codes"], mj.canonical(layer.resource)["codes"])
    if flag("--weightQuantScaleBit") is None:  # else MNN cut its scales to float16 after choosing codes
        theirs = dequantized(layer.resource)
        np.testing.assert_allclose(dequantized(ours), theirs, rtol=0, atol=1e-6 * np.abs(theirs).max())


def test_ties_round_away_from_zero():
    weight = np.array([[7, 0.5, -0.5, 1.5, -2.5, 0.49999997]], np.float32)
    resource = mj.pack_quant(weight, layout="OI", symmetric=True, scale_dtype=jnp.float32)
    assert mj.canonical(resource)["codes"].ravel().tolist() == [7, 1, -1, 2, -3, 0]


@pytest.mark.parametrize("size", [0.05, 20.0])  # errors below and above where shrinking sets in
def test_hqq_follows_its_recurrence(size):
    weight = size * normal(64, 40).astype(np.float64)
    scale = np.ptp(weight, axis=0) / 15
    zero = -weight.min(axis=0) / scale
    for _ in range(20):
        codes = np.clip(np.round(weight / scale + zero), 0, 15)
        error = weight - (codes - zero) * scale
        outlier = np.sign(error) * np.maximum(abs(error) - np.maximum(abs(error), 1e-8) ** -0.3 / 10, 0)
        zero = (codes - (weight - outlier) / scale).mean(axis=0)
    expected = (np.clip(np.round(weight / scale + zero), 0, 15) - zero) * scale

    got = dequantized(mj.pack_quant(weight, scale_dtype=jnp.float32, method="hqq"))

    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * size)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("shape", [(150, 40), (3, 3, 20, 24)], ids=["linear", "conv"])
def test_each_method_beats_the_one_before_on_unseen_inputs(calibration, shape, bits, symmetric):
    weight = normal(*shape)
    moment, x = calibration(weight[..., 0].size)
    options = {"bits": bits, "block_size": 16, "symmetric": symmetric}

    plain = output_error(x, weight, **options).sum()
    searched = output_error(x, weight, method="search", input_moment=moment, **options).sum()
    fed_back = output_error(x, weight, method="gptq", input_moment=moment, **options).sum()

    assert searched < 0.85 * plain
    assert fed_back < 0.7 * searched


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("scale_dtype", [jnp.float16, jnp.float32])
def test_search_without_data_makes_no_block_worse(scale_dtype, symmetric):
    weight = normal(128, 50)

    def block_errors(method):
        resource = mj.pack_quant(weight, method=method, scale_dtype=scale_dtype, symmetric=symmetric)
        return np.square(dequantized(resource) - weight).reshape(2, 64, 50).sum(axis=1)

    assert (block_errors("search") <= block_errors("minmax")).all()
    assert block_errors("search").sum() < 0.9 * block_errors("minmax").sum()


@pytest.mark.parametrize("method", ["search", "gptq"])
def test_each_group_takes_its_own_moment(calibration, method):
    weight = normal(3, 8, 15)
    moments = np.stack([calibration(24, seed=seed)[0] for seed in range(3)])

    grouped = mj.pack_quant(weight, groups=3, method=method, input_moment=moments)

    parts = zip(np.split(weight, 3, axis=2), moments, strict=True)
    alone = [dequantized(mj.pack_quant(part, method=method, input_moment=own)) for part, own in parts]
    np.testing.assert_array_equal(dequantized(grouped), np.concatenate(alone, axis=1))


def test_squant_keeps_the_scales_of_minmax_and_the_sum_of_each_kernel_and_block():
    weight, options = normal(3, 3, 24, 7), {"block_size": 16, "symmetric": True, "scale_dtype": jnp.float32}
    resource = mj.pack_quant(weight, method="squant", **options)
    scale = mj.canonical(resource)["scale"]
    np.testing.assert_array_equal(scale, mj.canonical(mj.pack_quant(weight, **options))["scale"])

    errors = (dequantized(resource).reshape(9, 24, 7) - weight.reshape(9, 24, 7)) / scale.T[
        np.arange(24) // 16
    ]

    slack = 1 / 512  # Each weight's fraction of a step is held in 8 bits.
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum(axis=0)).max() < 1 + 9 * slack
    assert np.abs(np.add.reduceat(errors.sum(axis=0), [0, 16])).max() < 0.5 + 9 * 16 * slack
    assert np.square(errors).mean() < 1.3 / 12  # Rounding to the nearest code gives 1 / 12.
    with pytest.raises(ValueError, match="needs evenly spaced codes"):
        mj.pack_quant(weight, method="squant", levels="nf4")


def test_squant_slides_a_grid_onto_many_equal_weights():
    weight = normal(64, 50) * (np.arange(64) % 8 == 0)[:, None]
    resource = mj.pack_quant(weight, bits=8, method="squant")
    arrays = mj.canonical(resource)
    steps = dequantized(resource) / (arrays["scale"][:, 0] * arrays["coefficient"])
    assert np.median(np.abs(steps[weight == 0])) < 1 / 16  # Min/max leaves a quarter of a step.


@pytest.mark.parametrize("method", METHODS)
def test_layout_does_not_change_the_result(calibration, method):
    weight, options = normal(2, 3, 10, 7), {"method": method, "input_moment": calibration(60)[0]}
    turned = mj.pack_quant(weight.transpose(3, 2, 0, 1), layout="OIHW", **options)
    np.testing.assert_array_equal(dequantized(turned), dequantized(mj.pack_quant(weight, **options)))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("block_size", "blocks"), [(128, 5), (1000, 1), (None, 1), (512, 2)])
def test_last_block_may_be_short(method, block_size, blocks):
    weight = normal(576, 5)
    weight[512:] *= 1e-2
    resource = mj.pack_quant(weight, bits=8, block_size=block_size, method=method, input_moment=np.eye(576))

    assert mj.canonical(resource)["scale"].shape == (5, blocks)
    error = np.abs(dequantized(resource) - weight)
    assert error.max() < 2 * np.ptp(weight) / 255
    assert blocks == 1 or error[512:].max() < 2 * np.ptp(weight[512:]) / 255


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("bits", [2, 3, 5, 7])
def test_codes_fit_their_bits(calibration, method, bits):
    resource = mj.pack_quant(normal(64, 9), bits=bits, method=method, input_moment=calibration(64)[0])
    codes = mj.canonical(resource)["codes"]
    assert (codes.min(), codes.max()) == (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("scale_dtype", [jnp.float16, jnp.float32])
@pytest.mark.parametrize(
    ("method", "symmetric"), [(m, s) for m in METHODS for s in (False, True) if (m, s) != ("hqq", True)]
)
def test_degenerate_blocks(calibration, method, symmetric, scale_dtype):
    sizes = np.array([0, 3, -3, 1e-6, 1e6, 1e-38, 1e-30, 1e30], np.float32)
    constant, varied = np.ones((64, 1), np.float32) * sizes, normal(64, 1) * sizes
    options = {"method": method, "symmetric": symmetric, "scale_dtype": scale_dtype, "block_size": 32}

    resource = mj.pack_quant(np.hstack([constant, varied]), input_moment=calibration(64)[0], **options)

    got, arrays = dequantized(resource), mj.canonical(resource)
    assert np.isfinite(got).all() and not got[:, [0, 8]].any()
    step = np.abs(arrays["scale"].astype(np.float64)).max(axis=1) * arrays["coefficient"]
    error = np.abs(got - np.hstack([constant, varied]))
    # Under float32's least normal number, XLA sees only zeros.
    bound = step / 2 * (1 + 1e-5) + np.finfo(np.float32).tiny
    # "squant" rounds some of a block's equal weights the other way, to keep their sum.
    assert (error[:, :8] <= (2 if method == "squant" else 1) * bound[:8]).all()
    if method == "minmax":
        assert (error <= bound).all()
    else:  # these trade the error of some weights for that of others
        assert (np.sqrt(np.square(error).mean(axis=0)) <= 2 * bound).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size", [2.0**-20, 2.0**20])
def test_float16_scales_neither_underflow_nor_overflow(method, size):
    weight = size * normal(128, 8)
    got = dequantized(mj.pack_quant(weight, bits=8, method=method, input_moment=np.eye(128)))
    assert np.linalg.norm(got - weight) < 0.007 * np.linalg.norm(weight)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("method", ["search", "gptq"])
@pytest.mark.parametrize(
    "fault", ["few samples", "one sample", "dead inputs", "copies", "giant", "tiny", "huge"]
)
def test_singular_calibration_is_no_worse_than_minmax(method, fault):
    x = normal({"few samples": 20, "one sample": 1}.get(fault, 500), 96, seed=1)
    x *= np.exp(normal(96, seed=2))
    if fault == "dead inputs":
        x[:, :40] = 0
    elif fault == "copies":
        x[:, 48:] = x[:, :48]
    elif fault == "giant":
        x[:, 7] *= 1e6
    x *= {"tiny": 1e-17, "huge": 1e16}.get(fault, 1)
    weight, options = normal(96, 200), {"block_size": 32, "input_moment": x.T @ x / len(x)}

    error, plain = (output_error(x, weight, method=name, **options) for name in (method, "minmax"))

    assert error.sum() <= plain.sum()
    assert method == "search" or (error <= 1.001 * plain).all()
    # Weights of inputs that calibration missed still stand for themselves.
    assert np.abs(dequantized(mj.pack_quant(weight, method=method, **options)) - weight).max() < 2


@pytest.mark.parametrize("method", ["search", "gptq"])
def test_layer_that_calibration_never_woke_is_quantized_by_its_weights(method):
    weight, x = normal(64, 20), np.eye(64)
    error = output_error(x, weight, method=method, input_moment=np.zeros((64, 64)))
    assert (error <= output_error(x, weight)).all()


@pytest.mark.parametrize("method", ["minmax", "squant", "search", "gptq"])
def test_only_a_symmetric_grid_keeps_pruned_zeros(calibration, method):
    pruned = np.asarray(mj.prune(normal(64, 32), 0.5))
    options = {"method": method, "input_moment": calibration(64)[0]}
    assert not dequantized(mj.pack_quant(pruned, symmetric=True, **options))[pruned == 0].any()
    assert dequantized(mj.pack_quant(pruned, **options))[pruned == 0].any()


@pytest.mark.parametrize("method", METHODS)
def test_result_is_an_ordinary_resource(calibration, method):
    moment, x = calibration(40)
    resource = mj.pack_quant(normal(40, 9).astype(jnp.bfloat16), method=method, input_moment=moment)
    expected = x[:3] @ dequantized(resource)
    np.testing.assert_allclose(mj.linear(x[:3], resource), expected, rtol=0, atol=2e-5 * abs(expected).max())


def test_arguments_are_left_unchanged(calibration):
    weight, moment = normal(8, 64), calibration(64)[0]
    weight.flags.writeable = moment.flags.writeable = False
    for method in METHODS:
        assert mj.pack_quant(weight, layout="OI", method=method, input_moment=moment).shape == (8, 64)


def test_minmax_memory_does_not_grow_with_the_table():
    table = np.broadcast_to(normal(1, 1024), (16384, 1024))  # 67 MB if it were copied
    tracemalloc.start()
    resource = mj.pack_quant(table, layout="OI")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < resource.nbytes + 8e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 0}, "block_size=0"),
        ({"block_size": -1}, "block_size=-1"),
        ({"block_size": 32.0}, "block_size=32.0"),
        ({"bits": 1}, "bits=1"),
        ({"bits": 16}, "bits=16"),
        ({"symmetric": "no"}, "symmetric='no'"),
        ({"scale_dtype": jnp.bfloat16}, "scale_dtype"),
        ({"method": "awq"}, "method='awq'"),
        ({"method": "gptq"}, "needs input_moment"),
        ({"method": "hqq", "symmetric": True}, "symmetric=True"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        mj.pack_quant(normal(8, 4), **options)


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, r"weight\[5, 2\]"), (-np.inf, r"weight\[5, 2\]"), (3e38, "3e.38 is over")]
)
def test_bad_weights_are_refused(value, message):
    weight = normal(8, 4)
    weight[5, 2] = value
    with pytest.raises(ValueError, match=message):
        mj.pack_quant(weight)
