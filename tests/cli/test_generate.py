import dataclasses
import io
import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax._cli.main import main
from mnnjax.models import Generator, load_llama
from mnnjax.models.decoder.loading import open_checkpoint
from opencl_ffi.uploading import UploadingRunner


def generate(capsys, *arguments):
    status = main(["generate", *map(str, arguments)])
    return (status, *capsys.readouterr())


def test_streams_the_likeliest_tokens_up_to_the_end_of_the_context(tiny_llama, capsys):
    folder, prompt = tiny_llama(), np.random.default_rng(0).integers(0, 32, 294).tolist()
    status, text, report = generate(
        capsys, folder, " ".join(f"w{token}" for token in prompt), "--max-tokens", 6
    )
    tokens = np.array([re.findall(r"\d+", text)], np.int32)
    assert (status, tokens.size) == (0, 300)
    model, params = load_llama(folder)
    logits = jax.jit(model.apply)(mj.decompress(mj.compress(model.apply, params, tokens)), tokens)
    np.testing.assert_array_equal(tokens[0, 294:], logits[0, 293:-1].argmax(-1))
    assert re.search(r"output: 6 tokens, [\d.]+ tokens/s\nweights: [\d.]+ kB, from", report)


@pytest.mark.whole_program
def test_a_later_process_reuses_the_compiled_step_for_another_prompt(tiny_llama, tmp_path, capsys):
    folder, environment = tiny_llama(), os.environ | {"OPENCL_FFI_CACHE": str(tmp_path / "cache")}
    steps = []
    for prompt in ("w1", "w5 w6 w7"):
        arguments = [folder, prompt, "--max-tokens", "3", "--backend", "reference"]
        command = [sys.executable, "-m", "mnnjax", "generate", *arguments]
        text = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
        steps.append(list(tmp_path.glob("cache/xla/jit_decode*")))
    assert len(steps[0]) == 1 and steps[0] == steps[1]
    assert text == generate(capsys, *arguments)[1]


def test_stops_at_a_stop_token(tiny_llama, capsys):
    status, text, _ = generate(capsys, tiny_llama(eos_token_id=list(range(32))), "w1", "--temperature", 1)
    assert (status, text) == (0, "w1\n")


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, ["w1 " * 300], "300 tokens, but the model's context holds 300"),
        ({}, [""], "the prompt is empty"),
        ({}, ["w1", "--bits", 1], "bits=1"),
        ({}, ["w1", "--max-tokens", 0], "max_tokens=0"),
        ({}, ["w1", "--temperature", -1], "temperature=-1"),
        ({}, ["w1", "--top-p", 90], "top_p=90"),
        ({}, ["caf\udce9"], r"not UTF-8, in 'caf\udce9'"),
        ({}, [], "there is no prompt"),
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
    assert float(re.search(r"weights: ([\d.]+) MB", report)[1]) <= 150


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [[], ["--temperature", 1.5, "--top-p", 0.8, "--top-k", 9, "--min-p", 0.02, "--repetition-penalty", 2]],
    ids=["greedy", "sampled"],
)
def test_a_gpu_decodes_the_same_tokens_several_a_call(tiny_llama, capsys, options):
    arguments = tiny_llama(), "w1 w5", "--max-tokens", 20, *options
    text = generate(capsys, *arguments)[1]
    calls, run = [], UploadingRunner.__call__
    gpu = dataclasses.replace(opencl_ffi.current_device(), is_gpu=True, shares_memory=False)
    with opencl_ffi.use_device(gpu), pytest.MonkeyPatch.context() as patch:
        patch.setattr(UploadingRunner, "__call__", lambda *each: calls.append(run(*each)))
        assert generate(capsys, *arguments)[:2] == (0, text)
    assert (len(text.split()), len(calls)) == (22, 4)  # two for the prompt, and two of 16 tokens


TEMPLATE = """{{ bos_token }}{% for each in messages %}
  {% generation %} {{ 'w2' if each.role == 'user' else 'w3' }} {{ each.content }} {% endgeneration %}
{% endfor %}{% if add_generation_prompt %} w3{% endif %}"""


@pytest.fixture
def instruct(tiny_llama):
    def write(template=TEMPLATE, **changes):
        folder = tiny_llama(**changes)
        settings = {
            "chat_template": template,
            "bos_token": {"__type": "AddedToken", "content": "w1", "single_word": True},
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    return write


@pytest.mark.parametrize("form", ["text", "list", "file"])
def test_the_template_writes_special_tokens_and_a_message_does_not(instruct, form):
    folder = instruct(
        {"text": TEMPLATE, "list": [{"name": "default", "template": TEMPLATE}], "file": "old"}[form]
    )
    if form == "file":
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = open_checkpoint("model", folder).tokenizer()
    tokenizer.pipeline.add_special_tokens(["<w9>"])
    assert tokenizer.encode_chat([{"role": "user", "content": "w5 {{ w6"}]) == [1, 2, 5, 0, 6, 3]
    assert tokenizer.encode_chat([{"role": "user", "content": "<w9>"}]) == [1, 2, 0, 9, 0, 3]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{% if %}", "chat template that failed"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
    ],
)
def test_a_bad_template_gets_one_line(instruct, capsys, template, message):
    status, text, error = generate(capsys, instruct(template), "--chat", "w1")
    assert (status, text, error.count("\n")) == (2, "", 1)
    assert message in error


def test_a_conversation_remembers_the_turns_that_fit(instruct, capsys, monkeypatch):
    folder, random = instruct(max_position_embeddings=100), np.random.default_rng(0)
    turns = [random.integers(4, 32, size).tolist() for size in (66, 9, 12)]
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("\n\n".join(" ".join(f"w{n}" for n in turn) for turn in turns))
    )
    status, text, error = generate(capsys, folder, "--chat", "--max-tokens", 4, "--backend", "reference")
    answers = [list(map(int, re.findall(r"\d+", line))) for line in text.splitlines()]
    assert (status, list(map(len, answers)), error.count("forgotten")) == (0, [4, 4, 4], 1)
    assert len(re.findall(r"output: 4 tokens, [\d.]+ tokens/s", error)) == 3

    model, params = load_llama(folder, scan=True)
    small, apply = (
        mj.decompress(mj.compress(model.apply, params, np.int32([[0]]))),
        jax.jit(model.apply),
    )
    for kept in ([0], [0, 1], [1, 2]):
        tokens = [1, *(token for at in kept for token in [2, *turns[at], 3, *answers[at]])]
        logits = apply(small, np.int32([tokens + [0] * (100 - len(tokens))]))
        assert logits[0, len(tokens) - 5 : len(tokens) - 1].argmax(-1).tolist() == answers[kept[-1]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_piped_messages_are_utf8_or_refused(instruct, capsys, monkeypatch, encoding):
    messages = []
    monkeypatch.setattr("mnnjax._cli.generate._print_answer", lambda *_: "w4")
    monkeypatch.setattr(Generator, "stream", lambda self, turns, **_: messages.append(turns[-1]["content"]))
    piped = io.TextIOWrapper(io.BytesIO("w5 é\r\n".encode(encoding)), "utf-8", "surrogateescape")
    monkeypatch.setattr("sys.stdin", piped)
    status, _, error = generate(capsys, instruct(), "--chat")
    if encoding == "utf-8-sig":
        assert (status, messages[-1]) == (0, "w5 é")
    else:
        assert status == 2 and "Convert it to UTF-8" in error


@pytest.mark.slow
def test_one_answer_and_the_hint_without_chat(instruct, capsys):
    options = [instruct(), "--max-tokens", 3, "--top-p", 0.9]
    _, continued, hint = generate(capsys, *options, "w1 w2 w7 w3")
    _, answer, report = generate(capsys, *options, "--chat", "w7")
    assert continued == f"w1 w2 w7 w3 {answer}"
    assert "Pass --chat" in hint and "--chat" not in report


@pytest.mark.real_model
def test_smollm2_answers_a_question(capsys):
    question = "What is the capital of France?"
    status, text, _ = generate(capsys, "HuggingFaceTB/SmolLM2-135M-Instruct", question, "--chat")
    assert status == 0 and text.startswith("The capital of France is Paris")
