"""Threads within one pass over a long vector.

The pass is cut into chunks of a fixed size, whose sums are added in order, so results do not depend on who takes them.
The caller takes chunks itself, and waits only for those that a helper has begun. So it needs no helper at all, as
after a fork, or while another caller has the team.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Ints, advance_counter, at, call_address, exchange, peek
from flowopt.kernels.routine import Routine, routine

CHUNK = 2**13
# A shorter pass is over before a helper has woken.
SHORTEST_SHARED = 2**16
# A job is a routine's code, its frame and its blocks.
JOB = 6

# The shared words. Those that threads spin on have a cache line each.
_TAKEN, _PAUSED, _ALONE, _JOB, _UNCLAIMED, _UNFINISHED, _ASLEEP = 0, 1, 2, 3, 16, 32, 48
_MOST_HELPERS = 63
# About 50 microseconds, which spans the gap between two passes.
_SPINS = 100_000
_NAP_MICROSECONDS = 20
# A helper that is so many naps late has no core. Then the caller takes so many chunks alone.
_LATE, _WITHOUT_HELP = 8, 4096


class _Team:
    def __init__(self) -> None:
        self.words, self.locks = np.zeros(_ASLEEP + _MOST_HELPERS, np.int64), np.zeros(_MOST_HELPERS + 1, np.int64)
        self.helpers, self.guard = 0, threading.Lock()
        self.locks[-1] = _held_lock()

    def grow(self, helpers: int) -> None:
        with self.guard:
            for k in range(self.helpers, helpers):
                self.locks[k] = lock = _held_lock()
                serve = _serve(words=self.words, lock=lock, wait=_python_function("PyThread_acquire_lock"))
                threading.Thread(target=serve, args=(k,), name="flowopt helper", daemon=True).start()
                self.helpers = k + 1


def dispatcher(threads: int) -> Routine:
    """`routine(chunks, job)`: the job's routine for each chunk, on up to so many threads."""
    team, helpers = _team(os.getpid()), min(threads - 1, _MOST_HELPERS)
    team.grow(helpers)
    wake, nap = map(_python_function, ("PyThread_release_lock", "PyThread_acquire_lock_timed"))
    return _dispatch(words=team.words, locks=team.locks, helpers=helpers, wake=wake, nap=nap)


@contextmanager
def paused() -> Iterator[None]:
    """For work that has a thread on each core already."""
    team = _team(os.getpid())
    with team.guard:
        team.words[_PAUSED] += 1
    try:
        yield
    finally:
        with team.guard:
            team.words[_PAUSED] -= 1


@cache
def _team(_process: int) -> _Team:
    return _Team()


@cache
def _python_function(name: str) -> int:
    """Python's locks are the portable way to sleep, and need no interpreter lock."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def _held_lock() -> int:
    lock = ctypes.CFUNCTYPE(ctypes.c_void_p)(_python_function("PyThread_allocate_lock"))()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(_python_function("PyThread_acquire_lock"))(lock, 1)
    return int(lock)


@inlined
def _run(job: Ints, chunk: int) -> None:
    call_address(job[0], job[1], chunk, job[2], job[3], job[4], job[5])


@inlined
def _take_chunks(words: Ints) -> None:
    # The job is read only after a claim, and stays as it is until that chunk is finished.
    while True:
        left = advance_counter(at(words, _UNCLAIMED), -1)
        if left <= 0:
            return
        _run(at(words, _JOB), left - 1)
        advance_counter(at(words, _UNFINISHED), -1)


@routine
def _dispatch(chunks: int, job: Ints, *, words: Ints, locks: Ints, helpers: int, wake: int, nap: int) -> None:
    words[_ALONE] = max(words[_ALONE] - chunks, 0)
    is_alone = chunks * CHUNK < SHORTEST_SHARED or not helpers or words[_PAUSED] or words[_ALONE]
    if is_alone or exchange(at(words, _TAKEN), 1):
        for chunk in range(chunks):
            _run(job, chunk)
        return
    for k in range(JOB):
        words[_JOB + k] = job[k]
    words[_UNFINISHED] = chunks
    exchange(at(words, _UNCLAIMED), chunks)
    for k in range(min(helpers, chunks // 4)):
        if exchange(at(words, _ASLEEP + k), 0):
            call_address(wake, locks[k])
    _take_chunks(words)
    spins = 0
    while peek(at(words, _UNFINISHED)):
        spins += 1
        if spins > _SPINS:  # On a busy machine the helper may be waiting for this core.
            call_address(nap, locks[_MOST_HELPERS], _NAP_MICROSECONDS, 0)
    words[_ALONE] = _WITHOUT_HELP * (spins > _SPINS + _LATE)
    exchange(at(words, _TAKEN), 0)


@routine
def _serve(k: int, *, words: Ints, lock: int, wait: int) -> None:
    while True:
        for _ in range(_SPINS):
            if peek(at(words, _UNCLAIMED)) > 0:
                _take_chunks(words)
                break
        else:
            exchange(at(words, _ASLEEP + k), 1)
            call_address(wait, lock, 1)
