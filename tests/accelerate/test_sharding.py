"""Accelerated models on several devices."""

import socket
import subprocess
import sys

import jax
import pytest

import mnnjax as mj
from support import sharded_model
from support.model_checks import assert_close, everything, normal


def test_two_devices():
    sharded_model.check_on_two_devices()


def test_batch_sharded_over_an_explicit_axis():
    def apply(params, x):
        return jax.nn.relu(x @ params["w"] + params["b"])

    params, x = {"w": normal(8, 8), "b": normal(8)}, normal(4, 3, 8)
    small = mj.compress(apply, params, x, scheme=everything)
    want, rows = jax.jit(apply)(mj.decompress(small), x), x.reshape(12, 8)
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))
    x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch")))
    with jax.set_mesh(mesh):
        got = jax.jit(mj.accelerate(apply, backend="reference"))(small, x)
        moments = mj.calibrate(apply, params, [x])
    assert got.sharding.is_equivalent_to(x.sharding, 3)
    assert_close(got, want)
    assert_close(moments["w"], rows.T @ rows / 12)


@pytest.mark.whole_program
def test_two_processes_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        command = [sys.executable, sharded_model.__file__, f"127.0.0.1:{probe.getsockname()[1]}"]
    processes = [subprocess.Popen([*command, number], stderr=subprocess.PIPE, text=True) for number in "01"]
    try:
        for process in processes:
            errors = process.communicate(timeout=180)[1]
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()
