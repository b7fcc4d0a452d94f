"""Tries real kernels on a GPU of a kind that we have never run on, before it may become the default."""

import concurrent.futures

import numpy as np

from mnnjax._compress.solvers.prune import prune
from mnnjax._compress.solvers.quantize import pack_quant
from mnnjax._ops.attention.api import attention
from mnnjax._ops.convolution.api import conv, linear
from mnnjax._ops.dense.resource import pack_dense
from mnnjax._ops.kernel_source import sources_digest
from mnnjax._ops.sparse.resource import pack_sparse
from mnnjax._ops.target import Target, use_target
from mnnjax.testing import assert_backends_close
from opencl_ffi import Device, DeviceError, tuning

_PROBLEM, _PASSED = "the check of an untried GPU", "passed"


def _compare_with_reference(device: Device) -> None:
    """Runs kernels that use local memory, barriers, images, halves and atomics, where drivers go wrong."""
    rng = np.random.default_rng(0)

    def random(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    image, kernel, matrix = random(1, 7, 9, 19), random(3, 3, 19, 21), random(256, 45)
    with use_target(Target(device=device, is_chosen=True)):
        assert_backends_close(conv, image, pack_dense(kernel), activation="gelu")
        assert_backends_close(conv, image, pack_sparse(prune(kernel, 0.7)))
        assert_backends_close(linear, random(1, 256), pack_quant(matrix, bits=4, method="minmax"))
        assert_backends_close(linear, random(39, 256), pack_quant(matrix, bits=8, method="minmax"))
        assert_backends_close(attention, random(1, 6, 3, 8), random(1, 20, 1, 8), random(1, 20, 1, 8))


def check_untried_gpu(device: Device) -> None:
    """Raises `DeviceError` if the kernels fail or differ from the reference.

    A pass or a wrong result is remembered for this device, driver and kernel source. A failure to run is
    tried again, since its cause may be gone.
    """
    if "NVIDIA" in device.platform:
        return
    place = (device, sources_digest("gpu"), _PROBLEM)
    verdict = (tuning.recall(*place) or b"").decode(errors="replace")
    if verdict != _PASSED and not verdict.startswith("The back ends differ"):
        try:
            with concurrent.futures.ThreadPoolExecutor(1) as outside_any_trace:
                outside_any_trace.submit(_compare_with_reference, device).result()
            verdict = _PASSED
        except (AssertionError, RuntimeError) as error:
            verdict = str(error)
        tuning.remember(*place, verdict)
    if verdict != _PASSED:
        raise DeviceError(
            f"{device} failed a check of real kernels: {verdict} Update its driver, or report it with the "
            f"output of `PYOPENCL_CTX='{device.name}' mnnjax devices --check`."
        )
