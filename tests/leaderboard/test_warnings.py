"""A proved run can still be bad. Its row says why, and its verdict stays."""

import re

import pytest

from boards import Scored, leaderboard_of, right
from harness import GRPO, ROOT, SFT
from tuneproof.data.example import Example, Message
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.leaderboard.stats.warnings import REMEDIES
from tuneproof.stages.recipes import CodeRecipe
from tuneproof.tasks.contract import Episode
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
    assert next(row for row in board.rows if row.run == "base").warnings == []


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
    assert re.findall(r"^\| `(\w+)` \|", text, re.MULTILINE) == list(REMEDIES)
