"""The cores and the memory that this process may really use."""

import ctypes
import math
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_DEVICES = Path("/sys/devices")
_CGROUPS = Path("/sys/fs/cgroup")


def default_threads() -> int:
    """One for each fast physical core. llama.cpp's kernels wait for the slowest thread."""
    counts = [_fast_cores() or psutil.cpu_count(logical=False) or psutil.cpu_count() or 1]
    if hasattr(psutil.Process, "cpu_affinity"):
        counts.append(len(psutil.Process().cpu_affinity()))
    quotas = [*_cgroup_values("cpu.max")]
    quotas += [
        quota + period
        for quota, period in zip(
            _cgroup_values("cpu/cpu.cfs_quota_us"),
            _cgroup_values("cpu/cpu.cfs_period_us"),
            strict=False,
        )
    ]
    counts += [math.floor(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return max(1, min(counts))


def total_memory() -> int:
    caps = _cgroup_values("memory.max") + _cgroup_values("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(int(cap) for (cap,) in caps if cap.isdigit())])


def _fast_cores() -> int:
    """How many cores the system names as performance cores. Many systems name none."""
    with suppress(OSError, ValueError):
        if sys.platform == "darwin":
            count, size = ctypes.c_int(), ctypes.c_size_t(4)
            name = b"hw.perflevel0.physicalcpu"
            ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, 0)
            return count.value
        if sys.platform == "win32":
            records, size = ctypes.create_string_buffer(2**16), ctypes.c_ulong(2**16)
            ask = ctypes.windll.kernel32.GetLogicalProcessorInformationEx
            asked = ask(0, records, ctypes.byref(size))
            return fast_cores_in(records.raw[: size.value]) if asked else 0
        return _fast_cores_on_linux()
    return 0


def fast_cores_in(records: bytes) -> int:
    """Windows has a record for each core, with its size at byte 4 and its class at byte 9."""
    classes = []
    while records:
        classes.append(records[9])
        records = records[int.from_bytes(records[4:8], "little") :]
    return classes.count(max(classes))


def _fast_cores_on_linux() -> int:
    folders = _DEVICES / "system/cpu"
    if (intel := _DEVICES / "cpu_core/cpus").exists():
        spans = [[int(n) for n in span.split("-")] for span in intel.read_text().split(",")]
        fast = [folders / f"cpu{n}" for span in spans for n in range(span[0], span[-1] + 1)]
    else:  # Arm rates each core, and may have a middle kind
        rated = {path.parent: int(path.read_text()) for path in folders.glob("cpu*/cpu_capacity")}
        fast = [cpu for cpu, capacity in rated.items() if capacity >= 0.6 * max(rated.values())]
    online = (cpu / "topology/thread_siblings_list" for cpu in fast)
    return len({siblings.read_text() for siblings in online if siblings.exists()})


def _cgroup_values(name: str) -> list[list[str]]:
    """The fields of a control file, for this process's cgroup and each one above it."""
    own = Path()
    with suppress(OSError, IndexError):
        own = Path(Path("/proc/self/cgroup").read_text().split("0::/")[1].strip())
    values = []
    for group in (own, *own.parents):
        with suppress(OSError):
            values.append((_CGROUPS / group / name).read_text().split())
    return values
