import re
import subprocess
import sys

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
import sympy

from flowopt.cli import main


def test_the_built_in_example(tmp_path, capsys):
    assert main(["compare", "--out", str(tmp_path / "new" / "folder")]) == 0
    assert "mirror_descent: order 1.0" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "new" / "folder" / "study.csv")
    assert table.groupby("scheme").slope.last().tolist() == pytest.approx([1, 1], abs=0.05)
    assert matplotlib.image.imread(tmp_path / "new" / "folder" / "study.png").std() > 0


@pytest.mark.parametrize("start", ["-0.5,2", "[-0.5, 2]", "−1/2 2"])
def test_values_as_people_type_them(start, tmp_path, capsys):
    arguments = ["--potential", "-log(y) + x^2", "--objective", "-a*x + (y - x^2)^2", "--param", "a = 1"]
    arguments += ["--start", start, "--time", "1", "--scheme", "heun_dual", "--scheme", "mirror-prox"]
    assert main(["compare", *arguments, "--out", str(tmp_path)]) == 0
    assert set(pd.read_csv(tmp_path / "study.csv").scheme) == {"heun_dual", "mirror_prox"}
    assert float(re.search(r"heun_dual: order ([\d.]+)", capsys.readouterr().out)[1]) == pytest.approx(2, abs=0.05)


def test_derive(capsys):
    arguments = ["derive", "--potential", "x*asinh(x/b) - sqrt(x^2 + b^2)", "--param", "b=0.1"]
    assert main(arguments) == 0
    assert "b*sinh(theta)" in capsys.readouterr().out
    assert main([*arguments, "--latex", "--objective", "x"]) == 0
    printed = capsys.readouterr().out
    assert r"b \sinh{\left(\theta \right)}" in printed
    assert r"\eta" in printed.split("modified field of NGD")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("derive --potential sin(x)", "convex"),
        ("derive --potential x^2+print(1)", "print"),
        ("derive --potential b*x^2 --param b", "b=0.1"),
        ("derive --potential x^2 --objective a*x", "--param a=VALUE"),
        ("derive --potential x^3 --domain 0", "domain"),
        ("compare --potential x^2", "--objective and --start and --time"),
        ("compare --start 1,-1", "y = -1"),
        ("compare --start 1", "2 coordinates"),
        ("derive --potential sum(w^2) --objective sum(u*v)", "--shape u=3 --shape v=3"),
        ("derive --potential x^2 --objective x --operator x", "one or the other"),
        ("compare --start one,two", "numbers"),
        ("compare --time 0,5", "one number"),
        ("compare --time -1", "positive"),
        ("compare --scheme adamant", "mirror_descent"),
        ("compare --scheme theta=theta-a*step*grad(w)", "give it in --param"),
        ("compare --scheme v=v/2-grad(w);theta+=step*v", "add it to --state"),
        ("compare --scheme theta=theta-step*print(w)", "print"),
        ("compare --scheme heavy_ball --state v=1", "in no rule"),
        ("compare --scheme theta+=v --state v", "v=0"),
        ("compare --scheme adam --scheme adam:w=w-step*grad(w)", "Two schemes"),
        ("compare --scheme w=w-solve(w,grad(w))", "--dynamics"),
        ("compare --dynamics theta=-grad(w)", "use --scheme"),
        ("derive --objective x^2", "--potential"),
        (f"compare --out {__file__}", "exists"),
    ],
)
def test_bad_input(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_rules_with_their_own_states_and_parameters(tmp_path):
    arguments = ["--potential", "x^2/2", "--objective", "a*x", "--start", "0", "--time", "1", "--step", "0.5"]
    arguments += ["--param", "a=2", "--param", "beta=0.5", "--state", "v=0", "--state", "u=-a", "--state", "z=u"]
    arguments += ["--scheme", "v = beta*v - step*grad(w); theta += v", "--scheme", "theta += step*z; z = z/2"]
    arguments += ["--scheme", "heavy_ball", "--scheme", "mine: w = w - step*max(a, 1)", "--dynamics", "w' = -a"]
    assert main(["compare", *arguments, "--out", str(tmp_path)]) == 0
    errors = pd.read_csv(tmp_path / "study.csv").set_index("scheme").error.to_dict()
    # The flow ends at -2, momentum at -1 - 1.5, and the fading push at -1 - 0.5.
    assert errors == pytest.approx({"scheme_1": 0.5, "scheme_2": 0.5, "heavy_ball": 0.5, "mine": 0})


def test_derive_a_rule_without_a_problem(capsys):
    assert main(["derive", "--scheme", "theta -= 2*step*grad(w)", "--scheme", "newton: w -= solve(w, grad(w))"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "limit of scheme_1: theta' = -2*grad(w) " in printed
    assert "-2*grad(w) - 2*step*hess(w, solve(w, grad(w)))" in printed.replace("step*2", "2*step")
    assert "limit of newton: not available" in printed


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "flowopt", "compare", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "example:" in finished.stdout
    assert not any(library in finished.stderr for library in ("numpy", "sympy", "numba"))


def test_values_that_the_shell_splits(tmp_path):
    line = "compare --potential x^2 + y^2 --objective -x + y^2 --start 0.2, 2 --time 1 --scheme heun_dual,mirror_prox"
    assert main([*line.split(), "--out", str(tmp_path)]) == 0
    assert set(pd.read_csv(tmp_path / "study.csv").scheme) == {"heun_dual", "mirror_prox"}


def test_an_operator_has_the_modified_equation_of_eulers_method(capsys):
    assert main(["derive", "--potential", "x^2/2 + y^2/2", "--operator", "y; -x"]) == 0
    printed = capsys.readouterr().out.split("modified field of MD:")[1].split("modified")[0]
    assert sympy.sympify(printed.replace("\n", "+").strip(" +")) == sympy.sympify("[eta*x/2 - y, eta*y/2 + x]")


def test_a_game_in_blocks(tmp_path):
    arguments = "--potential sum(w^2)/2 --objective x@A@y --maximize y --shape x=2 --shape y=1 --param A=[[1],[0]]"
    assert main(["compare", *f"{arguments} --start 1,5,0 --time 2 --step 0.1".split(), "--out", str(tmp_path)]) == 0
    k = np.arange(21)
    error = np.abs((1 + 0.1j) ** k - np.exp(0.1j * k)).max()
    assert pd.read_csv(tmp_path / "study.csv").error.tolist() == pytest.approx([error] * 2)
