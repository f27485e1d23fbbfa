"""The command line and the output files that study scripts share."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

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
        table.to_csv(csv, index=any(name is not None for name in table.index.names))
        for path in (png, pdf):
            figure.savefig(path, dpi=150)
        print(f"Wrote {csv}, {png} and {pdf}")
