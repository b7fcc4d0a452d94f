"""The built-in CPU device and its cache. The ops' own tests run on it with PYOPENCL_CTX=built-in."""

import dataclasses
import os
import platform
import shutil
import subprocess

import jax
import numpy as np
import pytest

import mnnjax as mj
import opencl_ffi
from opencl_ffi import DeviceError, Launch, Operand, Plan, Program, Result, cache, compiler
from opencl_ffi.builtin import compile_object, cpu_options, source_of
from support.new_process import ON_OPENCL, finish, run, start
from support.paths import DATA, ROOT


@pytest.fixture
def builtin():
    with opencl_ffi.use_device("built-in") as device:
        yield device


def call(source, result, *operands, grid=(1,), group=(1,), scalars=(), **options):
    arguments = (*map(Operand, range(len(operands))), Result(), *scalars)
    plan = Plan((Launch(Program(source), "k", grid, group, arguments),), result)
    return np.asarray(opencl_ffi.call(plan, *operands, **options))


def test_it_follows_the_drivers_cpus_and_runs_an_op(builtin, kernels_ran):
    assert opencl_ffi.devices()[-1] == builtin and opencl_ffi.has_team(builtin)
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((1, 1024), "f"), mj.pack_quant(rng.standard_normal((1024, 1024), "f"))
    mj.testing.assert_backends_close(mj.linear, x, weight)
    assert "(built-in)" in mj.explain(mj.linear, x, weight).reason


def test_a_users_kernel_sees_its_ids_and_scalars(builtin):
    source = """kernel void k(global int4* y, char a, float b) {
      const int at = (get_global_id(2) * get_global_size(1) + get_global_id(1)) * 6 + get_global_id(0);
      y[at] = (int4)(get_local_id(0), get_group_id(0), get_num_groups(1) * a, b);
    }"""
    result, scalars = jax.ShapeDtypeStruct((5, 2, 6, 4), np.int32), (np.int8(-3), np.float32(7))
    got = call(source, result, grid=(6, 2, 5), group=(3, 1, 1), scalars=scalars)
    np.testing.assert_array_equal(got, np.broadcast_to([[i % 3, i // 3, -6, 7] for i in range(6)], got.shape))


def test_what_needs_a_driver_is_refused_by_name(builtin):
    result = jax.ShapeDtypeStruct((1,), np.int32)
    with pytest.raises(DeviceError, match=r"(?s)built-in device.*barrier"):
        call("kernel void k(global int* y) { barrier(1); }", result)
    with pytest.raises(DeviceError, match="Install an OpenCL driver"):
        call(
            "kernel void k(global int* y) {}",
            result,
            device=dataclasses.replace(builtin, shares_memory=False),
        )


@pytest.mark.parametrize("features", [{"avx2", "avxvnni"}, {"avx2", "avx512", "vnni"}], ids=["256", "512"])
def test_this_clang_compiles_the_dot_products_of_vnni(builtin, features, tmp_path, monkeypatch):
    def compile_only(plan, *operands, **options):
        options = (*cpu_options(features), "-w", "-S")
        compile_object(source_of(plan.launches[-1]), options, "x86_64-linux-gnu", tmp_path / "kernel.s")
        return jax.numpy.zeros(plan.result.shape)

    monkeypatch.setattr(opencl_ffi, "call", compile_only)
    weight = mj.pack_quant(np.ones((64, 16), np.float32), bits=8)
    with opencl_ffi.use_device(dataclasses.replace(builtin, features=frozenset({"x86", *features}))):
        mj.linear(np.ones((40, 64), np.float32), weight, backend="opencl", compute_dtype=np.int8)
    assert "vpdpbusd" in (tmp_path / "kernel.s").read_text()


@pytest.mark.parametrize("has_instructions", [True, False])
def test_halves_convert_as_in_numpy(builtin, has_instructions):
    if not has_instructions and "x86" in builtin.features:
        builtin = dataclasses.replace(builtin, features=frozenset({"x86"}))
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    source = "kernel void k(global half* x, global float8* y) { y[I] = vload_half8(I, x); }"
    options = {"device": builtin, "grid": (halves.size // 8,)}
    result = jax.ShapeDtypeStruct(halves.shape, np.float32)
    np.testing.assert_array_equal(
        call(source.replace("I", "get_global_id(0)"), result, halves, **options), halves
    )
    # Every half, the ties between neighbours, and the floats on either side of those.
    with np.errstate(all="ignore"):
        wide = np.float32(halves)
        ties = np.float32([*(wide[1:] + wide[:-1]) / 2, 65520])
        floats = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf * ties)])
        expected = np.float16(floats)
    source = "kernel void k(global float8* x, global half* y) { vstore_half8_rte(x[I], I, y); }"
    options["grid"], result = (floats.size // 8,), jax.ShapeDtypeStruct(floats.shape, np.float16)
    np.testing.assert_array_equal(
        call(source.replace("I", "get_global_id(0)"), result, floats, **options), expected
    )


def test_a_library_is_built_once_and_again_if_damaged_or_deleted_midway(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENCL_FFI_CACHE", str(tmp_path / "cache"))
    builds = []

    def build(path):
        builds.append(path.name)
        if len(builds) == 1:
            shutil.rmtree(tmp_path / "cache")
        path.with_suffix(".c").write_text("int answer(void) { return 42; }")
        compiler.link(path.with_suffix(".c"), path, compiler.host_triple())

    for _ in range(2):
        assert compiler.cached_library("test", 1, build).answer() == 42
    assert len(builds) == 2
    path = tmp_path / "cache/test" / builds[0]
    half = path.read_bytes()[: path.stat().st_size // 2]
    path.unlink()  # It is loaded, so it must not be cut in place.
    path.write_bytes(half)
    assert compiler.cached_library("test", 1, build).answer() == 42
    assert len(builds) == 3 and cache.is_whole_library(path.read_bytes())


@pytest.mark.whole_program
def test_it_serves_without_a_driver_a_compiler_or_a_linker_and_processes_share_its_cache(tmp_path):
    code = f"""
import pyopencl
pyopencl.get_platforms = list
{ON_OPENCL}
assert opencl_ffi.current_device().is_builtin and mj.explain(mj.linear, x, resource).backend == "opencl"
"""
    settings = {
        "PATH": str(tmp_path),
        "HOME": os.devnull,
        "OPENCL_FFI_CACHE": str(tmp_path),
        "PYOPENCL_CTX": "",
    }
    for process in [start(code, **settings) for _ in range(3)]:
        finish(process)
    libraries = sorted(tmp_path.rglob("*.so"))
    assert [path.parent.name for path in libraries] == ["built-in", "handler"]
    for path in libraries:
        os.truncate(path, path.stat().st_size // 2)
    run(code, **settings)


@pytest.mark.whole_program
def test_a_script_may_end_while_it_runs():
    step = "lambda _, h: mj.linear(h, resource, backend='opencl') / 512"
    run(f"jax.jit(lambda h: jax.lax.fori_loop(0, 500, {step}, h))(x)", PYOPENCL_CTX="built-in")


@pytest.mark.slow
def test_thread_sanitizer_finds_no_race_in_the_team(tmp_path):
    source = (ROOT / "opencl_ffi/team.c").read_text() + (DATA / "race_team.c").read_text()
    compiler.run(["cc", "-fsanitize=thread", "-O1", "-pthread", "-xc", "-", "-o", tmp_path / "race"], source)
    # ThreadSanitizer cannot place its tables among the random addresses of newer kernels.
    done = subprocess.run(
        ["setarch", platform.machine(), "-R", tmp_path / "race"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
