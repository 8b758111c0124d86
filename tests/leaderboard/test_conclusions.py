"""The conclusions, comparisons, transfer scores and curves, held to chosen scores."""

import io
import itertools
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boards import Scored, leaderboard_of, right
from tuneproof.export.card import model_card
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.leaderboard.render.files import render
from tuneproof.leaderboard.render.terminal import show
from tuneproof.leaderboard.stats import comparisons
from tuneproof.leaderboard.stats.costs import lead_at_equal_budget
from tuneproof.leaderboard.stats.statistics import Difference
from tuneproof.records.files import MANIFEST, CurvePoint, read_manifest, read_record

BASE = Scored("t", "base", right(0), unparsed=0.0)
KINDS = {
    "sft": {},
    "grpo": {"method": "grpo"},
    "shots": {"method": "prompt"},
    "prefilled": {"method": "prompt"},
    "base": {},
    "words": {"role": "level"},
    "majority": {"role": "level"},
    "theirs": {"role": "imported", "method": "import"},
    "shuffled": {"role": "control"},
}
WITH_SEEDS = ("sft", "grpo", "shots", "shuffled")


def text_of(folder, *runs, **options):
    return leaderboard_of(folder, *runs, **options).board.conclusions[0].text


@st.composite
def tasks(draw):
    """Runs of any kinds on one or two models. They tend to fail on the same items, and often tie exactly."""
    items, seeds = draw(st.sampled_from([3, 30, 200])), draw(st.sampled_from([1, 3]))
    random, is_graded = np.random.default_rng(draw(st.integers(0, 99))), draw(st.booleans())
    difficulty, runs = random.random(items), []
    models = draw(st.sampled_from([["m"], ["m"], ["m", "n"]]))
    for name in draw(st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=5, unique=True)):
        for model in models[:1] if KINDS[name].get("role") == "level" else models:
            noise = random.normal(size=(seeds if name in WITH_SEEDS else 1, items)) * draw(st.sampled_from([0, 0.2]))
            ability = draw(st.sampled_from([0, 0.3, 0.5, 0.55, 0.7, 1])) - difficulty + noise
            scores = np.clip(ability + 0.5, 0, 1) if is_graded else ability > 0
            runs.append(Scored("t", name, scores, model=model, **KINDS[name]))
    return runs


@settings(max_examples=50)
@given(tasks())
def test_a_conclusion_claims_only_what_the_ranks_and_comparisons_show(runs):
    with tempfile.TemporaryDirectory() as folder:
        board = leaderboard_of(Path(folder), *runs).board
    (conclusion,), text = board.conclusions, board.conclusions[0].text
    with_model = len({row.model for row in board.rows} - {None}) > 1
    names = {
        (row.model, row.run): row.run + (f" on {row.model}" if with_model and row.model else "") for row in board.rows
    }
    rows = {names[row.model, row.run]: row for row in board.rows}
    ranked = [name for name, row in rows.items() if row.rank]
    first = [name for name in ranked if rows[name].rank == 1]
    assert [names[key] for key in zip(conclusion.best_models, conclusion.best, strict=True)] == first

    pairs = {(names[pair.a_model, pair.a], names[pair.b_model, pair.b]): pair for pair in board.comparisons}
    assert list(pairs) == list(itertools.combinations(rows, 2))
    for (a, b), pair in pairs.items():
        assert pair.difference == pytest.approx(rows[a].score - rows[b].score, abs=2e-6)
        assert pair.interval[0] <= pair.difference <= pair.interval[1]
        assert pair.significant == (pair.interval[0] > 0)
    beats = {names for names, pair in pairs.items() if pair.significant}
    assert not any((first[0], other) in beats for other in first[1:])
    assert len(first) == len(ranked) or any((first[0], other) in beats for other in ranked)

    winner = re.search(r"[Uu]se ([\w ]+) \(([\d.]+%)\)", text)
    is_clear = len(ranked) > 1 and all((ranked[0], other) in beats for other in ranked[1:])
    assert (winner and winner.groups()) == ((first[0], f"{rows[first[0]].score:.1%}") if is_clear else None)
    assert ("no clear winner" in text) == (len(first) > 1)
    assert ("No run is ranked" in text) == (not ranked) == (conclusion.detectable is None)
    for named in re.findall(r"(?:decides, take|first rank goes to) ([\w ]+?)(?:,| \()", text):
        assert named in first
        assert not any((other, named) in beats for other in ranked)
    if len(ranked) > 1:
        rival = next((other for other in ranked[1:] if (ranked[0], other) not in beats), ranked[1])
        assert 0 < conclusion.detectable <= 1
        gap = pairs[ranked[0], rival].difference
        assert gap >= conclusion.detectable if is_clear else gap <= conclusion.detectable + 1e-6

    trained = [name for name in ranked if rows[name].verdict == "proved"]
    untrained = [name for name, row in rows.items() if row.verdict == "not trained"]
    is_contest = bool(trained and untrained)
    paying = [name for name in trained if all((name, other) in beats for other in untrained)]
    assert ("Training paid" in text) == (is_contest and bool(paying))
    assert ("Training did not pay" in text) == (is_contest and (untrained[0], trained[0]) in beats)
    if is_contest:
        lift, rival = re.search(
            r"is (\S+) points \(.*?\) against the best untrained competitor, (.*?) \(", text
        ).groups()
        assert rival == untrained[0]
        assert float(lift) == pytest.approx(100 * (rows[(paying or trained)[0]].score - rows[rival].score), abs=0.051)
    if ranked and "words" in rows:
        assert ("a linear model on words" in text) == ((ranked[0], "words") not in beats)


@given(st.integers(0, 999), st.sampled_from([1, 3]), st.sampled_from([2, 6]))
def test_the_items_that_are_said_to_settle_a_tie_would(seed, seeds, runs):
    random = np.random.default_rng(seed)
    differences = np.tile(random.choice([-1.0, 0, 1], 60, p=[0.1, 0.72, 0.18]), (seeds, 1))
    size = Difference([differences]).sample_to_settle(runs, None)
    if differences.mean() <= 0:
        assert differences.mean() < 0 or size is None
    else:
        assert Difference([np.tile(differences, -(-size.items // 60))]).is_lead(runs, None)


def test_a_tie_that_the_seeds_make_needs_seeds_and_not_only_items(tmp_path):
    runs = Scored("t", "a", right(640, 700, 580, of=1000)), Scored("t", "b", right(540, 480, 600, of=1000))
    seeds = re.search(r"between a and b is real, about [\d,]+ items and (\d+) seeds", text_of(tmp_path, *runs))
    assert int(seeds[1]) > 3


def test_a_collapsed_seed_neither_hides_that_training_paid_nor_is_settled_by_items(tmp_path):
    runs = Scored("t", "grpo", right(170, 160, 80, of=200)), Scored("t", "sft", right(90, 92, 88, of=200))
    text = text_of(tmp_path, Scored("t", "base", right(20, of=200)), *runs)
    assert "Training paid: sft (45.0%) is +35.0 points" in text
    assert int(re.search(r"between grpo and sft is real, about [\d,]+ items and (\d+) seeds", text)[1]) > 3


@pytest.mark.parametrize(("score", "recommended"), [(680, "sft"), (859, "grpo")])
def test_a_sweeps_luck_does_not_recommend_a_run_that_is_far_behind(tmp_path, score, recommended):
    candidates = (Scored("t", "grpo", right(n), role="candidate", variant=str(n)) for n in (50, 60, 68))
    cheap = Scored("t", "grpo", right(score, of=1000), variant="68", curve=((0, 0.5), (10, 0.7)))
    costly = Scored("t", "sft", right(860, of=1000), curve=((0, 0.5), (20, 0.9)))
    (conclusion,) = leaderboard_of(tmp_path, cheap, costly, *candidates).board.conclusions
    assert (conclusion.best, conclusion.recommended) == (["sft", "grpo"], recommended)


def test_more_items_show_smaller_differences_and_no_fewer_than_six_items_can(tmp_path):
    def detectable(items, *runs):
        runs = Scored("t", "base", right(items // 2, of=items)), *runs
        return leaderboard_of(tmp_path / f"{items} {len(runs)}", *runs).board.conclusions[0].detectable

    assert detectable(100, Scored("t", "same", right(50))) == 0.06
    assert detectable(1000) < detectable(100) < detectable(4) == 1


def test_a_prompt_can_win_and_its_tokens_are_counted(tmp_path):
    runs = Scored("t", "shots", right(80, 82, 81), method="prompt", tokens=(300, 2))
    leaderboard = leaderboard_of(tmp_path, BASE, runs, Scored("t", "sft", right(40, 41, 42), tokens=(20, 3)))
    text, (shots, _, _) = leaderboard.board.conclusions[0].text, leaderboard.board.rows
    assert text.startswith("Use shots (81.0%)")
    assert "Training did not pay: its best run, sft (41.0%), is -40.0 points" in text
    assert "An answer takes it 23 tokens, and shots 302." in text
    assert (shots.verdict, shots.rank, shots.lift, shots.seeds_planned, shots.seconds) == (
        "not trained",
        1,
        0.81,
        3,
        None,
    )


def test_an_imported_adapter_has_a_lift_but_no_rank(tmp_path):
    runs = Scored("t", "theirs", right(90), role="imported", method="import"), Scored("t", "sft", right(50))
    leaderboard = leaderboard_of(tmp_path, BASE, *runs)
    theirs = leaderboard.board.rows[0]
    assert (theirs.verdict, theirs.rank, theirs.lift) == ("not proved", None, 0.9)
    assert "Of the ranked runs, use sft" in (text := leaderboard.board.conclusions[0].text)
    assert "theirs (90.0%), which is not proved, beats sft" in text
    assert "| import, not proved |" in render(leaderboard)["leaderboard.md"]


@pytest.mark.parametrize("unparsed", [0.4, 0.9])
def test_a_lift_over_unparsed_replies_is_called_format_in_the_card_too(tmp_path, unparsed):
    leaderboard = leaderboard_of(tmp_path, BASE._replace(unparsed=unparsed), Scored("t", "sft", right(60)))
    row = leaderboard.board.rows[0]
    record = read_record(tmp_path / "records" / row.records[0])
    for text in (leaderboard.board.conclusions[0].text, model_card(record, row, is_merged=False)):
        assert ("mostly format: 90% of its replies are unparsed" in text) == (unparsed > 0.5)


def test_a_winners_warnings_and_the_missing_runs_are_mentioned(tmp_path):
    leaderboard_of(tmp_path, BASE, Scored("t", "shaky", right(99, 80, 98)))
    manifest = read_manifest(tmp_path)
    entries = list(manifest.entries)
    for name, is_blocked in (("late", False), ("child", True)):
        label = entries[-1].label.model_copy(update={"run": name})
        entries.append(
            entries[-1].model_copy(update={"label": label, "blocked": is_blocked, "record": None, "eval": name})
        )
    manifest.model_copy(update={"entries": entries}).write(tmp_path / MANIFEST)
    text = build_leaderboard(tmp_path).board.conclusions[0].text
    assert "warnings for shaky (seeds_disagree)" in text
    assert text.endswith("keeps child out of the ranks. This may change with late, still unfinished.")


def test_what_a_run_forgot_is_at_the_top_of_every_view_and_in_no_row(tmp_path):
    runs = [
        BASE,
        Scored("t", "<b>long\x1b", right(90)),
        Scored("t", "short", right(50)),
        Scored("arc", "base", right(60)),
    ]
    runs += [
        Scored("arc", name, right(count), role="transfer", trained_on="t")
        for name, count in (("<b>long\x1b", 30), ("short", 59))
    ]
    leaderboard = leaderboard_of(tmp_path, *runs, weights={"t": 0, "arc": 0})
    board = leaderboard.board
    assert [(score.task, score.trained_on, score.lift, score.lift_significant) for score in board.transfer] == [
        ("arc", "t", -0.3, True),
        ("arc", "t", -0.01, False),
    ]
    assert ([row.run for row in board.rows if row.task == "arc"], board.averages) == (["base"], [])
    assert "lost ground here, against the base model: <b>long\x1b is -30.0 points (" in board.conclusions[1].text
    show(leaderboard, terminal := io.StringIO())
    files = render(leaderboard)
    for text in (terminal.getvalue(), files["leaderboard.md"], files["leaderboard.html"]):
        assert text.index("lost ground: -30.0 points (-") < text.index("Lift over base")
        assert "-30.0 [-" in text.partition("Transfer and forgetting")[2]
    assert "\x1b" not in terminal.getvalue()
    assert "<b>long" not in files["leaderboard.md"] + files["leaderboard.html"]


def test_a_curve_counts_parents_and_teachers_once_and_says_who_leads_at_equal_budget(tmp_path):
    warmup = Scored("t", "warmup", right(20), curve=((0, 0), (10, 0.2)))
    sft = Scored("t", "sft", right(50), curve=((0, 0), (20, 0.4), (40, 0.45), (60, 0.5)))
    grpo = Scored(
        "t", "rl", right(80), method="grpo", parent="warmup", curve=((0, 0.2), (15, 0.3), (35, 0.6), (50, 0.6))
    )
    opd = Scored("t", "opd", right(70), method="opd", parent="warmup", teacher="rl", curve=((0, 0.2), (30, 0.7)))
    leaderboard = leaderboard_of(tmp_path, BASE, warmup, sft, grpo, opd)
    rows = {row.run: row for row in leaderboard.board.rows}
    assert [(point.step, point.work_seconds) for point in rows["rl"].curve] == [(0, 10), (10, 25), (20, 45), (30, 60)]
    assert [rows[name].work_seconds for name in ("base", "sft", "rl", "opd")] == [None, 60, 60, 90]
    text = leaderboard.board.conclusions[0].text
    assert "Training rl took 60 core-seconds, with its parents and teachers." in text
    assert "rl (grpo) leads from 45 core-seconds on; opd gets ahead only at 90, which no other run had." in text
    plot = render(leaderboard)["leaderboard.html"].partition("Validation score against cost")[2].partition("</svg>")[0]
    assert plot.count('class="series ') == 4


POINTS = st.lists(
    st.tuples(st.integers(0, 9), st.integers(0, 4)), min_size=1, max_size=5, unique_by=lambda point: point[0]
)


@given(st.lists(POINTS.map(sorted), min_size=2, max_size=4), st.integers(0, 9))
def test_a_leader_is_never_behind_from_where_it_is_said_to_lead(curves, budget):
    def ahead(work):
        scores = [[-1, *(score for spent, score in curve if spent <= work)][-1] for curve in curves]
        return [index for index, score in enumerate(scores) if score == max(scores)]

    points = [[CurvePoint(step=0, work_seconds=work, score=score) for work, score in curve] for curve in curves]
    lead = lead_at_equal_budget(points, budget)
    assert (lead is not None) == (len(ahead(budget)) == 1)
    if lead:
        holds_from = [
            start
            for start in range(budget + 1)
            if ahead(start) == [lead.curve] and all(lead.curve in ahead(work) for work in range(start, budget + 1))
        ]
        assert lead.since == holds_from[0]


def test_a_sweep_over_limit_reads_as_score_against_examples(tmp_path):
    tried = [
        Scored("t", "sft", right(score), role="candidate", variant=f"limit = {limit}")
        for limit, score in ((800, 70), (50, 20), (200, 50))
    ]
    leaderboard = leaderboard_of(tmp_path, BASE, *tried, Scored("t", "sft", right(68), variant="limit = 800"))
    assert re.findall(r"limit = (\d+) \| (\d+)", render(leaderboard)["leaderboard.md"]) == [
        ("50", "20"),
        ("200", "50"),
        ("800", "70"),
    ]


def test_on_a_large_board_the_lower_runs_are_paired_with_the_best_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(comparisons, "MOST_PAIRED", 3)
    runs = [Scored("t", name, right(90 - 10 * place)) for place, name in enumerate("abcde")]
    pairs = [pair.a + pair.b for pair in leaderboard_of(tmp_path, *runs).board.comparisons]
    assert pairs == ["ab", "ac", "ad", "ae", "bc"]
