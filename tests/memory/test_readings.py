"""Each platform's readings, from files and buffers laid out as its documentation describes."""

import mmap
import os
import struct
from types import SimpleNamespace

import psutil
import pytest

from router import memory
from router.memory.darwin import DarwinMeter
from router.memory.linux import LinuxMeter
from router.memory.steady import SteadyMeter
from router.memory.wired import Baseline, WiredWatch

GIB = 2**30
MEMINFO = f"MemTotal: {16 * 2**20} kB\nMemFree: 1000 kB\nMemAvailable: {12 * 2**20} kB\nCached: {11 * 2**20} kB\n"


def linux(root, cgroup, files):
    for name, text in {"proc/meminfo": MEMINFO, "proc/self/cgroup": cgroup, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    system = LinuxMeter(root).system()
    return system.total_bytes / GIB, system.available_bytes / GIB


def v2(group, limit, usage, inactive=0, active=0):
    files = {
        "memory.max": limit if limit == "max" else limit * GIB,
        "memory.current": usage * GIB,
        "memory.stat": f"anon 1\ninactive_file {inactive * GIB}\nactive_file {active * GIB}\n",
    }
    return {f"sys/fs/cgroup/{group}/{name}": text for name, text in files.items()}


def test_page_cache_counts_as_available(tmp_path):
    assert linux(tmp_path, "0::/\n", {}) == (16, 12)


def test_a_cgroup_v2_limit_applies_and_its_page_cache_counts_as_available(tmp_path):
    assert linux(tmp_path, "0::/app\n", v2("app", 8, 8, inactive=3, active=2)) == (8, 5)


def test_the_tightest_ancestor_decides(tmp_path):
    files = v2("a", 6, 5) | v2("a/b", "max", 1) | v2("a/b/c", 4, 1)
    assert linux(tmp_path, "0::/a/b/c\n", files) == (4, 1)


def test_in_a_container_the_top_of_the_mount_is_the_group(tmp_path):
    assert linux(tmp_path, "0::/not/mounted/here\n", v2(".", 2, 1)) == (2, 1)


@pytest.mark.parametrize(("limit", "expected"), [(4 * GIB, (4, 2)), (9223372036854771712, (16, 12))])
def test_a_cgroup_v1_limit_applies_unless_it_stands_for_none(tmp_path, limit, expected):
    files = {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": 3 * GIB,
        "memory.stat": f"inactive_file 5\ntotal_inactive_file {GIB}\ntotal_active_file 0\n",
    }
    files = {f"sys/fs/cgroup/memory/job/{name}": text for name, text in files.items()}
    assert linux(tmp_path, "5:cpu,cpuacct:/\n4:memory:/job\n0::/\n", files) == expected


def test_this_machines_meter_sees_memory_that_is_taken():
    before = memory.meter().process_bytes(os.getpid())
    taken = bytearray(b"\1") * 200_000_000
    assert memory.meter().process_bytes(os.getpid()) - before == pytest.approx(len(taken), rel=0.2)
    assert 0 < memory.meter().system().total_bytes <= psutil.virtual_memory().total
    assert memory.meter().process_bytes(2**22 + 1) == 0


class LibSystem:
    def __init__(self, resident=0, footprint=0, level=1):
        # rusage_info_v0, field by field: uuid, user and system time, two wakeup counts, pageins, wired size,
        # resident size, footprint, start and exit time.
        self.rusage = struct.pack("=16s10Q", b"u" * 16, 11, 12, 13, 14, 15, 16, resident, footprint, 17, 18)
        self.level, self.figures = level, {}

    def proc_pid_rusage(self, pid, flavor, buffer):
        if (pid, flavor) != (42, 0):
            return -1
        buffer.raw = self.rusage
        return 0

    def sysctlbyname(self, name, value, size, *_):
        figure = {b"kern.memorystatus_vm_pressure_level": self.level, **self.figures}.get(name)
        if figure is None or size.contents.value < (4 if figure < 2**32 else 8):
            return -1
        value.contents.value = figure
        return 0


@pytest.mark.parametrize(
    ("resident", "footprint"), [(190_000_000, 30 * GIB), (30 * GIB, 190_000_000)], ids=["metal", "mapped weights"]
)
def test_on_macos_a_process_is_the_larger_of_its_footprint_and_its_resident_size(resident, footprint):
    meter = DarwinMeter(LibSystem(resident, footprint))
    assert (meter.process_bytes(42), meter.process_bytes(43)) == (30 * GIB, 0)


@pytest.mark.parametrize(("level", "warned"), [(1, False), (2, True), (4, True)])
def test_on_macos_the_kernels_pressure_level_is_a_warning(level, warned):
    reading = SimpleNamespace(total=32 * GIB, available=9 * GIB, wired=5 * GIB)
    system = DarwinMeter(LibSystem(level=level), lambda: reading).system()
    assert system == memory.SystemMemory(32 * GIB, 9 * GIB, warned, 5 * GIB)


def psutil_on_macos_27():
    raise RuntimeError("host_statistics64(HOST_VM_INFO64) syscall failed: (ipc/mig) array not large enough")


def test_where_psutil_raises_on_macos_the_kernels_own_figures_are_read():
    library = LibSystem(level=2)
    pages = {b"vm.page_free_count": 1000, b"vm.page_pageable_external_count": 200, b"vm.page_purgeable_count": 0}
    library.figures = {b"hw.memsize": 32 * GIB, **pages}
    assert DarwinMeter(library, psutil_on_macos_27).system() == memory.SystemMemory(
        32 * GIB, 1200 * mmap.PAGESIZE, True
    )


def test_with_no_reading_at_all_the_machines_size_is_still_known_and_one_warning_is_given(caplog):
    meter = SteadyMeter(lambda: DarwinMeter(LibSystem(), psutil_on_macos_27))
    readings = {meter.system() for _ in range(3)}
    assert [(each.total_bytes, each.is_fresh) for each in readings] == [(psutil.virtual_memory().total, False)]
    assert caplog.text.count("can't read the system's memory") == 1


def after_exit():
    watch = WiredWatch()
    watch.exited("big", Baseline(wired_bytes=3 * GIB, worker_bytes={1: GIB}), held_bytes=20 * GIB, now=0)
    return watch


def test_wired_memory_that_stays_up_is_reported_once_it_has_lasted_and_cleared_when_it_falls():
    watch = after_exit()
    assert [watch.observe(23 * GIB, {1: GIB}, now) for now in (1, 29, 31, 32)] == [[], [], ["big"], []]
    assert watch.shortfall_bytes == {"big": 20 * GIB}
    watch.observe(3 * GIB, {1: GIB}, 40)
    assert not watch.shortfall_bytes


def test_what_the_next_worker_wires_is_no_shortfall():
    watch = after_exit()
    assert not watch.observe(23 * GIB, {1: GIB, 2: 20 * GIB}, 31)
    assert not watch.shortfall_bytes
