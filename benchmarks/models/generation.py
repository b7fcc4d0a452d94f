"""SmolLM2-135M reads a prompt and then decodes, beside float32 XLA and llama.cpp."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from benchmarks.models import cache, llama_cpp_peer
from benchmarks.models.jax_engines import EXACT, NO_YNNPACK, ROUNDED, nbytes, profile
from benchmarks.turns import Engine, Ready
from mnnjax.models import load_llama

MODEL = "HuggingFaceTB/SmolLM2-135M"
SHORT, LONG = 128, 2000  # tokens of prompt
DECODED = {SHORT: 64, LONG: 48}  # they fill a cache of 192 or 2,048
# The tied table gets 8 bits, which makes it Q8_0.
Q4_0 = mj.Quant(4, block_size=32, symmetric=True, coefficient=False, method="minmax")


def random_tokens(count):
    return np.random.default_rng(0).integers(0, 49152, (1, count), np.int32)


def load(*, scan, quantized):
    model, params = load_llama(MODEL, scan=scan)
    if quantized:
        params = mj.compress(model.apply, params, random_tokens(SHORT), scheme=mj.Quant(4, method="minmax"))
    return model, params


def _jax_engine(length, engine, with_profile):
    tokens, quantized = random_tokens(length + DECODED[length]), not engine.startswith("xla")
    model, params = load(scan="scanned" in engine, quantized=quantized)
    step = model.decode
    if quantized:
        step = mj.accelerate(step, compute_dtype=jnp.int8 if "int8" in engine else None)
    step = jax.jit(step, donate_argnums=2, compiler_options=NO_YNNPACK if "no-ynnpack" in engine else None)
    memory = model.new_cache(1, tokens.size)

    def feed(start, end):
        """Waits for the logits, as sampling must. A turn writes over the last turn's entries of the cache."""
        nonlocal memory
        logits, memory = step(params, tokens[:, start:end], memory, start)
        np.asarray(logits).argmax()
        return logits

    phases = {
        "prompt": lambda: feed(0, length),
        "decode": lambda: [feed(position, position + 1) for position in range(length, tokens.size)][-1],
    }
    phases["prompt"]()
    ready = Ready(
        phases, np.asarray(phases["decode"]()), {"version": jax.__version__, "bytes": nbytes(params)}
    )
    if with_profile:
        ready.facts["profile"] = {
            phase: profile(step.lower(params, tokens[:, :size], memory, 0).compile(), phases[phase], 1)
            for phase, size in (("prompt", length), ("decode", 1))
        }
    return ready


def names(length):
    """Names the engines. What follows a colon is a setting, and only an engine's fastest setting counts."""
    ours = ["4bit-scanned", "4bit-unrolled", "4bit-int8-scanned"]
    xla = ["xla:unrolled", "xla:scanned", "xla:unrolled-no-ynnpack", "4bit-scanned-no-ynnpack"]
    return [*ours, "llama.cpp", "llama.cpp:no-flash-attention", *(xla if length == SHORT else [])]


def engines(length, chosen, with_profile):
    tokens = random_tokens(length + DECODED[length])

    def last_logits(model, params):
        return jax.jit(lambda params: model.apply(params, tokens)[0, -1])(params)

    @functools.cache
    def expected(quantized):
        model, params = load(scan=True, quantized=quantized)
        name = f"smollm2-{cache.digest(tokens, *jax.tree.leaves(params))}"
        return cache.array(name, lambda: last_logits(model, mj.decompress(params)))

    @functools.cache
    def as_gguf():
        """The file, and the logits that its weights give."""
        model, params = load(scan=True, quantized=False)
        small = mj.compress(model.apply, params, tokens, scheme=Q4_0)
        stem = f"smollm2-{cache.digest(*jax.tree.leaves(small))}"
        path = cache.file(f"{stem}.gguf", lambda path: mj.export_model(path, model, small))
        name = f"{stem}-{cache.digest(tokens)}"
        return path, cache.array(name, lambda: last_logits(model, mj.decompress(small)))

    def engine(name):
        if not name.startswith("llama.cpp"):
            prepare = functools.partial(_jax_engine, length, name, with_profile)
            return Engine(prepare, expected(not name.startswith("xla")), ROUNDED if "int8" in name else EXACT)
        path, want = as_gguf()
        prompt, continuation = tokens[0, :length].tolist(), tokens[0, length:].tolist()
        arguments = path, prompt, continuation, tokens.size, name == "llama.cpp"
        return Engine(functools.partial(llama_cpp_peer.prepare, *arguments), want, ROUNDED)

    return {name: engine(name) for name in chosen}
