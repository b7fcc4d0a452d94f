"""Lets a script end while JAX still runs its calls.

The handler's launches of finished kernels are safe at any moment: see `close_teams` in handler.c. But a
callback needs the interpreter, and a first launch may need the driver's compiler. So a process that has
either waits for JAX before it takes those apart.
"""

import atexit
import contextlib
import functools
import os

import jax
import numpy as np


def _wait_for_jax(owner: int) -> None:
    if os.getpid() != owner:  # A forked child has none of JAX's threads.
        return
    # A call whose result was dropped has no array to wait for, but JAX runs a later call after it.
    # That one must not be so small that JAX runs it at once, in this thread.
    matrix = np.zeros((32, 32), np.float32)
    for array in [*jax.live_arrays(), jax.lax.dot(matrix, matrix)]:
        with contextlib.suppress(RuntimeError, ValueError):  # It has failed, or was donated.
            array.block_until_ready()


@functools.cache
def wait_for_jax_at_exit() -> None:
    atexit.register(_wait_for_jax, os.getpid())
