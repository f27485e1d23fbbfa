"""The finished cells of a sweep, one file each in a folder."""

import decimal
import hashlib
import os
import pickle
import sys
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mpmath
from joblib import wrap_non_picklable_objects

from flowopt.studies.sweeps.fingerprint import Fingerprints
from flowopt.studies.sweeps.watch import Reads, contents

# Their versions count even for a function that does not name them, since flowopt computes with them.
_LIBRARIES = ("mpmath", "numba", "numpy", "pandas", "scipy", "sympy")


def cloudpickled(value: Any) -> bytes:
    """By joblib's own cloudpickle, which knows the classes that it has sent to workers when they come back."""
    return pickle.dumps(wrap_non_picklable_objects(value, keep_wrapper=False))


def serialize(value: Any) -> bytes:
    """Pickle a value, even one that holds a lambda or an instance of a local class."""
    try:
        # First by name, so that a script's own classes come back as themselves and not as copies.
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return cloudpickled(value)


class Checkpoint:
    """Each file is named by the fingerprint of its call, and lists what else the call read. No other is touched."""

    def __init__(
        self, folder: str | os.PathLike[str], function: Callable[..., Any], cells: Sequence[dict[str, Any]]
    ) -> None:
        folder = Path(folder).expanduser().absolute()  # a cell may change the working directory
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"checkpoint names a folder, but {folder} is a file. Choose another name.")
        fingerprint = self._fingerprint = Fingerprints()
        settings = mpmath.mp.prec, decimal.getcontext().prec, decimal.getcontext().rounding
        source = fingerprint(function), sys.version_info[:2], [*map(version, _LIBRARIES)], settings
        copies: Counter[str] = Counter()  # a value listed twice is two cells, which differ if they are random
        self._files = []
        for cell in cells:
            call = source, [(name, fingerprint(cell[name])) for name in sorted(cell)]
            key = hashlib.sha256(repr(call).encode()).hexdigest()
            self._files.append(folder / f"{key}-{copies[key]}.cell")
            copies[key] += 1
        self._namespaces = list(fingerprint.namespaces.values())
        # Compiled libraries, such as HDF5, raise no audit events. So a file counts once it is mentioned.
        described, self._mentioned = cache(lambda path: (os.path.abspath(path), contents(path))), []
        is_data = cache(lambda path: os.path.isfile(path) and os.path.getsize(path) and not path.endswith(".py"))
        shared = [*filter(is_data, fingerprint.paths(function))]
        for cell in cells:
            own = [path for value in cell.values() for path in fingerprint.paths(value) if is_data(path)]
            self._mentioned.append([*map(described, shared + own)])
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # fail now, and not after the first hour's work

    def load(self) -> dict[int, dict[Any, Any]]:
        """The stored results by index: none if anything that one of them read has changed.

        What one cell reads may reach the others through a cache in memory.
        """
        results, now = {}, cache(contents)
        for index, file in enumerate(self._files):
            try:
                result, files, names = pickle.loads(file.read_bytes())
                is_stale = any(now(path) != then for path, then in files.items()) or self._globals(names) != names
            except Exception:  # absent, cut short by a power failure, or naming a class that is gone
                continue
            if is_stale:
                for stale in self._files:
                    stale.unlink(missing_ok=True)
                return {}
            results[index] = result
        return results

    def _globals(self, names: Iterable[str]) -> dict[str, set[str]]:
        return {name: {self._fingerprint(each[name]) for each in self._namespaces if name in each} for name in names}

    def save(self, index: int, result: dict[Any, Any], reads: Reads) -> None:
        """Store the cell's result, whole or not at all."""
        if reads.unseen:
            raise ValueError(f"a later sweep could not tell if the result still holds: {reads.unseen}")
        files = {path: then for path, then in self._mentioned[index] if path not in reads.written} | reads.files
        draft = self._files[index].with_suffix(f".{uuid.uuid4().hex}.part")
        try:
            draft.write_bytes(serialize((result, files, self._globals(reads.names))))
            draft.replace(self._files[index])
        finally:
            draft.unlink(missing_ok=True)
