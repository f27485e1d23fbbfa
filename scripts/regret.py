"""Regret of the online rules, in two games on [-1, 1] with psi = w^2/2, against the number of rounds m.

In one the losses are linear and alternate in sign; in the other they are squares around random points. The
regularized rules take the step that their guarantee asks for. Be the leader cheats: it sees the current loss.
"""

import matplotlib.pyplot as plt
import numpy as np

import flowopt as fo

report = fo.Report(__file__, __doc__)
bounds = fo.learning.bounds

rounds = 4 ** np.arange(1, 5) if report.quick else 2 ** np.arange(2, 11)
alternating = np.append(0.5, (-1.0) ** np.arange(1, rounds[-1]))
scattered = np.random.default_rng(0).uniform(0, 1, rounds[-1])
# Both losses have slopes of at most 1 on [-1, 1].
games = {
    "alternating linear losses": fo.Objective("z*w", data={"z": alternating}),
    "random squared losses": fo.Objective("(w - z)^2/4", data={"z": scattered}),
}
rules = ["ftl", "btl", "ftrl", "linearized_ftrl", "mirror_descent"]


def play(game, rule, m):
    problem = fo.Problem("w^2/2", games[game].on_rows(slice(m)), fo.Box(-1, 1))
    known = {"lipschitz": 1, "psi_range": 1 / 2, "samples": m}
    regret = fo.learning.online(problem, rule, bounds.online_step(**known)).regret
    return {"regret": regret, "bound": bounds.online_regret(**known)}


table = fo.sweep(play, {"game": games, "rule": rules, "m": rounds})

figure, axes = plt.subplots(1, 2, figsize=(11, 5), sharey=True, layout="constrained")
for ax, game in zip(axes, games, strict=True):
    # Rules can play the very same points, so the later markers are smaller.
    for rule, size in zip(rules, (6, 6, 12, 8, 3), strict=True):
        rows = table[(table.game == game) & (table.rule == rule)]
        ax.plot(rows.m, rows.regret, markersize=size, **fo.plot.look(rule))
    ax.plot(rows.m, rows.bound, "k--", label="guarantee of the regularized rules")
    ax.axhline(0, color="gray", linewidth=0.6)
    ax.set_yscale("symlog", linthresh=1e-4, linscale=0.5)
    ax.set(xscale="log", xlabel="rounds m", ylabel="average regret", title=game)
    ax.label_outer()
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
figure.suptitle(
    "Following the leader fails on alternating losses and wins on curved ones; regularizing is safe on both"
)
report.save(table, figure)
