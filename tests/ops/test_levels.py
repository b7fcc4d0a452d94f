"""Codes with a table of levels, in every op and on every back end, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._ops import kernel_source
from mnnjax._ops.quant.levels import LEVELS
from support.cases import Case, assert_within_bound, oracle
from support.emulated_vnni import EMULATED_VNNI
from support.file_checks import assert_close, normal

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
INT8 = {"compute_dtype": jnp.int8}
TABLES = ["nf4", "iq4", slow("fp4")]


@pytest.fixture(autouse=True)
def every_kernel_builds(capfd):
    """A plan that does not build gives way to the next, whose results are just as right."""
    yield
    assert "generated" not in capfd.readouterr().err  # as in "2 errors generated"


@pytest.mark.parametrize("levels", LEVELS)
def test_a_weight_is_its_level_times_its_scale(levels):
    scales = 2.0 ** np.arange(-5, 6)[:, None]
    weight = np.float32(np.tile(LEVELS[levels], 3) * scales)
    resource = mj.pack_quant(weight, layout="OI", levels=levels, block_size=16)
    np.testing.assert_array_equal(mj.unpack(resource), weight)
    arrays = mj.canonical(resource)
    scale = arrays["scale"][:, :1] * arrays["coefficient"][:, None]
    np.testing.assert_array_equal(LEVELS[levels][arrays["codes"][:, 0] + 8] * scale, weight)
    assert resource.nbytes == mj.pack_quant(weight, layout="OI", symmetric=True, block_size=16).nbytes


@pytest.mark.parametrize("levels", TABLES)
@pytest.mark.parametrize(
    ("x", "weight", "pack", "call"),
    [
        ((1, 576), (576, 50), {}, {}),
        slow((7, 147), (147, 19), {"block_size": 21, "scale_dtype": jnp.float32}, {}),
        slow((38, 200), (200, 33), {}, {"algorithm": "gemm"}),
        slow((38, 200), (200, 33), {}, {"algorithm": "dequant_gemm"}),
        slow((38, 75), (75, 83), {}, {"algorithm": "strassen"}),
        slow((3, 200), (200, 33), {}, INT8),
        slow((2, 9, 11, 40), (3, 3, 40, 33), {}, INT8),
        slow((1, 6, 7, 12), (3, 3, 4, 27), {"groups": 3}, {"stride": 2}),
        slow((2, 9, 14, 37), (3, 3, 1, 37), {"groups": 37}, {"activation": "relu6"}),
    ],
    ids=str,
)
def test_products_match_float64(every_backend, levels, x, weight, pack, call):
    case = Case("int4", x, weight, pack | {"levels": levels}, call)
    x, resource, bias = case.make()
    got = jax.jit(functools.partial(case.op, backend=every_backend, **call))(x, resource)
    assert_within_bound(got, *oracle(x, resource, bias, **call), call.get("algorithm"))


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", EMULATED_VNNI, "#undef PORTABLE\n#define PORTABLE 1\n"], ids=len)
@pytest.mark.parametrize("levels", ["iq4", "fp4"])
def test_whole_levels_give_exact_integer_sums(kernels_ran, monkeypatch, levels, prefix):
    source = kernel_source._source
    monkeypatch.setattr(kernel_source, "_source", lambda name: prefix * (name == "levels.h") + source(name))
    rng, table = np.random.default_rng(0), LEVELS[levels]
    weight = np.stack(
        [np.full(200, table[0]), np.full(200, table[-1]), *rng.choice(table, (17, 200))], axis=1
    )
    weight[0::64] = table[0]
    resource = mj.pack_quant(weight, levels=levels)
    signed = np.stack([np.full(200, 127), np.full(200, -127), *rng.choice([-127, 127], (41, 200))])
    for x in (signed, np.maximum(signed, 0), signed[:1], signed[1:6]):
        run = jax.jit(lambda x, resource: mj.linear(x, resource, backend="opencl", **INT8))
        np.testing.assert_array_equal(run(np.float32(x), resource), x @ np.float64(weight))


@pytest.mark.parametrize("levels", ["nf4", slow("iq4")])
def test_gather(every_backend, levels):
    resource, ids = (
        mj.pack_quant(normal(37, 45), layout="OI", levels=levels, block_size=21),
        np.array([36, 0, -2]),
    )
    assert_close(mj.shared_gather(ids, resource, backend=every_backend), mj.unpack(resource)[ids], 1e-6)


@pytest.mark.slow
def test_transposed_products_and_gradients(every_backend):
    resource, x = mj.pack_quant(normal(3, 3, 20, 24), levels="nf4"), normal(1, 5, 6, 20)
    dense = mj.pack_dense(mj.unpack(resource))

    def results(resource, backend):
        gradient = jax.grad(lambda x: jnp.square(mj.conv(x, resource, backend=backend)).sum())(x)
        return gradient, mj.conv_transpose(x, resource, stride=2, backend=backend)

    for got, want in zip(results(resource, every_backend), results(dense, "reference"), strict=True):
        assert_close(got, want, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("tables", [("iq4", "iq4"), ("iq4", "nf4"), (None, "fp4")], ids=str)
def test_weights_that_share_an_input_keep_their_own_levels(every_backend, tables):
    resources, x = (
        [mj.pack_quant(normal(64, 64), symmetric=True, levels=name) for name in tables],
        normal(1, 64),
    )

    def apply(weights, x):
        return [x @ weight for weight in weights]

    got = jax.jit(mj.accelerate(apply, backend=every_backend))(resources, x)
    assert_close(np.stack(got), np.stack(apply(mj.decompress(resources), x)), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("levels", ["iq4", "fp4"])
def test_one_row_of_equal_or_huge_inputs_keeps_its_digits(kernels_ran, levels):
    """One row takes the bias of its bytes off after the sum, which cancels where the weight is zero."""
    weight = normal(4096, 32)
    weight[7] = 0
    resource = mj.pack_quant(weight, levels=levels)
    for x in (
        np.full((1, 4096), 0.7, "f"),
        np.where(np.arange(4096) == 7, 1e6, normal(1, 4096)),
        normal(1, 4096) * 1e35,
    ):
        assert_within_bound(mj.linear(np.float32(x), resource, backend="opencl"), *oracle(x, resource, 0))


@pytest.mark.parametrize("levels", LEVELS)
def test_each_method_improves_on_the_last(levels):
    weight, inputs = normal(128, 24), normal(500, 128, seed=1) + normal(500, 1, seed=2) * 2
    errors = [
        mj.unpack(mj.pack_quant(weight, levels=levels, method=method, **moment)) - weight
        for method, moment in [
            ("minmax", {}),
            ("search", {}),
            ("gptq", {"input_moment": inputs.T @ inputs / 500}),
        ]
    ]
    assert np.square(errors[1]).mean() < 0.95 * np.square(errors[0]).mean() < 0.013
    assert np.square(inputs @ errors[2]).mean() < 0.5 * np.square(inputs @ errors[1]).mean()


@pytest.mark.parametrize("scale_dtype", [jnp.float16, slow(jnp.float32)])
@pytest.mark.parametrize("levels", TABLES)
def test_fake_quant_gives_the_packed_weight(levels, scale_dtype):
    weight, options = normal(100, 9) * np.float32(1e-3), {"levels": levels, "scale_dtype": scale_dtype}
    weight[:64, 0] = 0
    np.testing.assert_array_equal(
        mj.fake_quant(weight, **options), mj.unpack(mj.pack_quant(weight, **options))
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"levels": "NF4"}, 'must be None, "nf4"'),
        ({"levels": [1]}, "must be None"),
        ({"levels": "nf4", "bits": 8}, "needs bits=4"),
    ],
)
def test_unfit_levels_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        mj.Quant(**options)
    with pytest.raises(ValueError, match=words):
        mj.pack_quant(normal(4, 4), **options)


def test_a_table_that_is_also_the_head_gets_8_even_bits():
    layer = mj.Layer("table", (64, 64), ("linear", "lookup"), "OI")
    assert mj.Quant(levels="nf4").for_layer(layer) == mj.Quant(8, symmetric=True)
