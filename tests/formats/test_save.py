"""`save` and `load`: which trees come back, and what a failed save leaves."""

import collections
import dataclasses
import errno
import functools
import os
import stat
import types
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import mnnjax as mj
from mnnjax._formats.atomic_write import replacing
from mnnjax._ops.resource import is_resource
from mnnjax._params.alias import Alias
from opencl_ffi import pinned
from support.file_checks import assert_same, normal
from support.paths import DATA
from support.samples import sparse_ramp

VERSION_1 = DATA / "version1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle un.safetensors"


def round_trip(path, tree, **options):
    mj.save(path, tree)
    return mj.load(path, **options)


def test_loaded_resources_are_pinned():
    resources = filter(is_resource, jax.tree.leaves(mj.load(VERSION_1), is_leaf=is_resource))
    assert all(
        pinned.allocation_at(np.asarray(leaf).ctypes.data) for leaf in jax.tree.leaves(list(resources))
    )


@pytest.mark.parametrize(
    "tree",
    [
        {
            "a/b": normal(1),
            "a": {"b": normal(2)},
            "": normal(3),
            "array": normal(4),
            "__metadata__": normal(5),
        },
        {"\ud800": normal(1), "?": normal(2), '\n"[é]': normal(3)},
        [[], (), {}, None, [None]],
        {"nan": float("nan"), "inf": -float("inf"), "flag": False},
        {
            "transposed": normal(3, 4).T,
            "strided": normal(9)[::2],
            "empty": normal(0, 3),
            "scalar": jnp.float32(2),
        },
        [
            normal(4).astype(dtype)
            for dtype in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4, bool, np.complex128, "f8")
        ],
        normal(2),
        None,
    ],
)
def test_any_tree_comes_back(path, tree):
    assert_same(round_trip(path, tree), tree)
    assert_same(mj.load(path, like=tree), tree)


def test_keys_keep_their_types_and_order(path):
    tree = {"z": 1, 0: 2**70, "0": 3, None: 4}
    assert list(round_trip(path, tree).items()) == list(tree.items())


def test_arrays_keep_their_kind(path):
    shared, keys = jnp.ones(2), jax.random.split(jax.random.key(3, impl="rbg"))
    tree = round_trip(path, [shared, shared, jnp.ones(2), np.ones(2, ">f4"), keys])
    assert tree[0] is tree[1] and tree[0] is not tree[2] and isinstance(tree[0], jax.Array)
    assert tree[3].flags.writeable and tree[3].tolist() == [1, 1]
    assert (tree[4] == keys).all()


def test_corner_resources(path):
    empty = mj.pack_sparse(np.zeros((3, 5), np.float32))
    shards = mj.split(mj.pack_sparse(sparse_ramp(7, 8), block_oc=2), 2)
    tree = [empty, mj.stack([shards, shards]), mj.unstack(shards), mj.pack_quant(normal(1, 1), bits=2)]
    assert_same(round_trip(path, tree), tree)
    assert_same(round_trip(path, empty), empty)


def test_resources_cast_by_tree_map_keep_their_weight(path):
    def cast(leaf):
        return leaf.astype(jnp.bfloat16) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    tree = jax.tree.map(cast, [mj.pack_dense(normal(4, 3), normal(3)), mj.pack_quant(normal(4, 3))])
    for loaded, resource in zip(round_trip(path, tree), tree, strict=True):
        np.testing.assert_array_equal(mj.unpack(loaded), mj.unpack(resource))


def test_an_accelerated_model_runs_from_its_file(path):
    def apply(params, ids):
        x = params["table"][ids]
        for layer in params["layers"]:
            x = jnp.tanh(x @ layer["w"] + layer["b"])
        return x @ params["head"].T

    table, ids = jnp.asarray(normal(96, 64)), np.array([1, 95])
    params = {"table": table, "head": table, "layers": [{"w": normal(64, 64), "b": normal(64)}]}
    small = mj.compress(apply, params, ids, scheme=mj.Quant(4, method="minmax"))
    run = jax.jit(mj.accelerate(apply, backend="reference"))

    for loaded in (round_trip(path, small), mj.load(path, like=params)):
        assert {type(loaded["table"]), type(loaded["head"])} == {Alias, mj.QuantResource}
        np.testing.assert_array_equal(run(loaded, ids), run(small, ids))


def test_a_saved_alias_starts_at_its_own_container(path):
    table = normal(64, 64)
    params = {"embed": {"table": table}, "head": {"w": table}}
    small = mj.compress(
        lambda p, ids: p["embed"]["table"][ids] @ p["head"]["w"].T,
        params,
        np.arange(2),
        scheme=mj.Quant(4, method="minmax"),
    )

    loaded = round_trip(path, {"model": small})

    assert loaded["model"]["head"]["w"] == Alias("../embed/table")
    np.testing.assert_array_equal(
        mj.decompress(loaded)["model"]["head"]["w"], mj.unpack(small["embed"]["table"])
    )


def test_equinox_through_like(path):
    def make(seed):
        return eqx.nn.MLP(4, 3, 8, 1, key=jax.random.key(seed))

    model = make(0)
    model = eqx.tree_at(
        lambda m: m.layers[0].weight, model, mj.pack_quant(model.layers[0].weight, layout="OI")
    )
    loaded = round_trip(path, model, like=eqx.filter_eval_shape(make, 1))
    assert loaded.activation is model.activation
    assert_same(eqx.filter(loaded, eqx.is_array), eqx.filter(model, eqx.is_array))

    with pytest.warns(UserWarning, match="'activation'.*like="):
        assert_same(mj.load(path)["layers"][0]["weight"], model.layers[0].weight)
    assert round_trip(path, eqx.filter(model, eqx.is_array), like=make(1)).activation is model.activation


def test_other_containers_come_back_as_dicts(path):
    pair = collections.namedtuple("Pair", "value count")(normal(2), 3)
    assert_same(round_trip(path, collections.OrderedDict(a=pair)), {"a": pair._asdict()})
    assert_same(mj.load(path, like={"a": pair}), {"a": pair})


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"a": [normal(3, 2)]}, r"'a/0' the file has the shape \(2, 3\), but like has the shape \(3, 2\)"),
        ({"a": [normal(2, 3)], "b": normal(1)}, "'b' the file has nothing"),
        ({"a": [normal(2, 3)], "b": {"step": 0}}, "'b/step' the file has nothing, but like has 0"),
        ({"a": []}, "'a/0' the file has data"),
        ({"a": [None]}, "like has None"),
        ({"a": normal(2, 3)}, r"the keys \[0\], but like has a leaf"),
        ({"a": [{"b": 1}]}, "a leaf, but like has the keys"),
    ],
)
def test_like_must_match(path, like, message):
    with pytest.raises(ValueError, match=message):
        round_trip(path, {"a": [mj.pack_dense(normal(2, 3))]}, like=like)


def test_a_number_does_not_stand_for_a_weight(path):
    with pytest.raises(ValueError, match=r"the file has 3, but like has the shape \(2,\)"):
        round_trip(path, [3], like=[normal(2)])
    assert mj.load(path, like=[jnp.int32(0)]) == [3]


def test_data_is_never_left_out_as_a_setting(path):
    @dataclasses.dataclass(slots=True)
    class Layer:
        weight: object

        def __call__(self):
            pass

    class Table(dict):
        pass

    resource = mj.pack_dense(normal(2, 2))
    for hidden in [
        Layer(jnp.ones(2)),
        Table(w=normal(2)),
        types.SimpleNamespace(layers=[{"w": resource}]),
        functools.partial(mj.linear, resource=resource),
        1j,
        b"data",
    ]:
        with pytest.raises(TypeError, match=f"'a' is a {type(hidden).__name__}"):
            mj.save(path, collections.OrderedDict(a=hidden))

    settings = [Layer(3), Table(a=1), jax.nn.relu, jax.nn.silu, jnp.add, jnp.float32, np.dtype("f2")]
    tree = collections.OrderedDict(a=[*settings, functools.partial(jax.nn.gelu, approximate=False)])
    assert round_trip(path, tree, like=tree) == tree


def test_an_offset_wider_than_its_scale_is_not_rounded(path):
    resource = mj.pack_quant(normal(4, 3))
    resource = dataclasses.replace(resource, offset=resource.offset.astype("f4") * 1.0003)
    np.testing.assert_array_equal(mj.unpack(round_trip(path, resource)), mj.unpack(resource))


def test_what_cannot_be_saved_leaves_the_old_file(path):
    sparse, quant = mj.pack_sparse(sparse_ramp(4, 4)), mj.pack_quant(normal(4, 4), bits=3, storage_bits=4)
    cycle = []
    cycle.append(cycle)
    mj.save(path, 1)
    for leaf, message in [
        (object(), "'bad' is a object"),
        (np.array(["text"]), "plain array of numbers"),
        (jax.ShapeDtypeStruct((2,), "f4"), "ShapeDtypeStruct"),
        ({frozenset(): 1}, "the key"),
        (cycle, "contain itself"),
        (jax.eval_shape(lambda: quant), "has no values"),
        (jax.tree.map(lambda leaf: leaf.astype("f4"), quant), "`codes` is float32"),
        (dataclasses.replace(quant, scale=quant.scale[:, :0]), "`scale` has shape"),
        (jax.tree.map(jnp.zeros_like, quant), "do not fit in 3 bits"),
        (dataclasses.replace(quant, scale=quant.scale * np.nan), r"scale\[0, 0\] is nan"),
        (dataclasses.replace(sparse, nnz_map=sparse.nnz_map * 0), "does not list"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mj.save(path, {"good": normal(2), "bad": leaf})
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda x: mj.save(path, x))(1.0)
    assert mj.load(path) == 1


@pytest.mark.parametrize("fault", [OSError("No space left on device"), KeyboardInterrupt()])
def test_an_interrupted_save_leaves_the_old_file(path, monkeypatch, fault):
    def fail(descriptor):
        raise fault

    mj.save(path, "old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(fault)):
        mj.save(path, "new")
    assert mj.load(path) == "old"
    assert list(path.parent.iterdir()) == [path]


def test_a_save_removes_the_drafts_of_dead_writers_only(path):
    for name in ("0" * 16 + ".tmp", "1" * 16 + ".tmp", "1" * 16 + ".lock", "2" * 16 + ".lock", "notes.tmp"):
        path.with_name(f".mnnjax-{name}").write_text("")
    with replacing("test", path.with_name("other")) as draft:
        draft.write_text("alive")
        mj.save(path, 1)
    assert path.with_name("other").read_text() == "alive"
    assert {each.name for each in path.parent.iterdir()} == {path.name, "other", ".mnnjax-notes.tmp"}


def test_saving_over_a_file_keeps_its_mode_its_links_and_what_was_loaded(path):
    loaded = round_trip(path, [jnp.ones(2**14)])
    path.chmod(0o640)
    link = path.with_name("link")
    link.symlink_to(path)
    mj.save(link, "new")
    assert link.is_symlink() and mj.load(path) == "new" and stat.S_IMODE(path.stat().st_mode) == 0o640
    assert loaded[0].sum() == 2**14


def test_a_refused_write_names_the_file(path, monkeypatch):
    def refuse(draft, mode):
        raise OSError(errno.EACCES, "Permission denied", str(draft))

    monkeypatch.setattr(Path, "open", refuse)
    with pytest.raises(PermissionError) as caught:
        mj.save(path, 1)
    assert caught.value.filename == str(path)


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="Create it first"):
        mj.save(tmp_path / "absent" / "a", 1)
    with pytest.raises(ValueError, match="not a regular file"):
        mj.save(tmp_path, 1)
    safetensors.numpy.save_file({"w": normal(2)}, tmp_path / "other")
    with pytest.raises(ValueError, match="import_weights"):
        mj.load(tmp_path / "other")
