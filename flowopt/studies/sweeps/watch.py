"""What a cell reads as it runs, beyond what it refers to: files, globals that text names, and global generators."""

import hashlib
import os
import pickle
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import module_from_spec
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from flowopt.studies.sweeps.references import is_installed, is_library

# What these modules read decides no result: source files, caches, the machine, and a cluster's own traffic.
_HOUSEKEEPING = re.compile(
    r"(importlib|linecache|logging|warnings|ctypes|platform|psutil|threadpoolctl|numba|flowopt\.kernels"
    r"|joblib\.externals|distributed|tornado|ipykernel|IPython)\b"
)
_CLUSTER = re.compile(r"(distributed|dask\.sizeof|tornado)\b")
_MACHINE = ("/proc/", "/sys/")
_FILES = ("open", "sqlite3.connect", "os.listdir", "os.scandir", "os.mkdir", "os.rename")
_OUTSIDE = ("subprocess.Popen", "os.system", "socket.connect")
_EVENTS = frozenset((*_FILES, *_OUTSIDE, "sys._getframe"))
_GENERATORS: dict[Any, Callable[[], Any]] = {np.random: partial(np.random.get_state, False), random: random.getstate}
_SEEDERS = {module: module.seed for module in _GENERATORS}
_LARGEST_HASHED = 2**22


@dataclass(eq=False)
class Reads:
    # By absolute path, the `contents` of each file or folder when it was first read.
    files: dict[str, Any] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)
    # The globals that a library may have looked up in the cell's frames, as pandas does for "a > @cut".
    names: set[str] = field(default_factory=set)
    # What else it did that no later sweep could check.
    unseen: str | None = None


_active: list[Reads] = []
_thread = threading.local()


def contents(path: str) -> Any:
    """A value that changes with a file's bytes or a folder's names. A large file is known by its size and time."""
    with suppress(OSError):
        if os.path.isdir(path):
            return sorted(os.listdir(path))
        if os.path.isfile(path):
            if (status := os.stat(path)).st_size > _LARGEST_HASHED:
                return status.st_size, status.st_mtime_ns
            return hashlib.sha256(Path(path).read_bytes()).digest()
    return None


@contextmanager
def watching() -> Iterator[Reads]:
    _add_audit_hook()
    _separate_cluster(len(sys.modules))
    reads, before = Reads(), {module: pickle.dumps(state()) for module, state in _GENERATORS.items()}

    def has_drawn(module: Any) -> bool:
        return module in before and pickle.dumps(_GENERATORS[module]()) != before[module]

    def seed(module: Any, *arguments: Any, **keywords: Any) -> None:
        # No event tells of seeding, after which a generator's past no longer matters.
        if any(given is not None for given in (*arguments, *keywords.values())) and not has_drawn(module):
            before.pop(module, None)
        _SEEDERS[module](*arguments, **keywords)

    for module in _SEEDERS:
        module.seed = partial(seed, module)
    _active.append(reads)
    try:
        yield reads
    finally:
        _active.remove(reads)
        for module, seeder in _SEEDERS.items():
            module.seed = seeder
    for module in filter(has_drawn, _GENERATORS):
        reads.unseen = f"it draws from {module.__name__} without first calling {module.__name__}.seed with a value"


@cache
def _separate_cluster(_modules_loaded: int) -> None:
    """Give a cluster's modules a `random` of their own. A worker's heartbeat draws from it while a cell runs."""
    if "distributed" not in sys.modules:
        return
    own = module_from_spec(random.__spec__)
    random.__spec__.loader.exec_module(own)  # type: ignore[union-attr]
    functions = filter(str.islower, random.__all__)
    twins = {id(random): own} | {id(getattr(random, name)): getattr(own, name) for name in functions}
    for name, module in sys.modules.copy().items():
        if _CLUSTER.match(name):
            names = getattr(module, "__dict__", {})
            names.update({key: twins[id(value)] for key, value in names.copy().items() if id(value) in twins})


@cache
def _add_audit_hook() -> None:
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _active and event in _EVENTS and not getattr(_thread, "is_busy", False):
        _thread.is_busy = True  # looking at files and frames raises events too
        try:
            frame: FrameType | None = sys._getframe(1)
            libraries = []
            while frame and is_library(frame.f_globals) and frame.f_globals.get("__package__") != __package__:
                libraries.append(frame)
                frame = frame.f_back
            if not any(_HOUSEKEEPING.match(str(each.f_globals.get("__name__"))) for each in libraries):
                for reads in _active.copy():
                    _note(reads, event, arguments, libraries, frame)
        finally:
            _thread.is_busy = False


def _note(reads: Reads, event: str, arguments: Any, libraries: list[FrameType], caller: FrameType | None) -> None:
    if event in _OUTSIDE:
        reads.unseen = f"it depends on another program ({event})"
    elif event == "sys._getframe":
        texts = [value for each in libraries for value in list(each.f_locals.values()) if type(value) is str]
        reads.names |= {*re.findall(r"\w+", " ".join(texts))} & {*(caller.f_globals if caller else ())}
    elif not isinstance(given := arguments[event == "os.rename"], int):
        path = os.path.abspath(os.fsdecode(given or "."))
        flags = arguments[2] if event == "open" else os.O_WRONLY * (event in ("os.mkdir", "os.rename"))
        # To open a folder, or to make one that is there, says nothing of what it holds.
        if event in ("open", "os.mkdir") and os.path.isdir(path):
            return
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            reads.written.add(path)
        elif not (path in reads.files or path in reads.written or path.startswith(_MACHINE) or is_installed(path)):
            reads.files[path] = contents(path)
