"""CPUs that are newer than the compiler inside pip's PoCL."""

import jax
import numpy as np
import pytest

import opencl_ffi
from opencl_ffi import Launch, Plan, Program, Result, embedded_pocl
from support.new_process import ON_OPENCL, run

pytestmark = pytest.mark.skipif(
    not any("PoCL 3.0" in device.platform for device in opencl_ffi.devices()),
    reason="pip installs PoCL on x86-64 Linux only",
)

SSE = "sse2 ssse3 sse4_1 sse4_2 movbe"
AVX2 = f"{SSE} avx avx2 fma f16c bmi1 bmi2 abm"
AVX512 = f"{AVX2} avx512f avx512cd avx512bw avx512dq avx512vl"
VNNI = f"{AVX512} avx512_vnni"

# Whatever this CPU is, LLVM then seems not to know it.
UNKNOWN_CPU = """
from opencl_ffi import embedded_pocl
correct_target = embedded_pocl.correct_target
def load(handle):
    if embedded_pocl.target(handle):
        embedded_pocl._llvm_cpu(handle).value = b"generic"
    if CORRECTS:
        correct_target(handle)
embedded_pocl.correct_target = load
"""


@pytest.mark.parametrize(
    ("guess", "flags", "better"),
    [
        pytest.param(b"generic", VNNI, b"cascadelake", id="Zen 5"),
        pytest.param(b"generic", AVX512, b"skylake-avx512", id="Zen 5, VNNI hidden"),
        pytest.param(b"generic", AVX2, b"haswell", id="Zen 5, AVX-512 hidden"),
        pytest.param(b"generic", SSE, b"x86-64", id="unknown, without AVX"),
        pytest.param(b"znver3", VNNI, b"cascadelake", id="Zen 4"),
        pytest.param(b"znver3", AVX2, None, id="Zen 3"),
        pytest.param(b"goldmont", AVX2, b"haswell", id="Raptor Lake"),
        pytest.param(b"goldmont", SSE, None, id="Goldmont"),
        pytest.param(b"sapphirerapids", VNNI, None, id="Sapphire Rapids"),
    ],
)
def test_only_a_guess_that_misses_instructions_is_replaced(guess, flags, better):
    assert embedded_pocl._better_target(guess, set(flags.split())) == better


def test_kernels_are_compiled_for_the_registers_that_plans_count_on():
    source = """
    kernel void width(global int* y) {
    #if defined(__AVX512F__)
      *y = 16;
    #elif defined(__AVX__)
      *y = 8;
    #else
      *y = 4;
    #endif
    }"""
    plan = Plan(
        (Launch(Program(source), "width", (1,), (1,), (Result(),)),), jax.ShapeDtypeStruct((1,), np.int32)
    )
    with opencl_ffi.use_device("PoCL 3.0") as device:
        assert opencl_ffi.call(plan)[0] == device.vector_width


@pytest.mark.whole_program
def test_kernels_run_on_an_unknown_cpu(tmp_path):
    run(f"CORRECTS = True{UNKNOWN_CPU}{ON_OPENCL}", PYOPENCL_CTX="PoCL 3.0", OPENCL_FFI_CACHE=str(tmp_path))


@pytest.mark.whole_program
def test_a_pocl_that_cannot_build_is_passed_over_with_the_reason():
    code = """
check()
assert "unknown target CPU" in mj.explain(mj.linear, x, resource).reason
with pytest.raises(opencl_ffi.DeviceError, match="update its driver"):
    check(backend="opencl")
"""
    run(f"CORRECTS = False{UNKNOWN_CPU}{code}", PYOPENCL_CTX="PoCL 3.0")


@pytest.mark.whole_program
def test_machines_that_share_a_cache_keep_their_kernels_apart(tmp_path):
    code = """
from opencl_ffi import embedded_pocl
embedded_pocl._better_target = lambda guess, flags: os.environ["TARGET"].encode()
opencl_ffi.current_device()
"""
    for target in ("x86-64", "core2", "x86-64"):
        run(code, TARGET=target, PYOPENCL_CTX="PoCL 3.0", OPENCL_FFI_CACHE=str(tmp_path))
    assert len(list(tmp_path.rglob("program.bc"))) == 2
