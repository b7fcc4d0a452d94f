import dataclasses
import json

import jax
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax.models import load_generator, load_llama
from mnnjax.models.decoder.decoding import DecodingLoop
from support.tiny_tokenizers import tiny_tokenizer

TEMPLATE = (
    "{% for message in messages %}{{ {'system': 'w1', 'user': 'w2', 'assistant': 'w3'}[message.role] }} "
    "{{ message.content }} {% endfor %}w3 {{ ending }}"
)


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


@pytest.fixture
def folder(tiny_llama):
    folder = tiny_llama()
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def generator(folder):
    return load_generator(folder, backend="reference")


def assert_likeliest(generator, prompt, answer):
    """The whole sequence at once, without a cache, gives the same tokens."""
    prompt, answer = generator.encode(prompt), generator.encode(answer)
    tokens = np.int32([prompt + answer + [0] * (300 - len(prompt + answer))])
    logits = jax.jit(generator.model.apply)(mj.decompress(generator.params), tokens)
    assert logits[0, len(prompt) - 1 :][: len(answer)].argmax(-1).tolist() == answer


def test_text_options_and_streams_that_take_turns(generator):
    text = generator.generate("w4 w9", max_tokens=12)
    assert len(text.split()) == 12 and generator.params["layers"]["up_proj"].bits == 8
    assert_likeliest(generator, "w4 w9", text)

    stop = text[9:16]  # It begins and ends inside tokens.
    pieces = list(generator.stream("w4 w9", max_tokens=12, stop=["absent", stop]))
    assert "".join(pieces) == text[: text.index(stop)] and all(pieces)
    assert generator.generate("w4 w9", max_tokens=12, stop=text[-2:] + "!") == text

    streams = (generator.stream(prompt, max_tokens=12) for prompt in ("w4 w9", "w4 w7 w8"))
    first, second = map("".join, zip(*zip(*streams, strict=True), strict=True))
    assert first == text
    assert_likeliest(generator, "w4 w7 w8", second)

    drawn = [generator.generate("w4", max_tokens=12, temperature=2, seed=seed) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.slow
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_follow_up_reads_only_its_new_tokens_though_the_cache_grows(folder, monkeypatch, on_gpu):
    device = opencl_ffi.current_device()
    if on_gpu:
        device = dataclasses.replace(device, is_gpu=True, shares_memory=False)
    with opencl_ffi.use_device(device):
        generator, random = load_generator(folder), np.random.default_rng(0)
        messages = [{"role": "user", "content": words(random.integers(4, 32, 240))}]
        messages.append({"role": "assistant", "content": generator.generate(messages, max_tokens=14)})
        messages.append({"role": "user", "content": "w5 w6"})
        positions, step = [], DecodingLoop._step
        monkeypatch.setattr(DecodingLoop, "_step", lambda *call: positions.append(call[1]) or step(*call))
        answer = generator.generate(messages, max_tokens=20)
    assert (generator.usage.prompt_tokens, generator.usage.cached_tokens) == (260, 255)
    assert min(positions) == (300 - 64 if on_gpu else 255)
    assert_likeliest(generator, messages, answer)


@pytest.mark.slow
def test_prompts_of_new_lengths_are_not_compiled(generator, monkeypatch):
    generator.generate(words([4] * 80), max_tokens=2)
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: pytest.fail("a step was compiled"))
    for length in (1, 7, 63, 64, 65, 200):
        generator.generate(words([length % 32] * length), max_tokens=2)
        assert generator.usage.output_tokens == 2


def test_running_out_of_context_is_an_error_after_all_that_fits(tiny_llama):
    generator, pieces = load_generator(tiny_llama(max_position_embeddings=8), backend="reference"), []
    with pytest.raises(ValueError, match=r"context of 8 tokens ran out.* at most 5 tokens"):
        pieces.extend(generator.stream("w1 w2 w3"))
    assert "".join(pieces) == generator.generate("w1 w2 w3", max_tokens=5)
    with pytest.raises(ValueError, match="the prompt has 8 tokens"):
        generator.stream("w1 " * 8)


def test_messages_and_bad_arguments(generator):
    message = {"role": "user", "content": "w8"}
    assert generator.encode([message]) == [2, 8, 3]
    assert generator.encode("w8", system="w7") == generator.encode([message], system="w7") == [1, 7, 2, 8, 3]
    assert generator.encode("w8", template_options={"ending": "w9"}) == [2, 8, 3, 9]
    for prompt in (["w8"], message, [{"content": "w8"}], None):
        with pytest.raises(TypeError, match="a list of messages"):
            generator.stream(prompt)
    with pytest.raises(ValueError, match="no messages"):
        generator.stream([])
    with pytest.raises(ValueError, match="Give only one"):
        generator.stream([{"role": "system", "content": ""}], system="w7")
    bad = {"max_tokens": 0, "temperature": np.nan, "top_p": 90, "top_k": 0.5, "stop": "", "seed": -1}
    for name, value in bad.items():
        with pytest.raises(ValueError, match=f"{name}={value!r}"):
            generator.stream("w8", **{name: value})


@pytest.mark.slow
def test_the_models_own_settings_are_honoured_also_from_its_gguf_file(tiny_llama, tmp_path):
    folder, file = tiny_llama(tiny_tokenizer()), tmp_path / "model.gguf"
    options = {"temperature": 1.5, "top_k": 7, "top_p": 0.875, "repetition_penalty": 1.25}
    plain = load_generator(folder, backend="reference")
    want = plain.generate("the", max_tokens=9, **options)
    assert want != plain.generate("the", max_tokens=9)
    config = folder / "generation_config.json"
    config.write_text(json.dumps(options | {"do_sample": True, "max_new_tokens": 9}))
    mj.export_model(file, *load_llama(folder))
    assert load_generator(folder, backend="reference").generate("the") == want
    assert load_generator(file, backend="reference").generate("the", max_tokens=9) == want
    for name, value in {"num_beams": 4, "top_p": 2}.items():
        config.write_text(json.dumps({name: value}))
        with pytest.raises(ValueError, match=rf"generation_config\.json has {name}={value}"):
            load_generator(folder).stream("the")


@pytest.mark.slow
def test_a_scheme_is_followed_or_refused(tiny_llama, tmp_path):
    folder = tiny_llama(tiny_tokenizer())
    scheme = mj.Quant(4, block_size=32, symmetric=True, coefficient=False)
    generator = load_generator(folder, lambda layer: scheme if layer.path.endswith("/up_proj") else None)
    packed = [
        name for name, value in generator.params["layers"].items() if isinstance(value, mj.QuantResource)
    ]
    assert packed == ["up_proj"]
    mj.export_model(tmp_path / "a.gguf", generator.model, generator.params)
    with pytest.raises(ValueError, match="compressed already"):
        load_generator(tmp_path / "a.gguf", mj.Quant(8))
    with pytest.raises(TypeError, match="scheme=4"):
        load_generator(folder, 4)


@pytest.mark.real_model
def test_smollm2_keeps_up_a_conversation():
    generator = load_generator("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    answer = generator.generate(messages, system="Answer briefly.", stop=".")
    assert "Paris" in answer and "." not in answer
    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "And of Italy?"}]
    first_prompt = generator.usage.prompt_tokens
    assert "Rome" in generator.generate(messages, system="Answer briefly.", max_tokens=16)
    assert generator.usage.cached_tokens > first_prompt
