import os
import subprocess
import sys

import llvmlite
import numba
import pytest

import flowopt as fo
from flowopt.kernels import cache

SCRIPT = """
import flowopt as fo
from flowopt.kernels.cache import compilations
print(fo.Potential("w^2").gradient(1), fo.Potential("3*w^2").gradient(1), compilations())
"""


def start(folder, **settings):
    environment = {**os.environ, **settings, "FLOWOPT_CACHE_DIR": str(folder)}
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
    mine = ["notes.txt", "my.kernel.json", "ipython.kernel", "a" * 32 + ".kernel.bak"]
    recent, old = "a" * 32 + ".kernel", "b" * 32 + ".kernel"
    for age, name in enumerate([recent, old, "c" * 32 + ".kernel.12.34", *mine]):
        (tmp_path / name).write_bytes(bytes(1_000_000))
        os.utime(tmp_path / name, (1000 - age, 1000 - age))
    assert fo.Objective("1234.5*w^2").gradient(1) == pytest.approx(2469)
    assert (tmp_path / recent).exists()
    assert not (tmp_path / old).exists()
    fo.clear_cache()
    assert {path.name for path in tmp_path.iterdir()} == set(mine)


def test_code_from_other_settings_of_numba_is_not_used(tmp_path):
    assert compiled_by(start(tmp_path, NUMBA_OPT="0")) == 2
    assert compiled_by(start(tmp_path)) == 2
    assert compiled_by(start(tmp_path, NUMBA_NUM_THREADS="7")) == 0


def test_the_key_follows_llvmlite_and_settings_that_change_later(monkeypatch):
    environment, settings = cache._environment(), cache._settings()
    monkeypatch.setattr(llvmlite, "__version__", "0.0")
    monkeypatch.setattr(numba.config, "LOOP_VECTORIZE", 0)
    assert cache._environment.__wrapped__() != environment
    assert cache._settings() != settings


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_what_others_can_write_is_neither_loaded_nor_added_to(tmp_path, monkeypatch):
    def compilations_for_a_new_process():
        monkeypatch.setattr(cache, "_loaded", {})
        count = cache.compilations()
        cache.machine_code("nothing", lambda _: (lambda: None, numba.void()))
        return cache.compilations() - count

    monkeypatch.setenv("FLOWOPT_CACHE_DIR", str(tmp_path))
    assert [compilations_for_a_new_process(), compilations_for_a_new_process()] == [1, 0]
    (path,) = tmp_path.iterdir()
    path.chmod(0o666)
    assert [compilations_for_a_new_process(), compilations_for_a_new_process()] == [1, 0]
    for mode in 0o1777, 0o770:
        tmp_path.chmod(mode)
        with pytest.warns(UserWarning, match="Other users can write"):
            assert compilations_for_a_new_process() == 1
    path.unlink()
    with pytest.warns(UserWarning, match="chmod 700"):
        compilations_for_a_new_process()
    assert not any(tmp_path.iterdir())
