"""Runs a test's code in a new process, where no driver is loaded yet."""

import os
import subprocess
import sys

PRELUDE = """
import os, signal, sys
import jax, numpy as np, pytest
import mnnjax as mj, opencl_ffi
x, resource = np.ones((64, 512), np.float32), mj.pack_dense(np.ones((512, 512), np.float32))
def check(**options):
    assert (np.asarray(mj.linear(x, resource, **options)) == 512).all()
"""
ON_OPENCL = "check(backend='opencl'); assert opencl_ffi.stats().launches"


def start(code, **environment):
    command = [sys.executable, "-c", PRELUDE + code]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, output


def run(code, **environment):
    finish(start(code, **environment))
