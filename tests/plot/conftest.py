import pytest
from matplotlib import pyplot


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def drawn():
    """Finds the artists of some axes whose labels begin with a text."""

    def find(ax, text):
        artists = (*ax.lines, *ax.collections, *ax.patches)
        return [artist for artist in artists if artist.get_label().startswith(text)]

    return find
