"""Make calls on joblib, so that whatever goes wrong with one of them touches no other."""

import pickle
import traceback
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from joblib import Parallel, delayed, effective_n_jobs
from joblib.externals.loky import get_reusable_executor
from joblib.parallel import LokyBackend, get_active_backend

from flowopt.progress import no_progress
from flowopt.studies.sweeps.checkpoint import cloudpickled, serialize
from flowopt.studies.sweeps.snapshot import ModuleSnapshot, restore
from flowopt.studies.sweeps.watch import Reads, watching

Call = Callable[[], Any]
# The state of the modules that the local workers were started for.
_started_for: Any = None


def describe(error: Exception) -> str:
    """The last line of a traceback."""
    return "".join(traceback.format_exception_only(error)).strip()


@dataclass
class CellResult:
    """What a call returned, or else why it failed."""

    result: dict[Any, Any]
    error: str | None = None
    reads: Reads | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the worker as bytes, since joblib gives up every call over one result that cannot travel."""
        try:
            return _unpickled_result, (serialize(self.result), self.error, self.reads)
        except Exception as error:
            return CellResult, ({}, f"the result cannot be sent from the worker: {describe(error)}")


def _unpickled_result(result: bytes, error: str | None, reads: Reads | None) -> CellResult:
    try:
        return CellResult(pickle.loads(result), error, reads)
    except Exception as unreadable:
        return CellResult({}, f"the worker's result cannot be read: {describe(unreadable)}")


@dataclass
class _LazyCall:
    """A call that is unpickled only as it is made. Dask hangs on a task that it cannot pack or unpack."""

    call: Call

    def __call__(self) -> Any:
        return self.call()

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return partial, (_call_pickled, cloudpickled(self.call))
        except Exception as error:
            return partial, (_refuse, f"the cell cannot be sent to a worker: {describe(error)}")


def _call_pickled(packed: bytes) -> Any:
    return pickle.loads(packed)()


def _refuse(reason: str) -> None:
    raise pickle.PicklingError(reason)


def _evaluate(index: int, call: Call, is_checkpointed: bool, *payload: Any) -> tuple[int, CellResult]:
    try:
        if payload:
            restore(*payload)
        with no_progress(), watching() if is_checkpointed else nullcontext() as reads:
            result = call()
        if not isinstance(result, Mapping):
            kind = type(result).__name__
            raise TypeError(f"function must return a dict, such as {{'value': x}}, not {kind}")
        return index, CellResult(dict(result), None, reads)
    except Exception as error:
        return index, CellResult({}, describe(error))


def _submit_watched(backend: Any, batch: Call, callback: Callable[[Any], None]) -> Future[Any]:
    """joblib's Dask backend tells nobody of a task that kills its worker, and so waits for it for ever."""

    def pass_on_error(future: Future[Any]) -> None:
        if (error := future.exception()) is not None:
            callback(error)

    future = type(backend).submit(backend, batch, callback)
    future.add_done_callback(pass_on_error)
    return future


def run_calls(
    calls: Mapping[int, partial[Any]], n_jobs: int, is_checkpointed: bool
) -> Generator[tuple[int, CellResult], None, None]:
    """Each call's index and outcome, as it finishes."""
    global _started_for
    workers = None if n_jobs == 1 else n_jobs  # None defers to parallel_config
    backend, count = get_active_backend()[0], effective_n_jobs(workers)
    payload: tuple[Any, ...] = ()
    is_loky, is_dask = isinstance(backend, LokyBackend), type(backend).__name__ == "DaskDistributedBackend"
    if is_dask:  # known by its name, since to import the class would import Dask
        backend.submit = partial(_submit_watched, backend)
    if calls and (is_dask or (count > 1 and not getattr(backend, "uses_threads", False))):
        values = {id(value): value for call in calls.values() for value in (call.func, *call.keywords.values())}
        modules = ModuleSnapshot(values.values())
        payload = modules.payload
        if is_loky and (is_checkpointed or modules.state != _started_for):
            # Workers left from an earlier call would still hold what they read or compiled then.
            get_reusable_executor(reuse=True).shutdown()
            _started_for = modules.state
    # loky must see large arrays, to share them.
    tasks = (
        delayed(_evaluate)(index, call if is_loky else _LazyCall(call), is_checkpointed, *payload)
        for index, call in calls.items()
    )
    parallel = Parallel(
        n_jobs=workers,
        return_as="generator_unordered" if backend.supports_return_generator else "list",
        batch_size=1 if is_checkpointed else "auto",  # in a batch, a finished cell waits unsaved for the others
        mmap_mode="c",  # shared arrays stay writable, as they are in a serial sweep
    )
    if backend.supports_return_generator:
        yield from parallel(tasks)
        return
    with parallel:
        while some := list(islice(tasks, count if is_checkpointed else max(count, len(calls) // 20))):
            yield from parallel(some)
