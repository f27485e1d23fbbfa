"""The `flowopt` command."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import flowopt as fo
from flowopt.report import escape_unprintable, write_csv

_EXAMPLE = {"potential": "x*log(x) + y*log(y)", "objective": "(1 - x)^2 + 5*(y - x^2)^2", "start": "0.2,2", "time": "5"}
_FLAGS = ("--help", "--version", "--latex")
_TERMS = {
    "as a Dynamics, and pass it to flow or compare as dynamics=": "as equations, for compare --dynamics",
    "maximize=": "--maximize",
    "in variables=": "with --shape",
    "give a Scheme": "give a rule",
    "use Dynamics": "use --dynamics",
    "use Scheme": "use --scheme",
    "In Dynamics": "In --dynamics",
}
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
        sub.add_argument("--potential", metavar="FORMULA", help="strictly convex")
        sub.add_argument("--objective", metavar="FORMULA", help="the function to minimize")
        sub.add_argument("--maximize", metavar="NAME,...", help="make the objective a game, in which these maximize it")
        sub.add_argument(
            "--operator", metavar="FORMULA;...", help="a field in the gradient's place: one for each variable"
        )
        sub.add_argument(
            "--shape", metavar="NAME=SHAPE", action="append", default=[], help="as u=3 or X=2,2; repeatable"
        )
        sub.add_argument("--param", metavar="NAME=VALUE", action="append", default=[], help="a constant; repeatable")
        sub.add_argument(
            "--domain", metavar="[NAME=]LOW,HIGH", action="append", default=[], help="narrow the potential's domain"
        )
        sub.add_argument(
            "--scheme",
            metavar="NAME|RULE",
            action="append",
            default=[],
            help="repeatable: mirror_descent and natural_gradient (the default), mirror_prox, proximal_point, "
            "proximal_gradient, dual_averaging, heavy_ball, nesterov, accelerated, optimistic, adam, a tableau "
            "with its coordinates such as heun_dual or rk4_primal, or a rule such as "
            "'mine: theta = theta - step*grad(w)'",
        )
        sub.add_argument(
            "--state", metavar="NAME=VALUE", action="append", default=[], help="a rule's state at first; repeatable"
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
    sub.add_argument("--dynamics", metavar="EQUATIONS", help="the flow to measure against (default: each scheme's own)")
    sub.add_argument("--step", metavar="A,B,...", help="step sizes (by default, they are chosen to suit)")
    sub.add_argument("--out", metavar="DIR", type=Path, default=Path(), help="where to write (default: here)")
    return parser


def derive(options: argparse.Namespace) -> None:
    """Print a potential's domain, gradient, Hessian, inverse gradient, conjugate and divergence.
    With an objective, also print the flow's field and the modified fields of the schemes, by default MD and NGD.
    With --scheme, print each one's limit and modified equation, which need no potential."""
    import sympy

    if options.potential is None and (options.objective or options.operator or not options.scheme):
        raise ValueError("derive needs --potential, or --scheme alone.")
    schemes, _ = _rules(options)
    facts = {} if options.potential is None else _facts(*_models(options), schemes)
    for scheme in schemes:
        for label, terms in (("limit", 0), ("modified equation", 1)):
            facts[f"{label} of {scheme.name}"] = _attempt(scheme.dynamics, terms)
    width = max(map(len, facts)) + 2
    for label, fact in facts.items():
        if isinstance(fact, sympy.MatrixBase) and fact.shape == (1, 1):
            fact = fact[0]
        if fact is None:
            lines = ["no closed form; it is computed numerically"]
        elif options.latex and isinstance(fact, sympy.Basic | fo.Dynamics):
            lines = [sympy.latex(fact) if isinstance(fact, sympy.Basic) else fact._repr_latex_().strip("$")]
        elif isinstance(fact, sympy.MatrixBase):
            lines = [f"[{', '.join(map(str, row))}]" for row in fact.tolist()]
        elif isinstance(fact, fo.Dynamics):
            lines = [*str(fact).splitlines(), *(f"{name}(0) = {first}" for name, first in fact._state.items())]
        else:
            lines = [str(fact)]
        print(f"{label + ':':{width}}" + f"\n{'':{width}}".join(lines).replace("**", "^"))


def _attempt(function: Any, *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except ValueError as error:
        return f"not available. {_in_command_line_terms(str(error))}"


def _facts(potential: Any, problem: Any, schemes: list[Any]) -> dict[str, Any]:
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
        own = problem.objective.symbolic
        facts |= {"operator": own.gradient} if own.value is None else {"objective": own.value}
        facts["field"] = problem.symbolic.field
        taken = {*problem.params, *problem._coordinates.names, *(name for scheme in schemes for name in scheme.params)}
        step = next(name for name in ("eta", "h", "eta_" + "_".join(sorted(taken))) if name not in taken)
        named = {scheme.name: scheme for scheme in schemes} or {"MD": "mirror_descent", "NGD": "natural_gradient"}
        for label, scheme in named.items():
            facts[f"modified field of {label}"] = _attempt(fo.modified_field, problem, scheme, symbol=step)
    return facts


def compare(options: argparse.Namespace) -> None:
    """Run schemes beside the flow at several step sizes, and print their errors and orders.
    Write study.csv and study.png. With no formulas, run a built-in example."""
    if options.potential is None and options.objective is None and options.operator is None:
        vars(options).update({name: value for name, value in _EXAMPLE.items() if getattr(options, name) is None})
    given = vars(options) | ({} if options.operator is None else {"objective": options.operator})
    if missing := [f"--{name}" for name in _EXAMPLE if given[name] is None]:
        raise ValueError(f"compare also needs {' and '.join(missing)}. For an example, give no formulas.")
    start, time = _numbers(options.start, "--start"), _numbers(options.time, "--time")
    if len(time) != 1:
        raise ValueError(f"--time takes one number, with a decimal point if any, not {options.time!r}.")
    schemes, dynamics = _rules(options)
    choices = {"schemes": schemes, "dynamics": dynamics, "step": options.step and _numbers(options.step, "--step")}
    _, problem = _models(options)
    problem._starts(start, "--start")
    out = options.out.expanduser()
    out.mkdir(parents=True, exist_ok=True)

    study = fo.compare(problem, start, time[0], **{name: chosen for name, chosen in choices.items() if chosen})
    table = study.table()
    for name in ("potential", "objective", "maximize", "operator"):
        if getattr(options, name):
            print(f"{name}: {getattr(options, name)}")
    print()
    formats = {"step": "{:.4g}", "error": "{:.3e}", "slope": "{:.3f}", "gradients": "{:.0f}", "seconds": "{:.4f}"}
    print(table.to_string(index=False, na_rep="-", formatters={name: f.format for name, f in formats.items()}))
    print(f"\n{study}\n")

    from matplotlib.figure import Figure

    write_csv(table, out / "study.csv")
    figure = Figure(layout="constrained")
    study.plot(ax=figure.add_subplot())
    figure.savefig(out / "study.png", dpi=150)
    print(f"Wrote {out / 'study.csv'} and {out / 'study.png'}")


def _params(options: argparse.Namespace) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for setting in options.param:
        name, is_named, value = setting.partition("=")
        with suppress(ValueError, RecursionError):
            if isinstance(array := json.loads(value), list):
                params[name.strip()] = array
                continue
        if not is_named or len(numbers := _numbers(value, f"--param {name}")) != 1:
            raise ValueError(f"--param takes a name and one number or list, as in b=0.1 or c=[1,2], not {setting!r}.")
        params[name.strip()] = numbers[0]
    return params


def _rules(options: argparse.Namespace) -> tuple[list[Any], Any]:
    """The schemes, and any flow. Each takes the parameters and the states that it names."""
    from flowopt.dynamics.names import as_scheme

    params, states, used = _params(options), {}, set[str]()
    for setting in options.state:
        name, _, value = (part.strip() for part in setting.partition("="))
        if not (name.isidentifier() and value):
            raise ValueError(f"--state takes a name and its first value, as in v=0 or z=theta, not {setting!r}.")
        states[name] = value

    def read(kind: Any, text: str, name: str) -> Any:
        if head := re.match(r"\s*(\w[\w -]*?)\s*:(?!=)", text):
            name, text = head[1], text[head.end() :]
        words = set(re.findall(r"\w+", text))
        for state in reversed(states):  # A first value may use the earlier states.
            words |= set(re.findall(r"\w+", states[state] * (state in words)))
        used.update(words)
        state, own = ({key: given[key] for key in given if key in words} for given in (states, params))
        return kind(text, state=state, params=own, name=name)

    schemes, texts = [], list(dict.fromkeys(options.scheme))
    rules = [text for text in texts if re.search("[=(←]", text)]
    for text in texts:
        if text in rules:
            schemes.append(read(fo.Scheme, text, "scheme" + f"_{rules.index(text) + 1}" * (len(rules) > 1)))
        else:
            schemes += dict.fromkeys(one for one in map(as_scheme, re.findall(r"[^,\s]+", text)) if one not in schemes)
    for k, scheme in enumerate(schemes):
        if shared := scheme.params.keys() & params:
            schemes[k] = scheme.with_params(**{name: params[name] for name in shared})
        if any(scheme.name == other.name for other in schemes[:k]):
            raise ValueError(
                f"Two schemes are called {scheme.name!r}. Name a rule as in --scheme 'other: theta = ...'."
            )
    equations = getattr(options, "dynamics", None)
    dynamics = None if equations is None else read(fo.Dynamics, equations, "flow")
    for name in states.keys() - used:
        raise ValueError(f"--state {name} is in no rule. Give a rule that uses it, with --scheme.")
    return schemes, dynamics


def _models(options: argparse.Namespace) -> tuple[Any, Any]:
    """The potential, and the problem if there is an objective or an operator."""
    params = _params(options)
    bounds = {name.strip(): _numbers(ends, "--domain") for name, _, ends in (d.rpartition("=") for d in options.domain)}
    if "" in bounds and len(options.domain) > 1:
        raise ValueError("With several --domain options, each needs a name, as in x=0,1.")
    potential = fo.Potential(options.potential, params=params, domain=bounds.get("", bounds) or None)
    shapes = {
        name.strip(): _numbers(n, "--shape") if n else () for name, _, n in (s.partition("=") for s in options.shape)
    }
    declared: dict[str, Any] = {"variables": shapes or None, "params": params}
    objective = options.objective
    if options.operator is not None:
        if objective is not None or options.maximize:
            raise ValueError("--operator takes the place of --objective and --maximize. Give one or the other.")
        objective = fo.Operator(options.operator.split(";"), **declared)
    elif objective is None:
        if shapes or options.maximize:
            raise ValueError("--shape and --maximize are about the objective's variables. Give --objective too.")
        return potential, None
    elif options.maximize:
        objective = fo.Game(objective, options.maximize, **declared)
    elif shapes:
        objective = fo.Objective(objective, **declared)
    return potential, fo.Problem(potential, objective, params=params)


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
    message = re.sub(r"state=\{'(\w+)': 0\}", r"--state \1=0", message)
    message = re.sub(r"variables=\{'(\w+)': 3, '(\w+)': \d\}", r"--shape \1=3 --shape \2=3", message)
    for python, here in _TERMS.items():
        message = message.replace(python, here)
    return re.sub(r"\b(param|domain|state)s?=(?![({\w])", r"--\1", message)
