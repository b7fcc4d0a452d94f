import contextlib
import dataclasses
import gc
import os

import jax
import pytest

import opencl_ffi
from mnnjax._ops import planning

pytest_plugins = ["support.correlated_inputs", "support.tiny_decoders"]

jax.config.update("jax_num_cpu_devices", 2)  # for shard_map


def pytest_configure(config):
    """Settings go in the environment, so that workers and the tests' own processes have them too."""
    if config.option.markexpr == "real_model":  # those run as they do for users
        return
    # Compiling small programs is much of the suite's time. This spares LLVM's passes over XLA's own code,
    # and leaves the OpenCL kernels as they are.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # its older emitters compile in half the time
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
    if config.getoption("numprocesses", None):  # a worker's idle BLAS threads would spin on another's core
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_sessionfinish():
    """pytest ends with several full collections. Over all that JAX has cached, they can take longer than the
    five seconds after which a worker of xdist interrupts itself."""
    gc.freeze()


def pytest_itemcollected(item):
    if hasattr(item, "callspec") and item.callspec.params.get("every_backend") == "gpu":
        item.add_marker("gpu_cases")


@pytest.fixture
def kernels_ran():
    """Fails a test in which no kernel was launched."""
    if jax.default_backend() != "cpu":  # inside XLA's program, a kernel counts only when it is compiled
        jax.clear_caches()
    before = opencl_ffi.stats().launches
    yield
    assert opencl_ffi.stats().launches > before, "no OpenCL kernel ran"


@pytest.fixture
def tuned_folder(tmp_path, monkeypatch):
    """Where the tuner keeps its winners, which no other test sees."""
    opencl_ffi.current_device()  # the driver keeps its own cache where it was
    monkeypatch.setenv("OPENCL_FFI_CACHE", str(tmp_path))
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # which would slow every later test
    planning.select.cache_clear()
    yield tmp_path / "tuned"
    planning.select.cache_clear()


@contextlib.contextmanager
def _backend(request):
    if request.param == "reference":
        yield "reference"
        return
    request.getfixturevalue("kernels_ran")
    device = opencl_ffi.current_device()
    if request.param == "gpu":
        device = dataclasses.replace(device, is_gpu=True, shares_memory=False)
    with opencl_ffi.use_device(device):
        yield "opencl"


@pytest.fixture(params=["reference", "opencl"])
def backend(request):
    """Each back end, on the current device."""
    with _backend(request) as name:
        yield name


@pytest.fixture(params=["reference", "opencl", "gpu"])
def every_backend(request):
    """Like `backend`, and also the GPU kernels and the upload path, on whatever the device is."""
    with _backend(request) as name:
        yield name
