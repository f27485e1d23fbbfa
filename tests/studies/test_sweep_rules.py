from types import FunctionType

import numpy as np
import pandas as pd
import pytest

import flowopt as fo
from flowopt.report import write_csv

BOWL = fo.Problem("w^2/2", "w^2/2")


def momentum(rule="v = b*v - step*grad(w); theta = theta + v", first=0, b=0.5):
    return fo.Scheme(rule, state={"v": first}, params={"b": b}, name="momentum")


def damped(rule="theta' = v; v' = -b*v - grad(w)", first=0, b=0.5):
    return fo.Dynamics(rule, state={"v": first}, params={"b": b})


def end(method):
    if isinstance(method, fo.Dynamics):
        return {"run": (run := fo.flow(BOWL, 1, 1, dynamics=method)), "end": run.final[0]}
    return {"run": (run := fo.run(BOWL, method, 1, 0.5, steps=2)), "end": run.final[0]}


def test_rules_go_through_workers_tables_and_files(tmp_path):
    methods = ["mirror_descent", momentum(), momentum(b=0.2), damped(b=0), damped(b=0, first=1), fo.RungeKutta("heun")]
    # Workers cannot import this module, so they get the function by value.
    table = fo.sweep(FunctionType(end.__code__, {"fo": fo, "BOWL": BOWL}), {"method": methods}, n_jobs=2)
    names = ["mirror_descent", "momentum (b = 0.5)", "momentum (b = 0.2)", "flow (1)", "flow (2)", "heun_dual"]
    ends = [0.25, 0, 0.15, np.cos(1), np.cos(1) + np.sin(1), 0.625**2]
    assert table.groupby("method_name").end.mean().to_dict() == pytest.approx(dict(zip(names, ends, strict=True)))
    assert list(table.method) == methods

    table.to_pickle(tmp_path / "table.pkl")
    again = pd.read_pickle(tmp_path / "table.pkl")
    assert [end(method)["end"] for method in again.method] == pytest.approx(ends)
    assert again.run[1].state["v"].ravel().tolist() == [0, -0.5, -0.5]
    write_csv(table, tmp_path / "table.csv")
    assert len((tmp_path / "table.csv").read_text().splitlines()) == 7
    assert "v starts at 0; b = 0.2) v = b*v - step*grad(w); theta" in pd.read_csv(tmp_path / "table.csv").method[2]


@pytest.mark.parametrize("make", [momentum, damped])
@pytest.mark.parametrize("is_argument", [True, False])
def test_only_a_changed_rule_state_or_parameter_renews_a_cell(make, is_argument, tmp_path):
    def stored(method):
        cell, value = (end, method) if is_argument else (lambda method_, **_: end(method), 0)
        assert fo.sweep(cell, {"method" if is_argument else "method_": [value]}, checkpoint=tmp_path).error[0] is None
        return len(list(tmp_path.rglob("*.cell")))

    first, rule = make(), str(make())
    same = [first, first, make(rule + "  # a note"), make(b=0.1).with_params(b=0.5)]
    assert [*map(stored, same)] == [1] * 4
    changed = [make(rule.replace("grad", "2*grad")), make(first=1), make(first="w"), make(b=0.5000001), make(b=[0.5])]
    assert [*map(stored, changed)] == [2, 3, 4, 5, 6]
