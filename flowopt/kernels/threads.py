"""Running a compiled loop on plain threads, which unlike Numba's own survive forks and concurrent calls.

The workers share a `control` array, through which they claim work, report progress and are told to stop.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from typing import Any

import numba
import numpy as np
from threadpoolctl import ThreadpoolController

from flowopt.kernels import team
from flowopt.kernels.routine import Routine
from flowopt.progress import is_watched, progress

NEXT_BLOCK, STOP, DONE = range(3)

# Work that touches fewer numbers than this is over in a millisecond or so, and needs no thread.
_QUICK = 3_000_000
# Below this the calling thread takes a share, unless someone is watching: a flow's size is only a guess.
_SHORT = 300_000_000
_POLL_SECONDS = 0.05


def new_control() -> np.ndarray:
    return np.zeros(3, np.int64)


def thread_count() -> int:
    """As many threads as Numba would use, and by default no more than the process has cores or a quota for."""
    try:
        numba.threading_layer()
    except ValueError:
        # So `set_num_threads` was never called. Asking for the count would start Numba's threads.
        count = numba.config.NUMBA_NUM_THREADS
    else:
        count = numba.get_num_threads()
    return int(count if "NUMBA_NUM_THREADS" in os.environ else min(count, _cores(int(time.monotonic()))))


@lru_cache(maxsize=1)
def _cores(_second: int) -> int:
    """Reading the quota takes as long as a short batch."""
    from joblib import cpu_count

    return int(cpu_count())


def run_workers(
    bind: Callable[[np.ndarray], Routine], *, blocks: int, calls: float, description: str, total: float
) -> None:
    """Run `bind(control)` on as many threads as are of use, until all `blocks` are claimed and done.

    For each block, a worker `calls` its routines about this often. The workers count `DONE` up to `total`.
    """
    control = new_control()
    workers = [bind(control)]
    size = math.inf if workers[0].callbacks else workers[0].inner_size * calls * blocks
    if size < _QUICK:
        workers[0](0)
        return
    if is_shared := blocks > 1 and not workers[0].callbacks:
        workers += [bind(control) for _ in range(min(thread_count(), blocks) - 1)]
    # In a long job this thread stays in Python, where it can see Ctrl-C and draw the bar.
    futures, takes_share = [], size < _SHORT and not is_watched()
    # Compiled code has only SciPy's BLAS, which is loaded by now if it is used.
    limit = _serial_blas if is_shared and "scipy.linalg" in sys.modules else nullcontext

    def work(worker: Routine) -> None:
        with limit():  # Some libraries have a limit for each thread, and others one for the process.
            worker(0)

    with limit(), team.paused() if len(workers) > 1 else nullcontext():
        try:
            with progress(description, total) as report:
                for worker in workers[takes_share:]:
                    futures.append(_pool(os.getpid()).submit(work, worker))
                if takes_share:
                    workers[0](0)
                while wait(futures, _POLL_SECONDS).not_done:
                    report(control[DONE])
        finally:
            control[STOP] = 1
            wait(futures)
    for future in futures:
        future.result()


def _serial_blas() -> AbstractContextManager[Any]:
    """Keep BLAS from starting threads under ours."""
    libraries, lock = _blas(os.getpid())
    with lock:
        # One that another call has limited is left alone, or this call would restore that limit for good.
        threaded = [library.filepath for library in libraries.lib_controllers if library.num_threads != 1]
        return libraries.select(filepath=threaded).limit(limits=1)


@cache
def _blas(_process: int) -> tuple[ThreadpoolController, threading.Lock]:
    """Finding the libraries takes milliseconds, and setting them microseconds."""
    return ThreadpoolController().select(user_api="blas"), threading.Lock()


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """Threads that outlive one call. A forked process needs its own, and no call ever waits for another's."""
    return ThreadPoolExecutor(max_workers=4096, thread_name_prefix="flowopt")
