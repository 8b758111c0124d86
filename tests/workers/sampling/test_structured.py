"""Structured output, stop strings and thinking, alike in training and evaluation."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import torch

import tiny
from harness import GRPO, OPD, Project
from tuneproof.data.example import Example, Message
from tuneproof.stages.recipes import Decoding, Prompting, Runtime
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.contract import Environment, StepInfo
from tuneproof.workers.rollouts.collector import RolloutCollector
from tuneproof.workers.rollouts.engine import LocalEngine
from tuneproof.workers.rollouts.prompts import PromptBuilder
from tuneproof.workers.sampling.samplers import LocalSampler, decode_plainly
from tuneproof.workers.token_tree.decoding import decode_on_tree

RUNTIME = Runtime(device="cpu", precision="fp32", gpus=0, fast_path=True, software={})
COLD = {key: value for key, value in GRPO.items() if key != "start_from"}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "size": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["name", "size"],
    "additionalProperties": False,
}
FORMS = {
    "choice": (Constraint(choice=["red", 'a "b"/é', "redder"]), lambda text: text in ["red", 'a "b"/é', "redder"]),
    "regex": (Constraint(regex=r"^[0-9]{1,3}/(?:km|é+)$"), re.compile(r"[0-9]{1,3}/(?:km|é+)").fullmatch),
    "json": (
        Constraint(json_schema=json.dumps(SCHEMA)),
        lambda text: not jsonschema.validate(json.loads(text), SCHEMA),
    ),
}


@pytest.fixture(scope="module")
def byte_model(tmp_path_factory):
    return tiny.make_byte_model(tmp_path_factory.mktemp("bytes") / "model")


def collect(engine, decoding, decode=decode_on_tree, thinking=False, count=60, tokens=40):
    prompt_builder = PromptBuilder(engine.renderer, Prompting(thinking=thinking), Environment(), Path())
    example = Example(messages=(Message(role="user", content="see a cat"),), answer="", target="", row={}, place="")
    collector = RolloutCollector(
        LocalSampler(engine.sampler.model, decode), engine.config, prompt_builder, decoding, tokens
    )
    return collector.collect(
        [(example, prompt_builder.prompt(example))] * count, [0.0] + [1.0] * (count - 1), StepInfo()
    )


@pytest.mark.parametrize("form", FORMS)
def test_every_sample_that_was_not_truncated_parses(byte_model, form):
    (constraint, parses), engine = FORMS[form], LocalEngine(byte_model, RUNTIME, None)
    on_tree, plain = (collect(engine, Decoding(constraint=constraint), way) for way in (decode_on_tree, decode_plainly))
    finished = [rollout.episode.reply for rollout in on_tree if rollout.episode.ending == "finished"]
    assert len(finished) > 40 and len(set(finished)) > 2
    assert all(map(parses, finished))
    assert [rollout.row for rollout in on_tree] == [rollout.row for rollout in plain]


def test_a_token_that_the_grammar_forced_carries_no_loss(byte_model):
    for rollout in collect(
        LocalEngine(byte_model, RUNTIME, None), Decoding(constraint=Constraint(regex="#[0-9]%")), count=5
    ):
        assert (len(rollout.episode.ids), rollout.row.scored) == (4, [rollout.row.start + 1])


@pytest.mark.parametrize("kind", ["special", "plain"])
def test_with_thinking_the_constraint_holds_for_what_follows_the_thought(tmp_path, kind):
    engine = LocalEngine(tiny.make_byte_model(tmp_path / "model", **{kind: ["<think>", "</think>"]}), RUNTIME, None)
    closing = engine.renderer.tokenizer.convert_tokens_to_ids("</think>")
    head = engine.sampler.model.get_output_embeddings()
    head.bias = torch.nn.Parameter(4.0 * (torch.arange(head.out_features) == closing))
    rollouts = collect(engine, Decoding(constraint=FORMS["choice"][0]), thinking=True)
    finished = [rollout.episode for rollout in rollouts if rollout.episode.ending == "finished"]
    assert len({episode.reply for episode in finished}) > 20
    assert all(episode.reply.startswith("<think>") and FORMS["choice"][1](episode.final) for episode in finished)


def test_a_constraint_holds_in_training_and_evaluation(tmp_path, byte_model):
    project = Project(tmp_path / "demo", byte_model)
    (project.folder / "schema.json").write_text(json.dumps({"enum": tiny.COLOURS}))
    project.task.update(constraint={"json_schema": "schema.json"}, max_new_tokens=10)
    reward = project.function("assert completion.strip('\"') in ('red', 'green', 'blue')\nreturn answer in completion")
    teacher = str(tiny.make_byte_model(tmp_path / "teacher"))
    project.runs.update(grpo=COLD | {"reward": reward}, opd=OPD | {"teacher": teacher, "start_from": "grpo"})
    assert project.run().rejected == []
    for run in ("base", "grpo", "opd"):
        lines = (project.stage("eval", run).folder / "completions.jsonl").read_text().splitlines()
        assert {json.loads(json.loads(line)["completion"]) for line in lines} <= set(tiny.COLOURS)


def test_a_stop_string_ends_a_sample_without_truncating_it(project):
    project.task.update(stop=["cat", "hat", "a d"], max_new_tokens=12)
    reward = project.function("assert 'cat' not in completion and 'a d' not in completion\nreturn len(completion)")
    project.runs["grpo"] = COLD | {"reward": reward}
    assert project.codes("grpo") == set()
    assert "at'" in (project.stage("train", "grpo").folder / "rollouts.txt").read_text()
    engine = LocalEngine(Path(project.config["model"]), RUNTIME, None)
    stopped = [
        rollout
        for rollout in collect(engine, Decoding(stop=("cat",)), tokens=12)
        if rollout.row.ids[-1] == tiny.WORDS.index("cat")
    ]
    assert stopped and all(
        rollout.episode.ending == "finished" and "cat" not in rollout.episode.reply for rollout in stopped
    )


def test_thinking_reaches_the_template_in_training_and_evaluation_and_is_not_graded(tmp_path):
    folder = tiny.make_model(tmp_path / "model", words=[*tiny.WORDS, "<think>", "</think>"])
    (folder / "chat_template.jinja").write_text(
        tiny.TEMPLATE + "{% if enable_thinking and add_generation_prompt %}<think> {% endif %}"
    )
    project = Project(tmp_path / "demo", folder)
    grader = project.function("return completion == answer", "grader")
    project.task.update(thinking=True, target="<think> a cup </think> {category}", max_new_tokens=6, grader=grader)
    project.runs["sft"] = {"method": "sft", "steps": 30, "learning_rate": 1e-2}
    assert next(row.score for row in project.run().rows if row.run == "sft") > 0.5
    assert project.evidence("sft").probe.prompt_ids[-1] == len(tiny.WORDS)
    assert "a cup </think>" in (project.stage("eval", "sft").folder / "completions.jsonl").read_text()
