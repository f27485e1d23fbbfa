"""Refusing a result that cannot fit in memory, before any work is done on it."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import psutil

from flowopt.errors import TooLargeError

# Anything smaller is not worth asking the system about.
_SMALL = 2**26
_ROOT = Path("/")
# For the two versions of Linux's control groups, by controller: the files of the limit and of the use, and the
# counts of the page cache, which is given back on demand.
_CGROUPS = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def require_memory(numbers: float, what: str, remedy: str) -> None:
    """Raise unless this many float64 numbers fit comfortably in the memory that is free."""
    size = 8 * numbers
    if size > _SMALL and size > (free := 0.7 * min([psutil.virtual_memory().available, *_room_in_cgroups()])):
        raise TooLargeError(f"{what} would take {_gigabytes(size)}, and {_gigabytes(free)} is free. {remedy}")


def _room_in_cgroups() -> Iterator[int]:
    """The bytes left under each limit of a container or a cluster's job, of which psutil knows nothing."""
    with contextlib.suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for controller in _CGROUPS.keys() & controllers.split(","):
                limit, use, cached = _CGROUPS[controller]
                for ancestor in (own := Path(group.lstrip("/")), *own.parents):
                    folder = _ROOT / "sys/fs/cgroup" / controller / ancestor
                    # A container sees only some of the groups, and no limit is written "max".
                    with contextlib.suppress(OSError, ValueError):
                        room = int((folder / limit).read_text()) - int((folder / use).read_text())
                        counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                        yield max(room + sum(int(counts.get(name, 0)) for name in cached), 1)


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{max(0, 1 - int(math.log10(size / 1e9)))}f} GB"
