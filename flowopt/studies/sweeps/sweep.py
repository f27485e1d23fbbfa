"""Run a function over a grid of arguments, and collect a table."""

from __future__ import annotations

import inspect
import itertools
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from flowopt.errors import RunWarning
from flowopt.progress import progress
from flowopt.studies.sweeps.checkpoint import Checkpoint
from flowopt.studies.sweeps.fingerprint import OpaqueValueError
from flowopt.studies.sweeps.workers import CellResult, describe, run_calls

if TYPE_CHECKING:
    import pandas as pd

MAX_CELLS = 1_000_000

Cell = dict[str, Any]


def sweep(
    function: Callable[..., Mapping[Any, Any]],
    grid: Mapping[str, Iterable[Any]],
    *,
    n_jobs: int = 1,
    checkpoint: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """Call ``function(**cell)`` for every combination of the grid's values.

    Parameters
    ----------
    function : callable
        Takes the grid's names as keywords and returns a dict. If it raises, that cell is recorded as
        failed, the others go on, and the sweep ends with one `RunWarning`.
    grid : dict
        ``{name: values}``, making at most a million cells. The last name varies fastest.
    n_jobs : int
        The number of worker processes; -1 is one for each core. With 1, the cells run in this process,
        unless an enclosing ``joblib.parallel_config`` sends them elsewhere, such as to a Dask cluster.
    checkpoint : path, optional
        A folder that keeps each cell as it finishes. A later sweep computes only the cells that are new or
        that failed; or all, if `function` or anything that it refers to or reads has changed.

    Returns
    -------
    pandas.DataFrame
        One row for each cell, in the grid's order: the arguments, the returned entries, and ``error``,
        which is None or the exception as text. A returned entry whose name is ``error`` or one of the
        grid's gets the prefix ``result_``; an argument named ``error`` gets the prefix ``grid_``. A column that holds a
        `Scheme` or a `Dynamics` is followed by one of their names, with the suffix ``_name``.

    Examples
    --------
    >>> sweep(lambda a, b: {"product": a * b}, {"a": [1, 2], "b": [10, 20]})["product"].tolist()
    [10, 20, 20, 40]
    """
    cells = _cells(grid)
    _check_function(function, cells[0])
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a number of workers, or -1 for one on each core, not {n_jobs!r}.")
    store = None
    if checkpoint is not None:
        try:
            store = Checkpoint(checkpoint, function, cells)
        except OpaqueValueError as error:
            warnings.warn(
                f"This sweep runs without its checkpoint: it refers to a value in which a change could not "
                f"be seen ({error}). Create that value inside the function.",
                RunWarning,
                stacklevel=2,
            )

    outcomes = {index: CellResult(result) for index, result in (store.load() if store else {}).items()}
    calls = {index: partial(function, **cell) for index, cell in enumerate(cells) if index not in outcomes}
    unsaved = {}
    with progress("sweep", len(calls)) as report, closing(run_calls(calls, n_jobs, store is not None)) as finished:
        for done, (index, outcome) in enumerate(finished, 1):
            outcomes[index] = outcome
            if store and outcome.reads and outcome.error is None:
                try:
                    store.save(index, outcome.result, outcome.reads)
                except Exception as error:  # a full disk or an unpicklable entry must not cost the result
                    unsaved[index] = describe(error)
            report(done)

    failed = {index: outcome.error for index, outcome in outcomes.items() if outcome.error is not None}
    _warn("failed; see the table's column 'error'", failed, cells)
    _warn("are in the table but could not be saved in the checkpoint", unsaved, cells)
    return _table(cells, [outcomes[index] for index in range(len(cells))])


def _cells(grid: Mapping[str, Iterable[Any]]) -> list[Cell]:
    if not isinstance(grid, Mapping) or not all(isinstance(name, str) for name in grid):
        raise TypeError("grid must be a dict from argument names to values, such as {'step': [0.1, 0.01]}.")
    if not grid:
        raise ValueError("grid is empty. Give it an argument's values, such as {'step': [0.1, 0.01]}.")
    axes = []
    for name, values in grid.items():
        if isinstance(values, str | bytes) or not np.iterable(values):
            raise TypeError(f"grid[{name!r}] must be a list of values. For one value, write [{values!r}].")
        axes.append(list(itertools.islice(values, MAX_CELLS + 1)))
        if not axes[-1]:
            raise ValueError(f"grid[{name!r}] has no values, so there is nothing to run.")
        if math.prod(map(len, axes)) > MAX_CELLS:
            raise ValueError(f"grid has over {MAX_CELLS:,} cells. Let each cell run a batch of the values.")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*axes)]


def _check_function(function: Callable[..., Any], cell: Cell) -> None:
    try:
        inspect.signature(function, follow_wrapped=False).bind(**cell)
    except TypeError as error:
        raise TypeError(f"function must take the grid's names {list(cell)} as keywords: {error}") from None
    except ValueError:  # compiled functions need not have a signature
        pass


def _warn(what: str, errors: Mapping[int, str], cells: list[Cell]) -> None:
    if errors:
        first = min(errors)
        arguments = ", ".join(f"{name}={_names([value])[0]!s:.40}" for name, value in cells[first].items())
        message = f"{len(errors)} of {len(cells)} cells {what}. The first, at {arguments}: {errors[first]}"
        warnings.warn(message, RunWarning, stacklevel=3)


def _table(cells: list[Cell], outcomes: list[CellResult]) -> pd.DataFrame:
    import pandas as pd

    returned = dict.fromkeys(name for outcome in outcomes for name in outcome.result)
    taken = {"error", *cells[0], *returned}

    def renamed(prefix: str, name: str) -> str:
        while name in taken:
            name = prefix + name
        taken.add(name)
        return name

    def add(name: Any, values: list[Any]) -> None:
        columns[name] = _column(values)
        if any(map(_is_typed, values)):
            columns[renamed("_", f"{name}_name")] = _column(_names(values))

    columns: dict[Any, pd.Series] = {}
    for name in cells[0]:
        add(renamed("grid_", name) if name == "error" else name, [cell[name] for cell in cells])
    for name in returned:
        entries = [outcome.result.get(name) for outcome in outcomes]
        label = renamed("result_", name) if name == "error" or name in cells[0] else name
        add(label, [math.nan if entry is None else entry for entry in entries])
    columns["error"] = pd.Series([outcome.error for outcome in outcomes], dtype=object)
    return pd.DataFrame(columns)


def _is_typed(value: Any) -> bool:
    """Whether it is a Scheme or a Dynamics. A sweep with none need not import them."""
    module = sys.modules.get("flowopt.dynamics.typed")
    return module is not None and isinstance(value, module.Typed)


def _names(values: list[Any]) -> list[Any]:
    """With a name in the place of each Scheme or Dynamics, which tells it from the other values."""
    typed = {id(value): value for value in values if _is_typed(value)}
    if not typed:
        return values
    from flowopt.dynamics.typed import qualifiers

    named = [(each.name, each) for each in typed.values()]
    ends = qualifiers([*((text, None) for text in values if isinstance(text, str)), *named])[-len(named) :]
    names = {key: each.name + end for (key, each), end in zip(typed.items(), ends, strict=True)}
    return [names.get(id(value), value) for value in values]


def _column(values: list[Any]) -> pd.Series:
    """A column of numbers or text where that loses nothing, and otherwise of the objects themselves."""
    import pandas as pd

    values = [each[()] if isinstance(each, np.ndarray) and each.ndim == 0 else each for each in values]
    scalars = all(np.isscalar(each) for each in values)
    too_long_for_float = [isinstance(each, Integral) and abs(int(each)) > 2**53 for each in values]
    if scalars and (not any(too_long_for_float) or all(isinstance(each, Integral) for each in values)):
        return pd.Series(values)
    return pd.Series(np.fromiter(values, object, len(values)), dtype=object)
