"""What the kernel says about this process."""

from pathlib import Path

MIB = 1 << 20


def _field(file: str, name: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def resident_bytes() -> int:
    return _field("status", "VmRSS") * 1024


def peak_resident_bytes() -> int:
    return _field("status", "VmHWM") * 1024


def disk_bytes() -> int:
    """Bytes that really went to or came from a drive."""
    return _field("io", "read_bytes") + _field("io", "write_bytes")


def report(name: str, value: float, limit: float, unit: str) -> bool:
    within = value <= limit
    print(f"{name}: {value:.1f} {unit} (limit {limit:.1f}): {'met' if within else 'MISSED'}")
    return within
