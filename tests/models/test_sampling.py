from pathlib import Path

import jax
import numpy as np
import pytest

from mnnjax._formats.json_settings import Settings
from mnnjax.models.decoder.sampling import Sampler

LOGITS, SEEN = np.log(np.float32([0.05, 0.3, 0.15, 0.5])), np.array([False, False, False, True])


@pytest.mark.parametrize(
    ("sampler", "want"),
    [
        (Sampler(1), [0.05, 0.3, 0.15, 0.5]),
        (Sampler(1, top_p=0.4), [0, 0, 0, 1]),
        (Sampler(1, top_p=0.7), [0, 0.375, 0, 0.625]),
        (Sampler(0.5, top_p=0.6), [0, 0, 0, 1]),
        (Sampler(1, top_k=2), [0, 0.375, 0, 0.625]),
        (Sampler(1, top_k=2, top_p=0.6), [0, 0, 0, 1]),  # top_p is a share of what top_k leaves
        (Sampler(1, min_p=0.2), np.array([0, 0.3, 0.15, 0.5]) / 0.95),
        (Sampler(1, repetition_penalty=2), np.array([0.05, 0.3, 0.15, 0.25]) / 0.75),
        (Sampler(0, repetition_penalty=2), [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_their_shares_on_the_host_and_in_jax(sampler, want):
    noise = sampler.noise(np.random.default_rng(0), 2000, 4)
    tokens = [sampler.on_host(LOGITS, SEEN, row) for row in ([None] if noise is None else noise)]
    shares = np.bincount(tokens, minlength=4) / len(tokens)
    np.testing.assert_allclose(shares, want, atol=0.04)
    np.testing.assert_array_equal(shares > 0, np.array(want) > 0)
    in_jax = jax.jit(jax.vmap(sampler.in_jax, (0, None, 0)))
    np.testing.assert_array_equal(in_jax(np.tile(LOGITS, (len(tokens), 1)), SEEN, noise), tokens)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_no_token(value):
    logits = np.float32([0, value, 1, 2])
    assert Sampler().on_host(logits, SEEN, None) == jax.jit(Sampler().in_jax)(logits, SEEN, None) == -1


@pytest.mark.parametrize(
    ("file", "options", "want"),
    [
        ({}, {"top_p": None}, Sampler(0)),
        ({}, {"top_p": 0.9}, Sampler(1, 0.9)),
        ({"temperature": 0.6, "repetition_penalty": 1.1}, {}, Sampler(0, repetition_penalty=1.1)),
        ({"do_sample": True}, {}, Sampler(1, top_k=50)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"top_k": 5}, Sampler(0.6, top_k=5)),
        ({"do_sample": True, "temperature": 0.6}, {"temperature": 0}, Sampler(0, top_k=50)),
    ],
)
def test_options_come_before_the_models_own_settings(file, options, want):
    assert Sampler.of("test", Settings(Path("file"), file), options) == want
