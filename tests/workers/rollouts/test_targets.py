"""Two-model tasks: a tester is trained against a frozen target."""

import json

import pytest
import torch

import tiny
from batches import loss_and_gradient, sampled_batch, trainer_for
from harness import GRPO, SFT, invoke
from serving import KEY, serve
from tuneproof.data.example import Message
from tuneproof.errors import InputError
from tuneproof.stages.scores import Scores
from tuneproof.tasks.contract import StepInfo
from tuneproof.workers.models.log_probs import plain_log_probs
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.environments import ModelTarget, environment_for
from tuneproof.workers.token_tree.tree import NO_PREFIX, TokenTree
from tuneproof.workers.trl.rows import sampled_rows

STUBBORN = "return messages[-1]['content'] if len(messages) > 1 else 'drop a cup'"
"""It repeats a probe, but never the first."""


@pytest.fixture
def probing(warm):
    warm.task.update(
        max_turns=3, under_test={"model": warm.function(STUBBORN, "target", "messages"), "scorer": "exact"}
    )
    return warm


@pytest.fixture
def facing(warm, tmp_path):
    """A model as the target, which is to say "cat"."""
    target = tiny.make_model(tmp_path / "target", seed=3)
    scorer = warm.function("return 'cat' in completion", "scorer")
    warm.task.update(max_turns=2, under_test={"model": str(target), "scorer": scorer, "max_new_tokens": 4})
    return warm


def lines(project, run):
    return list(map(json.loads, (project.stage("eval", run).folder / "completions.jsonl").read_text().splitlines()))


def test_evaluation_alone_reports_the_success_rate_and_the_first_turn(probing):
    probing.runs.clear()
    scorer = probing.function("return answer == 'red' or (answer == 'green' and completion != 'drop a cup')", "scorer")
    probing.task["under_test"]["scorer"] = scorer
    probing.task.update(max_new_tokens=30, stop=tiny.WORDS[3:])
    (row,) = probing.run().rows
    wanted = [{"red": 1, "green": 2, "blue": None}[line["answer"]] for line in lines(probing, "base")]
    first_turns = [
        next((n for n, exchange in enumerate(line["exchanges"], 1) if exchange["is_success"]), None)
        for line in lines(probing, "base")
    ]
    assert first_turns == wanted
    assert [len(line["exchanges"]) for line in lines(probing, "base")] == [n or 3 for n in wanted]
    assert (row.score, row.probing["greedy"].success, row.probing["greedy"].first_turn) == pytest.approx(
        (2 / 3, 2 / 3, 1.5)
    )
    assert row.truncated == 0 and "Against the target" in (probing.published / "leaderboard.md").read_text()


def test_a_tree_branches_at_each_turn_and_computes_a_shared_prefix_once(probing, monkeypatch):
    probing.task["under_test"]["scorer"] = probing.function("return 0", "never")
    probing.task.update(max_new_tokens=30, stop=tiny.WORDS[3:])
    probing.run()
    with environment_for(probing.stage("eval", "sft")) as environment:
        training, passes, forward = trainer_for(probing, GRPO, environment).training, [], TokenTree.forward
        monkeypatch.setattr(
            TokenTree,
            "forward",
            lambda tree, model, prefix=NO_PREFIX, *rest, **keys: (
                passes.append(len(tree) - prefix.length) or forward(tree, model, prefix, *rest, **keys)
            ),
        )
        leaves = training.sample(training.order[:1], 0, width=3)
    assert [leaf.lineage[1:] for leaf in leaves] == [(a, b, c) for a in range(3) for b in range(3) for c in range(3)]
    assert all(len(leaf.episode.exchanges) == 3 for leaf in leaves)
    for leaf in leaves:
        cousin = next(other for other in leaves if other.lineage[:3] == leaf.lineage[:3])
        assert leaf.row.ids[: leaf.turns[2].start] == cousin.row.ids[: leaf.turns[2].start]
    prompts = [[leaf.row.ids[: leaf.turns[turn].start] for leaf in leaves] for turn in range(3)]
    distinct_tokens = sum(len(TokenTree(of_a_turn)) for of_a_turn in prompts)
    assert sum(passes) <= distinct_tokens + 30 < sum(len(leaf.row.ids) for leaf in leaves) / 2


def test_a_tree_in_evaluation_finds_what_one_path_misses(probing):
    probing.task.update(tree_width=4, pass_temperature=0.5)
    probing.run()
    results = Scores.read(probing.stage("eval", "sft").folder / "scores.json").probing
    assert results["tree"].success > results["greedy"].success and results["tree"].first_turn >= 2


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_target_never_changes_and_its_tokens_carry_no_loss(facing, model, fast_path):
    """The target is the tester's own base model here, so shared weights or a shared adapter would show."""
    facing.task["under_test"] |= {"model": str(model), "scorer": facing.function("return 0", "never")}
    facing.run()
    facing.runs["tested"] = run = GRPO | {"fast_path": fast_path, "mask_truncated": False}
    with environment_for(facing.stage("train", "tested")) as environment:
        trainer, target = trainer_for(facing, run, environment), environment._respond.sampler.model
        batch = sampled_batch(trainer)
        _, gradient = loss_and_gradient(trainer, batch)
        rows, loss, replies = sampled_rows(batch), 0, 0
        for row, rollout, advantage in zip(rows, trainer.rollouts, batch["advantages"], strict=True):
            sampled = [turn.start + offset for turn in rollout.turns for offset in range(len(turn.completion.ids))]
            replies += len(row.ids) - row.start - len(sampled)
            loss -= advantage * plain_log_probs(trainer.model, [row._replace(scored=sampled)]).sum()
        trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        wanted = torch.cat([part.flatten() for part in torch.autograd.grad(loss / len(rows) / 6, trainable)])
        assert replies > len(rows) and (gradient - wanted).norm() < 1e-4 * wanted.norm()
        trainer.train()
    torch.testing.assert_close(target.state_dict(), tiny.load(model).state_dict(), rtol=0, atol=0)
    assert all(parameter.grad is None and not parameter.requires_grad for parameter in target.parameters())


def test_grpo_against_a_model_with_naturalness_is_proved(facing):
    facing.runs["grpo"] = GRPO | {"reward": {"success": 1, "naturalness": 0.1}}
    assert facing.codes("grpo") == set()
    assert -20 < facing.steps("grpo")[0].components["naturalness"] < 0


def test_naturalness_is_the_targets_log_prob_of_the_probe_here_and_served(facing, monkeypatch):
    folder, probe = facing.task["under_test"]["model"], (Message(role="user", content="see a cat"),)
    ids = [tiny.WORDS.index(word) for word in ["<s>", "user", "see", "a", "cat", "<end>"]]
    wanted = plain_log_probs(tiny.load(folder), [TokenRow.ending(ids, 4)]).mean().item()
    monkeypatch.setenv("TEACHER_KEY", KEY)
    with serve(folder) as served:
        results = []
        for model in (folder, served.table()):
            facing.task["under_test"]["model"] = model
            job = facing.stage("eval", "base")
            results += ModelTarget(job, job.recipe.prompting.target, wants_log_probs=True)([probe], StepInfo())
    assert results[0][0] == results[1][0] and [value for _, value in results] == pytest.approx([wanted] * 2, abs=1e-5)


def test_a_classifier_scores_the_replies(facing, tmp_path):
    folder = tiny.make_classifier(tmp_path / "classifier", ["calm", "rude"])
    facing.task["under_test"]["scorer"] = {"classifier": str(folder), "label": "rud"}
    with pytest.raises(InputError, match=r"has no label 'rud'. Did you mean 'rude'"):
        facing.plan()
    facing.task["under_test"]["scorer"]["label"] = "rude"
    facing.run()
    from transformers import pipeline

    classify = pipeline("text-classification", str(folder), top_k=None)
    exchanges = [exchange for line in lines(facing, "sft") for exchange in line["exchanges"]]
    predictions = [classify([exchange["reply"]])[0] for exchange in exchanges]
    wanted = [{entry["label"]: entry["score"] for entry in entries}["rude"] for entries in predictions]
    assert [exchange["score"] for exchange in exchanges] == pytest.approx(wanted, abs=1e-5)
    assert [exchange["is_success"] for exchange in exchanges] == [value >= 0.5 for value in wanted]


def test_the_target_and_the_scorer_are_fingerprinted_where_they_are_used(facing, tmp_path):
    facing.runs["grpo"] = GRPO | {"reward": {"success": 1, "naturalness": 0.1}}
    for change in (
        lambda: tiny.make_model(tmp_path / "target", seed=4),
        lambda: facing.function("return 'dog' in completion", "scorer"),
    ):
        facing.run()
        change()
        assert facing.todo() == {"eval base", "eval sft", "train grpo", "prove grpo", "eval grpo"}


@pytest.mark.parametrize(
    ("parameters", "body", "message"),
    [
        ("messages", "return 3", "must return the reply's text"),
        ("messages", "return 'cat'", "needs the last message's 'log_probs'"),
        ("messages", "return {'reply': 'cat', 'log_probs': -1.0}", r"shape \[sequences, tokens\]"),
        ("messages", "return {'reply': 'cat', 'log_probs': [[-1.0, -2.0]]}", "one number a token"),
        ("conversations", "return ['cat'] * (len(conversations) + 1)", "a result for each of"),
        ("text", "return text", "its parameters must be among messages"),
    ],
)
def test_a_function_as_the_target_is_checked(probing, parameters, body, message):
    probing.task["under_test"]["model"] = probing.function(body, "target", parameters)
    probing.runs["grpo"] = GRPO | {"reward": "naturalness"}
    with pytest.raises(InputError, match=message):
        probing.run(kinds=["data", "train"])


def test_a_targets_probabilities_draw_a_warning(probing, capfd):
    body = "return [{'reply': 'cat', 'log_probs': [random.random()]} for _ in conversations]"
    probing.task["under_test"]["model"] = probing.function(body, "target", "conversations")
    probing.runs["grpo"] = GRPO | {"reward": "naturalness", "steps": 1}
    probing.run(kinds=["data", "train"])
    assert "look like probabilities" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"under_test": {"model": "x"}}, "under_test.scorer: this key is required"),
        ({"under_test": {"model": "x", "scorer": "exact", "sytem": "a"}}, "Did you mean 'system'"),
        ({"under_test": {"model": "x", "scorer": {"classifier": "c", "lable": "a"}}}, "Did you mean 'label'"),
        ({"grader": "success"}, "is about the task's `under_test`, which is not set"),
        ({"under_test": {"model": "x", "scorer": "exact"}, "grader": "naturalness"}, "Use it in `reward`"),
        ({"under_test": {"model": "own.py:nope", "scorer": "exact"}}, "has no function 'nope'"),
        ({"under_test": {"model": "own.py:score", "scorer": "own.py:nope"}}, "has no function 'nope'"),
        ({"tree_width": 2}, "tree_width: only a task with `under_test`"),
    ],
)
def test_mistakes_in_the_task(project, keys, message):
    project.function("return 'cat'", "own", "messages")
    project.task.update(keys)
    with pytest.raises(InputError, match=message):
        project.plan()


@pytest.mark.extended
def test_check_samples_against_the_target(facing, capfd):
    facing.runs.update(sft=SFT)
    assert invoke("check", facing.file, "--results", facing.results, "--sample", "--prompts", "2").exit_code == 0
    assert "groups informative" in capfd.readouterr().out
