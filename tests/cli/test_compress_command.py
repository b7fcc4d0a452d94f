import codecs
import json
import re
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mnnjax as mj
from mnnjax._cli.main import main
from mnnjax.models import compress_llama, load_llama
from mnnjax.models.decoder import calibration_text, compressing, layerwise
from mnnjax.models.decoder.folder import FolderCheckpoint
from mnnjax.models.decoder.loading import open_checkpoint
from support.tiny_tokenizers import TEXT, tiny_tokenizer


@pytest.fixture
def folder(tiny_llama, tmp_path, monkeypatch):
    """The model. The working folder is empty."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    (tmp_path / "text").write_bytes(TEXT.encode() * 8)
    folder = tiny_llama(tiny_tokenizer(), max_position_embeddings=48)
    (folder / "chat_template.jinja").write_text("<s>{{ messages[0].content }}")
    return folder


@pytest.fixture
def no_long_work(monkeypatch):
    for module, name in ((layerwise, "calibrated"), (compressing, "sampled_windows")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("the long work began"))


def command(capsys, *arguments):
    status = main(list(map(str, arguments)))
    return (status, *capsys.readouterr())


def log_probabilities(model, params, tokens):
    return np.asarray(jax.nn.log_softmax(jax.jit(model.apply)(mj.decompress(params), tokens)))


def kl(want, got):
    return (np.exp(want) * (want - got)).sum(-1).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("output", "options"),
    [
        ("out", ["--bits", 3]),
        ("out.gguf", []),
        ("levels.gguf", ["--levels", "iq4"]),
        ("pruned", ["--sparsity", 0.25]),
    ],
)
def test_the_output_is_what_was_scored_and_generate_runs_it(folder, capsys, output, options):
    status, report, notice = command(
        capsys, "compress", folder, "-o", output, "--calibration", "../text", *options
    )
    assert notice.startswith("Compressing 2 layers")
    assert status == 0 and re.match(rf"Wrote {output}: [\d.]+ kB, from", report)
    model, params = load_llama(folder)
    small_model, small = load_llama(output, scan=True)
    windows = calibration_text.text_windows(
        folder.parent / "text", tiny_tokenizer(), (1365, 48), np.random.default_rng(0)
    )
    scored = windows[: max(1, len(windows) // 16)]
    want, got = log_probabilities(model, params, scored), log_probabilities(small_model, small, scored)
    assert float(re.search(r"KL divergence ([\d.e-]+)", report)[1]) == pytest.approx(kl(want, got), rel=0.01)
    if output == "out":
        assert small["layers"]["up_proj"].storage_bits == 3
        plain = mj.compress(model.apply, params, scored, scheme=mj.Quant(3, method="minmax"))
        assert kl(want, got) < 0.7 * kl(want, log_probabilities(model, plain, scored))

    status, text, error = command(capsys, "generate", output, "--chat", "the way", "--max-tokens", 1)
    prompt = np.int32([tiny_tokenizer().encode("<s>the way").ids])
    token = log_probabilities(small_model, small, prompt)[0, -1].argmax()
    assert (status, text) == (0, tiny_tokenizer().decode([token]).replace("\ufffd", "") + "\n")
    assert "as the model's file has them" in error


@pytest.mark.slow
def test_a_gguf_model_calibrates_on_its_own_text(folder, capsys):
    mj.export_model("float.gguf", *load_llama(folder))
    for name in ("a.gguf", "b.gguf"):
        status, report, _ = command(
            capsys, "compress", "float.gguf", "-o", name, "--tokens", 200, "--bits", 8
        )
        assert status == 0 and "144 tokens of its own text" in report
        assert float(re.search(r"KL divergence ([\d.e-]+)", report)[1]) < 1e-3
    assert (folder.parent / "work/a.gguf").read_bytes() == (folder.parent / "work/b.gguf").read_bytes()


@pytest.mark.slow
def test_sampled_text_follows_the_model(folder, monkeypatch):
    monkeypatch.setattr(calibration_text, "_CACHE_BYTES", 600_000)  # so that the cache is used again
    windows = calibration_text.sampled_windows(
        open_checkpoint("test", folder), 7, (50, 48), np.random.default_rng(0)
    )
    assert windows.shape == (50, 48) and (windows[:, 0] == 7).all()
    expected = log_probabilities(*load_llama(folder), windows)[:, :-1]
    surprise = -np.take_along_axis(expected, windows[:, 1:, None], -1).mean()
    assert surprise == pytest.approx(-(np.exp(expected) * expected).sum(-1).mean(), abs=0.08)  # 4 errors


@pytest.mark.slow
@pytest.mark.parametrize("calibrates", [False, True])
def test_earlier_layers_floats_are_let_go(folder, monkeypatch, calibrates):
    checkpoint, read, held = open_checkpoint("test", folder), FolderCheckpoint._layer, []

    def layer(self, index):
        assert sum(each() is not None for each in held) <= 1
        params = read(self, index % 2)
        held.append(weakref.ref(params["up_proj"].base))
        return params

    monkeypatch.setattr(FolderCheckpoint, "_layer", layer)
    object.__setattr__(checkpoint.model, "layers", 4)
    if calibrates:
        layerwise.calibrated(checkpoint, mj.Quant().for_layer, np.int32(np.arange(192).reshape(4, 48)), 1)
    else:
        layerwise.without_data(checkpoint, mj.Quant().for_layer)
    assert len(held) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o absent/out", "the folder absent does not exist"),
        ("-o absent/out.gguf", "the folder absent does not exist"),
        ("-o ..", "is no empty folder"),
        ("-o ../text", "is no empty folder"),
        ("-o out.onnx", "a folder or a .gguf file"),
        ("-o out --bits 9", "--bits=9"),
        ("-o out --block-size 0", "--block-size=0"),
        ("-o out --sparsity 50", "pass 0.5"),
        ("-o out --sparsity 0.5 --bits 4", "Choose one"),
        ("-o out --levels nf4 --bits 8", "needs bits=4"),
        ("-o out.gguf --levels nf4", "must be iq4 for GGUF"),
        ("-o out --tokens 100", "tokens=100"),
        ("-o out.gguf --bits 3", "(4, 5, 8) for GGUF"),
        ("-o out.gguf --block-size 64", "must be 32 for GGUF"),
        ("-o out.gguf --sparsity 0.5", "GGUF has no sparse weights"),
        ("-o out --calibration absent", "absent: no such file"),
        ("-o out --calibration .", ". has 0 tokens, but at least 192"),
        ("-o out --calibration ..", "model.safetensors is not text"),
    ],
)
def test_bad_options_are_refused_before_the_long_work(folder, capsys, no_long_work, options, message):
    status, text, error = command(capsys, "compress", folder, *options.split())
    assert (status, text, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not list(folder.with_name("work").iterdir())


def test_bad_models_are_refused_before_the_long_work(folder, tiny_llama, capsys, no_long_work):
    def refusal(model, output):
        status, _, error = command(capsys, "compress", model, "-o", output)
        assert status == 2
        return error

    model, params = load_llama(folder)
    mj.export_model("a.gguf", model, params)
    assert "the model itself" in refusal("a.gguf", "a.gguf")
    assert "the output must be one too" in refusal("a.gguf", "out")
    head = mj.pack_quant(params["lm_head"], layout="OI", block_size=32, symmetric=True, coefficient=False)
    mj.export_model("a.gguf", model, params | {"lm_head": head})
    assert "compressed already" in refusal("a.gguf", "b.gguf")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = np.nan
    save_file(tensors, folder / "model.safetensors")
    assert "layers/1/up_proj[5, 3] is nan" in refusal(folder, "out")
    assert "its model is 'WordLevel'" in refusal(tiny_llama(), "b.gguf")
    assert "architecture 'gpt2'" in refusal(tiny_llama(model_type="gpt2"), "out")


@pytest.mark.parametrize(
    ("output", "last_step"), [("out", "shutil.copyfile"), (".", "shutil.copyfile"), ("a.gguf", "os.fsync")]
)
@pytest.mark.parametrize(("fault", "status"), [(KeyboardInterrupt(), 130), (OSError(28, "No space"), 2)])
def test_an_interrupted_write_leaves_nothing(folder, capsys, monkeypatch, output, last_step, fault, status):
    def fail(*_):
        raise fault

    monkeypatch.setattr(
        layerwise, "calibrated", lambda *_: layerwise.Compressed(*load_llama(folder), 0, 1, 1, 1, 1)
    )
    monkeypatch.setattr(last_step, fail)
    assert command(capsys, "compress", folder, "-o", output, "--calibration", "../text")[0] == status
    assert not list(folder.with_name("work").iterdir())


def test_a_file_that_appears_in_the_folder_meanwhile_is_kept(folder):
    output = folder.with_name("work")
    (output / "config.json").write_text("mine")
    with pytest.raises(FileExistsError, match=r"has gained a config\.json"):
        compressing._write_folder(output, folder, {})
    assert {file.name: file.read_text() for file in output.iterdir()} == {"config.json": "mine"}


def test_a_folder_must_fit_its_configuration(folder):
    params, output = load_llama(folder)[1], folder.with_name("out")
    params["lm_head"] = mj.pack_quant(params["lm_head"], layout="OI")
    compressing._write_folder(output, folder, params)
    np.testing.assert_equal(mj.canonical(load_llama(output)[1]["lm_head"]), mj.canonical(params["lm_head"]))
    config = json.loads((output / "config.json").read_text())
    (output / "config.json").write_text(json.dumps(config | {"intermediate_size": 32}))
    with pytest.raises(ValueError, match=r"'layers/0/gate_proj' has shape \(64, 96\), not \(64, 32\)"):
        load_llama(output)


def test_text_gives_the_same_windows_however_it_was_saved(tmp_path):
    def windows(data, name="text"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
        path = tmp_path / name.split("/")[0]
        return calibration_text.text_windows(
            path, tiny_tokenizer("llama-bpe"), (6, 32), np.random.default_rng(0)
        )

    text = TEXT.replace("\r", "") * 4
    want = windows(text.encode())
    assert want.shape == (6, 32) and (want[:, 0] == tiny_tokenizer("llama-bpe").token_to_id("<s>")).all()
    for data in (codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(), text.encode("utf-16")):
        np.testing.assert_array_equal(windows(data), want)
    windows(text.encode(), "notes/a")
    np.testing.assert_array_equal(windows(b"\0", "notes/.DS_Store"), want)
    with pytest.raises(ValueError, match="is not text in UTF-8"):
        windows(text.encode("cp1252", "ignore"))


@pytest.mark.slow
def test_the_function_writes_what_the_command_does(folder, capsys):
    command(capsys, "compress", folder, "-o", "command.gguf", "--calibration", "../text", "--tokens", 200)
    result = compress_llama(folder, "function.gguf", calibration="../text", tokens=200)
    assert Path("function.gguf").read_bytes() == Path("command.gguf").read_bytes()
    assert (result.fitted_tokens, result.scored_tokens) == (144, 48) and 0 < result.kl < 1

    def only_the_last(layer):
        return {"layers/1/down_proj": mj.Quant(4), "embed_tokens": mj.Quant(4, method="minmax")}.get(
            layer.path
        )

    result = compress_llama(folder, scheme=only_the_last, calibration="../text", tokens=200)
    packed = [isinstance(layer["down_proj"], mj.QuantResource) for layer in result.params["layers"]]
    assert packed == [False, True]
    table = mj.pack_quant(load_llama(folder)[1]["embed_tokens"], layout="OI", bits=4, method="minmax")
    np.testing.assert_equal(mj.canonical(result.params["embed_tokens"]), mj.canonical(table))


def test_the_function_refuses_before_the_long_work(folder, no_long_work):
    for scheme in (mj.Quant(4), mj.Quant(8, block_size=32, symmetric=True)):
        with pytest.raises(ValueError, match="GGUF cannot hold this scheme"):
            compress_llama(folder, "out.gguf", scheme=scheme)
    with pytest.raises(FileNotFoundError, match="Pass the path of some text"):
        compress_llama(folder, "out", calibration="Once upon a time " * 100)
    mj.export_model("a.gguf", *load_llama(folder))
    with pytest.raises(ValueError, match="the model itself"):
        compress_llama("a.gguf", "a.gguf")
