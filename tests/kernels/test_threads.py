import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numba
import pytest
import scipy.linalg  # noqa: F401
from threadpoolctl import threadpool_info, threadpool_limits

from flowopt.kernels import threads


def blas_threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def run(action, blocks, size=10**9):
    class Worker:
        inner_size, callbacks = size, ()

        def __call__(self, _):
            action()

    threads.run_workers(lambda _: Worker(), blocks=blocks, calls=1, description="", total=1)


@pytest.mark.parametrize(("blocks", "size", "expected"), [(8, 10**9, 1), (1, 10**9, 3), (8, 1, 3)])
def test_blas_is_serial_only_under_work_that_is_shared(blocks, size, expected):
    seen = set()
    with threadpool_limits(3, "blas"):
        run(lambda: seen.update(blas_threads()), blocks, size)
        assert (seen, blas_threads()) == ({expected}, {3})


def test_calls_that_overlap_leave_blas_as_it_was():
    first_is_in, second_is_in = threading.Event(), threading.Event()
    limits = threadpool_limits(3, "blas")
    with limits, ThreadPoolExecutor(1) as pool:
        second = pool.submit(lambda: first_is_in.wait(20) and run(lambda: (second_is_in.set(), done.wait(20)), 2))
        done = threading.Event()
        run(lambda: (first_is_in.set(), second_is_in.wait(20)), 2)
        done.set()
        second.result()
        assert blas_threads() == {3}


def test_a_quota_limits_the_threads_unless_their_number_is_set(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 3)
    monkeypatch.setattr(threads, "_cores", threads._cores.__wrapped__)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 64)
    monkeypatch.setattr(numba, "get_num_threads", lambda: 64)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    assert threads.thread_count() == 3
    monkeypatch.setenv("NUMBA_NUM_THREADS", "64")
    assert threads.thread_count() == 64


def test_set_num_threads_is_obeyed_and_numba_s_threads_are_not_started():
    script = """
import os
os.environ["NUMBA_NUM_THREADS"] = "4"
import numba
from numba.np.ufunc import parallel
from flowopt.kernels.threads import thread_count
print(thread_count(), parallel._is_initialized)
numba.set_num_threads(3)
print(thread_count())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["4", "False", "3"]
