"""Pretrained PyTorch models come in through both of `torch.onnx.export`'s exporters, and run on the ops."""

import jax
import numpy as np
import pytest

import mnnjax as mj
from support.file_checks import assert_close, normal

pytestmark = pytest.mark.real_model

IDS = np.int64([[464, 3797, 3332, 319, 262, 2603, 13, 632]])
# The class in Transformers, the inputs, and the number of attention layers.
MODELS = {
    "google/vit-base-patch16-224": (
        "ViTForImageClassification",
        {"pixel_values": normal(1, 3, 224, 224)},
        12,
    ),
    "openai/whisper-tiny": (
        "WhisperForConditionalGeneration",
        {
            "input_features": normal(1, 80, 3000),
            "decoder_input_ids": IDS,
            "decoder_attention_mask": np.ones_like(IDS),
        },
        12,
    ),
    "openai-community/gpt2": ("GPT2LMHeadModel", {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}, 12),
}


def exported(path, name, dynamo):
    """Writes the model, and gives its logits."""
    import torch
    import transformers

    kind, inputs, _ = MODELS[name]

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = getattr(transformers, kind).from_pretrained(name)
            self.net.config.use_cache = False

        def forward(self, *arrays):
            return self.net(**dict(zip(inputs, arrays, strict=True))).logits

    net, tensors = Logits().eval(), tuple(map(torch.from_numpy, inputs.values()))
    with torch.no_grad():
        torch.onnx.export(net, tensors, path, input_names=list(inputs), output_names=["y"], dynamo=dynamo)
        return net(*tensors).numpy()


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_from_the_hub(tmp_path, name, dynamo, kernels_ran):
    want, (_, inputs, attentions) = exported(path := tmp_path / "a.onnx", name, dynamo), MODELS[name]
    model, params = mj.import_model(path)
    assert_close(jax.jit(model.apply)(params, **inputs)["y"], want, 1e-4)
    small = mj.compress(model.apply, params, *inputs.values())
    summary = mj.summary(model.apply, small, *inputs.values())
    assert sum("attention" in label for label in summary.others) == attentions
    on_ops = [row.path for row in summary if row.form != "array" and not row.is_unpacked]
    share = sum(params[path].nbytes for path in on_ops) / sum(value.nbytes for value in params.values())
    assert share >= 0.95
    got = jax.jit(mj.accelerate(model.apply))(small, **inputs)["y"]
    assert_close(got, jax.jit(model.apply)(small, **inputs)["y"], 1e-4)
