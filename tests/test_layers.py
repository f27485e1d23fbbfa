import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "flowopt"
# From the bottom up. Names on one level do not import one another.
LAYERS = [
    {"errors", "labels", "roots", "stored"},
    {"arrays", "progress", "memory", "report"},
    {"symbolic"},
    {"kernels"},
    {"solvers"},
    {"model"},
    {"potentials"},
    {"dynamics"},
    {"plot", "schemes"},
    {"studies", "learning"},
    {"storage"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *parts = (prefix + alias.name).split(".")
                if package == "flowopt":
                    yield parts[0] if parts and parts[0] in LEVEL else "__init__"


@pytest.mark.parametrize("part", sorted(LEVEL))
def test_imports_only_go_down(part):
    paths = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0].removesuffix(".py") == part]
    assert paths
    upward = [(path.name, other) for path in paths for other in imported_parts(path) if other != part]
    assert [(name, other) for name, other in upward if LEVEL[other] >= LEVEL[part]] == []


def imported_names(path):
    """Also those inside functions, and those for type checkers."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (name for alias in node.names for name in (node.module, f"{node.module}.{alias.name}"))


def test_no_files_import_each_other_in_a_circle():
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    imports = {name: paths.keys() & imported_names(path) for name, path in paths.items()}
    assert len([*TopologicalSorter(imports).static_order()]) == len(paths)


@pytest.mark.parametrize("part", ["plot", "studies", "learning"])
def test_the_upper_layers_touch_no_pointers(part):
    paths = (PACKAGE / part).rglob("*.py")
    assert [path.name for path in paths if "flowopt.kernels.pointers" in imported_names(path)] == []


def test_every_part_has_a_layer():
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")} == set(LEVEL)
