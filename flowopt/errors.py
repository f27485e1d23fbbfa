"""The errors and the warning that flowopt raises, and how a notebook shows them."""

import dis
import sys
import traceback
from pathlib import Path
from typing import Any

# What flowopt raises when it cannot do as it was asked.
_REFUSALS = (ValueError, TypeError, RuntimeError, ImportError)


class FormulaError(ValueError):
    """A formula cannot be read, or does not define what it was given for."""


class DomainError(ValueError):
    """A point lies outside the domain of a formula, or outside the range of its gradient."""


class RunWarning(UserWarning):
    """A run broke down. Its trajectory says where and why."""


class TooLargeError(MemoryError, ValueError):
    """The arguments ask for a result that would not fit in memory."""


def ipython_shell() -> Any:
    """The IPython shell that runs this process, or None."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def shorten_tracebacks() -> None:
    """In IPython, show a refusal or an interrupted call as the user's own lines and the message. The rest stays."""
    if (shell := ipython_shell()) is None:
        return
    other_kinds, other_handler = shell.custom_exceptions, shell.CustomTB

    def show(_: Any, kind: type, error: Any, trace: Any, tb_offset: int | None = None) -> None:
        if (issubclass(kind, _REFUSALS) and _is_refusal(error)) or (kind is KeyboardInterrupt and _enters_us(trace)):
            # The first frame is IPython's own.
            lines = [*_calling_lines(trace.tb_next), *shell.InteractiveTB.get_exception_only(kind, error)]
            error._render_traceback_ = lambda: lines
            shell.showtraceback((kind, error, trace))
            del error._render_traceback_  # so that %tb shows it all
        elif isinstance(error, other_kinds):
            other_handler(kind, error, trace, tb_offset)
        else:
            shell.showtraceback((kind, error, trace), tb_offset=tb_offset, running_compiled_code=True)

    shell.set_custom_exc((*_REFUSALS, KeyboardInterrupt, *other_kinds), show)


def _is_refusal(error: BaseException) -> bool:
    """Whether it is a message that flowopt raised. A bug comes from an operation or from another library."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if not (trace and error.args and _is_ours((code := trace.tb_frame.f_code).co_filename)):
        return False
    is_raised = dis.opname[code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    return is_raised and (error.__cause__ is None or _is_refusal(error.__cause__))


def _enters_us(trace: Any) -> bool:
    return any(_is_ours(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(trace))


def _calling_lines(trace: Any) -> list[str]:
    lines = []
    for frame in traceback.extract_tb(trace):
        if _is_ours(frame.filename):
            break
        place = f"line {frame.lineno}" + f", in {frame.name}" * (frame.name != "<module>")
        lines.append(f"{place}: {frame.line}")
    return lines


def _is_ours(filename: str) -> bool:
    return Path(filename).is_relative_to(Path(__file__).parent)
