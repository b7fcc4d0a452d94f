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
from mnnjax import explore, models
from mnnjax.models.decoder.calibration_text import sampled_windows
from mnnjax.models.decoder.loading import open_checkpoint
from opencl_ffi.tuning import best_times

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
IMAGE_MODEL = "timm/resnet18.a1_in1k"
WINDOW = 512
CALIBRATION_END = 200_000  # in characters
LONG_END = 400_000  # likewise, for the parts that calibrate in sequence
LONG_SCORED, LONG_CALIBRATION = 48, 128  # windows
RANDOM_CHOICES = 5

# Every photograph that ships inside scikit-image, by name. Calibration takes every other one.
PHOTOS = (
    *("astronaut", "brick", "camera", "chelsea", "clock", "coffee", "coins", "grass", "gravel"),
    *("hubble_deep_field", "immunohistochemistry", "moon", "page", "retina", "rocket", "stereo_motorcycle"),
    "text",
)

Result = dict[str, Any]


def target(name: str, measured: float, limit: float, *, at_least: bool = False) -> Result:
    met = measured >= limit if at_least else measured <= limit
    return {
        "name": name,
        "measured": measured,
        "at_least" if at_least else "at_most": limit,
        "met": bool(met),
    }


def read_tokens(path: Path, characters: int, windows: int) -> np.ndarray:
    from tokenizers import Tokenizer

    text = path.read_text(encoding="utf-8")[:characters]
    ids = np.array(Tokenizer.from_pretrained(LANGUAGE_MODEL).encode(text).ids, np.int32)
    if len(ids) < windows * WINDOW:
        raise SystemExit(f"{path} starts with {len(ids)} tokens, but {windows * WINDOW} are needed.")
    return ids


def nbytes(small: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(small))


def spent(start: float) -> Result:
    """By this process so far."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }


class LanguageModel:
    """SmolLM2, and windows of text. No other window overlaps a scored one."""

    def __init__(self, options: argparse.Namespace) -> None:
        ids = read_tokens(options.text, CALIBRATION_END, 32)
        self.scored = ids[: 8 * WINDOW].reshape(8, WINDOW)
        self.for_sensitivity = list(ids[-24 * WINDOW : -16 * WINDOW].reshape(8, 1, WINDOW))
        self.for_calibration = list(ids[-16 * WINDOW :].reshape(16, 1, WINDOW))
        unscored = ids[8 * WINDOW : len(ids) // WINDOW * WINDOW].reshape(-1, 1, WINDOW)
        self.spread_out = list(unscored[np.linspace(1, len(unscored) - 1, 16).astype(int)])
        model, self.params = models.load_llama(LANGUAGE_MODEL)
        self.apply, self.accelerated = model.apply, mj.accelerate(model.apply, backend=options.backend)

    @functools.cached_property
    def moments(self) -> dict[str, np.ndarray]:
        return mj.calibrate(self.apply, self.params, self.for_calibration)

    @functools.cached_property
    def float_perplexity(self) -> explore.Perplexity:
        return explore.perplexity(self.apply, self.params, self.scored)

    def compress(self, scheme: Any) -> Any:
        return mj.compress(self.apply, self.params, self.scored[:1], scheme=scheme, moments=self.moments)

    def score(self, small: Any) -> Result:
        perplexity = explore.perplexity(self.accelerated, small, self.scored)
        return {
            "perplexity": perplexity.value,
            "standard_error": perplexity.standard_error,
            "rise": perplexity.value / self.float_perplexity.value - 1,
            "bytes": nbytes(small),
        }


def cost(options: argparse.Namespace) -> Result:
    """Loading, calibrating and packing at 4 bits, and nothing else."""
    start = time.perf_counter()
    LanguageModel(options).compress(mj.Quant(4))
    used = spent(start)
    return {
        "cpu_seconds": used["cpu_seconds"],
        "cores": os.cpu_count(),
        "targets": [target("seconds", used["seconds"], 300), target("peak bytes", used["peak_bytes"], 4e9)],
    }


def methods(options: argparse.Namespace) -> Result:
    """Every quantizer at 4 bits, and the best at 8."""
    model = LanguageModel(options)
    schemes = {
        f"{method}, 4 bits": mj.Quant(4, method=method) for method in ("minmax", "hqq", "search", "gptq")
    }
    rows = {name: model.score(model.compress(scheme)) for name, scheme in schemes.items()}
    rows["gptq, 8 bits"] = model.score(model.compress(mj.Quant(8)))
    model.moments = mj.calibrate(model.apply, model.params, model.spread_out)
    rows["gptq, 4 bits, calibration spread out"] = model.score(model.compress(mj.Quant(4)))
    return {
        "float": model.float_perplexity._asdict(),
        "rows": rows,
        "targets": [
            target("rise in perplexity at 4 bits", rows["gptq, 4 bits"]["rise"], 0.07),
            target("rise in perplexity at 8 bits", rows["gptq, 8 bits"]["rise"], 0.003),
        ],
    }


def random_choice(narrow: Any, wide: Any, spare: int, seed: int) -> Any:
    """Widens layers in a random order, each if it still fits."""
    leaves, structure = jax.tree.flatten(narrow, lambda node: isinstance(node, mj.QuantResource))
    wider = structure.flatten_up_to(wide)
    for index in np.random.default_rng(seed).permutation(len(leaves)):
        if (extra := wider[index].nbytes - leaves[index].nbytes) <= spare:
            leaves[index], spare = wider[index], spare - extra
    return structure.unflatten(leaves)


def mixed(options: argparse.Namespace) -> Result:
    """A quarter of the way from the 4-bit to the 8-bit size."""
    model = LanguageModel(options)
    narrow, wide = model.compress(mj.Quant(4)), model.compress(mj.Quant(8))
    rows = {"4 bits": model.score(narrow), "8 bits": model.score(wide)}
    spare = (rows["8 bits"]["bytes"] - rows["4 bits"]["bytes"]) // 4
    budget = rows["4 bits"]["bytes"] + spare
    chosen = explore.allocate_bits(
        model.apply, model.params, model.for_sensitivity, budget, moments=model.moments
    )
    rows["allocated"] = model.score(chosen.small)
    randoms = [model.score(random_choice(narrow, wide, spare, seed)) for seed in range(RANDOM_CHOICES)]
    worst, best, ours = (rows[name]["perplexity"] for name in ("4 bits", "8 bits", "allocated"))
    beaten = sum(ours < row["perplexity"] for row in randoms)
    return {
        "budget": budget,
        "rows": rows | {f"random {seed}": row for seed, row in enumerate(randoms)},
        "targets": [
            target("share of the gap closed", (worst - ours) / (worst - best), 0.5, at_least=True),
            target("random choices beaten", beaten, RANDOM_CHOICES, at_least=True),
        ],
    }


@jax.jit
def losses(exact: jax.Array, lossy: jax.Array, window: jax.Array) -> jax.Array:
    """Of one window's logits: the mean loss of each model, and their KL divergence."""
    log_p, log_q = jax.nn.log_softmax(exact[0]), jax.nn.log_softmax(lossy[0])
    own = [-each[np.arange(WINDOW - 1), window[0, 1:]].mean() for each in (log_p, log_q)]
    return jnp.stack([*own, (jnp.exp(log_p) * (log_p - log_q)).sum(axis=-1).mean()])


def in_sequence(
    scheme: dict[str, Any], limits: dict[str, float], options: argparse.Namespace, *, own_text: bool = False
) -> Result:
    """SmolLM2 with `calibration=`. The time and memory are those of loading and compressing."""
    start = time.perf_counter()
    ids = read_tokens(options.text, LONG_END, LONG_SCORED + LONG_CALIBRATION)
    windows = ids[: len(ids) // WINDOW * WINDOW].reshape(-1, 1, WINDOW)
    seen = windows[-LONG_CALIBRATION:]
    if own_text:  # as `mnnjax compress` samples it, after the token that starts a text
        checkpoint, rng = open_checkpoint("accuracy", LANGUAGE_MODEL), np.random.default_rng(0)
        seen = sampled_windows(checkpoint, 0, (LONG_CALIBRATION, WINDOW), rng)[:, None]
    model, params = models.load_llama(LANGUAGE_MODEL)
    small = mj.compress(model.apply, params, scheme=mj.Quant(**scheme), calibration=list(seen))
    row = spent(start) | {"bytes": nbytes(small)}
    exact, lossy = jax.jit(model.apply), jax.jit(mj.accelerate(model.apply, backend=options.backend))
    found = [np.asarray(losses(exact(params, x), lossy(small, x), x)) for x in windows[:LONG_SCORED]]
    before, after, kl = np.mean(found, axis=0, dtype=np.float64).tolist()
    row |= {"perplexity": math.exp(after), "rise": math.expm1(after - before), "kl": kl}
    return {
        "float": math.exp(before),
        "cores": os.cpu_count(),
        "rows": {"in sequence": row},
        "targets": [target(name, row[name], limit) for name, limit in limits.items()],
    }


def crops(names: tuple[str, ...], count: int, size: int) -> np.ndarray:
    """`count` random squares of each photo, of a third of its shorter side or more, as uint8 RGB."""
    import skimage.data
    from PIL import Image

    rng, found = np.random.default_rng(0), []
    for name in names:
        pixels = getattr(skimage.data, name)()
        photo = Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels).convert("RGB")
        for _ in range(count):
            side = min(photo.size) * rng.uniform(1 / 3, 1)
            left, top = rng.uniform(0, np.subtract(photo.size, side))
            found.append(photo.resize((size, size), box=(left, top, left + side, top + side)))
    return rng.permutation(np.stack(found))


def photos(model: models.ResNet, names: tuple[str, ...]) -> list[jax.Array]:
    """16 crops of each, shuffled into batches of 16."""
    return list(
        model.normalize(crops(names, 16, model.image_size)).reshape(-1, 16, *[model.image_size] * 2, 3)
    )


def resnet(options: argparse.Namespace) -> Result:
    """ResNet-18 on photos that it was not calibrated on."""
    model, params = models.load_resnet(IMAGE_MODEL)
    seen, unseen = photos(model, PHOTOS[::2]), photos(model, PHOTOS[1::2])
    schemes: dict[str, Any] = {name: mj.Quant(4, method=name) for name in ("minmax", "hqq", "search", "gptq")}
    schemes |= {name: mj.Sparse(0.5, method=name) for name in ("magnitude", "weighted", "reconstruct")}
    schemes["reconstruct, global"] = mj.Sparse(0.5, scope="global")
    moments = mj.calibrate(model.apply, params, seen)
    table = explore.sweep(
        model.apply,
        params,
        schemes,
        unseen,
        moments=moments,
        timed_batch=unseen[0][:1],
        backend=options.backend,
    )
    return {
        "rows": table[["bytes", "kl", "top1"]].to_dict("index"),
        "targets": [
            target("KL of gptq over minmax", table.kl["gptq"] / table.kl["minmax"], 0.5),
            target("KL of reconstruct over magnitude", table.kl["reconstruct"] / table.kl["magnitude"], 0.5),
        ],
    }


def half_resnet(options: argparse.Namespace) -> Result:
    """ResNet-18 without half of its weights. A third of the calibration's photos judge the rest's fit."""
    model, params = models.load_resnet(IMAGE_MODEL)
    judging = PHOTOS[2::6]
    fitted = photos(model, tuple(name for name in PHOTOS[::2] if name not in judging))
    held_back, unseen = photos(model, judging), photos(model, PHOTOS[1::2])
    moments = mj.calibrate(model.apply, params, fitted, held_back=held_back[:2])
    chosen = explore.allocate_sparsity(model.apply, params, held_back[:2], 0.5, moments=moments)
    del moments
    last_quarter = jnp.split(jnp.concatenate(held_back), len(fitted) // 3)  # so that no photo is in both
    sequenced = mj.compress(model.apply, params, scheme=chosen, calibration=fitted + last_quarter)
    rows = {}
    for name, small in (("allocated", chosen.small), ("allocated, in sequence", sequenced)):
        report = explore.compare(
            model.apply, params, small, unseen, sensitivity=None, backend=options.backend
        )
        matrices = [leaf.ravel() for leaf in jax.tree.leaves(mj.decompress(small)) if leaf.ndim > 1]
        zeros = float(np.mean(np.concatenate(matrices) == 0))
        rows[name] = {"bytes": report.nbytes, "zeros": zeros, "kl": report.kl, "top1": report.top1}
    row = rows["allocated, in sequence"]
    return {
        "sparsities": chosen.layers.sparsity.to_dict(),
        "rows": rows,
        "targets": [target("zeros", row["zeros"], 0.5, at_least=True), target("kl", row["kl"], 0.45)],
    }


def classifier(name: str, options: argparse.Namespace) -> Classifier:
    return Classifier(*CLASSIFIERS[name](), *labelled_photos(options.photos), options.backend)


def compressed(model: Classifier, **arguments: Any) -> tuple[Any, Result]:
    """Compresses for one photo at a time. Returns the result, and its scores and cost."""
    example, start = jax.ShapeDtypeStruct(model.pixels[:1].shape, np.uint8), time.process_time()
    small = mj.compress(model.apply, model.params, example, **arguments)
    return small, {"cpu_seconds": time.process_time() - start} | model.score(small)


def top1(name: str, options: argparse.Namespace) -> Result:
    """Scores the shortest calls that name their bits."""
    model = classifier(name, options)
    rows = {"float": model.score(model.params)}
    for label, arguments in {
        "default": {},
        "4 bits without data": {"scheme": mj.Quant(4)},
        "int8": {"scheme": mj.Int8(), "calibration": np.split(np.concatenate(model.calibration[:4]), 8)},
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
        targets.append(target("CPU seconds over two cores", row["cpu_seconds"] / 2, 600))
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
    del row["cpu_seconds"]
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


LABELLED_PARTS: dict[str, Callable[[argparse.Namespace], Result]] = {
    **{f"top1_{name}": functools.partial(top1, name) for name in ("resnet18", "resnet50")},
    **{f"auto_{name}": functools.partial(auto, name) for name in CLASSIFIERS},
    **{f"bound_{name}": functools.partial(named_bound, name) for name in ("kl", "snr", "metric")},
    "least_time": least_time,
}
IMAGE_PARTS = {part.__name__: part for part in (resnet, half_resnet)} | LABELLED_PARTS
PARTS: dict[str, Callable[[argparse.Namespace], Result]] = {
    **{part.__name__: part for part in (cost, methods, mixed)},
    "four_bits": functools.partial(
        in_sequence, {"bits": 4}, {"rise": 0.035, "kl": 0.04, "seconds": 900, "peak_bytes": 6e9}
    ),
    "three_bits": functools.partial(in_sequence, {"bits": 3}, {"rise": 0.18, "kl": 0.175, "bytes": 78e6}),
    "own_text": functools.partial(in_sequence, {"bits": 4}, {"rise": 0.07}, own_text=True),
    "q4_0": functools.partial(  # the weights that a GGUF file of that type holds exactly
        in_sequence, {"bits": 4, "block_size": 32, "symmetric": True, "coefficient": False}, {"kl": 0.07}
    ),
    **IMAGE_PARTS,
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file, for the language model's parts")
    parser.add_argument(
        "--photos", type=Path, help="a folder of labelled photos, for the parts that report top-1"
    )
    parser.add_argument("--backend", default="auto", choices=["auto", "reference", "opencl"])
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "accuracy.json")
    options = parser.parse_args()
    parts = options.parts or [name for name in PARTS if options.photos or name not in LABELLED_PARTS]
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}.")
    if set(parts) - set(IMAGE_PARTS) and not (options.text and options.text.is_file()):
        parser.error("--text must name a text file.")
    if set(parts) & set(LABELLED_PARTS) and not (options.photos and options.photos.is_dir()):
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
