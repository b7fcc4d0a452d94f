"""A module that is passed in place of a function or a file gets an error with the right call."""

import equinox as eqx
import jax
import pytest

import mnnjax as mj
from support.model_checks import normal


def equinox_layer():
    return eqx.nn.Linear(64, 32, key=jax.random.key(0)), normal(64)


def nnx_layer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    return nnx.Linear(64, 32, rngs=nnx.Rngs(0)), normal(32, 64)  # This input could pass for a weight.


@pytest.mark.parametrize("make", [equinox_layer, nnx_layer])
def test_a_module_is_passed_as_the_parameters(make):
    model, x = make()
    with pytest.raises(TypeError, match=r"module Linear.*compress\(lambda model, x: model\(x\), model, x\)"):
        mj.compress(model, x)
    small = mj.compress(lambda model, x: model(x), model, x)
    assert mj.summary(lambda model, x: model(x), small, x).nbytes < 64 * 32 * 2


class Head(eqx.Module):
    frozen: jax.Array

    def __call__(self, weight, x):
        return x @ self.frozen @ weight


def test_a_function_may_hold_arrays_of_its_own():
    head, weight, x = Head(normal(64, 64)), normal(64, 32), normal(2, 64)
    assert mj.compress(head, weight, x).bits == 8
    assert mj.compress(head, weight, kwargs={"x": x}).bits == 8
    assert mj.compress(jax.tree_util.Partial(head, x=x), weight).bits == 8


@pytest.mark.parametrize("read", [mj.import_model, lambda path: mj.compress_file(path, "small.onnx")])
def test_a_pytorch_file_must_be_exported(read):
    with pytest.raises(ValueError, match=r"model\.pt is no .* torch\.onnx\.export"):
        read("model.pt")


@pytest.mark.real_model
@pytest.mark.parametrize(
    "call",
    [
        lambda module: mj.compress(module, normal(64)),
        lambda module: mj.compress(lambda model, x: model(x), module, normal(64)),
        lambda module: mj.compress_file(module, "small.onnx"),
        mj.accelerate,
        mj.import_model,
        mj.import_weights,
    ],
)
def test_a_pytorch_module_must_be_exported(call):
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match=r"PyTorch module Linear.*torch\.onnx\.export"):
        call(torch.nn.Linear(64, 32))
