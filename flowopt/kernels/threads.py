"""Running a compiled loop on plain threads, which unlike Numba's own survive forks and concurrent calls.

The workers share a `control` array, through which they claim work, report progress and are told to stop.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import numba
import numpy as np

from flowopt.kernels.routine import Routine
from flowopt.progress import progress

NEXT_BLOCK, STOP, DONE = range(3)

# Work that touches fewer numbers than this is over in a millisecond or so, and needs no thread.
_QUICK = 3_000_000
_POLL_SECONDS = 0.05


def new_control() -> np.ndarray:
    return np.zeros(3, np.int64)


def thread_count() -> int:
    return int(numba.config.NUMBA_NUM_THREADS)


def run_workers(
    bind: Callable[[np.ndarray], Routine], *, blocks: int, calls: float, description: str, total: float
) -> None:
    """Run `bind(control)` on as many threads as are of use, until all `blocks` are claimed and done.

    For each block, a worker `calls` its routines about this often. The workers count `DONE` up to `total`.
    """
    control = new_control()
    workers = [bind(control)]
    if workers[0].inner_size * calls * blocks < _QUICK and not workers[0].callbacks:
        workers[0](0)
        return
    if not workers[0].callbacks:
        workers += [bind(control) for _ in range(min(thread_count(), blocks) - 1)]
    # This thread stays in Python, where it can see Ctrl-C and draw the bar.
    futures = []
    try:
        with progress(description, total) as report:
            for worker in workers:
                futures.append(_pool(os.getpid()).submit(worker, 0))
            while wait(futures, _POLL_SECONDS).not_done:
                report(control[DONE])
    finally:
        control[STOP] = 1
        wait(futures)
    for future in futures:
        future.result()


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """Threads that outlive one call. A forked process needs its own, and no call ever waits for another's."""
    return ThreadPoolExecutor(max_workers=4096, thread_name_prefix="flowopt")
