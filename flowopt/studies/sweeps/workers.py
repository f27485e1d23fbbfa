"""Make calls on joblib, so that whatever goes wrong with one of them touches no other."""

import pickle
import traceback
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from flowopt.progress import no_progress
from flowopt.studies.sweeps.checkpoint import serialize

Call = Callable[[], Any]


def describe(error: Exception) -> str:
    """The last line of a traceback."""
    return "".join(traceback.format_exception_only(error)).strip()


@dataclass
class Outcome:
    """What a call returned, or else why it failed."""

    result: dict[Any, Any]
    error: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the worker as bytes, since joblib gives up every call over one result that cannot travel."""
        try:
            return _arrive, (serialize(self.result), self.error)
        except Exception as error:
            return Outcome, ({}, f"the result cannot be sent from the worker: {describe(error)}")


def _arrive(result: bytes, error: str | None) -> Outcome:
    try:
        return Outcome(pickle.loads(result), error)
    except Exception as unreadable:
        return Outcome({}, f"the worker's result cannot be read: {describe(unreadable)}")


class _Sealed:
    """A call that is unpickled only as it is made. Dask hangs on a task that it cannot pack or unpack."""

    def __init__(self, call: Call) -> None:
        self.call = call

    def __call__(self) -> Any:
        return self.call()

    def __reduce__(self) -> tuple[Any, ...]:
        from joblib import wrap_non_picklable_objects

        try:
            packed = pickle.dumps(wrap_non_picklable_objects(self.call, keep_wrapper=False))
        except Exception as error:
            return partial, (_refuse, f"the cell cannot be sent to a worker: {describe(error)}")
        return partial, (_unseal, packed)


def _unseal(packed: bytes) -> Any:
    return pickle.loads(packed)()


def _refuse(reason: str) -> None:
    raise pickle.PicklingError(reason)


def _evaluate(index: int, call: Call) -> tuple[int, Outcome]:
    try:
        with no_progress():
            result = call()
        if not isinstance(result, Mapping):
            kind = type(result).__name__
            raise TypeError(f"function must return a dict, such as {{'value': x}}, not {kind}")
        return index, Outcome(dict(result))
    except Exception as error:
        return index, Outcome({}, describe(error))


def _submit_watched(backend: Any, batch: Call, callback: Callable[[Any], None]) -> Future[Any]:
    """joblib's Dask backend tells nobody of a task that kills its worker, and so waits for it for ever."""

    def pass_on_error(future: Future[Any]) -> None:
        if (error := future.exception()) is not None:
            callback(error)

    future = type(backend).submit(backend, batch, callback)
    future.add_done_callback(pass_on_error)
    return future


def run_calls(calls: Mapping[int, Call], n_jobs: int, kept: bool) -> Generator[tuple[int, Outcome], None, None]:
    """Each call's index and outcome, as it finishes. `kept` says that they go into a checkpoint."""
    from joblib import Parallel, delayed, effective_n_jobs
    from joblib.externals.loky import get_reusable_executor
    from joblib.parallel import LokyBackend, get_active_backend

    workers = None if n_jobs == 1 else n_jobs  # None defers to parallel_config
    backend = get_active_backend()[0]
    if type(backend).__name__ == "DaskDistributedBackend":  # to import the class would import Dask
        backend.submit = partial(_submit_watched, backend)
    if not isinstance(backend, LokyBackend):  # loky must see large arrays, to share them
        calls = {index: _Sealed(call) for index, call in calls.items()}
    elif kept and calls and effective_n_jobs(workers) > 1:
        # Workers left from an earlier call would still run the user's modules as they were before an edit.
        get_reusable_executor(reuse=True).shutdown()
    parallel = Parallel(
        n_jobs=workers,
        return_as="generator_unordered",
        batch_size=1 if kept else "auto",  # in a batch, a finished cell waits unsaved for the others
        mmap_mode="c",  # shared arrays stay writable, as they are in a serial sweep
    )
    return parallel(delayed(_evaluate)(index, call) for index, call in calls.items())
