"""Accelerated models under shard_map. The number of devices is fixed when a process starts."""

import socket
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).with_name("sharded_model.py")


def run_together(*argument_lists):
    processes = [
        subprocess.Popen([sys.executable, SCRIPT, *arguments], stderr=subprocess.PIPE, text=True)
        for arguments in argument_lists
    ]
    try:
        for process in processes:
            errors = process.communicate(timeout=180)[1]
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()


def test_two_devices():
    run_together([])


def test_two_processes_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    run_together([address, "0"], [address, "1"])
