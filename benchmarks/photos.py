"""Pretrained ImageNet classifiers, and their scores on a folder of labelled photos."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import mnnjax as mj
from mnnjax import models

SIDE, CLASSES, BATCH = 224, 1000, 16
SCORED, CALIBRATION, JUDGED = 500, 128, 128  # photos, of which no two parts share one

Apply = Callable[[Any, Any], jax.Array]


def labelled_photos(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns the centres of randomly chosen photos as uint8 RGB, and their labels."""
    from PIL import Image, ImageOps

    def is_photo(path: Path) -> bool:
        return path.suffix.lower() in (".jpeg", ".jpg", ".png") and not path.name.startswith(".")

    entries = ([entry] if entry.is_file() else sorted(entry.iterdir()) for entry in sorted(folder.iterdir()))
    classes = [found for paths in entries if (found := list(filter(is_photo, paths)))]
    if len(classes) != CLASSES:
        raise SystemExit(
            f"{folder} has {len(classes)} photos or folders of photos, but needs one per class: {CLASSES:,}."
        )
    pairs = [(path, label) for label, paths in enumerate(classes) for path in paths]
    order = np.random.default_rng(0).permutation(len(pairs))[: SCORED + CALIBRATION + JUDGED]
    centres = [
        ImageOps.fit(Image.open(pairs[at][0]).convert("RGB"), (SIDE, SIDE), bleed=0.025) for at in order
    ]
    return np.stack(centres), np.array([pairs[at][1] for at in order])


def resnet(name: str) -> tuple[Apply, Any]:
    model, params = models.load_resnet(name)
    return lambda params, pixels: model.apply(params, model.normalize(pixels)), params


def vit(name: str) -> tuple[Apply, Any]:
    """Brings the model in from PyTorch through ONNX, as a user would."""
    import torch
    import transformers

    net = transformers.ViTForImageClassification.from_pretrained(name).eval()
    with tempfile.TemporaryDirectory() as folder:
        path, example = Path(folder, "vit.onnx"), (torch.zeros(2, 3, SIDE, SIDE),)
        names = {"input_names": ["x"], "output_names": ["logits"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(net, example, path, **names, dynamo=False)
        model, params = mj.import_model(path)

    def apply(params: Any, pixels: Any) -> jax.Array:
        return model.apply(params, pixels.transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1)["logits"]

    return apply, params


CLASSIFIERS = {
    "resnet18": functools.partial(resnet, "timm/resnet18.a1_in1k"),
    "resnet50": functools.partial(resnet, "timm/resnet50.a1_in1k"),
    "vit": functools.partial(vit, "google/vit-base-patch16-224"),
}


def logits_of(apply: Apply, params: Any, pixels: np.ndarray) -> np.ndarray:
    run, params = jax.jit(apply), jax.device_put(params)
    return np.concatenate([run(params, batch) for batch in np.split(pixels, len(pixels) // 4)])


@dataclasses.dataclass
class Classifier:
    """A float model, and the photos that calibrate, judge and score its compressed forms."""

    apply: Apply
    params: Any
    pixels: np.ndarray
    labels: np.ndarray
    backend: str

    @property
    def calibration(self) -> list[np.ndarray]:
        return np.split(self.pixels[SCORED:-JUDGED], CALIBRATION // BATCH)

    def first_photos(self, count: int) -> list[np.ndarray]:
        """Returns so many of the calibration's photos, in batches of 8."""
        return np.split(self.pixels[SCORED : SCORED + count], count // 8)

    @functools.cached_property
    def float_logits(self) -> np.ndarray:
        """`Dense()` loses nothing, and takes a fraction of XLA's time."""
        dense = mj.compress(self.apply, self.params, self.pixels[:1], scheme=mj.Dense())
        return logits_of(mj.accelerate(self.apply, backend=self.backend), dense, self.pixels[:SCORED])

    def judged_top1(self, apply: Apply, params: Any) -> float:
        """A user's own metric, on photos that are neither calibrated on nor scored."""
        return np.mean(logits_of(apply, params, self.pixels[-JUDGED:]).argmax(1) == self.labels[-JUDGED:])

    def score(self, params: Any) -> dict[str, float]:
        want = got = self.float_logits
        if params is not self.params:
            got = logits_of(mj.accelerate(self.apply, backend=self.backend), params, self.pixels[:SCORED])
        log_p, log_q = np.asarray(jax.nn.log_softmax(np.stack([want, got])))
        return {
            "bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(params)),
            "top1": np.mean(got.argmax(axis=1) == self.labels[:SCORED]),
            "agreement": np.mean(got.argmax(axis=1) == want.argmax(axis=1)),
            "kl": float((np.exp(log_p) * (log_p - log_q)).sum(axis=1).mean()),
            "squared_error": float(np.square(got - want).sum() / np.square(want).sum()),
        }
