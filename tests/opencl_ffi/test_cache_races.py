"""Another process replaces a file of PoCL's cache while this one uses it."""

import pathlib

import pytest

import opencl_ffi
from opencl_ffi import Program, cache, driver
from opencl_ffi.queue import Queue


@pytest.fixture
def queue():
    devices = opencl_ffi.devices()
    assert devices, driver.NO_DRIVER
    for device in devices:
        if "PoCL" in device.platform:
            return Queue(device.handle)
    pytest.skip("this machine's drivers do not include PoCL")


@pytest.mark.parametrize("losses", [1, 2])
def test_a_build_that_loses_a_race_is_made_again(queue, monkeypatch, losses):
    cl = driver.pyopencl()
    create, failing = cl._cl._Program, ["#error lost"] * losses
    monkeypatch.setattr(
        cl._cl, "_Program", lambda context, source: create(context, failing.pop() if failing else source)
    )
    built = queue.build(Program("kernel void probe() {}"))
    assert built.get_info(cl.program_info.KERNEL_NAMES) == "probe"
    assert not failing


def test_a_build_that_always_fails_gives_the_compilers_reason(queue):
    with pytest.raises(opencl_ffi.DeviceError, match="the reason"):
        queue.build(Program("#error the reason"))


def test_a_file_that_vanishes_does_not_end_the_search_for_damaged_ones(tmp_path, monkeypatch):
    damaged = tmp_path / "program.bc"
    damaged.write_bytes(b"BC")
    monkeypatch.setattr(pathlib.Path, "glob", lambda *_: [tmp_path / "vanished.bc", damaged])
    cache.discard_damaged_kernels(tmp_path)
    assert not damaged.exists()
