"""Machine code on disk, keyed by everything that went into it.

Numba's own cache needs a writable, importable source file, misses changes in the functions that one calls,
and fails on a damaged file. This one holds a checksummed file for each function, and is only ever a saving:
whatever cannot be read is compiled again, and whatever cannot be written is kept in memory.
"""

import contextlib
import hashlib
import os
import pickle
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from flowopt.kernels.jit import OPTIONS
from flowopt.progress import announce

SIZE_LIMIT = 256 * 2**20
_SUFFIX = ".kernel"
_SAVES_BETWEEN_TRIMS = 100

# By key: the address of the code, and the library that owns it.
_loaded: dict[str, tuple[int, Any]] = {}
_compilations = 0


def folder() -> Path:
    """Where compiled code is kept."""
    return Path(os.environ.get("FLOWOPT_CACHE_DIR") or platformdirs.user_cache_dir("flowopt"))


def clear_cache() -> None:
    """Delete all compiled code from the disk. It is compiled again when next needed."""
    for path in folder().glob(f"*{_SUFFIX}*"):
        path.unlink(missing_ok=True)


def compilations() -> int:
    """How many functions this process has compiled, as opposed to loaded."""
    return _compilations


def functions_in_use() -> int:
    """How many functions this process has compiled or loaded."""
    return len(_loaded)


def machine_code(identity: str, define: Callable[[str], tuple[Callable[..., None], Any]]) -> int:
    """The address of a C function. Only if it is new does `define(key)` supply its source and signature."""
    key = hashlib.sha256((_environment() + identity).encode()).hexdigest()[:32]
    if key not in _loaded:
        with global_compiler_lock:
            if key not in _loaded:
                path = folder() / (key + _SUFFIX)
                name, library = _load(path) or _compile(path, *define(key))
                _loaded[key] = library.get_pointer_to_function(name), library
    return _loaded[key][0]


@cache
def _environment() -> str:
    """A digest of what machine code depends on beside its own source: this layer, Numba and the processor."""
    digest = hashlib.sha256(repr((numba.__version__, _codegen().magic_tuple())).encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _codegen() -> Any:
    return cpu_target.target_context.codegen()


def _load(path: Path) -> tuple[str, Any] | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, payload = content[:32], content[32:]
    if hashlib.sha256(payload).digest() != checksum:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # The least recently used files are the first to go.
    name, serialized = pickle.loads(payload)
    return name, _codegen().unserialize_library(serialized)


def _compile(path: Path, function: Callable[..., None], signature: Any) -> tuple[str, Any]:
    global _compilations
    if _compilations == 0 and not any(path.parent.glob(f"*{_SUFFIX}")):
        announce("flowopt is compiling, which takes some seconds. Later runs load the result from disk.")
    compiled = numba.cfunc(signature, **OPTIONS)(function)
    payload = pickle.dumps((compiled.native_name, compiled._library.serialize_using_object_code()))
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        draft = path.with_name(f"{path.name}.{os.getpid()}.{threading.get_ident()}")
        draft.write_bytes(hashlib.sha256(payload).digest() + payload)
        draft.replace(path)
        if _compilations % _SAVES_BETWEEN_TRIMS == 0:
            _trim()
    _compilations += 1
    return compiled.native_name, compiled._library


def _trim() -> None:
    files = [(path.stat(), path) for path in folder().glob(f"*{_SUFFIX}*")]
    size = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        size += status.st_size
        if size > SIZE_LIMIT:
            path.unlink(missing_ok=True)
