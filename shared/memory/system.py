"""How much RAM this process can really have."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# Per cgroup version: the folder of the memory controller, its limit, and the statistic for what cannot be evicted.
_CONTROLLERS = [("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")]


def free_ram(root: Path = Path("/")) -> int:
    """A container's limit counts if it is below what the host has free."""
    return min(int(psutil.virtual_memory().available), *_room_in_cgroups(root), 2**63)


def _room_in_cgroups(root: Path) -> Iterator[int]:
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
