"""The ops under JAX's transformations, on both back ends."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import mnnjax as mj
import opencl_ffi
from support.cases import PACKERS

VARIANTS = ["dense", "strassen", "sparse", "int4"]
each_variant = pytest.mark.parametrize(
    "variant", [*VARIANTS, pytest.param("sparse int8", marks=pytest.mark.slow)]
)


def random(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def make(variant, seed=1, shape=(24, 24)):
    options = {"scale_dtype": jnp.float32} if variant == "int4" else {}
    return PACKERS[variant](random(*shape, seed=seed) / 5, random(shape[-1], seed=seed), **options)


def plain(x, resource):
    return jnp.matmul(x, mj.unpack(resource), precision="highest") + resource.bias[: resource.shape[-1]]


def float_leaves(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if leaf.dtype != jax.dtypes.float0]


def assert_close(got, expected):
    chex.assert_trees_all_equal_shapes(got, expected)
    for ours, theirs in zip(float_leaves(got), float_leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * np.abs(theirs).max())


@pytest.fixture
def linear(backend):
    return functools.partial(mj.linear, backend=backend)


@each_variant
def test_vmap_over_any_axis_and_nested(linear, variant):
    x, resource = random(3, 4, 24), make(variant)
    expected = plain(x, resource)
    assert_close(jax.vmap(linear, (1, None), 1)(x, resource), expected)
    assert_close(jax.jit(jax.vmap(jax.vmap(linear, (0, None)), (0, None)))(x, resource), expected)


def test_vmap_is_one_launch_even_when_gemv_is_named():
    x, resource = random(5, 24), make("int4")
    mapped = jax.jit(jax.vmap(lambda row: mj.linear(row, resource, backend="opencl", algorithm="gemv")))
    single = jax.jit(lambda rows: mj.linear(rows, resource, backend="opencl", algorithm="batched_gemv"))

    def launches(function):
        before = opencl_ffi.stats().launches
        assert_close(function(x), plain(x, resource))
        return opencl_ffi.stats().launches - before

    assert launches(mapped) == launches(single) > 0


@each_variant
def test_stacked_resources_under_vmap_scan_and_layer(linear, variant):
    x, resources = random(3, 2, 24), [make(variant, seed) for seed in (1, 2, 3)]
    stacked = mj.stack(resources)
    each = jnp.stack([plain(x[i], resources[i]) for i in range(3)])
    assert_close(jax.vmap(linear)(x, stacked), each)
    assert_close(jax.lax.map(lambda pair: linear(*pair), (x, stacked)), each)
    assert_close(jax.vmap(lambda rows, i: linear(rows, stacked, layer=i))(x, jnp.array([0, 1, -1])), each)
    chained = functools.reduce(plain, resources, x[0])
    assert_close(jax.lax.scan(lambda h, one: (linear(h, one), None), x[0], stacked)[0], chained)
    assert_close(jax.lax.fori_loop(0, 3, lambda i, h: linear(h, stacked, layer=i), x[0]), chained)


def test_vmap_over_one_leaf(linear):
    x, resource, biases = random(2, 24), make("dense"), random(3, 32)
    got = jax.vmap(lambda bias: linear(x, dataclasses.replace(resource, bias=bias)))(biases)
    assert_close(got, np.asarray(x) @ np.asarray(mj.unpack(resource)) + biases[:, None, :24])


@each_variant
def test_gradients_reach_the_input_and_the_float_leaves(linear, variant):
    x, resource = random(5, 24), make(variant)

    def gradient(layer):
        return jax.jit(jax.value_and_grad(lambda *a: jnp.square(layer(*a)).sum(), (0, 1), allow_int=True))(
            x, resource
        )

    got = gradient(jax.checkpoint(functools.partial(linear, activation="relu6")))
    assert_close(got, gradient(lambda *arguments: jax.nn.relu6(plain(*arguments))))
    assert not got[1][1].bias[24:].any(), "padding gets no gradient"


def test_quantized_gradients_follow_the_formula(linear):
    x, resource = random(5, 24), make("int4")
    gradient = jax.grad(lambda one: linear(x, one).sum(), allow_int=True)(resource)
    codes, totals = mj.canonical(resource)["codes"][:, 0], np.asarray(x).sum(axis=0)
    assert_close(gradient.scale.ravel()[:24], codes @ totals)
    assert_close(gradient.offset.ravel()[:24], np.full(24, totals.sum()))
    assert not gradient.coefficient.any()
    symmetric = mj.pack_quant(random(24, 24), symmetric=True)
    assert not jax.grad(lambda one: linear(x, one).sum(), allow_int=True)(symmetric).offset.any()


@pytest.mark.slow
@each_variant
def test_jvp_hessian_and_transpose(linear, variant):
    x, tangent, resource = random(24), random(24, seed=5), make(variant)
    ours, theirs = (functools.partial(layer, resource=resource) for layer in (linear, plain))
    assert_close(jax.jvp(ours, [x], [tangent]), jax.jvp(theirs, [x], [tangent]))
    assert_close(*(jax.hessian(lambda x, f=f: jnp.sin(f(x)).sum())(x) for f in (ours, theirs)))
    unbiased = dataclasses.replace(resource, bias=None)
    assert_close(
        jax.linear_transpose(lambda x: linear(x, unbiased), x)(tangent)[0], mj.unpack(resource) @ tangent
    )


def test_a_winograd_convolution_trains_through_its_packer(backend):
    x, weight = random(2, 4, 7, 6), random(3, 3, 4, 5)

    def ours(x, weight):
        resource = mj.pack_dense(weight, winograd=True)
        return mj.conv(x, resource, data_format="NCHW", backend=backend, algorithm="winograd")

    def theirs(x, weight):
        return jax.lax.conv(x, weight.transpose(3, 2, 0, 1), (1, 1), "SAME", precision="highest")

    assert_close(
        *(jax.grad(lambda *a, f=f: jnp.square(f(*a)).sum(), (0, 1))(x, weight) for f in (ours, theirs))
    )


def test_rounded_activations_pass_gradients_straight_through(linear):
    x, resource = random(2, 24), make("int4")
    _, gradient = jax.value_and_grad(lambda x: linear(x, resource, compute_dtype=jnp.int8).sum())(x)
    assert_close(gradient, jax.grad(lambda x: plain(x, resource).sum())(x))


def test_gather_under_vmap_and_grad(backend):
    ids, table = jnp.array([[0, 5], [5, -1]]), make("int4")

    def gradient(lookup):
        return jax.value_and_grad(
            lambda one: jnp.square(jax.vmap(lookup, (1, None))(ids, one)).sum(), allow_int=True
        )(table)

    ours = functools.partial(mj.shared_gather, backend=backend)
    assert_close(gradient(ours), gradient(lambda ids, one: mj.unpack(one, layout="OI")[ids]))


@each_variant
@pytest.mark.parametrize(
    "axis_type", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)]
)
def test_shard_map_over_the_batch_and_over_channels(linear, variant, axis_type):
    mesh = jax.make_mesh((2,), ("d",), (axis_type,), devices=jax.devices("cpu"))
    x, resource = random(6, 24), make(variant)
    by_batch = jax.shard_map(linear, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
    by_channel = jax.shard_map(
        lambda x, shards: linear(x, mj.unstack(shards)[0]),
        mesh=mesh,
        in_specs=(P(), P("d")),
        out_specs=P(None, "d"),
    )

    def gradient(layer, x, weights, argnums):
        return jax.jit(jax.value_and_grad(lambda *a: jnp.square(layer(*a)).sum(), argnums, allow_int=True))(
            x, weights
        )

    expected = gradient(plain, x, resource, (0, 1))
    shards = mj.split(resource, 2)
    with jax.set_mesh(mesh):
        assert_close(gradient(by_batch, jax.device_put(x, P("d")), resource, (0, 1)), expected)
        assert_close(
            gradient(by_channel, x, jax.device_put(shards, P("d")), 0), (expected[0], expected[1][0])
        )


def test_inputs_sharded_over_an_explicit_axis_need_no_shard_map(backend):
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    images, table = random(4, 6, 6, 24), make("int4")
    for op, x, spec, kept in (
        (mj.linear, images, P("d"), P("d")),
        (mj.linear, images, P(None, None, None, "d"), P()),
        (functools.partial(mj.conv, stride=2), images, P(None, "d"), P()),
        (mj.shared_gather, np.arange(12).reshape(4, 3), P("d"), P("d")),
    ):
        run = jax.jit(functools.partial(op, backend=backend))
        got = run(jax.device_put(x, jax.NamedSharding(mesh, spec)), table)
        assert got.sharding.is_equivalent_to(jax.NamedSharding(mesh, kept), got.ndim)
        assert_close(np.asarray(got), run(x, table))


@each_variant
def test_the_reference_exports_without_a_callback(variant):
    x, resource = random(2, 24), make(variant)
    exported = jax.export.export(jax.jit(lambda x: mj.linear(x, resource, backend="reference")))(x)
    assert "custom_call" not in exported.mlir_module()
    assert "HIGHEST" in exported.mlir_module(), "the reference must not run in TF32"
    assert_close(exported.call(x), plain(x, resource))


def test_new_resources_of_one_shape_cause_no_trace_or_build(linear):
    traces = []
    jitted = jax.jit(lambda x, one: traces.append(1) or linear(x, one))
    x, weights = random(2, 24), np.asarray(random(100, 24, 24))
    jitted(x, mj.pack_quant(weights[0])), linear(x, mj.pack_quant(weights[0]))
    builds, compiles = opencl_ffi.stats().builds, []

    def listener(event, *_, **__):
        compiles.extend([event] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        for weight in weights:
            resource = mj.pack_quant(weight)
            np.testing.assert_array_equal(jitted(x, resource), linear(x, resource))
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert (len(traces), opencl_ffi.stats().builds, compiles) == (1, builds, [])


def test_weights_are_never_stale(every_backend):
    op = jax.jit(functools.partial(mj.linear, backend=every_backend))
    x, weight = random(2, 24), np.array(random(24, 24))
    resource, before = mj.pack_dense(weight), np.asarray(x) @ weight
    assert_close(op(x, resource), before)
    weight *= 2
    assert_close(op(x, resource), before)
    assert_close(op(x, mj.pack_dense(weight)), 2 * before)
    assert_close(op(x, jax.tree.map(lambda leaf: 3 * leaf, resource)), 3 * before)
    step = jax.jit(
        lambda one: (new := jax.tree.map(lambda leaf: 2 * leaf, one), op(x, new)), donate_argnums=0
    )
    for factor in (2, 4, 8):
        resource, y = step(resource)
        assert_close(y, factor * before)
    for factor in range(1, 9):  # freed and packed again, often at the same address
        assert_close(op(x, mj.pack_dense(weight * factor)), 2 * factor * before)


def test_float_leaves_cast_by_tree_map_are_read_as_what_they_are(linear):
    x = random(2, 24)
    for variant, name in (("dense", "weight"), ("sparse", "values"), ("int4", "scale")):
        resource = make(variant)
        cast = {each: getattr(resource, each).astype(jnp.bfloat16) for each in (name, "bias")}
        resource = dataclasses.replace(resource, **cast)
        assert_close(linear(x, resource), plain(x, resource))


@each_variant
def test_an_optimizer_step_of_zero_changes_no_leaf(variant):
    resource, optimizer = make(variant), optax.adam(0.1)
    updates, _ = optimizer.update(jax.tree.map(jnp.zeros_like, resource), optimizer.init(resource))
    chex.assert_trees_all_equal(optax.apply_updates(resource, updates), resource)


def test_64_bit_mode(linear):
    x, resources = random(2, 24), [make(variant) for variant in VARIANTS]
    expected = [plain(x, resource) for resource in resources]
    with jax.enable_x64(True):
        got = [linear(x, mj.stack([resource]), layer=0) for resource in resources]
        assert {y.dtype.name for y in got} == {"float32"}
        assert_close(got, expected)
