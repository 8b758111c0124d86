"""Whether a reward written for trl gets turns or text: the trial, its place in planning, and what overrules it."""

import json
import pickle
import re

import pytest
from huggingface_hub import constants

from harness import invoke
from judges import example
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.scoring import open_scorer
from tuneproof.tasks.user.child.rewards import RewardHandler

KEY = "content"
FOR_TRL = "completions, completion_ids, answer, **columns"


def tagged_or_nothing(completion):
    try:
        return "<answer>" in completion[0][KEY]
    except TypeError:
        return 0


def sent(reply, answer, is_chat):
    opening, turns = [{"role": "user", "content": "?"}], [{"role": "assistant", "content": reply}]
    return {
        "opening": opening,
        "turns": turns,
        "prompt": "?",
        "answer": answer,
        "row": {},
        "ids": [0],
        "is_chat": is_chat,
    }


@pytest.mark.parametrize(
    ("score", "for_plain_data", "for_a_chat"),
    [
        (lambda completion, gold: completion[0][KEY] == gold, "turns", "turns"),
        (lambda completion, gold: pickle.loads(pickle.dumps(completion))[0][KEY] == gold, "turns", "turns"),
        (lambda completion, gold: completion.strip() == gold, "text", "text"),
        (lambda completion, gold: completion == gold, "text", "text"),
        (lambda completion, gold: gold in completion, "text", "text"),
        (lambda completion, gold: "content" in completion, "text", "turns"),
        (lambda completion, gold: -len(completion), "text", "text"),
        (lambda completion, gold: len(completion), "text", "text"),
        (lambda completion, gold: float(completion), "text", "text"),
        (lambda completion, gold: tagged_or_nothing(completion), "turns", "turns"),
        (lambda completion, gold: gold in str(completion), "text", "turns"),
        (lambda completion, gold: None, "text", "turns"),
    ],
)
def test_the_form_is_the_one_in_which_the_function_works(score, for_plain_data, for_a_chat):
    handler = RewardHandler(lambda completions, answer: list(map(score, completions, answer)))
    for is_chat, expected in [(False, for_plain_data), (True, for_a_chat)]:
        golds, others = ([sent(reply or gold, gold, is_chat) for gold in ("12", "7")] for reply in ("", "No idea."))
        assert handler({"golds": golds, "episodes": others, "state": {}, "is_interactive": False}) == expected


@pytest.fixture
def rewarded(project, tmp_path, monkeypatch):
    """Gives the project a GRPO run with this reward, and returns that run's training."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "notes")

    def plan(body):
        project.runs["run"] = {"method": "grpo", "reward": project.function(body, parameters=FOR_TRL)}
        return project.stage("train", "run")

    return plan


def form_of(training):
    return training.locate(training.recipe.reward).reward_input


def test_planning_tries_a_reward_once_and_only_another_form_changes_the_fingerprint(project, rewarded):
    calls = project.folder / "calls"
    body = f"open({str(calls)!r}, 'a').write('.')\n"
    body += "return [len(str(c)) / len(ids) for c, ids in zip(completions, completion_ids)]"
    found = rewarded(body)
    assert form_of(found) == found.recipe.reward.reward_input == "text"
    project.task["reward_input"] = "text"
    assert rewarded(body).recipe == found.recipe
    project.task["reward_input"] = "turns"
    overruled = rewarded(body)
    assert form_of(overruled) == "turns" and overruled.recipe.fingerprint != found.recipe.fingerprint
    assert calls.read_text() == "...."


def test_a_reward_that_needs_whole_groups_is_warned_of_and_tried_on_its_first_batch(project, rewarded, capsys):
    body = "return [completions[n // 8 * 8 + 7][0]['content'] == c[0]['content'] for n, c in enumerate(completions)]"
    training = rewarded(body)
    warning = r"warning: .*failed as turns and as text .*`reward_input`.*IndexError.*\(line 4\).*first batch"
    assert re.search(warning, capsys.readouterr().err)
    episodes = [Episode.replying(example("see red", "red"), reply) for reply in ["red", "blue"] * 4]
    with open_scorer(training.locate(training.recipe.reward), 30) as score:
        assert [each.value for each in score(episodes, StepInfo())] == [0, 1] * 4
    project.task["reward_input"] = "turns"
    assert rewarded(body).recipe.reward.reward_input == "turns"
    assert "warning" not in capsys.readouterr().err


@pytest.mark.extended
def test_check_shows_the_form(project, rewarded):
    assert form_of(rewarded("return [c[0]['content'] == gold for c, gold in zip(completions, answer)]")) == "turns"
    output = invoke("check", project.file).stdout
    assert "reward.py:score gets turns, as a trial on the golds showed" in output
    assert "gives a gold 1 and an empty answer 0" in output


def test_grade_takes_the_form_as_a_flag(tmp_path):
    (tmp_path / "length.py").write_text("def score(completions, **columns): return list(map(len, completions))")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"completion": "four", "answer": "4"}))
    command = ["grade", tmp_path / "rows.jsonl", "--grader", f"{tmp_path}/length.py:score"]
    scores = [json.loads(invoke(*command, *flags).stdout)["score"] for flags in ([], ["--reward-input", "turns"])]
    assert scores == [4, 1]
