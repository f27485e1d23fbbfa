"""The finished cells of a sweep, one file each in a folder."""

import hashlib
import os
import pickle
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flowopt.studies.sweeps.fingerprint import Fingerprints


def serialize(value: Any) -> bytes:
    """Pickle a value, even one that holds a lambda or an instance of a local class."""
    from joblib import wrap_non_picklable_objects

    try:
        # First by name, so that a script's own classes come back as themselves and not as copies.
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return pickle.dumps(wrap_non_picklable_objects(value, keep_wrapper=False))


class Checkpoint:
    """Each file is named by the fingerprint of its call, so none is ever stale, and no other is touched."""

    def __init__(
        self, folder: str | os.PathLike[str], function: Callable[..., Any], cells: Sequence[dict[str, Any]]
    ) -> None:
        folder = Path(folder).expanduser().absolute()  # a cell may change the working directory
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"checkpoint names a folder, but {folder} is a file. Choose another name.")
        fingerprint = Fingerprints()
        source = fingerprint(function)
        copies: Counter[str] = Counter()  # a value listed twice is two cells, which differ if they are random
        self._files = []
        for cell in cells:
            call = source, [(name, fingerprint(cell[name])) for name in sorted(cell)]
            key = hashlib.sha256(repr(call).encode()).hexdigest()
            self._files.append(folder / f"{key}-{copies[key]}.cell")
            copies[key] += 1
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # fail now, and not after the first hour's work

    def load(self, index: int) -> dict[Any, Any] | None:
        """The cell's result, or None if it has to be computed."""
        try:
            return pickle.loads(self._files[index].read_bytes())
        except Exception:  # absent, cut short by a power failure, or naming a class that is gone
            return None

    def save(self, index: int, result: dict[Any, Any]) -> None:
        """Store the cell's result, whole or not at all."""
        draft = self._files[index].with_suffix(f".{uuid.uuid4().hex}.part")
        try:
            draft.write_bytes(serialize(result))
            draft.replace(self._files[index])
        finally:
            draft.unlink(missing_ok=True)
