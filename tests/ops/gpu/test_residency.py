"""Weights go to the device once, leave it with their arrays, and are never stale."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from opencl_ffi import driver, pinned
from opencl_ffi.queue import ReadyLaunch, queue_for
from support.cases import PACKERS

pytestmark = pytest.mark.gpu_cases

linear = functools.partial(mj.linear, backend="opencl")
conv = functools.partial(mj.conv, backend="opencl")


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / 8


X = jnp.asarray(random(1, 64, seed=9))


def packed(seed=0, variant="dense"):
    return PACKERS[variant](random(64, 64, seed=seed), random(64, seed=seed))


def assert_right(got, x, *resources):
    for resource in resources:
        x = mj.linear(x, resource, backend="reference")
    np.testing.assert_allclose(got, x, atol=2e-5 * np.abs(x).max())


def scaled(resource, factor):
    return jax.tree.map(lambda leaf: leaf * factor if leaf.dtype == jnp.float32 else leaf, resource)


@pytest.mark.parametrize("variant", ["dense", "sparse", "int4"])
@pytest.mark.parametrize("origin", ["packed", "loaded", "pinned", "closed over", "eager"])
def test_later_calls_upload_only_the_input(use_gpu, uploaded, tmp_path, variant, origin):
    use_gpu()
    resource, run = packed(variant=variant), jax.jit(linear)
    if origin == "loaded":
        mj.save(tmp_path / "layer.safetensors", {"layer": resource})
        resource = mj.load(tmp_path / "layer.safetensors")["layer"]
    elif origin == "pinned":
        resource = mj.pin(scaled(resource, 2))
    elif origin == "closed over":
        resource = scaled(resource, 2)
        closed = jax.jit(lambda x: linear(x, resource))
        run = lambda x, _: closed(x)  # noqa: E731
    elif origin == "eager":
        run = linear
    assert uploaded(run, X, resource) == X.nbytes + resource.nbytes
    assert uploaded(run, X, resource) == X.nbytes
    assert_right(run(X, resource), X, resource)


def _in_scan(x, one):
    return jax.lax.scan(lambda x, _: (linear(x, one), None), x, length=3)[0]


def _in_while(x, one):
    return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, linear(c[1], one)), (0, x))[1]


def _in_nested_jit(x, one):
    inner = jax.jit(linear)
    return inner(inner(inner(x, one), one), one)


def _in_branch_in_loop(x, one):
    def step(index, x):
        return jax.lax.cond(index < 3, jax.jit(linear), lambda x, _: x, x, one)

    return jax.lax.fori_loop(0, 4, step, x)


@pytest.mark.parametrize("thrice", [_in_scan, _in_while, _in_nested_jit, _in_branch_in_loop])
@pytest.mark.parametrize("closed_over", [False, True])
def test_weights_stay_through_loops_and_nested_jits(use_gpu, uploaded, thrice, closed_over):
    use_gpu()
    one = packed()
    run = jax.jit(lambda x, passed: thrice(x, one if closed_over else passed))
    assert_right(run(X, one), X, one, one, one)
    assert uploaded(run, X, one) == 3 * X.nbytes


def test_a_failure_of_a_launch_without_an_event_is_not_lost(use_gpu):
    queue = queue_for(use_gpu().handle)
    program = opencl_ffi.Program("kernel void one(global float* y) { *y = 1; }")
    launch = opencl_ffi.Launch(program, "one", (1,), (1,), (opencl_ffi.Result(),))
    assert opencl_ffi.call(opencl_ffi.Plan((launch,) * 3, jax.ShapeDtypeStruct((1,), np.float32))) == 1
    unbound = ReadyLaunch(queue, launch, {})
    for _ in range(2):  # only the first launch checks the driver's cache
        with pytest.raises(driver.pyopencl().Error, match="INVALID_KERNEL_ARGS"):
            unbound.enqueue_without_event(queue.commands)


def test_executables_share_one_copy_of_a_constant(use_gpu, uploaded):
    use_gpu()
    resource = scaled(packed(), 2)
    first, second = jax.jit(lambda x: linear(x, resource)), jax.jit(lambda x: -linear(x, resource))
    assert uploaded(first, X) > resource.nbytes
    assert uploaded(second, X) == X.nbytes


def test_closures_over_new_weights_of_one_shape_each_get_their_own(use_gpu):
    use_gpu()
    inner = jax.jit(_in_scan)
    for factor in range(1, 5):
        one = scaled(packed(), factor)
        assert_right(jax.jit(lambda x, one=one: inner(x, one))(X), X, one, one, one)
        assert_right(_in_scan(X, one), X, one, one, one)


def test_constants_that_share_a_call_site_or_change_in_a_loop_are_not_kept(use_gpu):
    use_gpu()
    one, two, inner = packed(1), packed(2), jax.jit(linear)
    assert_right(jax.jit(lambda x: inner(inner(x, one), two))(X), X, one, two)
    assert_right(jax.jit(lambda x: _in_scan(_in_scan(x, one), two))(X), X, *[one] * 3, *[two] * 3)

    mixed = jax.jit(lambda x, passed: inner(inner(x, one), passed))
    for passed in (scaled(two, 2), scaled(two, 3)):
        assert_right(mixed(X, passed), X, one, passed)

    def looped(update):
        def step(_, carry):
            return linear(carry[0], carry[1]), *update(*carry[1:])

        return jax.jit(lambda x: jax.lax.fori_loop(0, 3, step, (x, one, two))[0])(X)

    assert_right(looped(lambda a, b: (scaled(a, 2), b)), X, one, scaled(one, 2), scaled(one, 4))
    assert_right(looped(lambda a, b: (b, a)), X, one, two, one)


@pytest.mark.parametrize("variant", ["dense", "sparse", "int4"])
def test_updated_weights_are_never_stale(use_gpu, uploaded, variant):
    use_gpu()
    run, resource = jax.jit(linear), packed(variant=variant)
    assert_right(run(X, resource), X, resource)
    step = jax.jit(lambda one: (new := scaled(one, 2), linear(X, new)), donate_argnums=0)
    for _ in range(3):
        resource, inside = step(resource)
        assert_right(inside, X, resource)
        assert_right(run(X, resource), X, resource)
    assert uploaded(run, X, resource) > X.nbytes
    for seed in range(8):  # freed and packed again, often at the same address
        resource = packed(seed, variant)
        assert_right(run(X, resource), X, resource)


@pytest.mark.parametrize("variant", ["dense", "sparse", "int4"])
def test_a_run_of_equal_calls_does_not_hide_a_change(use_gpu, uploaded, resident, variant):
    use_gpu()
    run, one = jax.jit(linear), packed(1, variant)
    others = [
        jax.tree.map(lambda leaf: leaf + 0, scaled(one, 2)),
        mj.pin(scaled(one, 3)),
        one,
        scaled(one, 4),
    ]
    for resource in (one, *others):
        for factor in (1, 2, 3, 4):
            assert_right(run(factor * X, resource), factor * X, resource)
        if resource is one or resource is others[1]:
            assert uploaded(run, X, resource) == X.nbytes
    del one, others, resource
    assert resident() == 0
    for seed in range(4):  # freed and packed again
        resource = packed(seed, variant)
        for _ in range(3):
            assert_right(run(X, resource), X, resource)


def test_an_array_that_changes_in_place_is_read_again(use_gpu):
    use_gpu()
    resource = mj.pack_dense(random(64, 64))
    memory = pinned.allocate(resource.weight.shape, np.float32)  # aligned, so JAX adopts it without a copy
    memory[...] = resource.weight
    aliased = jax.tree.map(lambda _: jax.device_put(memory, may_alias=True), resource)
    assert aliased.weight.unsafe_buffer_pointer() == memory.ctypes.data
    before = np.array(jax.jit(linear)(X, aliased))
    memory *= 2
    np.testing.assert_array_equal(jax.jit(linear)(X, aliased), 2 * before)


@pytest.mark.parametrize("variant", ["dense", "sparse", "int4"])
@pytest.mark.parametrize("closed_over", [False, True])
def test_layers_of_a_stack(use_gpu, uploaded, variant, closed_over):
    use_gpu()
    layers = [packed(seed, variant) for seed in range(3)]
    stack = mj.stack(layers)

    @jax.jit
    def by_index(x, passed):
        return jax.lax.fori_loop(0, 3, lambda i, x: linear(x, stack if closed_over else passed, layer=i), x)

    assert_right(by_index(X, stack), X, *layers)
    assert uploaded(by_index, X, stack) == 3 * X.nbytes
    sliced = jax.jit(lambda x: jax.lax.scan(lambda x, one: (linear(x, one), None), x, stack)[0])
    assert_right(sliced(X), X, *layers)


def test_a_winograd_transform_stays_in_place_of_its_weight_and_is_never_stale(use_gpu, resident):
    use_gpu()
    x, resource = random(1, 6, 7, 8), mj.pack_dense(random(3, 3, 8, 16), winograd=True)
    run = jax.jit(functools.partial(conv, algorithm="winograd"))

    def launches(resource):
        before = opencl_ffi.stats().launches
        expected = mj.conv(x, resource, backend="reference")
        np.testing.assert_allclose(run(x, resource), expected, atol=1e-4 * np.abs(expected).max())
        return opencl_ffi.stats().launches - before

    assert [launches(resource), launches(resource)] == [4, 3]
    assert resident() == 4 * resource.nbytes
    assert [launches(scaled(resource, 2)), launches(scaled(resource, 3))] == [4, 4]


@pytest.mark.parametrize("variant", ["dense", "sparse", "int4"])
def test_weights_are_freed_with_their_arrays(use_gpu, resident, variant):
    use_gpu()
    resource = packed(variant=variant)
    jax.jit(linear)(X, resource).block_until_ready()
    assert resident() >= resource.nbytes
    del resource
    assert resident() == 0


def test_constants_are_freed_with_their_executable(use_gpu, resident):
    use_gpu()
    run = jax.jit(functools.partial(_in_scan, one=scaled(packed(), 2)))
    run(X).block_until_ready()
    assert resident() == packed().nbytes
    del run
    jax.clear_caches()
    assert resident() == 0


def test_a_full_device_evicts_what_was_used_longest_ago(use_gpu, uploaded, resident):
    one, two, three = resources = [packed(seed) for seed in range(3)]
    use_gpu(memory=int(2.6 * one.nbytes))
    run = jax.jit(linear)
    misses = [uploaded(run, X, each) > X.nbytes for each in (one, two, one, three, one, two)]
    assert misses == [True, True, False, True, False, True]
    for resource in resources * 2:
        assert_right(run(X, resource), X, resource)
        assert resident() <= opencl_ffi.current_device().memory


def test_an_op_larger_than_the_device_is_refused_while_tracing(use_gpu):
    use_gpu(memory=20_000)
    with pytest.raises(opencl_ffi.DeviceError, match=r"needs [\d,]+ bytes of memory .* room for 18,000"):
        jax.jit(linear).lower(jnp.ones((32, 64)), packed())
    assert_right(linear(X, packed()), X, packed())


@pytest.mark.parametrize("refusals", [1, 2])
def test_when_the_driver_runs_out_of_memory_the_device_is_emptied(use_gpu, resident, monkeypatch, refusals):
    use_gpu()
    cl, run, one, two = driver.pyopencl(), jax.jit(linear), packed(1), packed(2)
    run(X, one).block_until_ready()
    left, create = [None] * refusals, cl.Buffer

    def refusing(*args, **kwargs):
        if left:
            raise cl.MemoryError(left.pop() or "MEM_OBJECT_ALLOCATION_FAILURE")
        return create(*args, **kwargs)

    monkeypatch.setattr(cl, "Buffer", refusing)
    if refusals == 2:
        with pytest.raises(Exception, match="the device is full"):
            run(X, two).block_until_ready()
    assert_right(run(X, two), X, two)
    assert resident() == two.nbytes
