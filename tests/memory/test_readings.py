"""Each platform's readings, from files and buffers laid out as its documentation describes."""

import mmap
import os
import struct
from types import SimpleNamespace

import psutil
import pytest

from router import memory
from router.memory import Level, SteadyMeter
from router.memory.darwin import DarwinMeter
from router.memory.linux import LinuxMeter
from router.memory.wired import Baseline, WiredWatch
from router.scheduler import events
from tests.support.world import World, profile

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
    def __init__(self, resident=0, footprint=0):
        # rusage_info_v0, field by field: uuid, user and system time, two wakeup counts, pageins, wired size,
        # resident size, footprint, start and exit time.
        self.rusage = struct.pack("=16s10Q", b"u" * 16, 11, 12, 13, 14, 15, 16, resident, footprint, 17, 18)
        self.figures = {}

    def proc_pid_rusage(self, pid, flavor, buffer):
        if (pid, flavor) != (42, 0):
            return -1
        buffer.raw = self.rusage
        return 0

    def sysctlbyname(self, name, buffer, size, *_):
        value = self.figures.get(name.decode())
        if value is None or size.contents.value < len(value):
            return -1
        buffer.raw = value
        return 0


def mac(level=1, free=1, file_cache=8, purgeable=0, swap=0):
    """A Mac of 32 GiB, with sizes in GiB."""
    pages = {"free": free, "pageable_external": file_cache, "purgeable": purgeable}
    library = LibSystem()
    library.figures = {
        "hw.memsize": struct.pack("=Q", 32 * GIB),
        "kern.memorystatus_vm_pressure_level": struct.pack("=I", level),
        # xsw_usage: total, available, used, page size, whether it is encrypted
        "vm.swapusage": struct.pack("=3Q2I", 8 * GIB, int((8 - swap) * GIB), int(swap * GIB), 16384, 1),
        **{f"vm.page_{name}_count": struct.pack("=I", int(size * GIB / mmap.PAGESIZE)) for name, size in pages.items()},
    }
    return library


def psutil_reading():
    """Its `available` is the free and the inactive pages, without the file cache that is in use."""
    return SimpleNamespace(total=32 * GIB, available=GIB, wired=5 * GIB)


@pytest.mark.parametrize(
    ("resident", "footprint"), [(190_000_000, 30 * GIB), (30 * GIB, 190_000_000)], ids=["metal", "mapped weights"]
)
def test_on_macos_a_process_is_the_larger_of_its_footprint_and_its_resident_size(resident, footprint):
    meter = DarwinMeter(LibSystem(resident, footprint))
    assert (meter.process_bytes(42), meter.process_bytes(43)) == (30 * GIB, 0)


@pytest.mark.parametrize(("number", "level"), [(1, Level.NORMAL), (2, Level.WARNING), (4, Level.CRITICAL)])
def test_on_macos_the_file_cache_is_available_and_the_kernels_level_and_swap_are_read(number, level):
    system = DarwinMeter(mac(number, free=1, file_cache=7, purgeable=1, swap=3), psutil_reading).system()
    assert system == memory.SystemMemory(32 * GIB, 9 * GIB, level, 5 * GIB, 3 * GIB)


def psutil_on_macos_27():
    raise RuntimeError("host_statistics64(HOST_VM_INFO64) syscall failed: (ipc/mig) array not large enough")


def test_where_psutil_raises_on_macos_only_the_wired_figure_is_missing():
    assert DarwinMeter(mac(2), psutil_on_macos_27).system() == memory.SystemMemory(32 * GIB, 9 * GIB, Level.WARNING)


@pytest.mark.parametrize(
    ("level", "swap_per_second", "saves"),
    [(2, 0, None), (2, 0.05, True), (4, 0, False)],
    ids=["a warning", "a warning and swapping", "critical"],
)
def test_a_mac_that_stays_at_the_warning_keeps_its_only_model_through_a_conversation(level, swap_per_second, saves):
    world, second = World(profile("chat", 20), pressure_threshold_bytes=0.95 * 32 * GIB), 0
    world.use("chat")
    worker = world.process("chat")
    while second < 95 * 15 and not worker.stop:
        if second % 15 == 0:
            world.use("chat")
        system = DarwinMeter(mac(level, free=0.2, file_cache=3, swap=swap_per_second * second), psutil_reading).system()
        world.send(events.Sampled({worker.id: worker.measured}, system))
        world.wait(1)
        second += 1
    assert (worker.stop and worker.saves) is saves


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
