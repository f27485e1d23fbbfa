"""A worker imports modules from their files, and is then brought to the state that they have in the sweep's process."""

import decimal
import importlib
import os
import pickle
import random
import sys
import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import mpmath
import numpy as np

from flowopt.studies.sweeps.checkpoint import cloudpickled
from flowopt.studies.sweeps.fingerprint import Fingerprints
from flowopt.studies.sweeps.references import is_library

# Copies of one generator would give every worker the same numbers.
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_ABSENT = "no such attribute"
_lock = threading.Lock()
# The token of the snapshot that this worker last took on.
_restored = ""


class _Attribute(NamedTuple):
    module: str
    # Dotted, for a member of a class or a function.
    path: str
    digest: str
    # None if the value cannot be pickled.
    pickled: bytes | None


class ModuleSnapshot:
    """The attributes of modules that some values refer to, and the precisions of mpmath and decimal."""

    def __init__(self, values: Iterable[Any]) -> None:
        fingerprint, attributes = Fingerprints(strict=False), []
        for value in values:
            fingerprint(value)
        # Functions come last, since their digests include the data that they read.
        for (module, path), value in sorted(fingerprint.attributes.items(), key=lambda item: callable(item[1])):
            if module not in ("__main__", "sys") and not isinstance(value, _GENERATORS):
                pickled = None
                with suppress(Exception):
                    pickled = cloudpickled(value)
                attributes.append(_Attribute(module, path, fingerprint(value), pickled))
        # While this stays the same, local workers can be used again.
        own = [each[:3] for each in attributes if not is_library(vars(sys.modules[each.module]))]
        self.state = own, fingerprint.environment, os.getcwd()
        # joblib sends a large array to each worker once.
        packed = pickle.dumps((attributes, mpmath.mp.prec, decimal.getcontext()))
        self.payload = uuid.uuid4().hex, np.frombuffer(packed, np.uint8)


def restore(token: str, packed: np.ndarray) -> None:
    """On a worker: replace what differs. What is the same keeps its identity, as a sentinel must."""
    global _restored
    with _lock:
        if _restored == token:
            return
        attributes, mpmath.mp.prec, context = pickle.loads(packed.data)
        decimal.setcontext(context)
        fingerprint = Fingerprints(strict=False)
        for module, path, digest, pickled in attributes:
            *owners, name = path.split(".")
            try:
                owner = reduce(getattr, owners, importlib.import_module(module))
            except ImportError:  # the cell will report it, if it needs the module
                continue
            own = getattr(owner, name, _ABSENT) if name.startswith("__") else vars(owner).get(name, _ABSENT)
            if fingerprint(own) == digest:
                continue
            if pickled is None:
                raise pickle.PicklingError(
                    f"{module}.{path} is different on the worker, and cannot be sent. Create it inside the function."
                )
            setattr(owner, name, pickle.loads(pickled))
            fingerprint = Fingerprints(strict=False)
        _restored = token
