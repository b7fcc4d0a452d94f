"""A small case of every kernel family, checked against the reference."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from mnnjax._progress import track


def _families() -> dict[str, Callable[[], None]]:
    """Sizes are odd, so that the edges of tiles are reached."""
    rng = np.random.default_rng(0)

    def random(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def case(op: Any, x: Any, resource: Any, **options: Any) -> Callable[[], None]:
        return functools.partial(mj.testing.assert_backends_close, op, x, resource, **options)

    image, kernel, matrix, bias = random(2, 13, 11, 37), random(3, 3, 37, 45), random(256, 45), random(45)
    dense, rows = mj.pack_dense(kernel, bias, winograd=True), random(39, 256)
    families = {
        "dense direct": case(mj.conv, image, dense, algorithm="direct", stride=2, activation="relu"),
        "dense winograd": case(mj.conv, image, dense, algorithm="winograd"),
        "dense depthwise": case(
            mj.conv, image, mj.pack_dense(random(3, 3, 1, 37), groups=37), algorithm="depthwise"
        ),
        "strassen": case(mj.linear, rows, mj.pack_strassen(matrix, bias, min_depth=2)),
    }
    for block in (1, 2, 4, 8):
        sparse = mj.pack_sparse(mj.prune(kernel, 0.7, block_oc=block), bias, block_oc=block)
        families[f"sparse, blocks of {block}"] = case(mj.conv, image, sparse)
    for bits in (4, 8):
        quant = mj.pack_quant(matrix, bias, bits=bits)
        for algorithm, count in (
            ("gemv", 1),
            ("batched_gemv", 7),
            ("gemm", 39),
            ("dequant_gemm", 39),
            ("strassen", 39),
        ):
            families[f"int{bits} {algorithm}"] = case(mj.linear, rows[:count], quant, algorithm=algorithm)
        families[f"int{bits} direct"] = case(mj.conv, image, mj.pack_quant(kernel, bias, bits=bits))
        families[f"int{bits} gather"] = case(mj.shared_gather, np.array([0, 44, -1, 45]), quant)
        families[f"int{bits}, int8 input"] = case(mj.linear, rows[:7], quant, compute_dtype=jnp.int8)
        for dtype in ("float16", "bfloat16"):
            families[f"int{bits}, {dtype} input"] = case(mj.linear, jnp.asarray(rows[:16], dtype), quant)
    return families


def check_families() -> dict[str, str | None]:
    """The fault of each family on the current device, or None where there is none."""
    faults: dict[str, str | None] = {}
    for name, check in track(list(_families().items()), "Checking"):
        try:
            check()
            faults[name] = None
        except (AssertionError, RuntimeError) as error:
            faults[name] = str(error)
    return faults
