"""`mnnjax compress --max-kl` and `--min-snr-db` on a decoder."""

import jax
import numpy as np
import pytest

import mnnjax as mj
from mnnjax._cli.main import main
from mnnjax.models import compress_llama, load_llama
from mnnjax.models.decoder import choosing
from support.tiny_tokenizers import TEXT, tiny_tokenizer


@pytest.fixture
def text(tmp_path):
    words = np.random.default_rng(0).choice(TEXT.split(), 2000)
    (tmp_path / "text").write_text(" ".join(words), "utf-8")
    return tmp_path / "text"


def loss_on_other_text(folder, output):
    """The KL divergence and the signal to noise in decibels."""
    words = np.random.default_rng(1).choice(TEXT.split(), 1000)
    tokens = np.array(tiny_tokenizer().encode(" ".join(words)).ids[: 16 * 48]).reshape(16, 48)
    (model, params), (_, small) = load_llama(folder), load_llama(output)
    want, got = (np.asarray(jax.jit(model.apply)(own, tokens)) for own in (params, mj.decompress(small)))
    log_want, log_got = map(jax.nn.log_softmax, (want, got))
    kl = (np.exp(log_want) * (log_want - log_got)).sum(-1).mean()
    return kl, 10 * np.log10(np.square(want).sum() / np.square(got - want).sum())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tied"), [("out", False), ("out.gguf", True)])
def test_the_bound_holds_on_other_text_and_is_used(tiny_llama, text, capsys, name, tied):
    folder = tiny_llama(tiny_tokenizer(), max_position_embeddings=48, tie_word_embeddings=tied)
    output = text.with_name(name)
    assert (
        main(["compress", str(folder), "-o", str(output), "--calibration", str(text), "--max-kl=0.005"]) == 0
    )
    assert 0.005 / 4 < loss_on_other_text(folder, output)[0] < 1.5 * 0.005
    assert "Bits: embed_tokens" in capsys.readouterr().out
    packed = choosing.packed_by_name(load_llama(output)[1])
    assert all(len({layer.bits for layer in layers}) == 1 for layers in packed.values())
    assert len({layers[0].bits for layers in packed.values()}) > 1


@pytest.mark.slow
def test_a_bound_in_decibels_holds(tiny_llama, text):
    folder, output = tiny_llama(tiny_tokenizer(), max_position_embeddings=48), text.with_name("out")
    result = compress_llama(folder, output, scheme=mj.Auto(min_snr_db=20), calibration=text, tokens=3072)
    assert 20 <= result.snr_db < 24
    assert loss_on_other_text(folder, output)[1] > 20 - 10 * np.log10(1.5)


@pytest.mark.slow
def test_a_bound_that_only_floats_meet_is_reported(tiny_llama, text):
    folder = tiny_llama(tiny_tokenizer(), max_position_embeddings=48)
    with pytest.warns(UserWarning, match="only by leaving .*q_proj.* as floats"):
        result = compress_llama(folder, scheme=mj.Auto(min_snr_db=90), calibration=text, tokens=192)
    assert result.snr_db > 90 and not choosing.packed_by_name(result.params)


@pytest.mark.parametrize("option", ["--bits=4", "--block-size=32", "--levels=nf4", "--sparsity=0.5"])
def test_a_bound_goes_with_no_other_choice(tmp_path, capsys, option):
    assert main(["compress", "model", "-o", str(tmp_path / "out"), "--max-kl=0.1", option]) != 0
    assert "choose the bits" in capsys.readouterr().err


@pytest.mark.parametrize("auto", [mj.Auto(), mj.Auto(max_kl=0.1, minimize="time")])
def test_what_cannot_be_measured_by_layer_is_refused(tiny_llama, auto):
    with pytest.raises(ValueError, match="only max_kl and min_snr_db"):
        compress_llama(tiny_llama(), scheme=auto)
