"""Prefetching in threads, with a bounded amount of memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def prefetched(
    load: Callable[[T], U], items: Iterable[T], ahead: int = 4, threads: int = 1, refill: int = 1
) -> Iterator[U]:
    """`load` of each item, in order. Each thread works up to `ahead` items early.

    Items are submitted `refill` at a time, so that a thread is woken less often.
    """
    pool = ThreadPoolExecutor(threads, "prefetch")
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(load, item))
            if len(pending) > ahead * threads:
                for _ in range(refill):
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
