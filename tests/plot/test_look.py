import pytest
from matplotlib.figure import Figure

import flowopt as fo

RULES = ["ftl", "btl", "ftrl", "linearized_ftrl", "mirror_descent"]


@pytest.mark.parametrize("key", ["color", "marker", "label"])
def test_no_two_online_rules_look_alike(key):
    assert len({fo.plot.look(rule)[key] for rule in RULES}) == len(RULES)


def test_a_picture_of_ones_own_matches_the_library():
    ax = Figure().add_subplot()
    game = fo.Problem("w^2/2", fo.Objective("z*w", data={"z": [-2, 1, 0]}), fo.Box(-1, 1))
    theirs = fo.learning.online(game, "ftl").plot(ax).lines[-1]
    (mine,) = ax.plot([1], [1], **fo.plot.look("ftl"))
    assert mine.get_color() == theirs.get_color()
    assert mine.get_label() == theirs.get_label() == "follow the leader"
