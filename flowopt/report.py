"""The command line and the output files that study scripts share."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Report:
    """Read ``--out DIR``, ``--quick`` and ``--help`` from the command line, and later save a table and a figure.

    Parameters
    ----------
    name : str or path
        What the files are called. A path such as ``__file__`` loses its folder and its ".py".
    description : str, optional
        The text of ``--help``, usually ``__doc__``.
    arguments : list of str, optional
        To read instead of the command line, as in a notebook.

    Attributes
    ----------
    out : Path
        The folder, by default the current one. It is created at once, so that a bad one costs no work.
    quick : bool
        Whether a smaller study was asked for.
    """

    def __init__(
        self, name: str | os.PathLike[str], description: str | None = None, arguments: Sequence[str] | None = None
    ) -> None:
        escape_unprintable()
        self.name = Path(name).name.removesuffix(".py")
        parser = argparse.ArgumentParser(
            description=description,
            epilog=f"It writes {self.name}.csv, {self.name}.png and {self.name}.pdf.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        parser.add_argument("--out", metavar="DIR", default=".", help="where to write (default: here)")
        parser.add_argument("--quick", action="store_true", help="run a smaller study")
        options = parser.parse_args(arguments)
        self.out = Path(options.out).expanduser()
        self.quick: bool = options.quick
        try:
            self.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--out must name a folder, and {self.out} cannot be one: {error.strerror}")
        if not os.access(self.out, os.W_OK):
            parser.error(f"--out must name a folder that you can write to, not {self.out}")

    def save(self, table: pd.DataFrame, figure: Figure) -> None:
        """Write the table as CSV and the figure as PNG and PDF, and print their paths.

        A named index, as `groupby` makes, becomes columns. A sweep's ``error`` is left out if no cell failed.
        """
        if "error" in table and all(error is None for error in table["error"]):
            table = table.drop(columns="error")
        csv, png, pdf = (self.out / f"{self.name}.{kind}" for kind in ("csv", "png", "pdf"))
        write_csv(table, csv)
        for path in (png, pdf):
            figure.savefig(path, dpi=150)
        print(f"Wrote {csv}, {png} and {pdf}")


def escape_unprintable() -> None:
    """Let `print` escape a character that the output's encoding lacks, as it does in error messages."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """With every digit of every value, and nothing that a spreadsheet would take for a formula."""
    import numpy as np

    cells = table.astype(object)
    cells.iloc[:, :] = np.frompyfunc(_cell, 1, 1)(cells.to_numpy())
    cells = cells.rename(index=_cell, columns=_cell).rename_axis(index=_cell, columns=_cell)
    cells.to_csv(path, index=any(name is not None for name in table.index.names), lineterminator="\r\n")


def _cell(value: Any) -> Any:
    plain = _plain(value)
    if plain is None or isinstance(plain, int | float):
        return plain
    text = str(plain)
    if text.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{text}"
    return text if isinstance(plain, list | tuple | dict) else plain


def _plain(value: Any) -> Any:
    """In Python's own containers, which print in full."""
    import numpy as np
    import pandas as pd

    if isinstance(value, pd.Series | pd.DataFrame):
        value = value.to_dict() if value.index.is_unique else value.to_numpy()
    if isinstance(value, np.ndarray | np.number | np.bool_ | pd.Index):
        value = value.tolist()
    if hasattr(type(value), "_values_for"):  # A Scheme or a Dynamics, whose text alone lacks its parameters.
        return repr(value).replace("\n    ", " ", 1).replace("\n    ", "; ")
    if isinstance(value, dict):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value
