"""A folder and its GGUF file give the ids that Transformers gives."""

import json

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, pre_tokenizers

import mnnjax as mj
from mnnjax.models import load_llama
from mnnjax.models.decoder.loading import open_checkpoint
from support.tiny_decoders import GEMMA3
from support.tiny_tokenizers import KINDS, TEXT, tiny_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.content }}{{ sep_token }}{{ image_token }}"
    " {{ eos_token }}{{ message.role }}\n{% endfor %}{% if add_generation_prompt %}<turn>{% endif %}"
)
TEXTS = [TEXT, "", " the", "the<turn>the <turn> the", "a word, words and <think> the<think>", "e\u0301 <sep>"]
MESSAGES = [{"role": "user", "content": "the word"}, {"role": "assistant", "content": " It's <think>é\n"}]


def random_folder(tiny_llama, seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    kind = "sentencepiece" if seed % 2 else pick(*KINDS[:-1])
    tokenizer = Tokenizer.from_str(tiny_tokenizer(kind).to_str())
    settings = {"chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": "</s>"}
    if kind == "sentencepiece":
        model_type = pick("llama", "mistral", "gemma3_text")
        if scheme := pick(None, "first", "always", "never"):
            tokenizer.normalizer = None
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        settings |= pick({}, {"tokenizer_class": "LlamaTokenizer"}, {"tokenizer_class": "LlamaTokenizerFast"})
        settings |= pick({}, {"legacy": True}, {"legacy": False}) | pick({}, {"add_prefix_space": False})
    else:
        model_type = pick("llama", "qwen2")
        settings |= pick({}, {"tokenizer_class": "PreTrainedTokenizerFast"})
    tokenizer.add_tokens([AddedToken("word", normalized=pick(True, False))])
    tokenizer.add_special_tokens([AddedToken("<turn>", normalized=pick(True, False))])
    settings |= pick({}, {"sep_token": "<sep>"}, {"image_token": "<sep>"}) | pick(
        {}, {"add_bos_token": False}
    )
    think, index = {"content": "<think>", "special": False}, tokenizer.get_vocab_size()
    settings |= pick({}, {"added_tokens_decoder": {index: think | {"normalized": pick(True, False)}}})
    folder = tiny_llama(tokenizer, **GEMMA3 if model_type == "gemma3_text" else {"model_type": model_type})
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "added_tokens.json").write_text(json.dumps(pick({}, {"<think>": index})))
    return folder


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 60))])
def test_ids_are_those_of_transformers(tiny_llama, tmp_path, seed):
    import transformers

    folder = random_folder(tiny_llama, seed)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    mj.export_model(tmp_path / "a.gguf", *load_llama(folder))
    mj.export_model(tmp_path / "b.gguf", *load_llama(tmp_path / "a.gguf"))
    for path in (folder, tmp_path / "a.gguf", tmp_path / "b.gguf"):
        ours = open_checkpoint("test", path).tokenizer()
        for text in TEXTS:
            ids = theirs.encode(text)
            assert ours.encode(text) == ids
            assert "".join(ours.pieces(ids)) == theirs.decode(ids, skip_special_tokens=True)
        chat = ours.encode_chat(MESSAGES)
        assert chat == theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)

        # "<x>" is no token, so it shows how the plain text "<s>" is read.
        spelled, plain = ([*MESSAGES, {"role": "user", "content": f"a <{letter}> b"}] for letter in "sx")
        got, want = (list(map(ours.pipeline.id_to_token, ours.encode_chat(m))) for m in (spelled, plain))
        assert got.count("<s>") == want.count("<s>")
        assert got[: len(chat) - 2] == want[: len(chat) - 2] and got[-4:] == want[-4:]
        assert "".join(got).count("▁") == "".join(want).count("▁")


def test_a_byte_that_starts_no_character_spoils_only_itself(tiny_llama):
    tokenizer = open_checkpoint("test", tiny_llama(tiny_tokenizer("sentencepiece"))).tokenizer()
    tokens = ["▁the", "<0x0A>", "<0xE4>", "o", "</s>", "▁the", "<0xC3>", "<0xA9>", "<0xE4>"]
    first, *rest = map(tokenizer.pipeline.token_to_id, tokens)
    assert list(tokenizer.pieces(rest, [first])) == ["\n", "\ufffdo", " the", "é"]


def test_files_with_a_byte_order_mark_give_the_same_ids(tiny_llama):
    folder = random_folder(tiny_llama, 1)
    want = open_checkpoint("test", folder).tokenizer().encode_chat(MESSAGES)
    for file in folder.glob("*.json"):
        file.write_text(file.read_text("utf-8"), "utf-8-sig")
    assert open_checkpoint("test", folder).tokenizer().encode_chat(MESSAGES) == want


def test_a_folders_own_code_is_never_run(tiny_llama):
    folder = tiny_llama(auto_map={"AutoConfig": "own.Config"})
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="custom code"):
        open_checkpoint("test", folder).tokenizer()
    assert not (folder / "ran").exists()
