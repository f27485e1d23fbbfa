"""The `flowopt` command."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import flowopt as fo
from flowopt.report import escape_unprintable, write_csv

_EXAMPLE = {"potential": "x*log(x) + y*log(y)", "objective": "(1 - x)^2 + 5*(y - x^2)^2", "start": "0.2,2", "time": "5"}
_FLAGS = ("--help", "--version", "--latex")
_FORMULAS = "Formulas use + - * / ^ and functions such as exp, log, sqrt and abs. Quote them for the shell."


def main(arguments: Sequence[str] | None = None) -> int:
    escape_unprintable()
    options = _parser().parse_args(list(_joined(sys.argv[1:] if arguments is None else arguments)))
    try:
        options.command(options)
    except (ValueError, OSError) as error:
        print(f"flowopt: {_in_command_line_terms(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="flowopt", description="Gradient flows, mirror descent and natural gradient descent, from a formula."
    )
    parser.add_argument("--version", action="version", version=f"flowopt {fo.__version__}")
    parser.set_defaults(command=lambda _: parser.print_help())
    commands = parser.add_subparsers(title="commands")

    def add(command: Any, summary: str, example: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            command.__name__,
            help=summary,
            description=command.__doc__,
            epilog=f"{_FORMULAS}\n\nexample:\n  flowopt {command.__name__} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        sub.set_defaults(command=command)
        sub.add_argument("--potential", metavar="FORMULA", required=command is derive, help="strictly convex")
        sub.add_argument("--objective", metavar="FORMULA", help="the function to minimize")
        sub.add_argument("--param", metavar="NAME=VALUE", action="append", default=[], help="a constant; repeatable")
        sub.add_argument(
            "--domain", metavar="[NAME=]LOW,HIGH", action="append", default=[], help="narrow the potential's domain"
        )
        return sub

    sub = add(
        derive, "show what follows from a potential", '--potential "x*asinh(x/b) - sqrt(x^2 + b^2)" --param b=0.1'
    )
    sub.add_argument("--latex", action="store_true", help="print the formulas in LaTeX")
    example = " ".join(f'--{name} "{value}"' for name, value in _EXAMPLE.items())
    sub = add(compare, "measure how closely schemes follow the flow", example)
    sub.add_argument("--start", metavar="X,Y,...", help="the first point, with the variables in alphabetical order")
    sub.add_argument("--time", metavar="T", help="how long to follow the flow")
    sub.add_argument(
        "--scheme",
        metavar="NAME",
        action="append",
        help="repeatable: mirror_descent and natural_gradient (the default), mirror_prox, proximal_point, "
        "dual_averaging, or a tableau with its coordinates, such as heun_dual or rk4_primal",
    )
    sub.add_argument("--step", metavar="A,B,...", help="step sizes (by default, they are chosen to suit)")
    sub.add_argument("--out", metavar="DIR", type=Path, default=Path(), help="where to write (default: here)")
    return parser


def derive(options: argparse.Namespace) -> None:
    """Print a potential's domain, gradient, Hessian, inverse gradient, conjugate and divergence.
    With an objective, also print the flow's field and the modified equations of MD and NGD."""
    import sympy

    potential, problem = _models(options)
    symbolic = potential.symbolic
    facts = {
        "variables": potential._coordinates,
        "domain": potential.domain,
        "potential": symbolic.value,
        "gradient": symbolic.gradient,
        "Hessian": symbolic.hessian,
        "dual variables": ", ".join(map(str, symbolic.dual_variables)),
        "inverse gradient": symbolic.inverse_gradient,
        "conjugate": symbolic.conjugate,
        "base point": ", ".join(map(str, symbolic.base_variables)),
        "divergence": symbolic.divergence,
    }
    if problem is not None:
        facts |= {"objective": problem.objective.symbolic.value, "field": problem.symbolic.field}
        taken = {*problem.params, *problem._coordinates.names}
        step = next(name for name in ("eta", "h", "eta_" + "_".join(sorted(taken))) if name not in taken)
        for label, scheme in (("MD", "mirror_descent"), ("NGD", "natural_gradient")):
            try:
                facts[f"modified field of {label}"] = fo.modified_field(problem, scheme, symbol=step)
            except ValueError as error:
                facts[f"modified field of {label}"] = f"not available. {error}"
    width = max(map(len, facts)) + 2
    for label, fact in facts.items():
        if isinstance(fact, sympy.MatrixBase) and fact.shape == (1, 1):
            fact = fact[0]
        if fact is None:
            lines = ["no closed form; it is computed numerically"]
        elif options.latex and isinstance(fact, sympy.Basic):
            lines = [sympy.latex(fact)]
        elif isinstance(fact, sympy.MatrixBase):
            lines = [f"[{', '.join(map(str, row))}]" for row in fact.tolist()]
        else:
            lines = [str(fact)]
        print(f"{label + ':':{width}}" + f"\n{'':{width}}".join(lines).replace("**", "^"))


def compare(options: argparse.Namespace) -> None:
    """Run schemes beside the flow at several step sizes, and print their errors and orders.
    Write study.csv and study.png. With no formulas, run a built-in example."""
    if options.potential is None and options.objective is None:
        vars(options).update({name: value for name, value in _EXAMPLE.items() if getattr(options, name) is None})
    if missing := [f"--{name}" for name in _EXAMPLE if getattr(options, name) is None]:
        raise ValueError(f"compare also needs {' and '.join(missing)}. For an example, give no formulas.")
    start, time = _numbers(options.start, "--start"), _numbers(options.time, "--time")
    if len(time) != 1:
        raise ValueError(f"--time takes one number, with a decimal point if any, not {options.time!r}.")
    schemes = list(dict.fromkeys(re.findall(r"[^,\s]+", " ".join(options.scheme or ()))))
    choices: dict[str, Any] = {"schemes": schemes, "step": options.step and _numbers(options.step, "--step")}
    _, problem = _models(options)
    problem._starts(start, "--start")
    out = options.out.expanduser()
    out.mkdir(parents=True, exist_ok=True)

    study = fo.compare(problem, start, time[0], **{name: given for name, given in choices.items() if given})
    table = study.table()
    print(f"potential: {options.potential}\nobjective: {options.objective}\n")
    formats = {"step": "{:.4g}", "error": "{:.3e}", "slope": "{:.3f}", "gradients": "{:.0f}", "seconds": "{:.4f}"}
    print(table.to_string(index=False, na_rep="-", formatters={name: f.format for name, f in formats.items()}))
    print(f"\n{study}\n")

    from matplotlib.figure import Figure

    write_csv(table, out / "study.csv")
    figure = Figure(layout="constrained")
    study.plot(ax=figure.add_subplot())
    figure.savefig(out / "study.png", dpi=150)
    print(f"Wrote {out / 'study.csv'} and {out / 'study.png'}")


def _models(options: argparse.Namespace) -> tuple[Any, Any]:
    """The potential, and the problem if there is an objective."""
    params = {}
    for setting in options.param:
        name, is_named, value = setting.partition("=")
        if not is_named or len(numbers := _numbers(value, f"--param {name}")) != 1:
            raise ValueError(f"--param takes a name and one number, as in b=0.1, not {setting!r}.")
        params[name.strip()] = numbers[0]
    bounds = {name.strip(): _numbers(ends, "--domain") for name, _, ends in (d.rpartition("=") for d in options.domain)}
    if "" in bounds and len(options.domain) > 1:
        raise ValueError("With several --domain options, each needs a name, as in x=0,1.")
    potential = fo.Potential(options.potential, params=params, domain=bounds.get("", bounds) or None)
    return potential, None if options.objective is None else fo.Problem(potential, options.objective, params=params)


def _numbers(text: str, option: str) -> list[float]:
    words = re.split(r"\s*[,;]\s*|\s+", text.replace("−", "-").strip(" \t\n[]()"))
    try:
        return [float(Fraction(word)) if re.fullmatch(r"[-+]?\d+/\d+", word) else float(word) for word in words]
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{option} takes numbers with commas between them, as in 0.2,2, not {text!r}.") from None


def _joined(arguments: Sequence[str]) -> Iterator[str]:
    """Attach values to their options: argparse takes `-log(x)` for an option, and the shell splits `0.2, 2`."""
    pending = list(arguments)
    while pending:
        word = pending.pop(0)
        value: list[str] = []
        if word.startswith("--") and "=" not in word and word not in _FLAGS:
            while pending and not pending[0].startswith("--") and not (value and pending[0] == "-h"):
                value.append(pending.pop(0))
        yield f"{word}={' '.join(value)}" if value else word


def _in_command_line_terms(message: str) -> str:
    message = re.sub(r"params=\{'(\w+)': \.\.\.\}", r"--param \1=VALUE", message)
    return re.sub(r"\b(param|domain)s?=(?![({\w])", r"--\1", message)
