import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import flowopt as fo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [module.name for module in pkgutil.walk_packages(fo.__path__, "flowopt.") if "__main__" not in module.name]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore:More than 20 figures")
def test_the_examples_run(page):
    namespace = {"__name__": "__main__"}
    for number, example in enumerate(examples(page), 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), namespace)
    assert namespace["fo"] is fo


def test_docstring_examples():
    public = {name: getattr(fo, name) for name in fo.__all__}
    results = [doctest.testmod(importlib.import_module(name), extraglobs=public) for name in ["flowopt", *MODULES]]
    assert sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_page_and_public_name_is_listed():
    readme, reference = (path.read_text(encoding="utf-8") for path in (PAGES[0], ROOT / "docs" / "reference.md"))
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    modules = (fo, fo.plot, fo.potentials, fo.learning, fo.learning.bounds)
    assert [name for module in modules for name in module.__all__ if not re.search(rf"\b{name}\b", reference)] == []
