"""What the shortest calls keep of pretrained models, on scikit-image's photos."""

import jax
import numpy as np
import pytest

import mnnjax as mj
from mnnjax.models import load_resnet

pytestmark = [pytest.mark.real_model, pytest.mark.filterwarnings("error:compress. this scheme wrecks")]


OBJECTS, TEXTURES = ("chelsea", "coffee", "rocket", "camera", "astronaut", "coins"), ("brick", "grass")


def photos(model, names=OBJECTS + TEXTURES):
    # The default tier collects this file too, and lacks these packages.
    import skimage.data
    from PIL import Image

    found = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in names]
    found += [photo.transpose(Image.FLIP_LEFT_RIGHT) for photo in found]
    return model.normalize(np.stack([photo.resize((224, 224)) for photo in found]))


def divergence_and_agreement(model, params, small, x):
    want = jax.nn.log_softmax(jax.jit(model.apply)(params, x))
    got = jax.nn.log_softmax(jax.jit(mj.accelerate(model.apply))(small, x))
    return (np.exp(want) * (want - got)).sum(axis=1).mean(), np.mean(
        want.argmax(axis=1) == got.argmax(axis=1)
    )


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_the_default_scheme_keeps_every_answer_on_objects(name):
    model, params = load_resnet(name)
    x = photos(model, OBJECTS)
    kl, agreement = divergence_and_agreement(model, params, mj.compress(model.apply, params, x), x)
    assert kl < 0.02 and agreement == 1


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_the_default_scheme_keeps_the_answers_with_textures_too(name):
    model, params = load_resnet(name)
    x = photos(model)
    kl, agreement = divergence_and_agreement(model, params, mj.compress(model.apply, params, x), x)
    assert kl < 0.02 and agreement >= 15 / 16


def test_four_bits_without_data_lose_a_tenth_of_what_minmax_does():
    model, params = load_resnet("timm/resnet18.a1_in1k")
    x = photos(model)

    def divergence(method):
        small = mj.compress(model.apply, params, 0 * x[:1], scheme=mj.Quant(4, method=method))
        return divergence_and_agreement(model, params, small, x)[0]

    assert divergence(None) < divergence("minmax") / 10


@pytest.mark.parametrize("scheme", [mj.Sparse(0.5), mj.Quant(4, method="minmax")])
def test_a_scheme_that_wrecks_a_resnet_is_reported(scheme):
    model, params = load_resnet("timm/resnet18.a1_in1k")
    with pytest.warns(UserWarning, match="wrecks the model"):
        mj.compress(model.apply, params, photos(model), scheme=scheme)
