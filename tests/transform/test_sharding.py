"""Accelerated models under shard_map."""

import socket
import subprocess
import sys

from transform import sharded_model


def test_two_devices():
    sharded_model.check_on_two_devices()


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
