"""SmolLM2-135M and ResNet-50 end to end on the CPU, beside float32 XLA and llama.cpp.

    python -m benchmarks.models [--llama-python PYTHON] [PART ...]

llama.cpp must be built for this CPU, in any environment, whose interpreter is then PYTHON:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python

Contenders take turns, and each figure is the median over the rounds. Every result is checked against
float32 JAX on the weights that the contender holds. A part replaces its own entry in the results file,
and the tables of docs/models.md follow it.
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import rich.progress

import mnnjax as mj
import opencl_ffi
from benchmarks.models_gguf import write_gguf
from mnnjax import models

RESULTS = Path(__file__).parent / "results" / "models.json"
PROMPT, DECODED = 128, 64  # tokens
IMAGES_A_ROUND = 5
REST = 0.05  # seconds between turns, in which the last contender's threads stop spinning

# Bounds on the root-mean-square error of the logits, relative to their own. Rounding activations to
# int8 costs about one percent; a wrong weight or position costs far more.
EXACT, ROUNDED = 1e-4, 0.03

# XLA's convolutions and large products can be faster without YNNPACK, so the peer runs both ways.
XLA_FLAGS = {"default": {}, "no YNNPACK": {"xla_cpu_experimental_ynn_fusion_type": ""}}

Result = dict[str, Any]
Turn = Callable[[], tuple[list[float], Any]]  # gives the seconds of each phase, and the logits


def race(contenders: dict[str, tuple[Turn, Any, float]], rounds: int) -> dict[str, tuple[np.ndarray, float]]:
    """Takes each contender's turn, right logits and bound. Returns its median seconds and its error."""
    seconds: dict[str, list[list[float]]] = {name: [] for name in contenders}
    errors = {}
    for name in rich.progress.track(
        [*contenders] * (1 + rounds), "Timing", auto_refresh=False, transient=True
    ):
        turn, want, bound = contenders[name]
        time.sleep(REST)
        phases, logits = turn()
        seconds[name].append(phases)
        errors[name] = float(np.sqrt(np.square(np.asarray(logits) - want).sum() / np.square(want).sum()))
        if not errors[name] <= bound:
            raise RuntimeError(f"{name}: the logits are off by {errors[name]:.2g}, more than {bound}.")
    return {name: (np.median(seconds[name][1:], axis=0), errors[name]) for name in contenders}


def target(name: str, measured: float, limit: float, *, at_least: bool = True) -> Result:
    met = measured >= limit if at_least else measured <= limit
    bound = "at_least" if at_least else "at_most"
    return {"name": name, "measured": round(measured, 2), bound: limit, "met": bool(met)}


def nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def generation(
    model: models.Llama, decode: Callable[..., Any], params: Any, tokens: np.ndarray, flags: str
) -> Turn:
    """Reads the prompt, then decodes given tokens, each time waiting for the logits as sampling must."""
    decode = jax.jit(decode, donate_argnums=2, compiler_options=XLA_FLAGS[flags])

    def turn() -> tuple[list[float], Any]:
        cache = jax.block_until_ready(model.new_cache(1, tokens.size))
        start = time.perf_counter()
        logits, cache = decode(params, tokens[:, :PROMPT], cache, 0)
        np.asarray(logits).argmax()
        middle = time.perf_counter()
        for position in range(PROMPT, tokens.size):
            logits, cache = decode(params, tokens[:, position : position + 1], cache, position)
            np.asarray(logits).argmax()
        return [middle - start, time.perf_counter() - middle], logits[0]

    return turn


@contextlib.contextmanager
def llama_cpp(python: str, file: Path, tokens: np.ndarray) -> Iterator[tuple[Turn, Result]]:
    command = [
        python,
        Path(__file__).with_name("models_llama_cpp.py"),
        file,
        str(len(os.sched_getaffinity(0))),
    ]
    log = file.with_suffix(".log")
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True
        ) as peer,
    ):

        def reply() -> Any:
            if not (line := peer.stdout.readline()):
                raise RuntimeError(f"llama.cpp stopped. See --help.\n{log.read_text()[-1000:]}")
            return json.loads(line)

        def turn() -> tuple[list[float], Any]:
            request = [tokens[0, :PROMPT].tolist(), tokens[0, PROMPT:].tolist()]
            print(json.dumps(request), file=peer.stdin, flush=True)
            *phases, logits = reply()
            return phases, logits

        yield turn, reply()


def smollm2(options: argparse.Namespace) -> Result:
    name = "HuggingFaceTB/SmolLM2-135M"
    tokens = np.random.default_rng(0).integers(0, 49152, (1, PROMPT + DECODED), np.int32)
    forms = {"unrolled": models.load_llama(name), "scanned": models.load_llama(name, scan=True)}
    last_logits = jax.jit(lambda params, tokens: forms["unrolled"][0].apply(params, tokens)[0, -1])
    smalls = {form: mj.compress(model.apply, params, tokens) for form, (model, params) in forms.items()}
    exact = np.asarray(last_logits(forms["unrolled"][1], tokens))
    quantized = np.asarray(last_logits(mj.decompress(smalls["unrolled"]), tokens))
    contenders = {}
    for form, flags in (("unrolled", "default"), ("scanned", "default"), ("unrolled", "no YNNPACK")):
        model, params = forms[form]
        turn = generation(model, model.decode, params, tokens, flags)
        contenders[f"float32, {form}, {flags}"] = (turn, exact, EXACT)
    for label, form, flags in (
        ("4 bits", "unrolled", "default"),
        ("4 bits", "scanned", "default"),
        ("4 bits", "scanned", "no YNNPACK"),
        ("4 bits with int8", "scanned", "default"),
    ):
        model, dtype = forms[form][0], jnp.int8 if "int8" in label else None
        turn = generation(
            model, mj.accelerate(model.decode, compute_dtype=dtype), smalls[form], tokens, flags
        )
        contenders[f"{label}, {form}, {flags}"] = (turn, quantized, ROUNDED if dtype else EXACT)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        want = np.asarray(last_logits(write_gguf(file, *forms["unrolled"]), tokens))
        with llama_cpp(options.llama_python, file, tokens) as (turn, build):
            timings = race(contenders | {"llama.cpp Q4_0": (turn, want, ROUNDED)}, options.rounds)
    rates = {
        name: {
            "prompt": round(PROMPT / seconds[0], 1),
            "decode": round(DECODED / seconds[1], 1),
            "error": error,
        }
        for name, (seconds, error) in timings.items()
    }

    def ratio(phase: str, ours: str, peer: str) -> float:
        """Each side at its fastest."""
        best = [
            max(rate[phase] for name, rate in rates.items() if name.split(",")[0] == side)
            for side in (ours, peer)
        ]
        return best[0] / best[1]

    return {
        "tokens_per_second": rates,
        "llama.cpp": build,
        "targets": [
            target("decoding over float32 JAX", ratio("decode", "4 bits", "float32"), 3),
            target("decoding over llama.cpp", ratio("decode", "4 bits", "llama.cpp Q4_0"), 0.8),
            target(
                "decoding with int8 over llama.cpp",
                ratio("decode", "4 bits with int8", "llama.cpp Q4_0"),
                0.8,
            ),
            target("prompt over float32 JAX", ratio("prompt", "4 bits", "float32"), 1),
            target("SmolLM2's weights in MB", max(map(nbytes, smalls.values())) / 1e6, 95, at_least=False),
        ],
    }


def classification(apply: Callable[..., Any], params: Any, image: jax.Array) -> tuple[list[float], Any]:
    start = time.perf_counter()
    for _ in range(IMAGES_A_ROUND):
        logits = apply(params, image).block_until_ready()
    return [(time.perf_counter() - start) / IMAGES_A_ROUND], logits


def resnet50(options: argparse.Namespace) -> Result:
    model, params = models.load_resnet("timm/resnet50.a1_in1k")
    image = model.normalize(np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), np.uint8))
    plain = {flags: jax.jit(model.apply, compiler_options=XLA_FLAGS[flags]) for flags in XLA_FLAGS}
    runs = {f"XLA, {flags}": (apply, params) for flags, apply in plain.items()}
    for name, scheme in (("dense", mj.Dense()), ("90% sparse", mj.Sparse(0.9))):
        runs[name] = (
            jax.jit(mj.accelerate(model.apply)),
            mj.compress(model.apply, params, image, scheme=scheme),
        )
    contenders = {
        name: (
            functools.partial(classification, apply, tree, image),
            np.asarray(plain["default"](mj.decompress(tree), image)),
            EXACT,
        )
        for name, (apply, tree) in runs.items()
    }
    timings = race(contenders, 2 * options.rounds)
    times = {name: float(seconds[0]) for name, (seconds, _) in timings.items()}
    xla = min(times[f"XLA, {flags}"] for flags in XLA_FLAGS)
    return {
        "runs": {
            name: {"ms": round(1e3 * times[name], 2), "bytes": nbytes(runs[name][1]), "error": error}
            for name, (_, error) in timings.items()
        },
        "targets": [
            target("ResNet-50 dense over XLA", xla / times["dense"], 1.2),
            target("ResNet-50 90% sparse over XLA", xla / times["90% sparse"], 2.5),
        ],
    }


def markdown(results: Result) -> str:
    def table(*rows: tuple[Any, ...]) -> str:
        header, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
        return "\n".join([header, "|---" * len(rows[0]) + "|", *body])

    def limit(target: Result) -> str:
        bound = f"at least {target['at_least']}" if "at_least" in target else f"at most {target['at_most']}"
        return bound if target["met"] else f"{bound}: not met"

    language, vision = results["smollm2"], results["resnet50"]
    rates, runs = language["tokens_per_second"].items(), vision["runs"].items()
    sections = [
        f"On {language['cores']} cores of {language['device']}, with jax {language['jax']} and "
        f"llama-cpp-python {language['llama.cpp']['llama-cpp-python']}.",
        table(
            ("SmolLM2-135M", "prompt, tokens/s", "decoding, tokens/s", "error"),
            *((name, f"{run['prompt']:.0f}", run["decode"], f"{run['error']:.0e}") for name, run in rates),
        ),
        table(
            ("ResNet-50", "ms", "weights, MB"),
            *((name, f"{run['ms']:.1f}", f"{run['bytes'] / 1e6:.1f}") for name, run in runs),
        ),
        table(
            ("Figure", "measured", "target"),
            *(
                (each["name"], each["measured"], limit(each))
                for each in language["targets"] + vision["targets"]
            ),
        ),
    ]
    return "\n\n".join(sections)


def update_docs(results: Result) -> None:
    page, start, end = (
        RESULTS.parents[2] / "docs" / "models.md",
        "<!-- results -->",
        "<!-- end of results -->",
    )
    text = page.read_text(encoding="utf-8")
    before, after = text.partition(start)[0], text.partition(end)[2]
    page.write_text(f"{before}{start}\n{markdown(results)}\n{end}{after}", encoding="utf-8")


def main() -> None:
    parts = {"smollm2": smollm2, "resnet50": resnet50}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--llama-python", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=RESULTS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part is called {unknown.pop()!r}")
    results = json.loads(options.output.read_text()) if options.output.exists() else {}
    machine = {"device": str(opencl_ffi.current_device()), "cores": len(os.sched_getaffinity(0))}
    for name in options.parts or parts:
        results[name] = parts[name](options) | machine | {"jax": jax.__version__}
        print(json.dumps({name: results[name]}, indent=2))
        options.output.write_text(json.dumps(results, indent=2) + "\n")
    if options.output == RESULTS and set(results) == set(parts):
        update_docs(results)


if __name__ == "__main__":
    main()
