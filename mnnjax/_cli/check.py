"""A small case of every kernel family, checked against the reference."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from mnnjax._cli import check_samples
from mnnjax._cli.check_samples import Sample
from mnnjax._progress import track


def _families() -> dict[str, Callable[[], None]]:
    """Returns a function for each family by name, which raises if its kernel is wrong or cannot run."""
    rng = np.random.default_rng(0)

    def random(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def check(sample: Sample) -> None:
        op: Callable[..., Any]
        if sample.input_shape:
            op = mj.linear if len(sample.input_shape) == 2 else mj.conv
            x: Any = jnp.asarray(random(*sample.input_shape), sample.dtype)
        else:  # The ids are the first, the last from either end, and one outside the table.
            count = sample.resource.spec.out_channels
            op, x = mj.shared_gather, np.array([0, count - 1, -1, count])
        mj.testing.assert_backends_close(op, x, sample.resource, **sample.options)

    def check_attention(rows: int) -> None:
        query, key, value = random(1, rows // 3, 3, 8), random(1, 20, 1, 8), random(1, 20, 1, 8)
        mj.testing.assert_backends_close(mj.attention, query, key, value, mask=np.arange(20) < 15)

    samples = check_samples.samples(random)
    checks = {sample.name: functools.partial(check, sample) for sample in samples}
    return checks | {f"attention, {rows} rows": functools.partial(check_attention, rows) for rows in (3, 18)}


def check_families() -> dict[str, str | None]:
    """Returns the fault of each family on the current device, or None where there is none."""
    faults: dict[str, str | None] = {}
    for name, check in track(list(_families().items()), "Checking"):
        try:
            check()
            faults[name] = None
        except (AssertionError, RuntimeError) as error:
            faults[name] = str(error)
    return faults
