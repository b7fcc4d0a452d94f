"""What compression costs SmolLM2-135M and three image classifiers in accuracy, beside the targets.

    python -m benchmarks.accuracy --text wiki.test.txt --photos FOLDER [PART ...]

The text is WikiText-2's raw test split, with rows joined by blank lines. The folder has ImageNet's 1,000
classes in the order of their names, each as one photo or a folder of them. Each part runs in a process
of its own, and replaces its own entry in the results file.
"""

import argparse
import concurrent.futures
import functools
import json
import math
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from benchmarks.photos import CLASSIFIERS, Classifier, labelled_photos
from mnnjax import models
from mnnjax.models.decoder.calibration_text import sampled_windows
from mnnjax.models.decoder.loading import open_checkpoint
from opencl_ffi.tuning import best_times

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
WINDOW = 512  # tokens
TEXT_END = 400_000  # characters
SCORED, CALIBRATION = 48, 128  # windows

Result = dict[str, Any]


def target(name: str, measured: float, limit: float, *, at_least: bool = False) -> Result:
    met = measured >= limit if at_least else measured <= limit
    return {
        "name": name,
        "measured": measured,
        "at_least" if at_least else "at_most": limit,
        "met": bool(met),
    }


def read_windows(path: Path) -> np.ndarray:
    """Returns the start of a text as `[windows, 1, WINDOW]` tokens."""
    from tokenizers import Tokenizer

    text = path.read_text(encoding="utf-8")[:TEXT_END]
    ids = np.array(Tokenizer.from_pretrained(LANGUAGE_MODEL).encode(text).ids, np.int32)
    if len(ids) < (needed := (SCORED + CALIBRATION) * WINDOW):
        raise SystemExit(f"{path} starts with {len(ids)} tokens, but {needed} are needed.")
    return ids[: len(ids) // WINDOW * WINDOW].reshape(-1, 1, WINDOW)


def spent(start: float) -> Result:
    """Returns what this process has used so far."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }


@jax.jit
def losses(exact: jax.Array, lossy: jax.Array, window: jax.Array) -> jax.Array:
    """Returns each model's mean loss on one window, and their KL divergence."""
    log_p, log_q = jax.nn.log_softmax(exact[0]), jax.nn.log_softmax(lossy[0])
    own = [-each[np.arange(WINDOW - 1), window[0, 1:]].mean() for each in (log_p, log_q)]
    return jnp.stack([*own, (jnp.exp(log_p) * (log_p - log_q)).sum(axis=-1).mean()])


def decoder(bits: int, data: str | None, limits: dict[str, float], options: argparse.Namespace) -> Result:
    """Scores SmolLM2, calibrated on `data`. The time and memory are those of loading and compressing."""
    start, windows, seen = time.perf_counter(), read_windows(options.text), None
    if data == "text":
        seen = list(windows[-CALIBRATION:])
    elif data == "own text":  # as `mnnjax compress` samples it, after the token that starts a text
        checkpoint, rng = open_checkpoint("accuracy", LANGUAGE_MODEL), np.random.default_rng(0)
        seen = list(sampled_windows(checkpoint, 0, (CALIBRATION, WINDOW), rng)[:, None])
    model, params = models.load_llama(LANGUAGE_MODEL)
    example = jax.ShapeDtypeStruct((1, 1), np.int32)
    small = mj.compress(model.apply, params, example, scheme=mj.Quant(bits), calibration=seen)
    row = spent(start) | {"bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(small))}
    exact, lossy = jax.jit(model.apply), jax.jit(mj.accelerate(model.apply, backend=options.backend))
    found = [np.asarray(losses(exact(params, x), lossy(small, x), x)) for x in windows[:SCORED]]
    before, after, kl = np.mean(found, axis=0, dtype=np.float64).tolist()
    row |= {"perplexity": math.exp(after), "rise": math.expm1(after - before), "kl": kl}
    return {
        "float": math.exp(before),
        "cores": os.cpu_count(),
        "rows": {"in sequence" if data else "without data": row},
        "targets": [target(name, row[name], limit) for name, limit in limits.items()],
    }


def classifier(name: str, options: argparse.Namespace) -> Classifier:
    return Classifier(*CLASSIFIERS[name](), *labelled_photos(options.photos), options.backend)


def compressed(model: Classifier, **arguments: Any) -> tuple[Any, Result]:
    """Compresses for one photo at a time. Returns the result, and its scores and cost."""
    example, start = jax.ShapeDtypeStruct(model.pixels[:1].shape, np.uint8), time.perf_counter()
    cpu_start = time.process_time()
    small = mj.compress(model.apply, model.params, example, **arguments)
    cost = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    return small, cost | model.score(small)


def top1(name: str, options: argparse.Namespace) -> Result:
    """Scores the shortest calls that name their bits."""
    model = classifier(name, options)
    rows = {"float": model.score(model.params)}
    for label, arguments in {
        "default": {},
        "4 bits without data": {"scheme": mj.Quant(4)},
        "int8": {"scheme": mj.Int8(), "calibration": model.first_photos(64)},
    }.items():
        _, rows[label] = compressed(model, **arguments)
    exact, default, four_bits, int8 = rows.values()
    return {
        "rows": rows,
        "targets": [
            target("the default's agreement", default["agreement"], 0.97, at_least=True),
            target("agreement at 4 bits", four_bits["agreement"], 0.88, at_least=True),
            target("KL at 4 bits", four_bits["kl"], 0.15),
            target("loss of top-1 in int8", exact["top1"] - int8["top1"], 0.005),
            target("KL in int8", int8["kl"], 0.015),
        ],
    }


def calibrated(name: str, options: argparse.Namespace) -> Result:
    """Scores 4 bits, calibrated on 32 photos."""
    model = classifier(name, options)
    _, row = compressed(model, scheme=mj.Quant(4), calibration=model.first_photos(32))
    return {
        "rows": {"float": model.score(model.params), "calibrated": row},
        "targets": [target("seconds", row["seconds"], 90)],
    }


def auto(name: str, options: argparse.Namespace) -> Result:
    """Scores `Auto()`, with no bound named."""
    model = classifier(name, options)
    _, row = compressed(model, scheme=mj.Auto(), calibration=model.calibration)
    exact = model.score(model.params)
    targets = [
        target("loss of top-1", exact["top1"] - row["top1"], 0.0099),
        target("share of the bytes", row["bytes"] / exact["bytes"], 1 / 6),
    ]
    if name == "resnet50":
        targets.append(target("CPU seconds", row["cpu_seconds"], 600))
    return {"rows": {"float": exact, "auto": row}, "targets": targets}


def named_bound(name: str, options: argparse.Namespace) -> Result:
    """How much of a bound ResNet-18 uses on the scored photos. A bound in decibels counts as a power."""
    model = classifier("resnet18", options)
    exact = model.score(model.params)
    scheme, share_of = {
        "kl": (mj.Auto(max_kl=0.1), lambda row: row["kl"] / 0.1),
        "snr": (mj.Auto(min_snr_db=30), lambda row: row["squared_error"] * 1000),
        "metric": (
            mj.Auto(metric=model.judged_top1, max_drop=0.02),
            lambda row: (exact["top1"] - row["top1"]) / 0.02,
        ),
    }[name]
    _, row = compressed(model, scheme=scheme, calibration=model.calibration)
    return {"rows": {"float": exact, "auto": row}, "targets": [target("share used", share_of(row), 1.5)]}


def least_time(options: argparse.Namespace) -> Result:
    """ResNet-18 by `Auto(minimize="time")`, timed on one photo in turns with the lossless `Dense()`."""
    model = classifier("resnet18", options)
    small, row = compressed(
        model, scheme=mj.Auto(max_kl=0.02, minimize="time"), calibration=model.calibration
    )
    photo, rows = jnp.asarray(model.pixels[:1]), {"float": model.score(model.params), "auto": row}
    forms = {"float": mj.compress(model.apply, model.params, photo, scheme=mj.Dense()), "auto": small}
    run = jax.jit(mj.accelerate(model.apply, backend=options.backend))
    times = best_times({name: functools.partial(run, form, photo) for name, form in forms.items()})
    return {
        "rows": {name: rows[name] | {"ms": 1e3 * times[name]} for name in rows},
        "targets": [
            target("share used", row["kl"] / 0.02, 1.5),
            target("speed over Dense()", times["float"] / times["auto"], 1, at_least=True),
        ],
    }


Part = Callable[[argparse.Namespace], Result]
TEXT_PARTS: dict[str, Part] = {
    "eight_bits": functools.partial(decoder, 8, None, {"rise": 0.003}),
    "without_data": functools.partial(decoder, 4, None, {"rise": 0.08, "seconds": 60}),
    "own_text": functools.partial(decoder, 4, "own text", {"rise": 0.07}),
    "four_bits": functools.partial(
        decoder, 4, "text", {"rise": 0.035, "kl": 0.034, "seconds": 300, "peak_bytes": 6e9}
    ),
}
PHOTO_PARTS: dict[str, Part] = {
    **{f"top1_{name}": functools.partial(top1, name) for name in ("resnet18", "resnet50")},
    "calibrated_resnet50": functools.partial(calibrated, "resnet50"),
    **{f"auto_{name}": functools.partial(auto, name) for name in CLASSIFIERS},
    **{f"bound_{name}": functools.partial(named_bound, name) for name in ("kl", "snr", "metric")},
    "least_time": least_time,
}
PARTS = TEXT_PARTS | PHOTO_PARTS


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default, all whose data is given"
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 text file, for the language model's parts")
    parser.add_argument(
        "--photos", type=Path, help="a folder of labelled photos, for the parts that report top-1"
    )
    parser.add_argument("--backend", default="auto", choices=["auto", "reference", "opencl"])
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "accuracy.json")
    options = parser.parse_args()
    parts = options.parts or [*(TEXT_PARTS if options.text else ()), *(PHOTO_PARTS if options.photos else ())]
    if not parts:
        parser.error("pass --text, --photos or both.")
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}.")
    if set(parts) & set(TEXT_PARTS) and not (options.text and options.text.is_file()):
        parser.error("--text must name a text file.")
    if set(parts) & set(PHOTO_PARTS) and not (options.photos and options.photos.is_dir()):
        parser.error("--photos must name a folder.")

    all_met = True
    for name in parts:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(PARTS[name], options).result()
        results = json.loads(options.output.read_text()) if options.output.exists() else {}
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps(results | {name: result}, indent=1) + "\n")
        for label, row in result.get("rows", {}).items():
            print(f"{name}: {label}:", ", ".join(f"{key} {value:.5g}" for key, value in row.items()))
        for goal in result["targets"]:
            bound = f"at least {goal['at_least']:g}" if "at_least" in goal else f"at most {goal['at_most']:g}"
            verdict = "met" if goal["met"] else "MISSED"
            print(f"{name}: {goal['name']} is {goal['measured']:.4g}, for {bound}: {verdict}", flush=True)
            all_met &= goal["met"]
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
