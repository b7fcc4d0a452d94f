"""`fake_compress` gives what `compress` would, for every way of using a weight."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from support.model_checks import normal

SHAPES = {
    "table": (40, 32),
    "heads": (2, 32, 4, 8),
    "out": (2, 32, 32),
    "kernel": (32, 32, 3),
    "tiny": (32, 4),
}
PARAMS = {name: jnp.asarray(normal(*shape, seed=seed)) for seed, (name, shape) in enumerate(SHAPES.items())}
IDS = np.zeros((1, 5), np.int32)
MINMAX = {"method": "minmax", "block_size": 16}


def apply(params, ids):
    def block(x, layer):
        return jnp.einsum("btd,dhk->bthk", x, layer[0]).reshape(x.shape) @ layer[1].T, None

    x = jax.lax.scan(block, params["table"][ids], (params["heads"], params["out"]))[0]
    x = jax.lax.conv_general_dilated(
        x, params["kernel"], (1,), "SAME", dimension_numbers=("NWC", "OIW", "NWC")
    )
    return x @ params["table"].T, x @ params["tiny"]


@pytest.mark.parametrize(
    "scheme",
    [
        mj.Quant(3, **MINMAX),
        mj.Sparse(0.75),
        *(
            pytest.param(scheme, marks=pytest.mark.slow)
            for scheme in (
                mj.Quant(8),
                mj.Quant(4, method="squant", block_size=24),
                mj.Sparse(0.75, bits=8),
                mj.Quant(4, levels="nf4", **MINMAX),
                mj.Quant(4, symmetric=True, coefficient=False, **MINMAX),
                mj.Dense(storage_dtype=jnp.bfloat16),
            )
        ),
    ],
)
def test_it_equals_compressing_and_passes_gradients_through(scheme):
    def fake(params):
        faked, backward = jax.vjp(lambda params: mj.fake_compress(apply, params, IDS, scheme=scheme), params)
        return faked, backward(PARAMS)[0]

    faked, gradients = jax.jit(fake)(PARAMS)
    want = mj.decompress(mj.compress(apply, PARAMS, IDS, scheme=scheme))
    for name, weight in PARAMS.items():
        np.testing.assert_allclose(faked[name], want[name], rtol=0, atol=2e-7 * np.abs(weight).max())
        np.testing.assert_array_equal(gradients[name], weight)
    assert not np.array_equal(faked["heads"], PARAMS["heads"])


def test_a_traced_sparsity_takes_the_place_of_the_schemes():
    fake = jax.jit(lambda share: mj.fake_compress(apply, PARAMS, IDS, scheme=mj.Sparse(0.9), sparsity=share))
    assert [np.mean(fake(share)["out"] == 0) for share in (0.0, 0.25)] == [0, 0.25]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": mj.Quant(4)}, 'cannot repeat.*method="minmax"'),
        ({"scheme": mj.Quant(8, method="gptq")}, 'cannot repeat.*method="minmax"'),
        ({"scheme": mj.Sparse(0.5, method="reconstruct")}, 'cannot repeat.*method="magnitude"'),
        ({"scheme": mj.Sparse(0.5, scope="global")}, 'scope="layer"'),
        ({"scheme": mj.Auto()}, "cannot repeat Auto"),
        ({"scheme": mj.Dense(), "sparsity": 0.5}, "prunes no layer"),
    ],
)
def test_what_training_cannot_repeat_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        mj.fake_compress(apply, PARAMS, IDS, **options)
