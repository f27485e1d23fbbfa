"""Timing, checking and reporting."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import numpy as np

_SECONDS = 0.6


def best_time(work: Callable[[], Any]) -> tuple[float, Any]:
    """The least of several times after a first call, which may compile, and the result."""
    result, times = work(), []
    while len(times) < 2 or (sum(times) < _SECONDS and len(times) < 200):
        began = perf_counter()
        work()
        times.append(perf_counter() - began)
    return min(times), result


def race(
    job: str,
    ours: Callable[[], Any],
    peers: Mapping[str, Callable[[], Any]],
    target: float,
    rtol: float = 1e-9,
    compared: Callable[[Any], Any] = np.asarray,
) -> None:
    """Time flowopt against the fastest of some peers, all of which must agree with it in `compared`."""
    seconds, answer = best_time(ours)
    times = {}
    for name, peer in peers.items():
        times[name], theirs = best_time(peer)
        np.testing.assert_allclose(
            compared(theirs), compared(answer), rtol=rtol, atol=rtol * 1e-3, equal_nan=False, err_msg=name
        )
    on_one = [time for name, time in times.items() if "pmap" not in name]
    report(job, seconds, times, target, f"({min(on_one) / seconds:.2f}x without pmap)" * (len(on_one) < len(times)))


def report(job: str, seconds: float, peers: Mapping[str, float], target: float | None, note: str = "") -> None:
    name = min(peers, key=peers.__getitem__)
    ratio = peers[name] / seconds
    verdict = "" if target is None else f"target {target:g}: {'met' if ratio >= target else 'MISSED'}"
    print(
        f"  {job:38} {show(seconds)}   {name:26} {show(peers[name])}  {ratio:6.2f}x  {verdict}  {note}".rstrip(),
        flush=True,
    )


def python(*arguments: str, **environment: str) -> str:
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True).stdout


def show(seconds: float) -> str:
    scale, unit = (1, "s ") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:6.3g} {unit}"
