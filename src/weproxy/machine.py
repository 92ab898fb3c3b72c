"""How much memory and disk this process may use."""

import ctypes
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


@cache
def memory_limit() -> int:
    """The machine's, or less if a container or a service manager has set a limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()):
            if controllers in ("", "memory"):
                own, name = Path(path).relative_to("/"), "memory.limit_in_bytes" if controllers else "memory.max"
                for group in (own, *own.parents):
                    with suppress(OSError, ValueError):
                        limits.append(int((_CGROUPS / controllers / group / name).read_text()))
    return min(limits)


def release_memory() -> None:
    """glibc keeps what a large task has freed until it is told otherwise."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def free_disk(folder: Path) -> int:
    """The folder need not exist yet."""
    return shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free


def keep_temporary_files_in(cache: Path) -> None:
    """They can be as large as a table, and the system's own folder for them is often in memory."""
    with suppress(OSError):
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.tempdir = str(cache)
