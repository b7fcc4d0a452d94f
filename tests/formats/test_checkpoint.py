import json
import sys
from pathlib import Path

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import mnnjax as mj
from mnnjax._formats.importing import iter_float_layers
from mnnjax._formats.locating import locate
from mnnjax._formats.safetensors.checkpoint import checkpoint_tensors
from support.file_checks import normal, quietly, skipped
from support.samples import every_kind, ramp


def read_checkpoint(name_or_path):
    return {name: tensor.read() for name, tensor in checkpoint_tensors(locate(name_or_path)).items()}


@pytest.fixture
def sharded(tmp_path):
    names = [f"model-0000{index}-of-00002.safetensors" for index in (1, 2)]
    save_file({"fc.weight": normal(3, 4).astype(jnp.bfloat16)}, tmp_path / names[0])
    save_file({"fc.bias": normal(3)}, tmp_path / names[1])
    index = {"weight_map": dict(zip(["fc.weight", "fc.bias"], names, strict=True))}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    return tmp_path


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    names = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, **_: names.append(name) or tmp_path
    )
    return names


@pytest.mark.parametrize("has_index", [True, False])
def test_sharded_bfloat16(sharded, has_index):
    if not has_index:
        (sharded / "model.safetensors.index.json").unlink()
    weight = normal(3, 4).astype(jnp.bfloat16)
    np.testing.assert_array_equal(read_checkpoint(sharded)["fc.weight"], weight, strict=True)

    resource = mj.import_weights(str(sharded))["fc.weight"].resource
    assert resource.dtype == jnp.bfloat16
    np.testing.assert_equal(
        mj.canonical(resource), {"weight": np.float32(weight)[:, None], "bias": normal(3)}
    )

    (sharded / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-00002\.safetensors' is missing"):
        read_checkpoint(sharded)


@pytest.mark.parametrize("storage_dtype", [None, "file", jnp.float32, jnp.bfloat16, jnp.float16])
def test_storage_dtype(tmp_path, storage_dtype):
    tensors = {
        "a.weight": normal(19, 4).astype(jnp.bfloat16),
        "b/kernel": normal(3, 2, 4, 19).astype(np.float16),
        "c.weight": normal(19, 3, 3, 4).astype(jnp.bfloat16),
        "d.weight": normal(19, 4),
    }
    save_file(tensors | {"a.bias": normal(19)}, tmp_path / "a.safetensors", {"format": "mlx"})
    layers = mj.import_weights(tmp_path, **{"storage_dtype": storage_dtype} if storage_dtype else {})
    for name, tensor in tensors.items():
        want = tensor if storage_dtype in (None, "file") else tensor.astype(storage_dtype)
        assert layers[name].resource.weight.dtype == want.dtype
        np.testing.assert_array_equal(mj.unpack(layers[name].resource), np.float32(want))
    np.testing.assert_array_equal(mj.canonical(layers["a.weight"].resource)["bias"], normal(19))


def test_a_storage_dtype_that_cannot_hold_a_weight(tmp_path):
    save_file({"a.weight": np.float32([[1, 2], [3, 1e5]])}, tmp_path / "a.safetensors")
    reasons = quietly(tmp_path, storage_dtype=jnp.float16).skipped
    assert "channel 1 is 100000.0, which is no finite float16" in reasons["a.weight"]
    for value in (jnp.int8, "half the size", None):
        with pytest.raises(ValueError, match='must be "file"'):
            mj.import_weights(tmp_path, storage_dtype=value)


def test_a_download_cache_links_its_files_into_a_store(sharded, tmp_path_factory):
    snapshot = tmp_path_factory.mktemp("snapshot")
    for file in sharded.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert set(read_checkpoint(snapshot)) == {"fc.weight", "fc.bias"}


@pytest.mark.parametrize("shared_suffixes", [(".safetensors",), (".json",), (".safetensors", ".json")])
def test_the_hubs_cache_links_large_files_on_into_a_shared_store(sharded, tmp_path_factory, shared_suffixes):
    cache = tmp_path_factory.mktemp("cache")
    blobs, snapshot = cache / "models--a--b/blobs", cache / "models--a--b/snapshots/0"
    for folder in (blobs, snapshot, cache / "blobs", cache / "other/00"):
        folder.mkdir(parents=True)
    (cache / "blobs/.huggingface-shared-blobs").write_text("1\n")
    for index, file in enumerate(sorted(sharded.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{index}")
        if file.suffix in shared_suffixes:
            (cache / f"blobs/0{index}").mkdir()
            (blobs / str(index)).symlink_to(f"../../blobs/0{index}/hash")
        (blobs / str(index)).write_bytes(file.read_bytes())
    np.testing.assert_array_equal(read_checkpoint(snapshot)["fc.bias"], normal(3))

    (blobs / "0").unlink()
    (blobs / "0").symlink_to("../../other/00/hash")
    (blobs / "0").write_bytes(min(sharded.iterdir()).read_bytes())
    with pytest.raises(ValueError, match="outside its folder"):
        read_checkpoint(snapshot)


def test_an_index_is_checked(sharded):
    index = sharded / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("fc.bias", "other"))
    with pytest.raises(ValueError, match="lists 'other'"):
        read_checkpoint(sharded)
    index.write_text("[]")
    with pytest.raises(ValueError, match="weight_map"):
        read_checkpoint(index)


def test_layouts_follow_the_names(tmp_path):
    layouts = {
        "h.2.mlp.c_fc.weight": ((4, 16), "IO"),
        "h.10.attn.c_proj.weight": ((4, 4), "IO"),
        "head/kernel": ((3, 2, 4, 5), "HWIO"),
        "stem.weight": ((5, 4, 3), "OIW"),
        "wte.weight": ((9, 4), "OI"),
    }
    others = {"attn.bias": normal(1, 1, 4, 4), "ln.weight": normal(4), "ids": np.zeros((2, 2), np.int64)}
    save_file(
        {name: normal(*shape) for name, (shape, _) in layouts.items()} | others, tmp_path / "A.SAFETENSORS"
    )

    found = list(iter_float_layers(tmp_path))

    assert [(name, (spec.shape, spec.layout)) for name, spec, _, _ in found] == list(layouts.items())
    for _, spec, read, options in found:
        np.testing.assert_array_equal(read(), normal(*spec.shape), strict=True)
        assert options == {}
    np.testing.assert_equal(mj.import_weights(tmp_path).arrays, others)

    save_file({"c_fc.weight": normal(16, 4), "c_proj.weight": normal(4, 4)}, tmp_path / "A.SAFETENSORS")
    assert {spec.layout for _, spec, _, _ in iter_float_layers(tmp_path)} == {"OI"}


def test_other_quantizations_are_refused_by_name(tmp_path):
    tensors = {
        "a.qweight": np.zeros((2, 2), np.int32),
        "a.scales": normal(2, 2),
        "b.weight": np.zeros((8, 1), np.uint8),
        "b.weight.quant_state.bitsandbytes__nf4": np.zeros(3, np.uint8),
        "c.weight": normal(2, 2).astype(jnp.float8_e4m3fn),
        "d.weight": normal(2, 2, 1, 1, 1),
        "e.weight_packed": np.zeros((2, 2), np.int32),
        "e.weight_scale": normal(2, 2),
        "f.up_blocks": np.zeros((2, 2, 16), np.uint8),
        "f.up_scales": np.zeros((2, 3), np.uint8),
        "f.up_bias": normal(2, 2),
    }
    save_file(tensors, tmp_path / "a.safetensors")
    expected = {
        "a.qweight": "GPTQ",
        "b.weight": "NF4",
        "c.weight": "FP8",
        "d.weight": "spatial",
        "e.weight_packed": "compressed-tensors",
        "f.up_blocks": "MXFP4",
    }
    reasons = skipped(tmp_path / "a.safetensors")
    assert reasons.keys() == expected.keys()
    assert all(word in reasons[name] for name, word in expected.items())
    with pytest.warns(UserWarning, match="left out"):
        weights = mj.import_weights(tmp_path / "a.safetensors")
    assert not weights and {"a.scales", "e.weight_scale", "f.up_bias"} <= weights.arrays.keys()


def test_saved_files_have_layers_too(tmp_path):
    mj.save(tmp_path / "saved.mnnjax", every_kind())
    weights = {name: read() for name, _, read, _ in iter_float_layers(tmp_path / "saved.mnnjax")}
    np.testing.assert_array_equal(weights["dense"], ramp(5, 17))
    np.testing.assert_array_equal(weights["arrays/bfloat16"], ramp(2, 3))
    np.testing.assert_array_equal(weights["stacks/1[0, 1]"], weights["tied"])


@pytest.mark.parametrize(
    "name",
    ["gpt2", "./a/b", "a/b/c", "/a/b", "a/b.GGUF", "a/b c", "~/absent", "models/resnet", Path("a/b"), ""],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(downloads, name):
    Path("models").mkdir()
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        locate(name)
    assert downloads == []


def test_hub_names(downloads, monkeypatch, tmp_path):
    assert locate("timm/resnet18.a1_in1k") == tmp_path
    assert downloads == ["timm/resnet18.a1_in1k"]

    def refuse(name, **options):
        raise RuntimeError("404 Not Found\nmore")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(FileNotFoundError, match=r"'owner/absent'.*\(404 Not Found\)"):
        locate("owner/absent")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r"mnnjax\[hub\]"):
        locate("owner/absent")


@pytest.mark.real_model
def test_a_model_from_the_hub():
    name = "timm/resnet18.a1_in1k"
    layers = mj.import_weights(name)
    assert len(layers) == 21
    np.testing.assert_array_equal(
        mj.unpack(layers["conv1.weight"].resource), read_checkpoint(name)["conv1.weight"]
    )
