"""What the kernel says about this process."""

import ctypes
from pathlib import Path

MIB = 1 << 20
GIB = 1 << 30


def _field(file: str, name: str, process: int | str = "self") -> int:
    lines = Path(f"/proc/{process}", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def resident_bytes(process: int | str = "self") -> int:
    return _field("status", "VmRSS", process) * 1024


def peak_resident_bytes() -> int:
    return _field("status", "VmHWM") * 1024


def forget_peak() -> None:
    """Gives freed memory back to the system, and starts the peak again from there."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def read_bytes() -> int:
    """Bytes that really came from a drive."""
    return _field("io", "read_bytes")


def written_bytes() -> int:
    return _field("io", "write_bytes")


def disk_bytes() -> int:
    return read_bytes() + written_bytes()


def loopback_bytes() -> int:
    """Sent by all processes, with the headers of their packets."""
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def report(name: str, value: float, limit: float, unit: str) -> bool:
    within = value <= limit
    print(f"{name}: {value:.1f} {unit} (limit {limit:.1f}): {'met' if within else 'MISSED'}")
    return within
