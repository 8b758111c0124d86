"""A checkout with CRLF line ends has the same tables, records and fingerprints."""

import shutil
import subprocess
import sys

from harness import ROOT, invoke, verify
from tuneproof.planning.resolve.own_source import source_digest
from tuneproof.runtime import containers, locks
from tuneproof.shipped import PACKAGE


def with_crlf(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    return folder


def test_check_passes_and_still_sees_an_edit(trained):
    with_crlf(trained.published)
    assert invoke("leaderboard", "--results", trained.results, "--check").exit_code == 0
    assert verify(trained.results)[0] == 0
    table = trained.published / "leaderboard.csv"
    table.write_bytes(table.read_bytes().replace(b",grpo,", b",ppo,"))
    assert invoke("leaderboard", "--results", trained.results, "--check").exit_code == 3


def test_tuneproofs_own_source_counts_the_same(tmp_path):
    with_crlf(shutil.copytree(PACKAGE, tmp_path / "tuneproof", ignore=shutil.ignore_patterns("__pycache__")))
    worker = "tuneproof.workers.stages.choose"
    code = f"from tuneproof.planning.resolve.own_source import *; print(PACKAGE.parent, source_digest({worker!r}))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.split() == [str(tmp_path), source_digest(worker)]


def test_images_and_environments_count_the_same(tmp_path, monkeypatch):
    before = containers.own_image("trl"), locks.python_of("trl")
    for folder in ("envs", "containers"):
        with_crlf(shutil.copytree(ROOT / folder, tmp_path / folder))
    for module in (containers, locks):
        monkeypatch.setattr(module, "shipped", tmp_path.joinpath)
    assert (containers.own_image("trl"), locks.python_of("trl")) == before
