import os
import subprocess
import sys

import pytest

import flowopt as fo
from flowopt.kernels import cache

SCRIPT = """
import flowopt as fo
from flowopt.kernels.cache import compilations
print(fo.Potential("w^2").gradient(1), fo.Potential("3*w^2").gradient(1), compilations())
"""


def start(folder):
    environment = {**os.environ, "FLOWOPT_CACHE_DIR": str(folder)}
    return subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, stdout=subprocess.PIPE, text=True)


def compiled_by(process):
    *gradients, count = process.communicate(timeout=120)[0].split()
    assert gradients == ["2.0", "6.0"]
    return int(count)


def test_two_at_once_then_loaded_then_truncated(tmp_path):
    assert sum(map(compiled_by, [start(tmp_path), start(tmp_path)])) >= 2
    assert compiled_by(start(tmp_path)) == 0
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:200])
    assert compiled_by(start(tmp_path)) == 2


def test_no_writable_folder(tmp_path):
    (tmp_path / "file").touch()
    assert compiled_by(start(tmp_path / "file" / "cache")) == 2


def test_the_size_limit_and_clearing(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWOPT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "SIZE_LIMIT", 1_500_000)
    monkeypatch.setattr(cache, "_SAVES_BETWEEN_TRIMS", 1)
    (tmp_path / "notes.txt").write_text("mine")
    for age, name in enumerate(["recent.kernel", "old.kernel"]):
        (tmp_path / name).write_bytes(bytes(1_000_000))
        os.utime(tmp_path / name, (1000 - age, 1000 - age))
    assert fo.Objective("1234.5*w^2").gradient(1) == pytest.approx(2469)
    assert (tmp_path / "recent.kernel").exists()
    assert not (tmp_path / "old.kernel").exists()
    fo.clear_cache()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
