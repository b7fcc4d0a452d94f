"""What opencl_ffi reads of the machine: its cache folder, its CPU quota and its drivers."""

import dataclasses
import importlib.metadata
import os
import struct
import types

import jax
import pytest

import opencl_ffi
from mnnjax._cli import devices as devices_command
from opencl_ffi import DeviceError, cache, choice, cores, device, driver, embedded_pocl


def disk(**fields):
    return types.SimpleNamespace(**{"f_flag": 0, "f_blocks": 9, "f_bavail": 1 << 30, "f_frsize": 1} | fields)


BAD_DISKS = {"noexec": disk(f_flag=os.ST_NOEXEC), "full disk": disk(f_bavail=200_000)}


@pytest.mark.parametrize("fault", BAD_DISKS)
def test_another_folder_serves_for_code_or_the_fault_is_named(tmp_path, monkeypatch, fault):
    monkeypatch.setenv("OPENCL_FFI_CACHE", str(tmp_path))
    monkeypatch.setattr(os, "statvfs", lambda path: BAD_DISKS[fault] if path.parent == tmp_path else disk())
    assert cache.folder("tuned") == tmp_path / "tuned"
    other = cache.folder("code", for_code=True)
    assert other.is_dir() and other.parent != tmp_path
    monkeypatch.setattr(os, "statvfs", lambda _: BAD_DISKS[fault])
    with pytest.raises(DeviceError, match=f"{fault}. Set OPENCL_FFI_CACHE"):
        cache.check_pocl_folder()


def mach_o():
    segment = struct.pack("<II16s4Q16x", 0x19, 72, b"__LINKEDIT", 0, 0, 200, 56)
    return struct.pack("<8I", 0xFEEDFACF, 0, 0, 6, 2, 96, 0, 0) + struct.pack("<II16x", 0x1B, 24) + segment


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a/b/kernel/1-1-1/kernel.so", mach_o()),
        ("a/b/kernel/1-1-1/kernel.so", struct.pack("<5s27xI10xHH", b"\x7fELF\1", 176, 40, 2)),
        ("a/b/kernel/1-1-1/kernel.so", struct.pack("<5s35xQ10xHH", b"\x7fELF\2", 128, 64, 2)),
        ("a/b/program.bc", struct.pack("<4I", 0x0B17C0DE, 0, 20, 236)),
    ],
    ids=["Mach-O", "32-bit ELF", "64-bit ELF", "Apple's bitcode"],
)
def test_only_truncated_files_leave_the_cache(tmp_path, name, header):
    path = tmp_path / name
    path.parent.mkdir(parents=True)
    for length in (256, 255, 60, 6, 0):
        path.write_bytes(header.ljust(256, b"\0")[:length])
        cache.discard_damaged_kernels(tmp_path)
        assert path.exists() == (length == 256)


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/pods/one", {"pods/cpu.max": "200000 100000", "pods/one/cpu.max": "400000 100000"}, 2),
        ("3:memory:/a\n2:cpu,cpuacct:/docker/a", {"cpu,cpuacct/cpu.cfs_quota_us": "50000"}, 0.5),
        ("2:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, float("inf")),
    ],
)
def test_a_containers_quota_is_read(tmp_path, membership, files, quota):
    for name, text in (files | {"cgroup": membership, "cpu,cpuacct/cpu.cfs_period_us": "100000"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cores._quota(tmp_path, tmp_path / "cgroup") == quota


@pytest.mark.parametrize(
    ("threads", "quota", "usable"), [("", 99, 8), ("3", 99, 3), ("64", 2.5, 3), ("", 0.1, 1)]
)
def test_threads_follow_the_tightest_limit(monkeypatch, threads, quota, usable):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(cores, "_quota", lambda *_: quota)
    monkeypatch.setenv("OPENCL_FFI_THREADS", threads)
    assert cores.usable_cores() == usable
    monkeypatch.setenv("OPENCL_FFI_THREADS", "many")
    with pytest.raises(DeviceError, match="'many' must be a whole number"):
        cores.usable_cores()


@pytest.mark.parametrize(("kind", "is_for_gpus"), [("pthread", False), ("cuda", True), ("level0", True)])
def test_pocls_own_gpus_are_not_hidden(tmp_path, monkeypatch, kind, is_for_gpus):
    (folder := tmp_path / "lib/x86_64-linux-gnu/pocl").mkdir(parents=True)
    (folder / f"libpocl-devices-{kind}.so").touch()
    found = driver._has_pocl_for_gpus([tmp_path])
    monkeypatch.setattr(driver, "_has_pocl_for_gpus", lambda: found)
    assert ("POCL_DEVICES" in driver._driver_settings()) != is_for_gpus


def test_nvidias_driver_is_sought_without_its_vendor_file(monkeypatch):
    monkeypatch.setattr(driver.glob, "glob", lambda _: [])
    for name in ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES"):
        monkeypatch.delenv(name, raising=False)
    assert driver._driver_settings()["OCL_ICD_FILENAMES"] == "libnvidia-opencl.so.1"
    monkeypatch.setenv("OCL_ICD_VENDORS", "the user's")
    assert "OCL_ICD_FILENAMES" not in driver._driver_settings()


class Handle:
    """The current device's handle, with some of its answers replaced."""

    def __init__(self, kind, version):
        self.type = getattr(driver.pyopencl().device_type, kind)
        self.platform = types.SimpleNamespace(name="A platform", version=version)

    def __getattr__(self, name):
        return getattr(opencl_ffi.current_device().handle, name)


def test_only_a_gpu_outranks_a_cpu_and_old_pocl_is_known():
    handles = [Handle("ACCELERATOR", "OpenCL 1.2 FPGA"), Handle("CPU", "OpenCL 2.0 pocl 1.8 Linux")]
    fpga, pocl, gpu = (device._describe(each, None) for each in (*handles, Handle("GPU", "OpenCL 3.0")))
    assert sorted([fpga, gpu, pocl], key=choice._rank) == [fpga, pocl, gpu]
    assert (pocl.platform, pocl.shares_memory, fpga.is_gpu) == ("PoCL 1.8", True, False)


@pytest.mark.parametrize("option", ["-cl-std=CL1.1", "-Dchannel=while"])
def test_a_compiler_that_cannot_build_real_kernels_is_refused(monkeypatch, option):
    working = opencl_ffi.current_device()
    monkeypatch.setattr(choice, "_PROBE", dataclasses.replace(choice._PROBE, options=(option,)))
    with pytest.raises(DeviceError, match="cannot run a kernel"):
        opencl_ffi.use_device(working)


def test_a_gpu_that_is_passed_over_gives_a_warning(monkeypatch):
    working = opencl_ffi.current_device()
    full = dataclasses.replace(working, is_gpu=True, name="Full")

    def check(each):
        if each is full:
            raise DeviceError("Full cannot run a kernel")

    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    monkeypatch.setattr(choice, "devices", lambda: [full, working])
    monkeypatch.setattr(choice, "check_usable", check)
    with pytest.warns(RuntimeWarning, match="a GPU is left unused. Full cannot run"):
        assert choice._default.__wrapped__() is working


def test_the_patch_of_pips_pocl_has_a_switch(monkeypatch):
    monkeypatch.setenv("OPENCL_FFI_CORRECT_TARGET", "0")
    monkeypatch.setattr(embedded_pocl, "_is_embedded", lambda _: True)
    monkeypatch.setattr(embedded_pocl, "_llvm_cpu", lambda _: pytest.fail("the driver's record was touched"))
    embedded_pocl.correct_target(None)


def test_devices_checks_a_package_that_is_not_installed(monkeypatch, capsys):
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **_: iter(()))
    monkeypatch.setattr(devices_command, "check_families", dict)
    assert devices_command._report(opencl_ffi.current_device()) == 0
    assert "mnnjax (not installed)" in capsys.readouterr().out


def test_devices_says_how_to_reach_jaxs_gpu(monkeypatch):
    working = opencl_ffi.current_device()
    gpu = types.SimpleNamespace(client=types.SimpleNamespace(platform_version="PJRT C API\ncuda 13000"))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    assert "OCL_ICD_FILENAMES" in devices_command._route(working)
