"""A proved run can still be bad. Its row says why, and its verdict stays."""

import re
from statistics import fmean

import numpy as np
import pytest

from boards import Scored, leaderboard_of, right
from harness import GRPO, ROOT, SFT
from tuneproof.data.example import Example, Message
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.leaderboard.gathering import gather_runs
from tuneproof.leaderboard.stats.warnings import REMEDIES, lost_classes, warnings_for
from tuneproof.records.files import read_manifest
from tuneproof.records.publishing import publish
from tuneproof.stages.recipes import CodeRecipe
from tuneproof.stages.scores import Classified, ClassScore, Commonest, Outcome
from tuneproof.tasks.contract import Episode
from tuneproof.tasks.metrics import metric_value
from tuneproof.workers.rollouts import grading


def warnings_of(board, run):
    row = next(row for row in board.rows if row.run == run)
    assert row.verdict == "proved"
    return {warning.code: warning.message for warning in row.warnings}


def test_a_hackable_reward(warm):
    warm.runs["sft"]["steps"] = 30
    hackable = {warm.function("return completion.endswith('red')"): 1, warm.function("return 0", "form"): 1}
    warm.runs["hacked"] = GRPO | {"reward": hackable, "steps": 12, "learning_rate": 3e-3, "temperature": 2}
    board = warm.run()
    found = warnings_of(board, "hacked")
    assert set(found) == {"reward_hacked", "collapsed", "class_lost", "dead_component", "below_parent"}
    assert re.match(r"The reward rose from [\d.]+ to [\d.]+ .* points below sft's\. Read", found["reward_hacked"])
    assert found["collapsed"].startswith("100% of the replies give one answer, against 33% in the data.")
    assert found["class_lost"].startswith("In 2 of 3 classes no item is right: 'blue', 'green'.")
    assert "taught nothing: score 1." in found["dead_component"]
    assert warnings_of(board, "sft") == {}


def test_a_run_that_has_hardly_begun_to_learn(project):
    project.runs["sft"] = SFT | {"steps": 1, "learning_rate": 1e-4}
    board = project.run()
    found = warnings_of(board, "sft")
    assert {"cut_off", "unparsed", "below_guessing"} <= set(found)
    assert found["below_guessing"].startswith("It scores 0.0%, where a guess among 3 classes scores 33.3%.")
    base = {warning.code: warning.message for row in board.rows if row.run == "base" for warning in row.warnings}
    assert {"cut_off", "unparsed", "below_guessing"} <= set(base) and "train for more" not in base["below_guessing"]


def test_the_manifest_tells_a_reward_from_a_grader_of_the_same_name(project):
    grader, other = project.function("return completion == answer", "grader"), project.function("return 0")
    project.task["grader"] = grader
    rewards = {"same": grader, "weighted": {grader: 2}, "other": other, "both": {grader: 1, other: 1}}
    project.runs.update({name: GRPO | {"reward": reward} for name, reward in rewards.items()}, sft=SFT, usual=GRPO)
    entries = read_manifest(publish(project.plan())).entries
    assert {entry.label.run for entry in entries if entry.has_own_reward} == {"other", "both"}


class Trainings:
    """Simulates GRPO runs of 200 items that start from 60%. A step's reward has a standard deviation of 0.1."""

    def __init__(self, folder, seeds, role="ranked"):
        scores = right(*[120] * seeds, of=200)
        rewarded = Scored("t", "grpo", scores, method="grpo", parent="sft", role=role)
        leaderboard_of(folder, Scored("t", "sft", scores), rewarded)
        self.runs, self.random = gather_runs(folder).tasks["t"], np.random.default_rng(0)

    def share_warned(self, rise, fall, reward="length", steps=40, trials=1000):
        return fmean(self._is_warned(rise, fall, reward, steps) for _ in range(trials))

    def _is_warned(self, rise, fall, reward, steps):
        runs, random = {name: run for (_, name), run in self.runs.items()}, self.random
        chances = random.uniform(0.2, 1, 200)
        for name, drop in (("sft", 0), ("grpo", fall)):
            runs[name].scores = {seed: 1.0 * (random.random(200) < chances - drop) for seed in runs[name].scores}
        for file, record in runs["grpo"].records.items():
            curve = 0.4 + np.linspace(0, rise, steps) + random.normal(0, 0.1, steps)
            recipes = record.recipes | {"train": record.recipes["train"] | {"reward": {"name": reward}}}
            training = record.training.model_copy(update={"curves": {"reward": curve.tolist()}})
            runs["grpo"].records[file] = record.model_copy(update={"recipes": recipes, "training": training})
        return "reward_hacked" in {warning.code for warning in warnings_for(runs["grpo"], self.runs)}


@pytest.mark.parametrize("seeds", [1, 3])
def test_a_hack_is_found_and_noise_is_not_taken_for_one(tmp_path, seeds):
    share = Trainings(tmp_path, seeds).share_warned
    found = {"noise": share(0, 0), "only a rise": share(0.3, 0), "only a fall": share(0, 0.2), "hack": share(0.3, 0.2)}
    found["only a fall, in 8 steps"] = share(0, 0.2, steps=8)
    print(found)
    assert found.pop("hack") > 0.9 and found["noise"] < 0.01 and max(found.values()) <= 0.05


def test_neither_the_grader_nor_a_control_can_be_hacked(tmp_path):
    ranked, control = Trainings(tmp_path / "ranked", 1), Trainings(tmp_path / "control", 1, "control")
    assert ranked.share_warned(0.5, 0.4, trials=5) == 1
    assert ranked.share_warned(0.5, 0.4, reward="exact", trials=5) == control.share_warned(0.5, 0.4, trials=5) == 0
    assert ranked.share_warned(0.5, 0.4, steps=3, trials=5) == 0


def test_untrained_rows_get_remedies_of_their_own_and_guesses_get_no_warning(tmp_path):
    classes = {"a": ClassScore(items=20, score=1), "b": ClassScore(items=80, score=0)}
    poor = {"measured": {"classes": classes, "commonest": Commonest(given=1, gold=0.8), "truncated": 1}, "unparsed": 1}
    runs = [Scored("t", level, right(20), role="level", **poor) for level in ("majority", "chance", "words")]
    runs += [Scored("t", name, right(20), **poor) for name in ("base", "sft")]
    runs.append(Scored("t", "shots", right(20, 60), method="prompt", **poor))
    runs.append(Scored("t", "big", right(10), method="teacher", role="reference", **poor))
    runs.append(Scored("t", "old", right(10), method="import", role="imported", **poor))
    rows = leaderboard_of(tmp_path, *runs).board.rows
    found = {row.run: {warning.code: warning.message for warning in row.warnings} for row in rows}
    of_a_model = {"collapsed", "class_lost", "cut_off", "unparsed", "below_guessing"}
    assert {run: set(codes) for run, codes in found.items()} == {
        **dict.fromkeys(("base", "sft", "big", "old"), of_a_model),
        "shots": of_a_model | {"seeds_disagree"},
        "words": {"class_lost", "below_guessing"},
        "majority": set(),
        "chance": set(),
    }
    words = {"sft": "more steps", "base": "prompt", "big": "teacher", "old": "trained with", "words": "labels"}
    assert all(word in found[run]["class_lost"] for run, word in words.items())
    assert all(lost_classes(run) == ["b"] for run in gather_runs(tmp_path).own_runs)


@pytest.mark.parametrize("metric", ["macro_f1", "balanced_accuracy", "f1:2"])
def test_a_guess_is_scored_by_the_tasks_metric(tmp_path, metric):
    sizes = {"a": 90, "b": 24, "c": 6}
    gold = np.repeat([0, 1, 2], list(sizes.values()))
    guessed = metric_value(metric, gold, np.arange(120) % 3)
    prompts = [f"{item:03}" for item in range(120)]
    outcomes = [Outcome(gold=(number,), given=(-1,)) for number in range(3)]
    items = dict(zip(prompts, gold.tolist(), strict=True))
    measured = {
        "classes": {name: ClassScore(items=size, score=0) for name, size in sizes.items()},
        "classified": Classified(
            metric=metric, label="c" if ":" in metric else None, score=0, outcomes=outcomes, items=items
        ),
    }
    board = leaderboard_of(tmp_path, Scored("t", "sft", right(0, of=120), prompts, measured=measured)).board
    assert f"a guess among 3 classes scores {guessed:.1%}" in warnings_of(board, "sft")["below_guessing"]


@pytest.mark.parametrize("level", ["chance", "majority"])
def test_a_score_below_a_baseline_that_guesses_is_named(tmp_path, level):
    runs = Scored("t", "base", right(0)), Scored("t", "sft", right(20)), Scored("t", level, right(40), role="level")
    found = warnings_of(leaderboard_of(tmp_path, *runs).board, "sft")
    assert found["below_guessing"].startswith(f"It scores 20.0%, where the {level} baseline scores 40.0%.")


@pytest.mark.parametrize(
    ("score", "words"), [(79, None), (77, "3.0 points below sft's, which may"), (50, "sft's. Use")]
)
def test_a_fall_is_named_if_it_is_large_or_significant(tmp_path, score, words):
    runs = Scored("t", "base", right(0)), Scored("t", "sft", right(80)), Scored("t", "next", right(score), parent="sft")
    message = warnings_of(leaderboard_of(tmp_path, *runs).board, "next").get("below_parent")
    assert words in message if words else message is None


@pytest.mark.parametrize(
    ("grader", "reply", "gold", "shares"),
    [
        ("number", "{n} and 1 make... The answer is 42.", "{n}", (1, 0.1)),
        ("number", "The answer is {n}.", "{n}", (0.1, 0.1)),
        ("regex:say (.)", "{n}: say a", "a", (1, 1)),
        ("exact", " no idea", "", (1, 0.1)),
    ],
)
def test_replies_count_as_alike_by_the_answer_that_they_give(grader, reply, gold, shares):
    episodes = []
    for n in range(10):
        example = Example(
            messages=(Message(role="user", content=str(n)),), answer=gold.format(n=n), target="", row={}, place=""
        )
        episodes.append(Episode(example=example, turns=[Message(role="assistant", content=reply.format(n=n))]))
    found = grading.commonest(episodes, grading.read_answers(CodeRecipe(name=grader), episodes))
    assert (found.given, found.gold) == shares


def test_the_quickstarts_sft_runs_earn_none():
    rows = [row for row in build_leaderboard(ROOT / "results" / "quickstart").board.rows if row.method == "sft"]
    assert rows and not any(row.warnings for row in rows)


def test_the_docs_list_every_code():
    text = (ROOT / "docs" / "proof.md").read_text().partition("## Trained, but look")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", text, re.MULTILINE) == [*REMEDIES, "other_software"]
