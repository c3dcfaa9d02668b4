"""The host: its operating system, and how much RAM this process can use and pin."""

import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# Per cgroup version: the folder of the memory controller, its limit, and the statistic for what cannot be evicted.
_CONTROLLERS = [("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")]

# Windows lets all programs together pin about half of the RAM, and WSL pins through the same driver.
PINNABLE_PERCENT = {"windows": 40, "wsl": 40}


@dataclass(frozen=True)
class Host:
    """The host's operating system and its RAM, in bytes."""

    system: str  # linux, windows, wsl or macos
    total_ram: int
    free_ram: int

    @property
    def pinnable(self) -> int | None:
        """The most bytes to pin. None where only the free RAM limits that."""
        percent = PINNABLE_PERCENT.get(self.system)
        return None if percent is None else self.total_ram * percent // 100


def read_host() -> Host:
    """Describes this host. Plans learn of it only here, so tests and benchmarks replace this function."""
    return Host(_system(), psutil.virtual_memory().total, free_ram())


def _system() -> str:
    if sys.platform == "linux" and "microsoft" in platform.release().lower():
        return "wsl"
    return {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")


def free_ram(root: Path = Path("/")) -> int:
    """The bytes of RAM that this process can still use: what the host has available, or less in a container."""
    available = int(psutil.virtual_memory().available)
    return min([available, *_room_in_cgroups(root)])


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """The bytes left under each memory limit of this process's cgroups and their ancestors."""
    groups = {Path()}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            own = Path(line.split(":", 2)[2].lstrip("/"))
            groups |= {own, *own.parents}
    for controller, limit, used in _CONTROLLERS:
        for group in groups:
            folder = root / "sys/fs/cgroup" / controller / group
            with suppress(OSError, ValueError):  # absent, or "max"
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()) - int(statistics.get(used, 0))
