"""Plans for Arm, built here and run under qemu, and the same kernels linked for macOS."""

import dataclasses
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from mnnjax._cli.check import _families
from opencl_ffi import Constant, Operand, Result, Scratch, builtin, cache, compiler, counters, native
from opencl_ffi.device import builtin_devices
from support.byte_layers import SparseLayer, WholeLayer
from support.paths import DATA

pytestmark = pytest.mark.arm

LINUX = "aarch64-linux-gnu"
# The models of qemu lack the instructions that their features lack, so a stray one ends the run.
CPUS = {"cortex-a53": {"arm"}, "neoverse-n1": {"arm", "dotprod"}, "max": {"arm", "dotprod", "i8mm"}}


def instructions(code):
    """Which of the dot products of bytes occur among an object file's words."""
    words = np.frombuffer(code[: len(code) // 4 * 4], "<u4") & 0xFFE0FC00
    return {name for name, bits in {"sdot": 0x4E809400, "smmla": 0x4E80A400}.items() if (words == bits).any()}


class Emulator:
    """Stands in for `opencl_ffi.call`. `kernels` has the dot products of each kernel that it has built."""

    def __init__(self, folder, cpu):
        self.folder, self.cpu, self.kernels, self.sources = folder, cpu, {}, set()
        self.options = (*builtin.cpu_options(CPUS[cpu]), "-w")

    def build(self, launch):
        source, program = builtin.source_of(launch), self.folder / f"{hash(launch.program):x}"
        if source not in self.sources:
            kernel, main, zig = program.with_suffix(".o"), self.folder / "main.o", compiler.bundled()
            builtin.compile_object(source, self.options, LINUX, kernel)
            options = ["-target", LINUX, "-ffreestanding", "-fno-stack-protector", "-w"]
            compiler.run([zig, "clang", *options, "-c", DATA / "run_on_arm.c", "-o", main])
            compiler.run([zig, "ld.lld", main, kernel, "-o", program])
            self.sources.add(source)
            self.kernels[launch.kernel] = instructions(kernel.read_bytes())
        return program

    def launch(self, launch, buffers):
        def memory_of(argument):
            if isinstance(argument, Constant | np.generic):
                return bytearray(argument.data)
            return buffers[argument.slot if isinstance(argument, Scratch) else argument]

        pieces = list(map(memory_of, launch.args))
        *starts, size = np.cumsum([4096, *(len(piece) + -len(piece) % 128 for piece in pieces)])
        image = bytearray(np.uint64([*launch.global_size, len(pieces), *starts]).tobytes().ljust(size))
        for start, piece in zip(starts, pieces, strict=True):
            image[start : start + len(piece)] = piece
        command = ["qemu-aarch64-static", "-cpu", self.cpu, self.build(launch)]
        image = subprocess.run(command, input=image, stdout=subprocess.PIPE, check=True).stdout
        for start, piece in zip(starts, pieces, strict=True):
            piece[:] = image[start : start + len(piece)]
        counters.count("launches")

    def __call__(self, plan, *operands, **options):
        def run(*arrays):
            buffers = {slot: bytearray(b"\xff" * size) for slot, size in plan.scratch_sizes().items()}
            buffers |= {
                Operand(at): bytearray(np.asarray(array).tobytes()) for at, array in enumerate(arrays)
            }
            buffers[Result()] = bytearray(b"\xff" * plan.result_sizes[0])
            for launch in plan.launches:
                self.launch(launch, buffers)
            return np.frombuffer(buffers[Result()], plan.result.dtype).reshape(plan.result.shape)

        return jax.pure_callback(run, plan.result, *operands)


@pytest.fixture
def arm(request, tmp_path, monkeypatch):
    assert shutil.which("qemu-aarch64-static"), "Install qemu-user-static."
    cpu = getattr(request, "param", "max")
    device = dataclasses.replace(
        builtin_devices()[0], name=cpu, features=frozenset(CPUS[cpu]), vector_width=4
    )
    monkeypatch.setattr(opencl_ffi, "call", emulator := Emulator(tmp_path, cpu))
    with opencl_ffi.use_device(device):
        yield emulator


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def conv_depthwise():
    def apply(weights, x, *, backend):
        def model(weights, x):
            options = {
                "dimension_numbers": ("NHWC", "HWIO", "NHWC"),
                "padding": "SAME",
                "window_strides": (1, 1),
            }
            wide = jax.nn.relu6(jax.lax.conv_general_dilated(x, weights[0], **options))
            return jax.lax.conv_general_dilated(wide, weights[1], feature_group_count=96, **options)

        return mj.accelerate(model, backend=backend)(weights, x)

    weights = [mj.pack_dense(normal(1, 1, 16, 96)), mj.pack_dense(normal(3, 3, 1, 96), groups=96)]
    mj.testing.assert_backends_close(apply, weights, normal(1, 40, 40, 16))


def sparse_gradient():
    def gradient(x, weight, *, backend):
        return jax.grad(lambda x: mj.linear(x, weight, backend=backend).sum())(x)

    mj.testing.assert_backends_close(gradient, normal(3, 37), mj.pack_sparse(mj.prune(normal(37, 44), 0.7)))


@pytest.fixture(scope="module")
def checks():
    return _families() | {"conv_depthwise": conv_depthwise, "sparse gradient": sparse_gradient}


# A check that reaches each kernel.
FAMILIES = {
    "attention_stream": "attention, 3 rows",
    "attention_tiles": "attention, 18 rows",
    "byte_depthwise": "integer sums, depthwise",
    "byte_inputs": "integer sums, int8 input",
    "encode": "integer sums, 3x3 on a grid",
    "dense_rows": "dense float16 gemv",
    "depthwise": "dense depthwise",
    "direct": "dense direct",
    "conv_depthwise": "conv_depthwise",
    "gather": "int4 gather",
    "integer": "int4 3x3, int8 input",
    "quant_rows": "int4, float16 input",
    "round_inputs": "int8 RGB, int8 input",
    "sparse": "sparse, blocks of 4",
    "sparse_bytes": "sparse int8, input in bytes",
    "sparse_transposed": "sparse gradient",
    "strassen": "strassen",
    "winograd": "dense winograd",
}


@pytest.mark.parametrize("kernel", FAMILIES)
def test_a_family_is_right_on_arm_linux_and_links_for_macos(arm, checks, kernel, tmp_path):
    checks[FAMILIES[kernel]]()
    assert kernel in arm.kernels
    for source in arm.sources:
        builtin.build_library(source, arm.options, "aarch64-macos", tmp_path / "kernel.so")
        assert cache.is_whole_library((tmp_path / "kernel.so").read_bytes())
        # Newer PoCLs take a pointer without an address space as generic, which pip's does not.
        builtin.compile_object(source, (*arm.options, "-cl-std=CL2.0", "-O0"), LINUX, tmp_path / "generic.o")


@pytest.mark.parametrize(
    ("arm", "bits", "rows", "expected"),
    [
        ("max", 8, 23, {"integer": {"smmla"}}),
        ("max", 4, 1, {"quant_rows": {"sdot"}}),
        ("neoverse-n1", 4, 23, {"integer": {"sdot"}}),
        ("neoverse-n1", 8, 23, {"integer": {"sdot"}}),
        ("neoverse-n1", 8, 5, {"quant_rows": {"sdot"}}),
        ("cortex-a53", 8, 23, {"quant_rows": set()}),
    ],
    indirect=["arm"],
)
def test_integer_kernels_hold_arms_dot_products_and_sum_exactly(arm, bits, rows, expected):
    """With steps and scales of 1, every sum is an integer that float32 holds."""
    rng, low, high = np.random.default_rng(0), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    weight, x = rng.integers(low, high + 1, (200, 19)), rng.integers(-127, 128, (rows, 200))
    weight[0::64], weight[1::64], x[:, 0::64] = low, high, -127
    resource = mj.pack_quant(np.float32(weight), bits=bits, method="minmax")
    got = mj.linear(np.float32(x), resource, backend="opencl", compute_dtype=jnp.int8)
    np.testing.assert_array_equal(got, x @ weight)
    assert arm.kernels == expected


@pytest.mark.parametrize(
    ("arm", "expected"),
    [("max", {"sdot", "smmla"}), ("neoverse-n1", {"sdot"}), ("cortex-a53", set())],
    indirect=["arm"],
)
def test_products_of_bytes_hold_arms_dot_products_and_are_exact(arm, expected):
    WholeLayer((1, 5, 7, 20), (3, 3, 20, 35), zero=99).check()
    assert arm.kernels["byte_product"] == expected


@pytest.mark.parametrize(
    ("arm", "expected"), [("neoverse-n1", {"sdot"}), ("cortex-a53", set())], indirect=["arm"]
)
def test_sparse_codes_meet_bytes_exactly_on_arm(arm, expected):
    SparseLayer((2, 6, 7, 19), (3, 3, 19, 70), zero=77).check()
    assert arm.kernels["sparse_bytes"] == expected


@pytest.mark.parametrize(("rows", "compute_dtype"), [(23, jnp.int8), (3, jnp.int8), (3, None)])
def test_codes_that_stand_for_levels_are_right_on_arm(arm, rows, compute_dtype):
    weight = mj.pack_quant(normal(128, 19), levels="iq4")
    mj.testing.assert_backends_close(mj.linear, normal(rows, 128), weight, compute_dtype=compute_dtype)


@pytest.mark.parametrize("triple", [LINUX, "aarch64-macos", "x86_64-macos"])
def test_the_handler_links_for_other_machines(triple, tmp_path):
    native.build_handler(path := tmp_path / "handler.so", triple)
    assert cache.is_whole_library(path.read_bytes()) and b"opencl_ffi_run_plan" in path.read_bytes()
