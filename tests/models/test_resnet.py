import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transform.checks import assert_close, normal

from mnnjax.models import ResNet, load_resnet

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
