"""Tools and environments: several turns, with loss on the model's own tokens only."""

import json

import pytest
import torch

import tiny
from batches import loss_and_gradient, sampled_batch, trainer_for
from harness import GRPO, OPD, SFT, Project
from tuneproof.data.example import Example, Message
from tuneproof.errors import InputError
from tuneproof.stages.scores import Scores
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.replies import read_turn
from tuneproof.tasks.user.code import UserCode
from tuneproof.tasks.user.environment import open_environment
from tuneproof.workers.trl.rows import labelled_rows, sampled_rows

CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
WORDS = [*tiny.WORDS, *CALL.split(), *(f"<tool_response>{colour}</tool_response>" for colour in tiny.COLOURS)]
GUESSING = """
class Guessing:
    def __init__(self, answer):
        self.answer, self.guesses = answer, []

    def step(self, reply):
        self.guesses.append(reply.strip())
        return None if self.guesses[-1] == self.answer else "find a " + self.answer

    def score(self):
        return 1 / len(self.guesses) if self.guesses[-1:] == [self.answer] else 0
"""


def completions(project, run):
    lines = (project.stage("eval", run).folder / "completions.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


@pytest.fixture(scope="module")
def _tools(tmp_path_factory):
    """Only the tool knows a thing's colour."""
    folder = tmp_path_factory.mktemp("tools")
    project = Project(folder / "demo", tiny.make_model(folder / "model", words=WORDS))
    (project.folder / "tools.py").write_text('def look(row):\n    """Looks."""\n    return row["colour"]\n')
    with (project.folder / "data.jsonl").open("w") as file:
        for number in range(120):
            colour, question = tiny.COLOURS[number % 3], f"see {number} {tiny.NOUNS[number // 3 % 6]}"
            call = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
            turns = [{"role": "user", "content": question}, call]
            turns += [{"role": role, "content": colour} for role in ("tool", "assistant")]
            file.write(json.dumps({"messages": turns, "colour": colour}) + "\n")
    project.config["tasks"]["colours"] = {
        "train": "data.jsonl",
        "tools": "tools.py:look",
        "max_new_tokens": 6,
        "max_turns": 3,
    }
    project.runs["sft"] = SFT | {"steps": 40}
    project.run()
    return project


@pytest.fixture
def tools(_tools, tmp_path):
    return _tools.copy(tmp_path / "demo")


def test_sft_teaches_the_tool_and_grpo_and_opd_go_on_with_it(tools):
    tools.runs.update(grpo=GRPO | {"temperature": 1.2}, opd=OPD, stock=GRPO | {"temperature": 1.2, "fast_path": False})
    board = tools.run()
    assert board.rejected == []
    scores = {row.run: row.score for row in board.rows}
    assert scores["base"] < 0.2 and scores["sft"] > 0.9
    first = next(line for line in completions(tools, "sft") if line["score"])
    assert [turn["role"] for turn in first["turns"]] == ["assistant", "tool", "assistant"]
    assert tools.steps("grpo")[-1].sampler_gap < 1e-4


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(
    "run",
    [SFT | {"start_from": "sft"}, GRPO, OPD | {"start_from": "sft", "estimator": "sampled"}],
    ids=lambda run: run["method"],
)
@pytest.mark.parametrize("kind", ["tools", "environment"])
def test_the_environments_tokens_get_no_gradient(tools, kind, run, fast_path):
    """The gradient is that of a loss written out over the model's own tokens, and not of one over all of them."""
    if kind == "environment":
        (tools.folder / "environment.py").write_text(
            "class Again:\n    def step(self, reply):\n        return 'find a cup'\n"
        )
        tools.task["environment"] = "environment.py:Again"
        tools.run()
    with open_environment(tools.stage("train", "sft").environment_code(), 30) as environment:
        trainer = trainer_for(
            tools,
            run | {"fast_path": fast_path, "batch_size": 2, "mask_truncated": False}
            if run is GRPO
            else run | {"fast_path": fast_path},
            environment,
        )
        batch = sampled_batch(trainer)
    rows = labelled_rows(batch) if run["method"] == "sft" else sampled_rows(batch)
    assistant, end = (WORDS.index(word) for word in ("assistant", "<end>"))

    def sampled_positions(row):
        """Return those from each `assistant` of the template to the next stop token, or to a turn's full length."""
        positions, start = [], row.start
        while start < len(row.ids):
            turn = row.ids[start : start + 6]
            stop = start + (turn.index(end) + 1 if end in turn else len(turn))
            positions += range(start, stop)
            start = row.ids.index(assistant, stop) + 1 if assistant in row.ids[stop:] else len(row.ids)
        return positions

    def gradient_over(positions_of):
        def log_probs(model, row):
            every = model(input_ids=torch.tensor([row.ids])).logits[0].log_softmax(-1)
            return torch.stack([every[position - 1, row.ids[position]] for position in positions_of(row)])

        student = [log_probs(trainer.model, row) for row in rows]
        count = sum(len(positions_of(row)) for row in rows)
        if run["method"] == "sft":
            loss = -torch.cat(student).mean()
        elif run["method"] == "grpo":
            pairs = zip(batch["advantages"], student, strict=True)
            loss = -sum(advantage * values.sum() for advantage, values in pairs) / (len(rows) * 6 * 3)
        else:
            pairs = zip(student, (log_probs(trainer.teacher, row) for row in rows), strict=True)
            loss = sum(((values - teacher).detach() * values).sum() for values, teacher in pairs) / count
        trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trainable)])

    assert any(len(row.scored) < len(row.ids) - row.start for row in rows), "the environment spoke"
    if run["method"] != "sft":
        assert [row.ids for row in rows] == [rollout.row.ids for rollout in trainer.rollouts]
    gradient = loss_and_gradient(trainer, batch)[1]
    assert (gradient - gradient_over(sampled_positions)).norm() < 1e-3 * gradient.norm()
    assert (gradient - gradient_over(lambda row: range(row.start, len(row.ids)))).norm() > 0.05 * gradient.norm()


def test_an_environment_talks_back_scores_and_is_held_to_the_turn_limit(warm):
    (warm.folder / "environment.py").write_text(GUESSING)
    warm.task.update(environment="environment.py:Guessing", grader="environment", max_turns=3)
    warm.runs["sft"]["steps"] = 4
    warm.runs["grpo"] = GRPO
    assert warm.run().rejected == []
    assert {0, 1, 0.5} <= {reward for step in warm.steps("grpo") for reward in step.rewards}
    lines = completions(warm, "sft")
    assert max(len(line.get("turns", [])) for line in lines) == 5
    failed = sum(line["score"] == 0 for line in lines)
    assert failed and Scores.read(warm.stage("eval", "sft").folder / "scores.json").truncated == failed / len(lines)
    (warm.folder / "environment.py").write_text(GUESSING.replace("def score", "def _score"))
    with pytest.raises(InputError, match="give it a `score` method"):
        warm.plan()


def test_sft_can_train_on_every_turn_of_a_conversation(project):
    turns = [
        {"from": role, "value": text}
        for role, text in zip(["human", "gpt"] * 2, ["see", "a cat", "want", "red"], strict=True)
    ]
    (project.folder / "chats.jsonl").write_text(json.dumps({"conversations": turns}))
    project.task["train"] = "chats.jsonl"
    project.runs.update(last=SFT | {"steps": 2}, every=SFT | {"steps": 2, "all_turns": True})
    assert project.run().rejected == []
    assert [(project.steps(run)[0].tokens, project.steps(run)[0].stop_tokens) for run in ("last", "every")] == [
        (16, 8),
        (40, 16),
    ]


TOOLS = '''
import time
from typing import Literal

def divide(a: int, b: int = 1, json: Literal["x", "y"] = "x") -> float:
    """Divides two numbers.

    Args:
        a: The dividend.
    """
    return a / b

def python(code: str):
    return eval(code)

class Counter:
    count = 0

    async def bump(self):
        self.count += 1
        return {"count": self.count}
'''


def results(environment, *texts):
    example = Example(messages=(Message(role="user", content="?"),), answer="", target="", row={}, place="line 1")
    episodes = [Episode(example, [read_turn(text)]) for text in texts]
    answers = environment.advance(episodes, StepInfo())
    environment.finish(episodes, StepInfo())
    return [[turn.content for turn in turns] for turns in answers]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def test_tools_are_described_by_their_signature_and_answer_bad_calls_with_the_cause(tmp_path):
    (file := tmp_path / "tools.py").write_text(TOOLS)
    codes = [UserCode(name=name, main=file, files={}) for name in ("divide", "Counter")]
    with open_environment(codes, 30) as environment:
        schema = environment.tools[0]["function"]
        assert (schema["description"], schema["parameters"]["required"]) == ("Divides two numbers.", ["a"])
        assert schema["parameters"]["properties"]["a"] == {"description": "The dividend.", "type": "integer"}
        assert results(
            environment,
            call("divide", a="6", b=4),
            call("bump") * 2,
            call("bump"),
            "no call",
            f"<think>{call('bump')}</think>",
        ) == [["1.5"], ['{"count": 1}', '{"count": 2}'], ['{"count": 1}'], [], []]
        errors = results(
            environment, call("divide", a=1, b=0), call("divide", c=1), call("_private"), "<tool_call>{oops"
        )
    for (error,), cause in zip(
        errors, ["ZeroDivisionError", "a: Field required; c: Extra", "no tool '_private'", "must be JSON"], strict=True
    ):
        assert cause in error


@pytest.mark.extended
def test_a_tool_that_runs_output_does_so_in_the_container_and_within_the_time_limit(tmp_path):
    (file := tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "private.txt").write_text("secret")
    codes = [f"open('{tmp_path}/private.txt').read()", "time.sleep(60)", "exit()", "6 * 7"]
    with open_environment([UserCode(name="python", main=file, files={}, sandboxed=True)], 1) as environment:
        outputs = results(environment, *(call("python", code=code) for code in codes))
    assert [text[:24] for (text,) in outputs] == [
        "Error: FileNotFoundError",
        "Error: the tool ran out ",
        "Error: SystemExit: None",
        "42",
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_turns": 2}, "max_turns: nothing here answers"),
        ({"grader": "environment"}, "`environment`, which is not set"),
        ({"tools": "look"}, "tools: unknown name 'look'"),
        ({"tools": "t.py:f", "constraint": {"regex": "a"}}, "no tool could be called"),
        ({"stop": "\n", "constraint": {"regex": "a"}}, "could cut a reply"),
        ({"constraint": {"regex": "a", "choice": ["a"]}}, "exactly one of"),
        ({"constraint": {"choices": ["a"]}}, "Did you mean 'choice'"),
        ({"constraint": {"regex": "(a"}}, r"constraint: llguidance cannot enforce it"),
        ({"constraint": {"json_schema": {"type": "wat"}}}, r"constraint: llguidance cannot enforce it"),
        ({"constraint": {"json_schema": "train.csv"}}, "train.csv is not valid JSON"),
        ({"grader": "regex:(a"}, "is no regular expression"),
        ({"reward": {"exact": "high"}}, r"tasks\.colours\.reward\.exact: got 'high'"),
        ({"files": ["../other"]}, "no file or folder below the pipeline file"),
        ({"answer_file": "../x"}, "answer_file: got"),
    ],
)
def test_keys_that_cannot_work_are_refused_at_planning(project, keys, message):
    project.task.update(keys)
    with pytest.raises(InputError, match=message):
        project.plan()
