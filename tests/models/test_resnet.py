import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from mnnjax.models import ResNet, load_resnet
from support.model_checks import assert_close, normal

PARAMS = {
    "conv1": {"kernel": normal(3, 3, 3, 4), "bias": normal(4)},
    "fc": {"kernel": normal(4, 2), "bias": normal(2)},
    **{f"layer{stage}": [] for stage in range(1, 5)},
}


def test_bfloat16_weights_take_float32_images():
    narrow = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), PARAMS)
    wide = jax.tree.map(lambda leaf: leaf.astype(np.float32), narrow)
    apply, images = jax.jit(ResNet().apply), normal(1, 8, 8, 3)
    assert_close(apply(narrow, images), apply(wide, images))


def test_integer_images_are_never_taken_for_floats():
    with pytest.raises(ValueError, match="int32, whose range is unknown"):
        ResNet().normalize(np.full((8, 8, 3), 255, np.int32))
    with pytest.raises(ValueError, match=r"Pass normalize\(images\)"):
        ResNet().apply(PARAMS, np.zeros((1, 8, 8, 3), np.uint8))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"global_pool": "max"}, "global_pool='max'"),
        ({"model_args": {"drop_rate": 0.1, "output_stride": 8}}, "output_stride=8"),
    ],
)
def test_changed_architecture_is_refused(tiny_llama, setting, message):
    with pytest.raises(ValueError, match=message):
        load_resnet(tiny_llama(architecture="resnet18", **setting))


@pytest.fixture
def load_tiny(tmp_path):
    convs = {"conv1": "bn1"}
    for stage, block, n in itertools.product((1, 2, 3, 4), (0, 1), (1, 2)):
        convs[f"layer{stage}.{block}.conv{n}"] = f"layer{stage}.{block}.bn{n}"
    tensors = {"fc.weight": normal(2, 3), "fc.bias": normal(2)}
    for conv, norm in convs.items():
        tensors[f"{conv}.weight"] = normal(3, 3, 3, 3)
        for name in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{name}"] = np.ones(3, np.float32)
    save_file(tensors, tmp_path / "model.safetensors")

    def load(config):
        (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", **config}))
        return load_resnet(tmp_path)[0]

    return load


def test_both_forms_of_timms_config(load_tiny):
    training = {"input_size": [3, 160, 160], "mean": [0.5], "std": [0.1, 0.2, 0.3]}
    want = ResNet(160, (0.5, 0.5, 0.5), (0.1, 0.2, 0.3))
    assert load_tiny(training) == load_tiny({"pretrained_cfg": training, "model_args": None}) == want


@pytest.mark.parametrize(
    ("key", "value"), [("mean", "0.5"), ("mean", [0, 0]), ("std", [1, 0, 1]), ("input_size", 224)]
)
def test_odd_preprocessing_is_refused(load_tiny, key, value):
    with pytest.raises(ValueError, match=rf"config\.json has pretrained_cfg\.{key}="):
        load_tiny({"pretrained_cfg": {key: value}})
