"""Faults of the surroundings: drivers, linkers, caches, forks and signals. Each runs in a new process."""

import os
import pathlib
import subprocess
import sys

import pytest

from support.new_process import ON_OPENCL, PRELUDE, finish, run, start

pytestmark = pytest.mark.whole_program


def test_importing_and_packing_load_no_driver():
    run("check(backend='reference'); assert 'pyopencl' not in sys.modules")


def test_without_any_device_auto_works_and_opencl_says_what_to_install():
    run("""
import pyopencl
def no_platform():
    raise pyopencl.LogicError("clGetPlatformIDs failed: PLATFORM_NOT_FOUND_KHR")
pyopencl.get_platforms = no_platform
opencl_ffi.compiler.bundled = lambda: None
check()
assert "ziglang" in mj.explain(mj.linear, x, resource).reason
with pytest.raises(opencl_ffi.DeviceError, match="pip install ziglang"):
    check(backend="opencl")
from mnnjax._cli.main import main
assert main(["devices"]) == 2
""")


def test_without_a_linker_auto_works_and_opencl_says_what_to_install(tmp_path):
    code = """
check()
with pytest.raises(opencl_ffi.DeviceError, match="apt install gcc libc6-dev"):
    check(backend="opencl")
"""
    run(code, PATH=str(tmp_path), PYOPENCL_CTX="PoCL 3.0")


def test_without_a_compiler_plans_run_through_the_callback(tmp_path):
    (tmp_path / "cc").write_text("#!/bin/sh\nexit 127\n")
    (tmp_path / "cc").chmod(0o755)
    code = f"opencl_ffi.compiler.bundled = lambda: None; {ON_OPENCL}; assert opencl_ffi.why_no_handler()"
    run(code, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}", OPENCL_FFI_CACHE=str(tmp_path))


@pytest.mark.parametrize("native", ["0", "1"])
def test_one_core_does_not_deadlock(native):
    code = """
step = jax.jit(lambda h: mj.linear(h, resource, backend="opencl") / 512)
y = x
for _ in range(100):
    y = step(y)
y = jax.lax.fori_loop(0, 100, lambda _, h: step(h), y)
assert (np.asarray(y) == 1).all() and opencl_ffi.stats().launches >= 200
"""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        process = start(code, OPENCL_FFI_NATIVE=native)
    finally:
        os.sched_setaffinity(0, cores)
    finish(process)


def test_a_forked_worker_gets_an_error_and_the_parent_goes_on():
    run(f"""
{ON_OPENCL}
if os.fork() == 0:
    try:
        check()
    except opencl_ffi.DeviceError as error:
        os._exit(0 if "spawn" in str(error) else 1)
    os._exit(1)
assert os.wait()[1] == 0
{ON_OPENCL}
""")


def test_a_spawned_worker_works(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""{PRELUDE}
import multiprocessing
{ON_OPENCL}
if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=check, kwargs={{"backend": "opencl"}})
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
""")
    subprocess.run([sys.executable, script], check=True, timeout=300)


def test_four_processes_share_an_empty_cache_and_survive_its_truncation(tmp_path):
    for process in [start(ON_OPENCL, OPENCL_FFI_CACHE=str(tmp_path)) for _ in range(4)]:
        finish(process)
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    assert files
    for path in files:
        os.truncate(path, path.stat().st_size // 2)
    run(ON_OPENCL, OPENCL_FFI_CACHE=str(tmp_path))


def test_a_home_that_cannot_be_written(tmp_path):
    home = tmp_path / "home"
    home.write_text("a file, since permissions do not stop root")
    run(ON_OPENCL, HOME=str(home), XDG_CACHE_HOME=str(home / "cache"), OPENCL_FFI_CACHE="")


def test_a_persistent_compilation_cache_finds_the_right_plan(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    clamped = "assert (np.asarray(mj.linear(x, resource, activation='relu6', backend='opencl')) == 6).all()"
    run(f"{ON_OPENCL}; {clamped}", **cache)
    assert list(pathlib.Path(tmp_path).iterdir())
    run(f"{clamped}; {ON_OPENCL}", **cache)


@pytest.mark.parametrize("native", ["0", "1"])
def test_ctrl_c_during_a_long_call_leaves_the_library_usable(native):
    code = f"""
import threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)
step = lambda _, h: mj.linear(h, resource, backend="opencl") / 512
loop = jax.jit(lambda n: jax.lax.fori_loop(0, n, step, x))
loop(1).block_until_ready()
def interrupt_once_running(launches=opencl_ffi.stats().launches):
    while opencl_ffi.stats().launches == launches:
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGINT)
threading.Thread(target=interrupt_once_running).start()
with pytest.raises((KeyboardInterrupt, ValueError, jax.errors.JaxRuntimeError), match="^$|KeyboardInterrupt"):
    loop(1000).block_until_ready()
    time.sleep(60)
{ON_OPENCL}
"""
    run(code, OPENCL_FFI_NATIVE=native)


def test_a_compiler_that_fails_is_reported_and_cc_is_obeyed(tmp_path):
    code = f"""
with pytest.warns(UserWarning, match="no headers here"):
    {ON_OPENCL}
from mnnjax._cli.devices import _route
assert "no headers here" in _route(opencl_ffi.current_device())
"""
    run(code, CC="sh -c 'echo no headers here >&2; exit 1'", OPENCL_FFI_CACHE=str(tmp_path))


@pytest.mark.parametrize("native", ["0", "1"])
def test_the_cache_is_deleted_before_a_build_and_before_a_first_launch(tmp_path, native):
    code = """
import shutil
from opencl_ffi import Launch, Plan, Program, Result
def compiled(number):
    program = Program("kernel void set(global int* y) { *y = %d; }" % number)
    plan = Plan((Launch(program, "set", (1,), (1,), (Result(),)),), jax.ShapeDtypeStruct((), np.int32))
    return jax.jit(lambda: opencl_ffi.call(plan)).lower().compile()
first = compiled(1)
shutil.rmtree(os.environ["OPENCL_FFI_CACHE"])
assert first() == 1
shutil.rmtree(os.environ["OPENCL_FFI_CACHE"])
assert compiled(2)() == 2
"""
    run(code, OPENCL_FFI_CACHE=str(tmp_path / "cache"), OPENCL_FFI_NATIVE=native)


def test_an_executable_from_another_process_says_what_to_do(tmp_path):
    imports = "from jax.experimental import serialize_executable as executables\n"
    save = """
compiled = jax.jit(lambda x: mj.linear(x, resource, backend="opencl")).lower(x).compile()
open(os.environ["FILE"], "wb").write(executables.serialize(compiled)[0])
"""
    load = """
trees = jax.tree.structure(((x,), {})), jax.tree.structure(x)
for _ in range(2):  # before the handler is loaded, and after
    with pytest.raises(Exception, match='backend="reference"'):
        executables.deserialize_and_load(open(os.environ["FILE"], "rb").read(), *trees)(x).block_until_ready()
    assert not opencl_ffi.why_no_handler()
"""
    for code in (save, load):
        run(imports + code, FILE=str(tmp_path / "executable"))


RUNNERS = {
    "handler": ("", {}),
    "callback": ("", {"OPENCL_FFI_NATIVE": "0"}),
    "uploading": (
        "import dataclasses\n"
        "opencl_ffi.use_device(dataclasses.replace(opencl_ffi.current_device(), shares_memory=False))\n",
        {},
    ),
}
OUR_KERNEL = 'step = lambda h: mj.linear(h, resource, backend="opencl") / 512'
USERS_KERNEL = """
from opencl_ffi import Launch, Operand, Plan, Program, Result
source = "kernel void copy(global const float* x, global float* y) { y[get_global_id(0)] = x[0]; }"
launch = Launch(Program(source), "copy", (x.size,), (64,), (Operand(0), Result()))
step = lambda h: opencl_ffi.call(Plan((launch,), jax.ShapeDtypeStruct(x.shape, x.dtype)), h)
"""


@pytest.mark.parametrize("kernel", [OUR_KERNEL, USERS_KERNEL], ids=["ours", "a user's"])
@pytest.mark.parametrize("runner", RUNNERS)
def test_a_script_may_end_during_its_first_call(tmp_path, runner, kernel):
    choice, environment = RUNNERS[runner]
    code = """
loop = jax.jit(lambda h: jax.lax.fori_loop(0, 500, lambda _, h: step(h), h)).lower(x).compile()
# JAX waits for a call with callbacks unless its input is still being computed.
pending = jax.jit(lambda h: jax.lax.fori_loop(0, 50, lambda _, h: h @ h.T @ h / h.size, h))
loop(pending(x))
"""
    run(choice + kernel + code, OPENCL_FFI_CACHE=str(tmp_path), **environment)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_cache_that_cannot_grow_stops_no_traced_call_and_ends_no_process(tmp_path, runner):
    choice, environment = RUNNERS[runner]
    code = f"""
import resource as limits
{OUR_KERNEL}
ours = jax.jit(step).lower(x).compile()
{USERS_KERNEL}
users = jax.jit(step).lower(x).compile()
limits.setrlimit(limits.RLIMIT_FSIZE, (2000, 2000))
assert (np.asarray(ours(x)) == 1).all()
with pytest.raises(Exception, match="OPENCL_FFI_CACHE"):
    users(x).block_until_ready()
with pytest.raises(opencl_ffi.DeviceError, match="OPENCL_FFI_CACHE"):
    check(backend="opencl", activation="gelu")
"""
    run(choice + code, OPENCL_FFI_CACHE=str(tmp_path), **environment)
