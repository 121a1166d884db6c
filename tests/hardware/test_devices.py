"""GPUs and TPUs are stand-ins here: a script named nvidia-smi, and a made-up /sys."""

import os
import sys

import pytest

from meshrun.hardware.devices import find_devices
from tests.workspaces import REPOSITORY, Shell


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    listing = "0, GPU-aaa, 81559, NVIDIA H100\n1, GPU-bbb, 15360, Tesla T4"
    write(tmp_path, {"nvidia-smi": f"#!/bin/sh\necho '{listing}'"})
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
            "sys/fs/cgroup/pod/job/memory.max": 10**8,
        },
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 300000,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 10**8,
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_bound_the_cpu(tmp_path, monkeypatch, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    write(tmp_path, files)
    (cpu,) = find_devices(tmp_path)
    assert (cpu.cores, cpu.memory_bytes) == (3, 10**8)


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        (None, ["NVIDIA H100", "Tesla T4"]),
        ("1", ["Tesla T4"]),
        ("GPU-b,0", ["Tesla T4", "NVIDIA H100"]),
        ("0,7,1", ["NVIDIA H100"]),
        ("MIG-ccc", ["MIG slice of NVIDIA H100"]),
        ("-1", []),
        ("", []),
    ],
)
def test_cuda_visible_devices_is_respected(two_gpus, monkeypatch, visible, names):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [device.name for device in find_devices() if device.kind == "gpu"] == names


def test_tpus_are_told_from_googles_other_pci_devices(tmp_path):
    for slot, device in enumerate(["0x0063", "0x0063", "0x0042"]):
        write(tmp_path / f"sys/bus/pci/devices/{slot}", {"vendor": "0x1ae0", "device": device})
    assert [device.name for device in find_devices(tmp_path)[:-1]] == ["TPU v5e"] * 2


@pytest.mark.parametrize(("visible", "count"), [("", 8), ("0,2", 4)])
def test_a_tpu_is_found_by_its_device_files_too(tmp_path, monkeypatch, visible, count):
    write(tmp_path / "dev", {f"accel{chip}": "" for chip in range(4)} | {"accel/accel0": "NPU"})
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v3-8")
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", visible)
    assert [device.name for device in find_devices(tmp_path)[:-1]] == ["TPU v3"] * count


@pytest.mark.parametrize(("visible", "extra"), [("0", "--extra cuda"), ("", "--inexact\n")])
def test_make_setup_picks_the_accelerators_extra(two_gpus, tmp_path, visible, extra):
    write(tmp_path, {"pyproject.toml": "", "uv.lock": "", ".venv/bin/uv": '#!/bin/sh\necho "$@"'})
    write(tmp_path, {".venv/bin/python": f'#!/bin/sh\nexec "{sys.executable}" "$@"'})
    for program in (tmp_path / ".venv/bin").iterdir():
        program.chmod(0o755)
    command = ["make", "--silent", "-f", REPOSITORY / "Makefile", "setup"]
    done = Shell(tmp_path).run(*command, CUDA_VISIBLE_DEVICES=visible, MAKEFLAGS="")
    assert extra in done.stdout.splitlines(keepends=True)[1]


@pytest.mark.parametrize(("subsystem", "gibibytes"), [("0x004e", 8), ("0x004f", 16)])
def test_tpu_v2_and_v3_share_an_id_and_not_their_memory(tmp_path, subsystem, gibibytes):
    ids = {"vendor": "0x1ae0", "device": "0x0027", "subsystem_device": subsystem}
    write(tmp_path / "sys/bus/pci/devices/0", ids)
    assert [d.memory_bytes for d in find_devices(tmp_path)[:-1]] == [gibibytes * 2**30] * 2
