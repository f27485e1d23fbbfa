"""Machine code on disk, keyed by everything that went into it.

Numba's own cache needs a writable, importable source file, misses changes in the functions that one calls,
and fails on a damaged file. This one holds a checksummed file for each function, and is only ever a saving:
whatever cannot be read is compiled again, and whatever cannot be written is kept in memory.
"""

import contextlib
import hashlib
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import llvmlite
import numba
import platformdirs
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from flowopt.kernels import native
from flowopt.kernels.jit import OPTIONS
from flowopt.progress import announce, still_working

SIZE_LIMIT = 256 * 2**20
_SUFFIX = ".kernel"
# The name of a function's file or of its draft. The folder may hold other files.
_OURS = re.compile(r"[0-9a-f]{32}\.kernel(\.\d+\.\d+)?")
_SAVES_BETWEEN_TRIMS = 100
# Numba's settings, but for those with no bearing on our code: the count of threads differs in a sweep's workers.
_SETTING = re.compile("(?!.*(THREAD|CUDA|CACHE|GDB))[A-Z][A-Z0-9_]*")

# By key: the address of the code, and the object file that it came from.
_loaded: dict[str, tuple[int, bytes]] = {}
_compilations = 0


def folder() -> Path:
    """Where compiled code is kept."""
    return Path(os.environ.get("FLOWOPT_CACHE_DIR") or platformdirs.user_cache_dir("flowopt"))


def clear_cache() -> None:
    """Delete all compiled code from the disk. It is compiled again when next needed."""
    for path in _files():
        path.unlink(missing_ok=True)


def compilations() -> int:
    """How many functions this process has compiled, as opposed to loaded."""
    return _compilations


def functions_in_use() -> int:
    """How many functions this process has compiled or loaded."""
    return len(_loaded)


def machine_code(identity: str, define: Callable[[str], tuple[Callable[..., None], Any]]) -> int:
    """The address of a C function that Numba compiles. Only if it is new does `define(key)` give it and its type."""

    def build(key: str) -> bytes:
        compiled = numba.cfunc((definition := define(key))[1], **OPTIONS)(definition[0])
        return native.loop_code(compiled.inspect_llvm(), compiled.native_name, f"flowopt_{key}")

    return _cached(identity, build)


def emitted_code(identity: str, emit: Callable[[str], ir.Module], size: int) -> int:
    """The same for a graph of so many nodes, of which `emit(name)` gives the instructions."""
    return _cached(identity, lambda key: native.graph_code(emit(f"flowopt_{key}"), size))


def _cached(identity: str, build: Callable[[str], bytes]) -> int:
    key = hashlib.sha256((_environment() + _settings() + identity).encode()).hexdigest()[:32]
    if key not in _loaded:
        with global_compiler_lock:
            if key not in _loaded:
                code = _load(path := folder() / (key + _SUFFIX)) or _compiled(path, partial(build, key))
                _loaded[key] = native.link(code, f"flowopt_{key}"), code
    return _loaded[key][0]


def _compiled(path: Path, build: Callable[[], bytes]) -> bytes:
    global _compilations
    if _compilations == 0 and not _files():
        announce("flowopt is compiling, which takes some seconds. Later runs load the result from disk.")
    still_working()
    _save(path, code := build())
    _compilations += 1
    return code


@cache
def _environment() -> str:
    """A digest of what machine code depends on beside its own source: this layer, the compilers and the processor."""
    compilers = sys.version, numba.__version__, llvmlite.__version__
    digest = hashlib.sha256(repr((compilers, _codegen().magic_tuple())).encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _settings() -> str:
    """Numba's settings, as its compiler would find them now."""
    numba.config.reload_config()
    return repr(sorted(item for item in vars(numba.config).items() if _SETTING.fullmatch(item[0])))


def _files() -> list[Path]:
    return [path for path in folder().glob(f"*{_SUFFIX}*") if _OURS.fullmatch(path.name)]


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user and root can write to a file or folder. Windows does not tell by these fields."""
    return sys.platform == "win32" or (status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022)


def _require_private(place: Path) -> None:
    """What is loaded is run, so a folder that others can write to counts as one that cannot be used."""
    if not _is_private(place.stat()):
        warnings.warn(
            f"Other users can write to {place}, so flowopt keeps no compiled code there and compiles afresh. "
            "Make it private with chmod 700, or set FLOWOPT_CACHE_DIR to a folder of your own.",
            stacklevel=1,
        )
        raise PermissionError(place)


def _codegen() -> Any:
    return cpu_target.target_context.codegen()


def _load(path: Path) -> bytes | None:
    try:
        _require_private(path.parent)
        with path.open("rb") as file:
            content = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, payload = content[:32], content[32:]
    if hashlib.sha256(payload).digest() != checksum:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # The least recently used files are the first to go.
    return payload


def _save(path: Path, payload: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        _require_private(path.parent)
        draft = path.with_name(f"{path.name}.{os.getpid()}.{threading.get_ident()}")
        draft.touch(mode=0o644)
        draft.write_bytes(hashlib.sha256(payload).digest() + payload)
        draft.replace(path)
        if _compilations % _SAVES_BETWEEN_TRIMS == 0:
            _trim()


def _trim() -> None:
    files = [(path.stat(), path) for path in _files()]
    size = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        size += status.st_size
        if size > SIZE_LIMIT:
            path.unlink(missing_ok=True)
