"""The settings that hold DuckDB to a memory limit, and keep what it spills private."""

import atexit
import os
import re
import secrets
import shutil
import tempfile

from cfsql.errors import SpecificationError

# DuckDB's sorts and joins need about so much for each thread, however much they spill.
_THREAD_BYTES = 125e6
LEAST_BYTES = 2 * _THREAD_BYTES

_folders: dict[int, str] = {}


def to_bytes(size: str) -> float:
    """Of a size such as "2GB" or "1.5 GiB". It is 0 for any other text."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMGTP])(i?)B?\s*", size, re.IGNORECASE)
    if not found:
        return 0
    unit: int = (1024 if found[3] else 1000) ** ("KMGTP".index(found[2].upper()) + 1)
    return float(found[1]) * unit


def settings(memory_limit: object, threads: int) -> dict[str, str]:
    """For a DuckDB that would use so many threads."""
    size = to_bytes(memory_limit) if isinstance(memory_limit, str) else 0
    if size < LEAST_BYTES:
        raise SpecificationError(
            f"`memory_limit` takes a size of {LEAST_BYTES / 1e6:.0f}MB or more, such as '2GB', "
            f"and not {memory_limit!r}."
        )
    threads = min(threads, max(int(size / _THREAD_BYTES), 1))
    return {"memory_limit": f"{size:.0f}B", "threads": str(threads)}


def private_path() -> str:
    """In a folder that only this user can read, and that goes when the process exits."""
    process = os.getpid()
    if not os.path.isdir(_folders.get(process, "")):
        folder = _folders[process] = tempfile.mkdtemp(prefix="cfsql-")
        atexit.register(lambda: shutil.rmtree(folder, True) if os.getpid() == process else None)
    return os.path.join(_folders[process], secrets.token_hex(8))
