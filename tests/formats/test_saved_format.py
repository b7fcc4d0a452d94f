"""The saved format: each version's permanent file, its layout, and files that another writer got wrong."""

import json
import zlib

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import mnnjax as mj
from support.file_checks import assert_same
from support.paths import DATA
from support.samples import (
    documented_words,
    every_kind,
    kinds_in_planes,
    kinds_with_levels,
    kinds_with_rounded_inputs,
    quant_arrays,
    ramp,
    sixteen_bit_kinds,
    sparse_ramp,
)

VERSION_1 = DATA / "version1.safetensors"
VERSION_2 = DATA / "version2.safetensors"
VERSION_3 = DATA / "version3.safetensors"
VERSION_4 = DATA / "version4.safetensors"
VERSION_5 = DATA / "version5.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle un.safetensors"


def rewrite(path, change):
    """Applies `change(tensors, manifest, metadata)` and mends the checksums, as another writer might."""
    tensors = {name: array.copy() for name, array in safetensors.numpy.load_file(path).items()}
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    manifest = json.loads(metadata["mnnjax.manifest"])
    change(tensors, manifest, metadata)
    manifest["tensors"] = {
        name: {"dtype": array.dtype.name, "shape": array.shape, "crc32": zlib.crc32(array.tobytes())}
        for name, array in tensors.items()
    }
    text = json.dumps(manifest)
    metadata |= {"mnnjax.manifest": text, "mnnjax.manifest_crc32": str(zlib.crc32(text.encode()))}
    safetensors.numpy.save_file(tensors, path, metadata)


def test_a_version_1_file_opens_for_ever():
    tree = mj.load(VERSION_1)
    assert_same(tree, every_kind())
    assert tree["tied"] is tree["quant"][0]
    assert tree["strassen"].weight is tree["dense"].weight
    np.testing.assert_array_equal(mj.unpack(tree["sparse"]), sparse_ramp(10, 3, 2, 2))
    np.testing.assert_equal(mj.canonical(tree["tied"]), quant_arrays(17, 1, 9, 4, 4, False, "float16"))


def test_save_still_writes_version_1(path):
    mj.save(str(path), every_kind())
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_a_version_2_file_opens_for_ever():
    tree = mj.load(VERSION_2)
    assert_same(tree, sixteen_bit_kinds())
    assert [tree[name].weight.dtype.name for name in ("bfloat16", "float16")] == ["bfloat16", "float16"]
    assert tree["strassen"].weight is tree["bfloat16"].weight
    np.testing.assert_array_equal(mj.unpack(tree["bfloat16"]), ramp(5, 17))


def test_only_16_bit_weights_make_version_2(path):
    mj.save(path, sixteen_bit_kinds())
    assert path.read_bytes() == VERSION_2.read_bytes()
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["mnnjax.version"] == "2"
        np.testing.assert_array_equal(
            file.get_tensor("float16/weight"), np.float16(ramp(9, 2, 3).transpose(2, 0, 1)), strict=True
        )
    rewrite(path, lambda tensors, manifest, metadata: metadata.update({"mnnjax.version": "1"}))
    with pytest.raises(ValueError, match="needs a newer format version"):
        mj.load(path)


def test_a_version_3_file_opens_for_ever():
    tree, tensors = mj.load(VERSION_3), safetensors.numpy.load_file(VERSION_3)
    assert_same(tree, kinds_in_planes())
    for bits in (2, 3, 5, 6, 7):
        arrays, resource = quant_arrays(17, 1, 70, bits, 32, False, "float16"), tree[f"{bits} bits"]
        assert resource.storage_bits == bits
        np.testing.assert_equal(mj.canonical(resource), arrays)
        rows = np.stack([documented_words(row[0], bits) for row in arrays["codes"]]).view(np.uint8)
        np.testing.assert_array_equal(tensors[f"{bits} bits/codes"], rows[:, : 18 if bits == 2 else None])


def test_only_codes_in_planes_make_version_3(path):
    tree = kinds_in_planes()
    mj.save(path, [tree["4 bits"], tree["8 bits"], tree["wide"]])
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["mnnjax.version"] == "1"
    mj.save(path, tree)
    assert path.read_bytes() == VERSION_3.read_bytes()
    rewrite(path, lambda tensors, manifest, metadata: metadata.update({"mnnjax.version": "2"}))
    with pytest.raises(ValueError, match="needs a newer format version"):
        mj.load(path)


def test_a_version_4_file_opens_for_ever(path):
    tree = mj.load(VERSION_4)
    assert_same(tree, kinds_with_levels())
    assert mj.unpack(tree["iq4"])[0, :3].tolist() == [0.875 * level for level in (-127, -10, 89)]
    mj.save(path, tree)
    assert path.read_bytes() == VERSION_4.read_bytes()
    rewrite(path, lambda tensors, manifest, metadata: metadata.update({"mnnjax.version": "3"}))
    with pytest.raises(ValueError, match="needs a newer format version"):
        mj.load(path)


def test_a_version_5_file_opens_for_ever(path):
    tree = mj.load(VERSION_5)
    assert_same(tree, kinds_with_rounded_inputs())
    assert tree["stack"].byte_grids.tolist() == [[0.125, 7, 0.5, 255], [0.5, 255, 0.125, 7]]
    mj.save(path, tree)
    assert path.read_bytes() == VERSION_5.read_bytes()
    for resource in tree.values():
        mj.save(path, resource)
        rewrite(path, lambda tensors, manifest, metadata: metadata.update({"mnnjax.version": "4"}))
        with pytest.raises(ValueError, match="needs a newer format version"):
            mj.load(path)


@pytest.mark.parametrize("rounding", ["columns", "rows", None, 1, []])
def test_a_wrong_rounding_of_inputs_in_a_file_is_named(path, rounding):
    mj.save(path, kinds_with_rounded_inputs()["grid"])
    rewrite(path, lambda _, manifest, __: manifest["resources"][0].update(input_rounding=rounding))
    with pytest.raises(ValueError, match=r"damaged.*(input_rounding|byte_grids)"):
        mj.load(path)


@pytest.mark.parametrize("grids", [[0, 0, 1, 0], [1, 0.5, 1, 0], [1, 0, 1, 256], [1, 0, np.nan, 0]])
def test_what_is_no_grid_is_not_saved(path, grids):
    with pytest.raises(ValueError, match="byte_grids"):
        mj.save(path, kinds_with_rounded_inputs()["grid"]._with_rounding("grid", np.float32(grids)))


@pytest.mark.parametrize("options", [{"levels": "nf5"}, {"levels": None}, {"bits": 3}, {"symmetric": False}])
def test_wrong_levels_in_a_file_are_named(path, options):
    mj.save(path, kinds_with_levels()["nf4"])
    rewrite(path, lambda _, manifest, __: manifest["resources"][0]["options"].update(options))
    with pytest.raises(ValueError, match=r"damaged.*levels"):
        mj.load(path)


@pytest.mark.parametrize("storage_bits", [0, 2, 4, 6, 64, "3", None])
def test_a_wrong_storage_bits_in_a_file_is_named(path, storage_bits):
    mj.save(path, kinds_in_planes()["3 bits"])
    rewrite(
        path, lambda _, manifest, __: manifest["resources"][0]["options"].update(storage_bits=storage_bits)
    )
    with pytest.raises(ValueError, match=r"damaged.*storage_bits"):
        mj.load(path)


def test_the_documented_order_as_another_program_reads_it():
    tensors = safetensors.numpy.load_file(VERSION_1)
    np.testing.assert_array_equal(
        tensors["winograd/weight"], ramp(3, 3, 2, 3).reshape(9, 2, 3).transpose(2, 0, 1)
    )
    pairs = tensors["quant/0/codes"].astype(int)
    codes = np.stack([pairs % 16, pairs // 16], axis=-1).reshape(17, 10)[:, :9] - 8
    np.testing.assert_array_equal(codes, 8 * ramp(17, 9, period=16))
    assert not [name for name in tensors if name.startswith(("tied", "strassen"))]


def test_a_newer_version_is_refused_by_name(path):
    mj.save(path, 1)
    rewrite(path, lambda tensors, manifest, metadata: metadata.update({"mnnjax.version": "6"}))
    for read in (mj.load, mj.import_weights):
        with pytest.raises(ValueError, match=r"format version 6.*Upgrade"):
            read(path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("sparse/data_offset_map", 12, "point outside"),
        ("sparse/data_offset_map", -1, "point outside"),
        ("sparse/data_offset_map", 0, "does not rise"),
        ("sparse/nnz_map", 2**30, "point outside"),
        ("sparse/nnz_map", -1, "point outside"),
        ("quant/1/codes", 255, "do not fit in 3 bits"),
        ("quant/3/codes", 16, "do not fit in 5 bits"),
        ("dense/weight", np.inf, "is inf"),
    ],
)
def test_arrays_are_checked_even_when_checksums_hold(path, name, value, message):
    path.write_bytes(VERSION_1.read_bytes())
    rewrite(path, lambda tensors, manifest, metadata: tensors[name].fill(value))
    with pytest.raises(ValueError, match=message):
        mj.load(path)


def test_manifests_are_checked_even_when_checksums_hold(path):
    rng, refused = np.random.default_rng(0), 0
    values = [None, -1, 0, 3, 2**62, 0.5, True, "", "dense", "object", "OI", "dense/bias", [], [2**40], {}]

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    def change(tensors, manifest, metadata):
        options = [*places(manifest["tree"]), *places(manifest["resources"])]
        node, key = options[rng.integers(len(options))]
        node[key] = values[rng.integers(len(values))]

    for _ in range(300):
        path.write_bytes(VERSION_1.read_bytes())
        rewrite(path, change)
        try:
            mj.load(path)
        except ValueError as error:
            assert str(error).startswith(str(path))
            refused += 1
    assert refused > 200
