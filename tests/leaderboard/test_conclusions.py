"""The conclusions, comparisons, transfer scores and curves, held to chosen scores."""

import io
import itertools
import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boards import Scored, leaderboard_of, right
from harness import ROOT, invoke
from tuneproof.export.card import model_card
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.leaderboard.render.files import render
from tuneproof.leaderboard.render.terminal import show
from tuneproof.leaderboard.stats import comparisons
from tuneproof.leaderboard.stats.statistics import Difference, paired_lift
from tuneproof.records.files import MANIFEST, read_manifest, read_record
from tuneproof.stages.scores import Seen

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


def conclusion_of(folder, *runs, **options):
    return leaderboard_of(folder, *runs, **options).board.conclusions[0]


def text_of(folder, *runs, **options):
    return conclusion_of(folder, *runs, **options).text


def worked(name, count, seconds, **more):
    """Return a run that has `count` of 1,000 items right, after so much work."""
    return Scored("t", name, right(count, of=1000), curve=((0, 0), (seconds, 0.5)), **more)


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
    (conclusion,), rows = board.conclusions, {(row.model, row.run): row for row in board.rows}
    ranked = [name for name, row in rows.items() if row.rank]
    first = [name for name in ranked if rows[name].rank == 1]
    assert list(zip(conclusion.best_models, conclusion.best, strict=True)) == first
    assert len(conclusion.text.splitlines()) <= 5

    pairs = {((pair.a_model, pair.a), (pair.b_model, pair.b)): pair for pair in board.comparisons}
    assert list(pairs) == list(itertools.combinations(rows, 2))
    for (a, b), pair in pairs.items():
        assert pair.difference == pytest.approx(rows[a].score - rows[b].score, abs=2e-6)
        assert pair.interval[0] <= pair.difference <= pair.interval[1]
        assert pair.significant == (pair.interval[0] > 0)
    beats = {names for names, pair in pairs.items() if pair.significant}
    assert all(any((run, other) in beats for run in ranked) for other in ranked if other not in first)
    assert ("No run is ranked" in conclusion.text) == (not ranked) == (conclusion.detectable is None)
    if not ranked:
        return

    leader, recommended = (
        (conclusion.leader_model, conclusion.leader),
        (conclusion.recommended_model, conclusion.recommended),
    )
    rivals = [name for name, row in rows.items() if (row.rank or row.role == "level") and name != leader]
    assert all(rows[name].score <= rows[leader].score for name in rivals)
    assert (conclusion.outcome == "uncontested") == (not rivals) == (conclusion.recommended is None)
    if rivals:
        assert (conclusion.outcome == "winner") == all((leader, name) in beats for name in rivals)
        is_unbeaten = any(row.role == "imported" and (leader, name) not in beats for name, row in rows.items())
        assert is_unbeaten or not conclusion.text.startswith("Against the imported")
        use = "(Use|To replace it anyway, use|No (other )?run is shown to beat)"
        named = f"{use} (the baseline )?{conclusion.recommended} " if rows[leader].score else "No (other )?run scores"
        assert re.match(named, conclusion.text.splitlines()[2 * is_unbeaten])
    if rivals and recommended != leader:
        pair = pairs.get((leader, recommended))
        assert (pair.interval[1] if pair else -pairs[recommended, leader].interval[0]) <= board.margin


@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from([1, 2, 3]))
def test_hopeless_runs_change_no_verdict(seed, seeds):
    random = np.random.default_rng(seed)
    chances = {"base": 0.35, "sft": 0.5, "grpo": 0.45, "opd": 0.43}
    runs = [Scored("t", name, random.random((1 if name == "base" else seeds, 200)) < p) for name, p in chances.items()]
    hopeless = [
        Scored("t", f"bad{n}", random.random((seeds, 200)) < random.uniform(0, 0.1, (seeds, 1))) for n in range(4)
    ]
    with tempfile.TemporaryDirectory() as folder:
        few, many = (leaderboard_of(Path(folder) / str(len(more)), *runs, *more).board for more in ([], hopeless))
    assert many.conclusions == few.conclusions
    assert [pair for pair in many.comparisons if pair.b in chances] == few.comparisons


@pytest.mark.parametrize(
    ("count", "seconds", "recommended"),
    [(698, 10, "cheap"), (698, 98.5, "best"), (660, 10, "best"), (684, 10, "best")],
    ids=["within the margin", "timing noise", "behind", "not shown to be within it"],
)
def test_a_cheaper_run_is_recommended_only_if_clearly_cheaper_and_shown_to_be_as_good(
    tmp_path, count, seconds, recommended
):
    conclusion = conclusion_of(tmp_path, worked("best", 700, 100), worked("cheap", count, seconds))
    assert (conclusion.leader, conclusion.recommended) == ("best", recommended)
    assert ("took 10% of the training" in conclusion.text) == (recommended == "cheap")


@pytest.mark.parametrize("counts", [(50, 70), (10, 60, 100)])
def test_a_run_far_behind_is_beaten_however_its_seeds_vary(tmp_path, counts):
    best = Scored("t", "sft", right(*(170, 172, 171)[: len(counts)], of=200))
    conclusion = conclusion_of(tmp_path, best, Scored("t", "shots", right(*counts, of=200), method="prompt"))
    assert (conclusion.outcome, conclusion.best) == ("winner", ["sft"])


@pytest.mark.parametrize(("tokens", "recommended"), [(44, "asked"), (400_000, "sft")])
def test_a_prompt_is_no_cheaper_than_a_training_that_soon_pays_back(tmp_path, tokens, recommended):
    prompted = Scored("t", "asked", right(698, of=1000), method="prompt", tokens=(tokens, 3))
    assert conclusion_of(tmp_path, worked("sft", 700, 100, tokens=(40, 3)), prompted).recommended == recommended


def test_a_run_on_other_items_does_not_take_the_conclusion_over(tmp_path):
    conclusion = conclusion_of(tmp_path, BASE, Scored("t", "sft", right(80)), Scored("t", "odd", right(99), system="x"))
    assert (conclusion.outcome, conclusion.recommended) == ("winner", "sft")


def test_compare_gives_the_leaderboards_interval_for_every_pair(tmp_path):
    counts = {"a": (700, 730, 760), "b": (610, 640, 670), "c": (620, 635, 650), "d": (615, 630, 645)}
    board = leaderboard_of(tmp_path / "p", *(Scored("t", run, right(*of, of=1000)) for run, of in counts.items())).board
    for pair in board.comparisons:
        printed = invoke("compare", pair.a, pair.b, "--json", "--results", tmp_path).stdout
        assert tuple(json.loads(printed)["interval"]) == pair.interval


def test_the_pipelines_margin_decides_what_is_as_good(tmp_path):
    leaderboard_of(tmp_path, worked("best", 700, 100), Scored("t", "asked", right(660, of=1000), method="prompt"))
    read_manifest(tmp_path).replace(margin=6).write(tmp_path / MANIFEST)
    (conclusion,) = build_leaderboard(tmp_path).board.conclusions
    assert (conclusion.outcome, conclusion.recommended) == ("winner", "asked")
    assert "needs no training" in conclusion.text and "within 6 points of the leader, best" in conclusion.text


@pytest.mark.parametrize(("count", "outcome"), [(600, "winner"), (698, "tie"), (-690, "undecided")])
def test_the_outcome_is_a_winner_a_tie_within_the_margin_or_what_would_settle_it(tmp_path, count, outcome):
    scores = right(abs(count), of=1000)[:, :: np.sign(count)]
    conclusion = conclusion_of(tmp_path, Scored("t", "a", right(700, of=1000)), Scored("t", "b", scores))
    assert (conclusion.outcome, conclusion.recommended) == (outcome, "a")
    assert ("would settle" in conclusion.text) == (outcome == "undecided")


@pytest.mark.parametrize(("baseline", "words"), [("words", "Use"), ("majority", "No run is shown to beat")])
def test_a_baseline_that_wins_is_recommended(tmp_path, baseline, words):
    runs = BASE, Scored("t", "sft", right(60)), Scored("t", baseline, right(80), role="level")
    conclusion = conclusion_of(tmp_path, *runs)
    assert (conclusion.recommended, conclusion.recommended_model, conclusion.best) == (baseline, None, ["sft"])
    assert conclusion.text.startswith(f"{words} the baseline {baseline} (80.0%")


def test_a_lost_class_is_said_first_and_never_taken_for_its_cost(tmp_path):
    lost, whole = (
        {"classes": {"good": {"items": 900, "score": 0.7}, "neutral": {"items": 100, "score": score}}}
        for score in (0, 0.6)
    )
    leads = conclusion_of(
        tmp_path / "leads", worked("grpo", 700, 100, measured=lost), worked("sft", 650, 100, measured=whole)
    )
    assert (
        leads.recommended == "grpo"
        and "'neutral'" in leads.text.splitlines()[0]
        and "sft" in leads.text.splitlines()[0]
    )
    cheap = conclusion_of(
        tmp_path / "cheap", worked("grpo", 699, 10, measured=lost), worked("sft", 700, 100, measured=whole)
    )
    assert cheap.recommended == "sft" and "neutral" not in cheap.text


@pytest.mark.parametrize("counts", [(80,), (80, 81, 79)])
def test_with_one_seed_the_conclusion_speaks_of_adapters(tmp_path, counts):
    assert ("these adapters" in text_of(tmp_path, BASE, Scored("t", "sft", right(*counts)))) == (len(counts) == 1)


@pytest.mark.parametrize(
    ("split", "tuned_on", "flattered"), [("test", 1, None), ("test", 2, "seeds"), ("validation", 1, "items")]
)
def test_a_winner_that_was_chosen_on_what_it_is_compared_on_is_called_flattered(tmp_path, split, tuned_on, flattered):
    tried = (Scored("t", "sft", right(*[n] * tuned_on), role="candidate", variant=str(n)) for n in (50, 60))
    text = text_of(tmp_path, BASE, Scored("t", "sft", right(60, 60), variant="60"), *tried, split=split)
    assert re.findall(r"chosen on these same (\w+)", text) == ([flattered] if flattered else [])


def test_one_evaluation_under_two_names_is_no_rival_to_itself(tmp_path):
    leaderboard_of(tmp_path, BASE, Scored("t", "sft", right(60)))
    manifest = read_manifest(tmp_path)
    twin = manifest.entries[-1].replace(label=manifest.entries[-1].label.replace(run="twin"))
    manifest.replace(entries=[*manifest.entries, twin]).write(tmp_path / MANIFEST)
    (conclusion,) = build_leaderboard(tmp_path).board.conclusions
    assert (conclusion.outcome, conclusion.best) == ("winner", ["sft", "twin"])


@given(st.integers(0, 999), st.sampled_from([1, 3]))
def test_the_items_that_are_said_to_settle_a_tie_would(seed, seeds):
    differences = np.tile(np.random.default_rng(seed).choice([-1.0, 0, 1], 60, p=[0.1, 0.72, 0.18]), (seeds, 1))
    difference = Difference([differences], [np.zeros((1, 60))])
    if difference.value > 0:
        size = difference.sample_to_show(difference.value)
        assert paired_lift(np.tile(differences, -(-size.items // 60))).low > 0
    assert difference.sample_to_show(0) is None


def test_a_tie_that_the_seeds_make_needs_seeds_and_not_only_items(tmp_path):
    runs = Scored("t", "a", right(640, 700, 580, of=1000)), Scored("t", "b", right(540, 480, 600, of=1000))
    assert int(re.search(r"about [\d,]+ items and (\d+) seeds would settle", text_of(tmp_path, *runs))[1]) > 3


def test_more_items_show_smaller_differences(tmp_path):
    def detectable(items):
        return conclusion_of(tmp_path / str(items), Scored("t", "base", right(items // 2, of=items))).detectable

    assert detectable(1000) < detectable(100) < detectable(4) <= 1


def test_a_training_pays_back_sooner_against_a_longer_prompt_and_never_against_a_shorter(tmp_path):
    def requests(tokens):
        prompted = Scored("t", "shots", right(500, of=1000), method="prompt", tokens=(tokens, 3))
        leaderboard = leaderboard_of(tmp_path / str(tokens), prompted, worked("sft", 700, 600, tokens=(20, 3)))
        found = re.search(
            r"pays back against shots after about ([\d,]+) requests", leaderboard.board.conclusions[0].text
        )
        cost = leaderboard.records[leaderboard.board.rows[0].records[0]].cost["eval"]
        saved = cost.seconds * cost.threads / 1000 * (tokens - 20) / 23
        assert not found or int(found[1].replace(",", "")) == pytest.approx(600 / saved, rel=0.1)
        return found and int(found[1].replace(",", ""))

    assert requests(2000) < requests(200) and requests(20) is None


def test_the_suites_winner_on_sums_is_credited_to_the_model_that_answers():
    board = build_leaderboard(ROOT / "results" / "suite").board
    (conclusion,) = (each for each in board.conclusions if each.task == "sums")
    (row,) = (row for row in board.rows if (row.task, row.run) == ("sums", conclusion.recommended))
    assert "360M" in row.model and "135M" in row.pipeline_model
    assert conclusion.recommended_model == conclusion.best_models[0] == row.model
    assert f"on {row.model}" in conclusion.text.splitlines()[0] and "pays back" not in conclusion.text


def test_a_cost_says_that_it_lacks_a_teacher_from_outside():
    board = build_leaderboard(ROOT / "results" / "cross-tokenizer").board
    assert [row.run for row in board.rows if row.cost_caveat] == ["opd"]
    assert "not counting the making of its teacher" in board.conclusions[0].text


def test_a_prompt_can_win(tmp_path):
    runs = Scored("t", "shots", right(80, 82, 81), method="prompt", tokens=(300, 2))
    leaderboard = leaderboard_of(tmp_path, BASE, runs, Scored("t", "sft", right(40, 41, 42), tokens=(20, 3)))
    text, (shots, _, _) = leaderboard.board.conclusions[0].text, leaderboard.board.rows
    assert text.startswith("Use shots (81.0%") and "Training did not pay: sft is -40.0 points" in text
    assert (shots.verdict, shots.rank, shots.lift, shots.seconds) == ("not trained", 1, 0.81, None)


def test_an_imported_adapter_has_a_lift_but_no_rank(tmp_path):
    runs = Scored("t", "theirs", right(90), role="imported", method="import"), Scored("t", "sft", right(50))
    leaderboard = leaderboard_of(tmp_path, BASE, *runs)
    theirs = leaderboard.board.rows[0]
    assert (theirs.verdict, theirs.rank, theirs.lift) == ("not proved", None, 0.9)
    (conclusion,) = leaderboard.board.conclusions
    assert conclusion.recommended == "sft" and "trained on is unknown" in conclusion.text
    assert conclusion.text.startswith("Against the imported theirs (90.0%), sft scores lower, at -40.0 points")
    assert "| import, not proved |" in render(leaderboard)["leaderboard.md"]


@pytest.mark.parametrize(
    ("count", "recommended", "start"), [(80, "sft", "Use sft"), (52, "theirs", "Keep"), (20, "theirs", "Keep")]
)
def test_the_incumbent_stays_until_it_is_beaten_on_the_items_that_it_has_not_seen(tmp_path, count, recommended, start):
    ids = [f"{item:03}" for item in range(200)]
    seen = {"seen": Seen(items=ids[100:], is_complete=True)}
    theirs = Scored("t", "theirs", right(50), ids[:100], role="imported", method="import", measured=seen)
    sft = Scored("t", "sft", np.hstack([right(count), right(100)]), ids)
    board = leaderboard_of(tmp_path, Scored("t", "base", right(10, of=200), ids), theirs, sft).board
    (conclusion,), row = board.conclusions, next(row for row in board.rows if row.run == "theirs")
    assert (conclusion.recommended, conclusion.leader) == (recommended, "sft") and conclusion.text.startswith(start)
    assert f"at {count - 50:+.1f} points" in conclusion.text
    assert conclusion.outcome == ("undecided" if count == 52 else "winner")
    assert (row.lift, row.gained, row.items, row.left_out) == (0.4, 40, 100, 100)


@pytest.mark.parametrize("unparsed", [0.4, 0.9])
def test_a_lift_over_unparsed_replies_is_called_format_in_the_card_too(tmp_path, unparsed):
    leaderboard = leaderboard_of(tmp_path, BASE._replace(unparsed=unparsed), Scored("t", "sft", right(60)))
    row = leaderboard.board.rows[0]
    record = read_record(tmp_path / "records" / row.records[0])
    for text in (" ".join(leaderboard.board.conclusions[0].notes), model_card(record, row, is_merged=False)):
        assert bool(re.search("mostly format: 90% of the base model.*s replies", text)) == (unparsed > 0.5)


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
    (conclusion,) = build_leaderboard(tmp_path).board.conclusions
    assert "warnings of shaky first: seeds_disagree" in conclusion.text and "late, still unfinished" in conclusion.text
    assert "keeps child out of the ranks" in " ".join([conclusion.text, *conclusion.notes])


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
    assert "lost ground here, against the base model: <b>long\x1b has -30.0 points (" in board.conclusions[1].notes[0]
    show(leaderboard, terminal := io.StringIO())
    files = render(leaderboard)
    for text in (terminal.getvalue(), files["leaderboard.md"], files["leaderboard.html"]):
        assert text.index("lost ground: -30.0 points (-") < text.index("Lift over base")
        assert "-30.0 [-" in text.partition("Transfer and forgetting")[2].replace("<span>", "")
    assert "\x1b" not in terminal.getvalue()
    assert "<b>long" not in files["leaderboard.md"] + files["leaderboard.html"]


def test_a_curve_counts_parents_and_teachers_once(tmp_path):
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
    assert "Training it took 60 core-seconds with what it builds on." in leaderboard.board.conclusions[0].text
    plot = render(leaderboard)["leaderboard.html"].partition("Validation score against cost")[2].partition("</svg>")[0]
    assert plot.count('class="series ') == 4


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
