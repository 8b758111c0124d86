"""What the four files and the terminal make of chosen scores."""

import csv
import io
import json
import re

import numpy as np
import pytest

from boards import Scored, leaderboard_of, right
from tuneproof.leaderboard.render.files import render
from tuneproof.leaderboard.render.terminal import show


def everywhere(leaderboard):
    """Return the text of the terminal, the Markdown and the page."""
    show(leaderboard, terminal := io.StringIO())
    files = render(leaderboard)
    return terminal.getvalue(), files["leaderboard.md"], files["leaderboard.html"]


def test_each_seed_is_shown_and_a_collapsed_one_is_flagged(tmp_path):
    runs = Scored("t", "<b>shaky", right(90, 2, 88)), Scored("t", "steady", right(61, 60, 62))
    leaderboard = leaderboard_of(tmp_path, Scored("t", "base", right(0)), *runs)
    files = render(leaderboard)
    steady, shaky, base = json.loads(files["leaderboard.json"])["rows"]
    assert (shaky["seed_scores"], shaky["verdict"], shaky["rank"]) == ([0.9, 0.02, 0.88], "proved", 1)
    assert [warning["code"] for warning in shaky["warnings"]] == ["seeds_disagree"]
    assert steady["warnings"] == base["warnings"] == []
    for text in everywhere(leaderboard):
        assert "61.0%, 60.0%, 62.0%" in text
        assert "(seeds_disagree)" in text
        assert "Its seeds differ by more than the items explain: seed 0 scores 90.0%" in text
    assert "<b>shaky" not in files["leaderboard.md"] + files["leaderboard.html"]
    line = list(csv.DictReader(io.StringIO(files["leaderboard.csv"])))[1]
    assert (line["seed_scores"], line["warnings"]) == ("0.9 0.02 0.88", "seeds_disagree")


def rows_of(folder, *runs, **options):
    return {row.run: row for row in leaderboard_of(folder, *runs, **options).board.rows}


def coin_flips(seed, *shape):
    return np.random.default_rng(seed).integers(2, size=shape)


@pytest.mark.parametrize(
    ("counts", "ranks", "ties"),
    [
        ([90, 88, 60, 57, 10], [1, 1, 3, 3, 5], [None] * 5),
        ([90, 83, 80, 40], [1, 2, 2, 4], [None] * 4),
        ([15, 10, 5, 0], [1, 1, 3, 3], [None, None, 1, None]),
        ([50, 50, 50], [1, 1, 1], [None] * 3),
    ],
    ids=["clear groups", "a winner", "a chain does not tie its ends", "all alike"],
)
def test_a_boundary_that_parts_tied_runs_is_marked_and_the_caption_says_so(tmp_path, counts, ranks, ties):
    runs = (Scored("t", f"run{place}", right(count)) for place, count in enumerate(counts))
    leaderboard = leaderboard_of(tmp_path, *runs)
    assert [row.rank for row in leaderboard.board.rows] == ranks
    assert [row.ties_with_rank for row in leaderboard.board.rows] == ties


def test_a_pair_has_one_interval_wherever_it_is_shown(tmp_path):
    runs = [Scored("t", f"run{n}", right(60 + n, 66, 57 + 2 * n)) for n in range(4)]
    runs.append(Scored("t", "child", right(70, 72, 69), parent="run0"))
    board = leaderboard_of(tmp_path, Scored("t", "base", right(50)), *runs).board
    pairs = {(pair.a, pair.b): pair.interval for pair in board.comparisons}
    assert all(row.lift_interval == pairs[row.run, "base"] for row in board.rows[:-1])
    assert board.rows[0].parent_lift_interval == pairs["child", "run0"]


@pytest.mark.parametrize("source", ["parent", "teacher"])
def test_the_luck_of_a_seed_cancels_against_the_run_that_it_builds_on(tmp_path, source):
    first, counts = Scored("t", "first", right(200, 400, 600, of=1000)), right(300, 505, 698, of=1000)
    built, unrelated = Scored("t", "second", counts, **{source: "first"}), Scored("t", "second", counts)
    assert leaderboard_of(tmp_path / "built", first, built).board.comparisons[0].significant
    assert not leaderboard_of(tmp_path / "unrelated", first, unrelated).board.comparisons[0].significant


def test_a_noisy_run_far_behind_widens_no_other_interval(tmp_path):
    runs = [
        Scored("t", name, right(*counts, of=300))
        for name, counts in {"a": (250, 258, 244), "b": (220, 228, 215)}.items()
    ]
    noisy = Scored("t", "shots", right(20, 190, 100, of=300), method="prompt")
    alone, joined = (leaderboard_of(tmp_path / str(len(more)), *runs, *more).board for more in ([], [noisy]))
    assert joined.comparisons[0] == alone.comparisons[0]


def test_a_collapsed_run_does_not_tie_the_others(tmp_path):
    runs = {"best": right(95, 96, 95), "good": right(75, 76, 74), "shaky": right(70, 0, 72), "base": right(0)}
    rows = rows_of(tmp_path, *(Scored("t", run, scores) for run, scores in runs.items()))
    assert rows["best"].rank < rows["good"].rank < rows["base"].rank


def test_one_noisy_run_among_many_leaves_wide_gaps_significant(tmp_path):
    runs = [Scored("t", f"run{n}", right(70, 71, 69)) for n in range(14)]
    rows = rows_of(tmp_path, *runs, Scored("t", "noisy", right(57, 70, 83)), Scored("t", "base", right(35)))
    assert (rows["noisy"].rank, rows["base"].rank) == (1, 16)


def test_the_mark_agrees_with_the_interval_as_it_is_printed(tmp_path):
    runs = (Scored("t", f"run{count}", right(500 + count, of=5000)) for count in range(-7, 8))
    leaderboard = leaderboard_of(tmp_path, Scored("t", "base", right(500, of=5000)), *runs)
    for row in csv.DictReader(io.StringIO(render(leaderboard)["leaderboard.csv"])):
        includes_zero = float(row["lift_low"]) <= 0 <= float(row["lift_high"])
        assert includes_zero == (row["lift_significant"] == "False") == (float(row["lift_p"] or 1) >= 0.05)
    for text in everywhere(leaderboard):
        lifts = re.findall(r"\[([-+.\d]+), ([-+.\d]+)\]( n\.s\.)?", text)
        assert {(float(low) <= 0 <= float(high), bool(mark)) for low, high, mark in lifts} == {
            (True, True),
            (False, False),
        }


def test_a_sweep_widens_no_interval(tmp_path):
    runs = Scored("t", "base", right(62)), Scored("t", "sft", right(80), variant="80")
    candidates = (Scored("t", "sft", right(n), role="candidate", variant=str(n)) for n in (20, 50, 80))
    plain, swept = rows_of(tmp_path / "plain", *runs)["sft"], rows_of(tmp_path / "swept", *runs, *candidates)["sft"]
    assert swept.lift_significant and swept.lift_interval == plain.lift_interval


@pytest.mark.parametrize("tasks", ["ab", "ba"])
def test_an_average_keeps_the_seed_variance_of_a_run_that_has_seeds_on_one_task_only(tmp_path, tasks):
    def average(name, without_shots):
        scores = {"a": right(35, 60, 85), "b": without_shots}
        bases = [Scored(task, "base", right(30)) for task in tasks]
        runs = [Scored(task, "few", scores[task], method="prompt") for task in tasks]
        return leaderboard_of(tmp_path / name, *bases, *runs).board.averages[0]

    mixed, seeded = average("mixed", right(60)), average("seeded", right(60, 60, 60))
    assert mixed.lift_interval == seeded.lift_interval and np.ptp(mixed.lift_interval) > 0.3


def test_the_base_model_does_not_lead_an_average_that_no_run_is_in(tmp_path):
    bases = [Scored(task, "base", right(10)) for task in "ab"]
    leaderboard = leaderboard_of(tmp_path, *bases, Scored("a", "one", right(90)), Scored("b", "other", right(90)))
    assert [(average.run, average.rank) for average in leaderboard.board.averages] == [("base", None)]
    assert all("Nothing is ranked here" in text for text in everywhere(leaderboard))
    worse = leaderboard_of(tmp_path, *bases, *(Scored(task, "worse", right(0)) for task in "ab")).board.averages
    assert [(average.run, average.rank) for average in worse] == [("base", 1), ("worse", 2)]


@pytest.mark.parametrize(
    ("first_prompt", "system", "width"),
    [(0, None, 1), (100, None, 0.75**0.5), (200, None, 0.5**0.5), (200, "Think.", 1)],
    ids=["one test set", "half of it shared", "nothing shared", "one test set under another system message"],
)
def test_items_that_tasks_share_count_once_in_the_average(tmp_path, first_prompt, system, width):
    prompts = {"a": range(200), "b": range(first_prompt, first_prompt + 200)}
    runs = (
        Scored(task, run, coin_flips(seed, 200), list(map(str, prompts[task])), system=system if task == "b" else None)
        for task in "ab"
        for seed, run in enumerate(["base", "sft"])
    )
    board = leaderboard_of(tmp_path, *runs).board
    average, row = (next(row for row in rows if row.run == "sft") for rows in (board.averages, board.rows))
    assert np.ptp(average.lift_interval) == pytest.approx(width * np.ptp(row.lift_interval), abs=1e-5)


def test_runs_with_different_setups_are_ranked_apart_and_say_so(tmp_path):
    runs = [Scored(task, "good", right(90)) for task in "ab"] + [
        Scored(task, "bad", right(5), system="?") for task in "ab"
    ]
    leaderboard = leaderboard_of(tmp_path, *runs)
    good, bad = leaderboard.board.averages
    assert (good.rank, bad.rank, good.setup != bad.setup) == (1, 1, True)
    assert all("ranked apart" in text and bad.setup in text for text in everywhere(leaderboard))
