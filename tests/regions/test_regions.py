"""What crosses the bus, what stays, and what a region does at its limits."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import mnnjax as mj
import opencl_ffi
from mnnjax._ops.target import Target, use_target
from mnnjax._regions import partition, running
from opencl_ffi import pinned
from support.model_checks import normal
from support.region_checks import SMALL, assert_equal_or_close, check, measured

pytestmark = pytest.mark.gpu_cases

X, PARAMS = normal(4, 8), SMALL | {"gain": normal(8)}


def two_layers(params, x):
    x = x @ params["w"]
    return (x - x.mean(1, keepdims=True)) * params["gain"] @ params["w"]


def test_only_inputs_and_outputs_cross():
    lines, uploaded = check(two_layers, PARAMS, X)
    assert lines == ("region 1: 2 ops, 128 B up, 128 B down",)
    assert uploaded == X.nbytes


@pytest.mark.parametrize("rows", [1, 10_000])  # in the bundle, and by itself
def test_a_plain_parameter_stays_and_is_never_stale(rows):
    def apply(params, x):
        return (x @ params["w"])[0] + params["table"]

    fast, table = (
        jax.jit(mj.accelerate(apply)),
        pinned.allocate((rows, 8), "float32"),
    )  # XLA reads it in place
    for value, is_uploaded in [
        (1, True),
        (1, False),
        (1, False),
        (1, False),
        (2, True),
        (2, False),
        (-0.0, True),
    ]:
        table[-1, -1] = value
        got, _, uploaded = measured(fast, SMALL | {"table": table}, X)
        assert_equal_or_close(got, apply(mj.decompress(SMALL) | {"table": table}, jnp.asarray(X)))
        assert (uploaded >= X.nbytes + table.nbytes) if is_uploaded else (uploaded == X.nbytes)


def test_the_host_prepares_small_parameters_in_one_kernel(monkeypatch):
    def apply(params, x):
        for variance in params["variances"]:
            x = (x @ params["w"]) * lax.rsqrt(variance + 1) - jnp.sort(variance) / 2
        return x, params["variances"][0] + 1

    params = SMALL | {"variances": [normal(8, seed=seed) ** 2 for seed in range(5)]}
    gathered, as_one_kernel = [], partition.as_one_kernel
    monkeypatch.setattr(
        partition, "as_one_kernel", lambda *call: gathered.append(call) or as_one_kernel(*call)
    )
    assert check(apply, params, X)[1] == X.nbytes
    (run, *arguments), *_ = gathered
    assert str(jax.make_jaxpr(run)(*arguments)).count("rsqrt") == 5


def test_closed_over_parameters_stay():
    fast = jax.jit(functools.partial(mj.accelerate(two_layers), PARAMS))
    assert [measured(fast, X)[2] for _ in range(2)][1] == X.nbytes


@pytest.mark.parametrize(
    ("between", "name"),
    [
        (jnp.sort, "sort"),
        (lambda x: jax.pure_callback(np.negative, x, x), "pure_callback"),
        (lambda x: (x * 1j).imag, r"\w+ on c(omplex)?64\[4,8\]"),  # whose name varies by release
    ],
)
def test_a_primitive_that_regions_lack_costs_one_round_trip(between, name):
    lines, uploaded = check(lambda params, x: between(x @ params["w"]) @ params["w"], SMALL, X, regions=2)
    assert re.search(f"ended by {name}", lines[0])
    assert uploaded == 2 * X.nbytes


def test_prints_keep_their_order():
    seen = []

    def apply(params, x):
        y = x @ params["w"]
        jax.debug.callback(lambda _: seen.append("first"), y, ordered=True)
        jax.debug.callback(lambda: seen.append("second"), ordered=True)
        return y @ params["w"]

    assert measured(jax.jit(mj.accelerate(apply)), SMALL, X)[1:] >= (2, X.nbytes)
    jax.effects_barrier()
    assert seen == ["first", "second"]


def test_a_loop_that_xla_runs_has_regions_inside():
    def apply(params, x):
        return lax.fori_loop(0, 3, lambda _, x: jnp.sort(two_layers(params, x)), x)

    (line,), uploaded = check(apply, PARAMS, X)
    assert uploaded == 3 * X.nbytes
    assert "repeated in a loop that XLA runs because of sort" in line


def test_the_summary_names_random_bits_that_keep_a_loop_in_xla():
    def apply(params, x, keys):
        return lax.scan(lambda x, key: (x @ params["w"] + jax.random.normal(key, x.shape), None), x, keys)[0]

    (line,) = mj.summary(apply, SMALL, X, jax.random.split(jax.random.key(0), 3)).regions
    assert "repeated in a loop that XLA runs because of random_bits" in line


def test_transformations():
    @jax.custom_vjp
    def steep(x):
        return x

    steep.defvjp(lambda x: (x, None), lambda _, cotangent: (3 * cotangent,))

    def transformed(backend, gain, xs):
        run = mj.accelerate(lambda params, x: steep(two_layers(params, x)), backend=backend)
        mapped = jax.vmap(run, (None, 0))
        gradient = jax.grad(lambda gain, xs: jnp.sin(mapped(SMALL | {"gain": gain}, xs)).sum(), (0, 1))
        transposed = jax.linear_transpose(
            functools.partial(mj.accelerate(two_layers, backend=backend), PARAMS), xs[0]
        )
        return mapped(PARAMS, xs), gradient(gain, xs), transposed(xs[1])

    arguments = PARAMS["gain"], np.stack([X, -X])
    got, want = (jax.jit(functools.partial(transformed, each))(*arguments) for each in ("auto", "reference"))
    assert_equal_or_close(got, want)
    mapped = jax.jit(jax.vmap(mj.accelerate(two_layers), (None, 0)))
    assert [measured(mapped, PARAMS, arguments[1])[2] for _ in range(2)][1] == 2 * X.nbytes


def test_eager_calls_and_export_take_no_region():
    want = two_layers(mj.decompress(PARAMS), jnp.asarray(X))
    assert_equal_or_close(mj.accelerate(two_layers)(PARAMS, X), want)
    assert_equal_or_close(
        jax.export.export(jax.jit(mj.accelerate(two_layers)))(PARAMS, X).call(PARAMS, X), want
    )


@pytest.fixture
def plans(monkeypatch):
    found, plan = [], running.plan
    monkeypatch.setattr(running, "plan", lambda *arguments: found.append(plan(*arguments)) or found[-1])
    return found


@pytest.mark.parametrize(
    "between",
    [
        jax.nn.standardize,
        jax.nn.softmax,
        lambda x: (jnp.sin(x[:, :3]), x.T, x[::-1] + 1),
    ],
    ids=["norm", "softmax", "independent steps"],
)
def test_one_launch_follows_an_op(plans, between):
    check(lambda params, x: between(x @ params["w"]), SMALL, X)
    assert [launch.kernel for launch in plans[0].launches[1:]] == ["generated"]


def test_a_reduction_runs_once(plans):
    def apply(params, x):
        sums = (x @ params["w"]).sum(1)
        return [sums * factor for factor in (2, 3, 4, 5)]

    check(apply, SMALL, X)
    assert ["int first" in launch.program.source for launch in plans[0].launches[1:]] == [True, False]


def test_working_memory_does_not_grow_with_depth(plans):
    for depth in (3, 12):
        deep = mj.accelerate(
            lambda params, x, n=depth: functools.reduce(lambda x, _: two_layers(params, x), range(n), x)
        )
        jax.jit(deep).lower(PARAMS, X)
    assert plans[0].scratch_sizes() == plans[1].scratch_sizes()


def test_no_name_of_the_users_reaches_a_kernel(plans):
    def hostile_name(params, x):
        with jax.named_scope("*/ hostile"):
            return checkpoint_name(x @ params["*/ hostile"], "*/ hostile").sum(0)

    check(hostile_name, {"*/ hostile": SMALL["w"]}, X)
    assert not any("hostile" in launch.program.source for launch in plans[0].launches)


def test_a_region_that_cannot_fit_is_split_with_the_sizes(gpu):
    params = [mj.pack_dense(normal(64, 64, seed=seed)) for seed in range(4)]

    def apply(params, x):
        return functools.reduce(jnp.matmul, params, x)

    with opencl_ffi.use_device(dataclasses.replace(gpu, memory=40_000)):
        with pytest.warns(
            RuntimeWarning, match=r"4 ops run one by one.* needs 6\d,\d+ bytes.* room for 36,000"
        ):
            got = jax.jit(mj.accelerate(apply))(params, normal(1, 64))
        assert_equal_or_close(got, apply(mj.decompress(params), normal(1, 64)))


def test_auto_chooses_for_a_region_as_a_whole(gpu):
    def line(depth, rows):
        def apply(params, x):
            return functools.reduce(jnp.matmul, [params] * depth, x)

        return mj.summary(apply, weight, jnp.zeros((rows, 256))).regions[0]

    weight = mj.pack_dense(normal(256, 256))
    host = dataclasses.replace(gpu, shares_memory=True, compute_units=16, vector_width=16)
    with use_target(Target(device=dataclasses.replace(gpu, compute_units=132), alternative=host)):
        assert line(1, 4096).endswith("not taken, since the CPU is faster")
        assert "not taken" not in line(40, 4096)
        assert "not taken" not in line(40, 192)  # layers as small as MobileNet's
        assert "not taken" in line(40, 1)


def test_a_device_that_shares_the_hosts_memory_gets_no_copies(gpu):
    with opencl_ffi.use_device(dataclasses.replace(gpu, host_alignment=16)):
        assert check(two_layers, {"w": mj.pack_dense(normal(8, 8)), "gain": normal(8)}, jnp.array(X))[1] == 0
    with opencl_ffi.use_device(dataclasses.replace(gpu, host_alignment=1 << 40)):
        assert check(two_layers, PARAMS, jnp.array(X))[1] == X.nbytes
