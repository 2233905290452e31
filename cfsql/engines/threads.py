"""Spreads batches of NumPy work over the cores."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Value = TypeVar("Value")

_WORKERS = min(os.cpu_count() or 1, 8)

_lock = Lock()
_limits: list[Any] = []


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, as a forked child has none of its parent's threads."""
    # glibc returns freed memory to the system until it has once freed so large a block. Each
    # batch's arrays would then be faulted in again.
    np.empty(31 * 2**20, np.uint8)
    return ThreadPoolExecutor(_WORKERS, "cfsql")


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Whole batches in parallel beat BLAS's own threads, which also spin while DuckDB works.

    The limit is the process's, so the last study to finish puts back what the first one found.
    """
    with _lock:
        _limits.append(_libraries().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _lock:
            _limits.pop().restore_original_limits()


def in_parallel(function: Callable[[Item], Value], items: Sequence[Item]) -> Iterator[Value]:
    """The results in order. Only a few are computed ahead, so that they need not all be held."""
    if len(items) < 2:
        yield from map(function, items)
        return
    pool, pending = _pool(os.getpid()), deque[Future[Value]]()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > 2 * _WORKERS:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
