"""Memory limits in containers, under Slurm and under systemd, on made-up /proc and /sys trees."""

import re
from pathlib import Path

import pytest
import torch

import megapick as mp
from megapick.core import state
from megapick.runtime import packing
from megapick.runtime.devices import host_memory, load
from megapick.runtime.packing import MEMORY_BYTES

MIB = 1 << 20


def machine(folder, membership, mounts, files):
    files = files | {
        "proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable:  1048576 kB\n",
        "proc/self/cgroup": membership,
        "proc/self/mountinfo": "".join(
            f"30 27 0:3 {root} {folder / place} rw shared:4 - {kind} cgroup {options}\n"
            for root, place, kind, options in mounts
        ),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(text))
    return folder / "proc"


V2 = [("/", "v2", "cgroup2", "rw")]
MACHINES = {
    "a version 2 container": (
        "0::/\n",
        V2,
        {"v2/memory.max": 512 * MIB, "v2/memory.stat": f"active_anon 7\nanon {100 * MIB}\n"},
        (512, 412),
    ),
    "shared memory in version 2": (
        "0::/\n",
        V2,
        {
            "v2/memory.max": 512 * MIB,
            "v2/memory.stat": f"anon {12 * MIB}\nfile {450 * MIB}\nshmem {400 * MIB}\n",
        },
        (512, 100),
    ),
    "shared memory in version 1": (
        "4:memory:/\n",
        [("/", "v1", "cgroup", "rw,memory")],
        {
            "v1/memory.limit_in_bytes": 512 * MIB,
            "v1/memory.stat": f"shmem 0\ntotal_rss {12 * MIB}\ntotal_shmem {400 * MIB}\n",
        },
        (512, 100),
    ),
    "a job step whose parent is limited, and fuller": (
        "0::/job/step\n",
        V2,
        {
            "v2/job/step/memory.max": "max\n",
            "v2/job/step/memory.high": 300 * MIB,
            "v2/job/step/memory.stat": f"anon {10 * MIB}\n",
            "v2/job/memory.max": 400 * MIB,
            "v2/job/memory.stat": f"anon {350 * MIB}\n",
            "v2/another/memory.max": MIB,
        },
        (300, 50),
    ),
    "nested version 1, beside an empty version 2": (
        "5:cpu:/x\n4:hugetlb,memory:/slurm/job\n0::/\n",
        [*V2, ("/", "cpu", "cgroup", "rw,cpu"), ("/", "v1", "cgroup", "rw,hugetlb,memory")],
        {
            "v1/slurm/job/memory.limit_in_bytes": 2**63 - 4096,
            "v1/slurm/memory.limit_in_bytes": 256 * MIB,
            "v1/slurm/memory.stat": f"rss 0\ntotal_rss_huge 0\ntotal_rss {56 * MIB}\n",
        },
        (256, 200),
    ),
    "a version 1 container, which sees only its own group": (
        "4:memory:/docker/abc\n",
        [("/docker/abc", "v1", "cgroup", "rw,memory")],
        {"v1/memory.limit_in_bytes": 128 * MIB, "v1/memory.stat": f"total_rss {200 * MIB}\n"},
        (128, 0),
    ),
}


@pytest.mark.parametrize("name", MACHINES)
def test_the_tightest_cgroup_counts(name, tmp_path):
    *parts, (total, free) = MACHINES[name]
    proc = machine(tmp_path, *parts)
    assert (host_memory.total_bytes(proc), host_memory.free_bytes(proc)) == (
        total * MIB,
        free * MIB,
    )


def test_without_a_limit_the_machine_counts(tmp_path):
    assert host_memory.free_bytes(tmp_path) is None
    assert host_memory.free_bytes(machine(tmp_path, "0::/\n", V2, {})) == 1024 * MIB


@pytest.mark.parametrize(("memory", "is_kept"), [(MIB, True), (MIB // 2, False)])
@pytest.mark.filterwarnings("ignore:.*packed_limit")
def test_packed_weights_get_a_quarter_of_it(memory, is_kept, monkeypatch):
    monkeypatch.setattr(host_memory, "total_bytes", [memory].pop)  # it is read only once
    state.process.pop(MEMORY_BYTES, None)
    mp.configure(force="pretransposed")
    weight = torch.randn(256, 256)
    mp.linear(torch.randn(4, 256), weight)
    assert packing.packed_bytes() == weight.nbytes * is_kept


@pytest.mark.parametrize(
    ("membership", "mounts", "files"),
    [
        ("0::/a/b\n", V2, {"v2/a/cpu.max": "50000 100000", "v2/a/b/cpu.max": "max 100000"}),
        (
            "3:cpu,cpuacct:/\n",
            [("/", "v1", "cgroup", "rw,cpu,cpuacct")],
            {"v1/cpu.cfs_quota_us": 50000, "v1/cpu.cfs_period_us": 100000},
        ),
    ],
)
def test_a_quota_limits_the_cores(membership, mounts, files, tmp_path):
    assert load.cores(machine(tmp_path, membership, mounts, files)) == 0.5


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs them")
def test_a_large_output_is_advised_to_lie_on_huge_pages():
    with mp.options(force="c_packing_gemm"):
        output = mp.matmul(torch.ones(4096, 8), torch.ones(8, 4096))
    middle = output.data_ptr() + output.nbytes // 2
    mappings = re.findall(
        r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$",
        Path("/proc/self/smaps").read_text(),
        re.M | re.S,
    )
    flags = next(flags for low, high, flags in mappings if int(low, 16) <= middle < int(high, 16))
    assert "hg" in flags.split()
    assert output.eq(8).all()
