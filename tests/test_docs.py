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


def test_public_objects_show_only_what_is_documented():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES if page.name != "architecture.md")
    problem = fo.Problem("sum(w^2)/2", fo.Objective("sum((w - a)^2)", data={"a": [[1, 2], [3, 4]]}))
    objects = [problem, problem.geometry, problem.objective, fo.Metric([["1 + x^2"]]), fo.Schedule([1])]
    objects += [fo.Simplex(), fo.Box(0, 1), fo.Ball(1), fo.Affine([1, 1], 1), fo.Sublevel(1)]
    objects += [fo.RungeKutta(), fo.SteepestDescent(), fo.schemes.adam(), fo.schemes.optimistic().dynamics()]
    objects += [fo.flow(problem, [1, 1], 1), fo.compare(problem, [1, 1], 1), fo.learning.online(problem, "ftl")]
    objects += [fo.bifurcation(problem, "mirror_descent", [1, 1], [0.1])]
    shown = {(type(each), name) for each in objects for name in dir(each) if not name.startswith("_")}
    assert [(cls, name) for cls, name in shown if not re.search(rf"[.`(]{name}\b|, {name}[=,)]", manual)] == []
