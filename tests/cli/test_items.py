"""`tuneproof show` and `tuneproof compare`: the items behind a number."""

import json
import re
import shutil
from statistics import fmean

import pytest

from harness import flip_a_byte, invoke
from tuneproof.cli import show
from tuneproof.errors import InputError
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.stages.receipts import RECEIPT, read_receipt
from tuneproof.stages.scores import COMPLETIONS
from tuneproof.storage import file_digest


def items(project, *arguments):
    return list(map(json.loads, invoke("show", *arguments, "--results", project.results, "--json").stdout.splitlines()))


def compared(results, *arguments):
    return json.loads(invoke("compare", *arguments, "--results", results, "--json").stdout)


def rewrite(stage, change):
    """Makes a finished stage hold other lines, as if its worker had written them."""
    lines = map(json.loads, (stage / COMPLETIONS).read_bytes().splitlines())
    (stage / COMPLETIONS).write_text("".join(json.dumps(change(line)) + "\n" for line in lines))
    receipt = read_receipt(stage)
    files = receipt.files | {COMPLETIONS: file_digest(stage / COMPLETIONS)}
    receipt.model_copy(update={"files": files}).write(stage / RECEIPT)


def test_the_items_add_up_to_each_score_also_from_the_first_releases_files(trained):
    for row in build_leaderboard(trained.published).board.rows:
        shown = items(trained, row.run)
        assert (len(shown), fmean(item["score"] for item in shown)) == (row.items, pytest.approx(row.score, abs=1e-6))
        assert all((item["completion"].strip() == item["answer"]) == (item["score"] == 1) for item in shown)
        assert items(trained, row.run, "--wrong") == [item for item in shown if item["score"] < 1]

    def texts():
        return [(item["id"], item["prompt"], item["completion"]) for item in items(trained, "sft")]

    before = texts()
    rewrite(trained.stage("eval", "sft").folder, lambda line: {key: line[key] for key in line.keys() - {"id", "given"}})
    assert texts() == before


@pytest.mark.parametrize("most_columns", [20, 1])
def test_the_confusion_table_counts_every_reply(trained, monkeypatch, most_columns):
    monkeypatch.setattr(show, "MOST_COLUMNS", most_columns)
    shown = items(trained, "base")
    classes = sorted({item["answer"] for item in shown})
    mistake = {"completion": classes[0], "given": classes[0], "score": 0.0}
    rewrite(trained.stage("eval", "base").folder, lambda line: line | mistake)
    table = invoke("show", "base", "--wrong", "--results", trained.results).stdout.partition("Confusion")[2]
    for gold in classes[1:]:
        count = str(sum(item["answer"] == gold for item in shown))
        cells = [count, *"." * len(classes)] if most_columns > 1 else [classes[0], count]
        assert [gold, *cells] in [line.split() for line in table.splitlines()]


def test_replies_stay_text_in_the_terminal_and_on_the_page(trained, tmp_path):
    reply = "\x1b[2J[bold]<script>alert(1)</script>\nforged  score 1"
    rewrite(trained.stage("eval", "base").folder, lambda line: line | {"completion": reply})
    for command in (["show", "base"], ["compare", "sft", "base"]):
        text = invoke(*command, "--results", trained.results).stdout
        assert "\\x1b[2J[bold]<script>" in text
        assert not re.search("(?m)\x1b|^forged", text)
    invoke("show", "base", "--results", trained.results, "--html", page := tmp_path / "new" / "base.html")
    assert "&lt;script&gt;alert(1)" in page.read_text()
    assert "<script>alert" not in page.read_text()
    with pytest.raises(InputError, match="is no HTML file"):
        invoke("show", "base", "--results", trained.results, "--html", trained.folder / "train.csv")


def test_compare_gives_the_leaderboards_difference_and_the_items_behind_it(trained):
    board = build_leaderboard(trained.published).board
    for pair in board.comparisons:
        found = compared(trained.results, pair.a, pair.b)
        assert {key: found[key] for key in pair.plain()} == pair.plain()
        total = sum(item["a"]["score"] - item["b"]["score"] for item in found["items"])
        assert total == found["gained"] - found["lost"] == round(pair.difference * board.rows[0].items)
        assert all(item["a"]["completion"] != item["b"]["completion"] for item in found["items"])
    assert compared(trained.results, pair.b, pair.a)["interval"] == [-pair.interval[1], -pair.interval[0]]


def test_with_only_records_show_says_so_and_compare_still_counts(trained):
    before = compared(trained.results, "sft", "base")
    flip_a_byte(trained.stage("eval", "sft").folder / COMPLETIONS)
    with pytest.raises(InputError, match=r"completions\.jsonl changed after"):
        items(trained, "sft")
    shutil.rmtree(trained.results / "stages")
    with pytest.raises(InputError, match=r"colours/sft .* scores .* Only its record is here"):
        items(trained, "sft")
    result = invoke("compare", "sft", "base", "--results", trained.results, "--json")
    assert "Only its record is here" in result.stderr
    after = json.loads(result.stdout)
    assert after["interval"] == before["interval"]
    assert {item["id"] for item in after["items"]} == {item["id"] for item in before["items"]} != set()
