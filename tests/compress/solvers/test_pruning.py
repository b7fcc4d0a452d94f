import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._compress.solvers.prune import global_sparsities

METHODS = ["magnitude", "weighted", "reconstruct"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("block_oc", [1, 2, 4, 8])
@pytest.mark.parametrize(("shape", "groups"), [((30, 16), 1), ((3, 2, 5, 13), 1), ((3, 10, 18), 3)])
def test_removes_whole_blocks_of_the_kernel(calibration, method, block_oc, shape, groups):
    weight = normal(*shape)
    moment = np.stack([calibration(30, seed=seed)[0] for seed in range(groups)])
    options = {"groups": groups, "block_oc": block_oc}

    pruned = np.asarray(mj.prune(weight, 0.7, method=method, input_moment=moment, **options))

    arrays = mj.canonical(mj.pack_sparse(pruned, **options))
    blocks = len(arrays["nnz_map"]) * 30
    assert len(arrays["values"]) == blocks - round(0.7 * blocks)
    assert method == "reconstruct" or (pruned == weight)[pruned != 0].all()


def test_weighted_keeps_a_small_weight_on_a_loud_input():
    weight, moment = np.array([[1.0], [2.0]]), np.diag([100.0, 1.0])
    assert mj.prune(weight, 0.5).ravel().tolist() == [0, 2]
    assert mj.prune(weight, 0.5, method="weighted", input_moment=moment).ravel().tolist() == [1, 0]


@pytest.mark.parametrize("sparsity", [0.3, 0.5, 0.9])
@pytest.mark.parametrize("shape", [(96, 40), (3, 3, 12, 24)], ids=["linear", "conv"])
def test_each_method_beats_the_one_before_on_unseen_inputs(calibration, shape, sparsity):
    weight = normal(*shape)
    moment, x = calibration(weight[..., 0].size)

    def error(method):
        difference = mj.prune(weight, sparsity, method=method, input_moment=moment) - weight
        return np.square(x @ np.reshape(difference, (x.shape[1], -1))).sum()

    assert error("weighted") < 0.5 * error("magnitude")
    assert error("reconstruct") < 0.7 * error("weighted")


def test_reconstruct_comes_near_the_least_squares_fit_of_its_pattern():
    x = normal(4000, 48) + normal(4000, 8, seed=1) @ normal(8, 48, seed=2) / 2
    weight = normal(48, 16, seed=3)
    pruned = np.asarray(mj.prune(weight, 0.6, method="reconstruct", input_moment=x.T @ x / len(x)))
    columns = zip(weight.T, pruned.T != 0, strict=True)
    least = sum(np.linalg.lstsq(x[:, kept], x @ column)[1].sum() for column, kept in columns)
    assert np.square(x @ (pruned - weight)).sum() < 1.05 * least


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("method", ["weighted", "reconstruct"])
@pytest.mark.parametrize(("samples", "dead"), [(1, 0), (10, 0), (200, 20), (200, 64)])
def test_singular_calibration_is_no_worse_than_magnitude(method, samples, dead):
    weight, x = normal(64, 32), normal(samples, 64, seed=1)
    x[:, :dead] = 0
    pruned = mj.prune(weight, 0.5, method=method, input_moment=x.T @ x / samples)
    assert np.mean(pruned == 0) == 0.5 and np.abs(pruned).max() < 2 * np.abs(weight).max()
    assert np.square(x @ (pruned - weight)).sum() <= np.square(x @ (mj.prune(weight, 0.5) - weight)).sum()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
def test_ends_of_the_range_and_dtype(calibration, method, dtype):
    weight, options = normal(16, 6).astype(dtype), {"method": method, "input_moment": calibration(16)[0]}
    untouched, emptied = mj.prune(weight, 0, **options), mj.prune(weight, 1, **options)
    assert untouched.dtype == emptied.dtype == dtype
    assert (untouched == weight).all() and not emptied.any()


@pytest.mark.parametrize("method", METHODS)
def test_zeros_stay_zero(calibration, method):
    once, options = mj.prune(normal(32, 16), 0.5), {"method": method, "input_moment": calibration(32)[0]}
    for sparsity, expected in ((0.25, 0.5), (0.75, 0.75)):
        twice = mj.prune(once, sparsity, **options)
        assert not twice[once == 0].any() and np.mean(twice == 0) == expected
    assert not mj.prune(np.zeros((32, 16)), 0.5, **options).any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_scale_of_the_weight_does_not_matter(calibration, method, size):
    weight, options = normal(16, 8), {"method": method, "input_moment": calibration(16)[0]}
    np.testing.assert_array_equal(
        mj.prune(weight * size, 0.5, **options), mj.prune(weight, 0.5, **options) * size
    )


def test_equal_weights_still_reach_the_sparsity():
    assert np.mean(mj.prune(np.ones((10, 8)), 0.3) == 0) == pytest.approx(0.3)


@pytest.mark.parametrize("function", [mj.prune, mj.prune_mask])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"sparsity": bad}, "sparsity=") for bad in (90, -0.1, np.nan, "0.5", None, True, [0.5], 1j)],
        *[({"block_oc": bad}, "block_oc=") for bad in (0, 3, 16, 4.0, None, True)],
        ({"method": "random"}, "method='random'"),
        ({"method": "weighted"}, "needs input_moment"),
        ({"layout": "OIHW"}, "layout 'OIHW' names 4 axes"),
        ({"groups": 3}, "groups=3"),
        ({"weight": np.ones((4, 4), int)}, "floating point"),
        ({"weight": np.ones((0, 4))}, "empty"),
        ({"weight": np.diag([1, np.nan])}, r"weight\[1, 1\] is nan"),
    ],
)
def test_bad_arguments_are_refused_by_name(function, options, message):
    with pytest.raises(ValueError, match=f"{function.__name__}: .*{message}"):
        function(**{"weight": normal(8, 4), "sparsity": 0.5} | options)


def test_prune_under_jit_is_refused():
    with pytest.raises(ValueError, match="weight is traced"):
        jax.jit(lambda weight: mj.prune(weight, 0.5))(normal(8, 4))
    with pytest.raises(ValueError, match=r"sparsity is traced.*prune_mask"):
        jax.jit(lambda sparsity: mj.prune(normal(8, 4), sparsity))(0.5)


@pytest.mark.parametrize("sparsity", [0, 0.3, 0.8, 1])
def test_global_sparsities_add_up(sparsity):
    weights = {"small": normal(16, 8), "large": normal(3, 3, 64, 64), "odd": normal(50, 7)}
    shares = global_sparsities({name: (weight, None, 1) for name, weight in weights.items()}, sparsity)
    overall = np.average(list(shares.values()), weights=[weight.size for weight in weights.values()])
    assert overall == pytest.approx(sparsity)
    assert shares["small"] <= shares["large"]


def test_global_sparsities_ignore_the_scale_of_a_layer():
    weight = normal(64, 64)
    shares = global_sparsities({"loud": (weight * 1024, "IO", 1), "quiet": (weight, "IO", 1)}, 0.5)
    assert shares == pytest.approx({"loud": 0.5, "quiet": 0.5})
