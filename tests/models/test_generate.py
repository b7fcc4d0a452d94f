import re

import jax
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._cli.main import main
from mnnjax.models import load_llama


def generate(capsys, *arguments):
    status = main(["generate", *map(str, arguments)])
    return (status, *capsys.readouterr())


def test_streams_the_likeliest_tokens_until_the_context_ends(tiny_llama, capsys):
    folder, prompt = tiny_llama(), np.random.default_rng(0).integers(0, 32, 294).tolist()
    status, text, report = generate(capsys, folder, " ".join(f"w{token}" for token in prompt))
    tokens = np.array([re.findall(r"\d+", text)], np.int32)
    assert (status, tokens.size) == (0, 300)
    model, params = load_llama(folder)
    logits = jax.jit(model.apply)(mj.decompress(mj.compress(model.apply, params, tokens)), tokens)
    np.testing.assert_array_equal(tokens[0, 294:], logits[0, 293:-1].argmax(-1))
    assert re.search(r"output: 6 tokens, [\d.]+ tokens/s\nweights: [\d.]+ kB, from", report)


def test_stops_at_a_stop_token(tiny_llama, capsys):
    status, text, _ = generate(capsys, tiny_llama(eos_token_id=list(range(32))), "w1", "--temperature", 1)
    assert (status, text) == (0, "w1\n")


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, ["w1 " * 300], "300 tokens, but the model's context holds 300"),
        ({}, [""], "the prompt is empty"),
        ({}, ["w1", "--bits", 1], "bits=1"),
        ({}, ["w1", "--max-tokens", 0], "--max-tokens"),
        ({}, ["w1", "--temperature", -1], "--temperature"),
        ({"model_type": "bert"}, ["w1"], "architecture 'bert'"),
        ({"vocab_size": 16}, ["w20"], "gave id 20"),
    ],
)
def test_bad_input_gets_one_line(tiny_llama, capsys, changes, arguments, message):
    status, text, error = generate(capsys, tiny_llama(**changes), *arguments)
    assert (status, text, error.count("\n")) == (2, "", 1)
    assert message in error


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_missing_file_is_named(tiny_llama, capsys, name):
    folder = tiny_llama()
    (folder / name).unlink()
    status, _, error = generate(capsys, folder, "w1")
    assert status == 2 and name.removeprefix("model") in error


def test_missing_model(tmp_path, capsys):
    status, _, error = generate(capsys, tmp_path / "absent", "w1")
    assert status == 2 and "no such file or folder" in error


@pytest.mark.real_model
def test_smollm2_continues_a_pattern(capsys):
    prompt = "The capital of France is Paris. The capital of Italy is"
    status, text, report = generate(capsys, "HuggingFaceTB/SmolLM2-135M", prompt, "--max-tokens", 4)
    assert status == 0 and text.startswith(f"{prompt} Rome")
    assert float(re.search(r"weights: ([\d.]+) MB", report)[1]) <= 95
