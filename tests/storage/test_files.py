"""Files that earlier commits wrote, against the values that those commits computed."""

import gzip
import io
import json
import os
import pickle
import pkgutil
import re
import runpy
import shutil
import subprocess
import sys
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import joblib
import matplotlib.pyplot as plt
import pandas as pd
import pytest

import flowopt as fo
from flowopt.storage.unversioned import PATHS
from flowopt.stored import VERSION, Relic
from flowopt.studies.sweeps.fingerprint import Fingerprints

FOLDER = Path(__file__).parent / "files"
FORMATS = ["unversioned", *(f"version_{number + 1}" for number in range(VERSION))]
observe = runpy.run_path(str(FOLDER.parent / "samples.py"))["observe"]


@cache
def cells(stem):
    return pd.read_pickle(FOLDER / f"{stem}.pkl.gz").cell


@cache
def expected(stem):
    return json.loads(gzip.decompress((FOLDER / f"{stem}.json.gz").read_bytes()))


def leaves(tree, path=""):
    if not isinstance(tree, dict | list):
        return {path: tree}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {place: leaf for key, branch in branches for place, leaf in leaves(branch, f"{path}/{key}").items()}


def assert_as_written(stem, name, value):
    close = partial(pytest.approx, rel=1e-6, abs=1e-12, nan_ok=True)
    wanted = {path: close(leaf) if type(leaf) is float else leaf for path, leaf in leaves(expected(stem)[name]).items()}
    assert leaves(observe(name, value)) == wanted


def names_in(data):
    names = set()

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module, name))
            return super().find_class(module, name)

    Spy(io.BytesIO(data)).load()
    return {(module, name) for module, name in names if module.partition(".")[0] == "flowopt"}


@pytest.mark.parametrize(("stem", "name"), [(stem, name) for stem in FORMATS for name in expected(stem)])
def test_saved_objects_are_whole(stem, name):
    assert_as_written(stem, name, cells(stem)[name])


@pytest.mark.parametrize("stem", FORMATS)
def test_joblib_files_open(stem):
    for name, value in joblib.load(FOLDER / f"{stem}.joblib").items():
        assert_as_written(stem, name, value)


@pytest.mark.parametrize("stem", FORMATS)
def test_saved_results_keep_their_verdicts_print_and_draw(stem):
    saved = cells(stem)
    assert saved["study"].order == expected(stem)["study"]["order"]
    assert saved["bifurcation"].lyapunov[:3].tolist() == expected(stem)["bifurcation"]["lyapunov"][:3]
    assert "ralston: order 2" in repr(saved["study selected"])
    assert isinstance(saved["flow"], fo.Trajectory) and isinstance(saved["play"], fo.learning.Play)
    assert not (saved["flow"].w.flags.writeable or saved["play"].w.flags.writeable)
    for name, options in [("study", {}), ("study final", {"against": "time"}), ("bifurcation", {}), ("play", {})]:
        assert saved[name].plot(**options).has_data()
        plt.close("all")


@pytest.mark.parametrize("stem", FORMATS)
def test_pickles_name_only_public_names(stem):
    assert names_in(pickle.dumps(cells(stem))) == {("flowopt", "restore"), ("flowopt", "mirror_descent")}


def test_every_old_name_has_a_stand_in():
    names = names_in(gzip.decompress((FOLDER / "unversioned.pkl.gz").read_bytes()))
    assert len(names) > 50
    assert names <= {(f"flowopt.{path}", name) for path in PATHS for name in PATHS[path].split()}


def test_no_source_imports_a_stand_in():
    """An import of a class that is gone would get one, and no ImportError."""
    modules = [found.name for found in pkgutil.walk_packages(fo.__path__, "flowopt.") if "__main__" not in found.name]
    values = [(module, value) for module in modules for value in vars(import_module(module)).values()]
    assert [pair for pair in values if isinstance(pair[1], type) and Relic in pair[1].__mro__[1:]] == []


RESAVE = """
import gzip, pickle, sys
assert "flowopt" not in sys.modules
# An editable install would supply the folders that are gone.
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
tables = [pickle.load(gzip.open(path)) for path in sys.argv[1:]]
assert sys.modules["flowopt"].Potential.__module__.split(".")[1].endswith("_moved")
sys.stdout.buffer.write(pickle.dumps(tables))
"""


def test_files_open_in_a_fresh_process_after_all_internals_have_moved(tmp_path):
    package = shutil.copytree(fo.__path__[0], tmp_path / "flowopt", ignore=shutil.ignore_patterns("__pycache__"))
    folders = {path.parent.name for path in package.glob("*/__init__.py")} - {*fo.__all__, "storage"}
    for path in package.rglob("*.py*"):
        source = path.read_text(encoding="utf-8")
        source = re.sub(rf"(from (flowopt)?\.({'|'.join(folders)}))\b", r"\1_moved", source)
        path.write_text(source, encoding="utf-8")
    for folder in folders:
        (package / folder).rename(package / f"{folder}_moved")
    command = [sys.executable, "-c", RESAVE, *(FOLDER / f"{stem}.pkl.gz" for stem in FORMATS)]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    digest = Fingerprints()
    for stem, table in zip(FORMATS, pickle.loads(done.stdout), strict=True):
        here = cells.__wrapped__(stem)
        assert [name for name, cell in table.cell.items() if digest(cell) != digest(here[name])] == []
