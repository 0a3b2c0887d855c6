"""Atomic writes and progress output."""

import time
from pathlib import Path

import pytest
import torch

import vit


def test_failed_write_preserves_old_file(tmp_path):
    class Unserializable:
        def __reduce__(self):
            raise OSError("disk full")

    (tmp_path / "file.pth").write_bytes(b"old")
    with pytest.raises(vit.InputError, match="file.pth.*disk full"):
        vit.write_atomic(tmp_path / "file.pth", {"first": torch.ones(9), "second": Unserializable()})
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_write_retries_while_target_is_locked(tmp_path, monkeypatch):
    (tmp_path / "file.json").write_text("0")
    sleeps = []

    def replace(self, target, original=Path.replace):
        if len(sleeps) < 3:
            raise PermissionError("Windows raises this while another program has the target open")
        original(self, target)

    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(time, "sleep", sleeps.append)
    vit.write_atomic(tmp_path / "file.json", 1)
    assert (tmp_path / "file.json").read_text() == "1\n"


def test_progress_prints_a_line_every_30_seconds_without_a_terminal(monkeypatch, capsys):
    seconds = 0
    monkeypatch.setattr("tqdm.std.time", lambda: seconds)
    for index in vit.track_progress(range(100), "Counting"):
        seconds = index
    stderr = capsys.readouterr().err
    assert "\r" not in stderr
    assert [line[:12] for line in stderr.splitlines()] == ["Counting:  3", "Counting:  6", "Counting:  9"]
