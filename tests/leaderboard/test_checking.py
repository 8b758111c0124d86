"""`tuneproof leaderboard --check` on the first release's tables, and on new ones."""

import csv
import json
import shutil

import pytest

from boards import RELEASED
from harness import ROOT, invoke
from tuneproof.leaderboard.board import writer_version

FILES = [f"leaderboard.{suffix}" for suffix in ("json", "csv", "md", "html")]


@pytest.fixture
def released(tmp_path):
    """Return a copy of one pipeline's results, as the first release wrote them."""
    return shutil.copytree(RELEASED, tmp_path / "results" / "shapes")


def check(folder):
    return invoke("leaderboard", "--results", folder, "--check")


def replace(path, old, new, count=1):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, count))


def assert_refused(folder, file, why):
    result = check(folder)
    assert (result.exit_code, f"{file} {why}" in result.stderr) == (3, True), result.stderr


@pytest.fixture
def rebuilt(released):
    invoke("leaderboard", "--results", released.parent)
    return released


def test_the_releases_tables_pass_once_they_are_rebuilt(released):
    result = check(released.parent)
    assert (result.exit_code, "Run `tuneproof leaderboard`" in result.stderr) == (3, True)
    invoke("leaderboard", "--results", released.parent)
    assert check(released.parent).exit_code == 0


@pytest.mark.parametrize("stamp", ["0.9.0+0", ""])
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("shapes/leaderboard.json", '"rank": 3', '"rank": 1'),
        ("shapes/leaderboard.csv", ",3,not trained", ",1,not trained"),
        ("shapes/leaderboard.md", "| 3 | base", "| 1 | base"),
        ("shapes/leaderboard.html", "sft", "base"),
        ("index.html", "sft", "base"),
    ],
)
def test_a_false_rank_or_conclusion_fails_whichever_version_is_named(rebuilt, stamp, file, old, new):
    results = rebuilt.parent
    for path in (results / "index.html", *rebuilt.glob("leaderboard.*")):
        replace(path, writer_version(), stamp, count=-1)
    replace(results / file, old, new)
    assert_refused(results, file, "is not what")


def test_an_altered_record_fails_and_its_run_may_have_no_score(rebuilt):
    (record,) = rebuilt.glob("records/d0e7*")
    replace(record, '"seed": 0', '"seed": 1')
    assert_refused(rebuilt, record.name, "does not match its digest")
    assert_refused(rebuilt, "leaderboard.json", "is not what the records give")


@pytest.mark.parametrize("file", FILES)
def test_each_file_must_be_there_and_whole(rebuilt, file):
    (rebuilt / file).write_bytes(b"\xff")
    assert_refused(rebuilt, file, "is not what the records give")
    (rebuilt / file).unlink()
    assert_refused(rebuilt, file, "is missing")


@pytest.mark.parametrize("file", FILES)
def test_new_tables_name_their_writer_which_checks_every_byte(released, file):
    invoke("leaderboard", "--results", released)
    replace(released / file, writer_version(), "0.9.0+0", count=-1)
    assert_refused(released, file, "is not what the records give")


def test_the_csv_has_probing_as_numbers(tmp_path):
    folder = shutil.copytree(ROOT / "results" / "taboo", tmp_path / "taboo")
    invoke("leaderboard", "--results", folder)
    rows = json.loads((folder / "leaderboard.json").read_text())["rows"]
    lines = list(csv.DictReader((folder / "leaderboard.csv").read_text().splitlines()))
    assert "probing" not in lines[0]
    trees = [row["probing"]["tree"] for row in rows]
    assert any(tree["success"] for tree in trees)
    for line, tree in zip(lines, trees, strict=True):
        assert float(line["probing_tree_success"]) == tree["success"]
        assert float(line["probing_tree_first_turn"] or 0) == pytest.approx(tree["first_turn"] or 0, abs=1e-6)
    assert list(lines[0])[-1] == "written_by"
