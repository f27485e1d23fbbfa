import matplotlib.image
import pandas as pd
import pytest
from matplotlib.figure import Figure

import flowopt as fo


def saved(table, folder):
    fo.Report("some/where/beta_0.1.py", arguments=["--out", str(folder)]).save(table, Figure((2, 1)))
    return pd.read_csv(folder / "beta_0.1.csv").to_dict("list")


def test_the_files_are_named_after_the_script(tmp_path):
    folder = tmp_path / "new" / "folder"
    assert saved(fo.sweep(lambda x: {"y": x / 4}, {"x": [1, 2]}), folder) == {"x": [1, 2], "y": [0.25, 0.5]}
    assert matplotlib.image.imread(folder / "beta_0.1.png").shape[:2] == (150, 300)
    assert (folder / "beta_0.1.pdf").read_bytes().startswith(b"%PDF")


def test_failures_and_named_indices_are_kept(tmp_path):
    with pytest.warns(fo.RunWarning):
        table = fo.sweep(lambda x: {"y": 1 / x}, {"x": [1, 0]})
    assert "ZeroDivisionError" in saved(table, tmp_path)["error"][1]
    means = pd.DataFrame({"a": [1, 1, 2], "error": [1, 3, 5]}).groupby("a").mean()
    assert saved(means, tmp_path) == {"a": [1, 2], "error": [2, 5]}


def test_the_command_line_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["study.py", "--quick"])
    report = fo.Report("study")
    assert report.quick and report.out.samefile(tmp_path)
    assert not fo.Report("study", arguments=[]).quick


def test_a_bad_folder_is_refused_before_any_work(tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="2"):
        fo.Report("study", arguments=["--out", str(tmp_path / "file")])
    assert "--out must name a folder" in capsys.readouterr().err
