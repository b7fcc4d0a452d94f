"""Every family of CPU kernel in Oclgrind, which reports data races and accesses outside a buffer."""

import os
import subprocess
import sys

import pytest

from support.paths import TESTS

SCRIPT = """
import dataclasses, opencl_ffi
from support import attention_cases
from mnnjax._cli.check import check_families
device = dataclasses.replace(opencl_ffi.current_device(), is_gpu=False, vector_width=8, compute_units=2)
opencl_ffi.use_device(device)
faults = {name: fault for name, fault in check_families().items() if fault}
assert device.platform == "Oclgrind" and not faults, faults
attention_cases.run_small_cases()
"""


@pytest.mark.oclgrind
def test_oclgrind_finds_nothing(tmp_path):
    command = ["oclgrind", "--data-races", "--log", tmp_path / "log", sys.executable, "-c", SCRIPT]
    subprocess.run(command, env=os.environ | {"PYOPENCL_CTX": "oclgrind"}, check=True, cwd=TESTS)
    assert (tmp_path / "log").read_text()[:3000] == ""
