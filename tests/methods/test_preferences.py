"""DPO and IPO."""

import csv
import json
import math

import numpy as np
import pytest
import torch
from trl import DPOTrainer
from trl.trainer.dpo_trainer import DataCollatorForPreference

import tiny
from batches import loss_and_gradient, trainer_for
from harness import invoke
from tuneproof.data.columns import Columns
from tuneproof.data.formats.files import open_table
from tuneproof.data.shapes.columns import ColumnFinder
from tuneproof.data.shapes.rows.images import Images
from tuneproof.data.shapes.rows.preferences import replies
from tuneproof.errors import InputError
from tuneproof.tasks.contract import Episode
from tuneproof.workers.models import budget
from tuneproof.workers.models.log_probs import plain_log_probs
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.collector import Rollout, Turn
from tuneproof.workers.sampling.completions import Completion, DecodingRules
from tuneproof.workers.training.event_log import EventLog
from tuneproof.workers.training.pairs import sibling_pairs
from tuneproof.workers.trl.dpo import TreeDPOTrainer
from tuneproof.workers.trl.ipo import TreeIPOTrainer

DPO = {"method": "dpo", "start_from": "sft", "steps": 6, "learning_rate": 3e-3, "beta": 0.5}
SAMPLED = {"pairs": "rollouts", "batch_size": 4}


def write_pairs(project, loser):
    for name in ("train.csv", "test.csv"):
        _, *rows = csv.reader((project.folder / name).read_text().splitlines())
        with (project.folder / name).open("w", newline="") as file:
            csv.writer(file).writerows([("prompt", "chosen", "rejected"), *((*row[:2], loser(row[1])) for row in rows)])
    return project


@pytest.fixture
def paired(warm):
    return write_pairs(warm, {"red": "green", "green": "a blue", "blue": "red"}.get)


def test_the_losses_by_hand():
    margins = torch.tensor([2 * math.log(3), 0.0])
    # With beta 1/2, the sigmoids are 3/4 and 1/2.
    assert TreeDPOTrainer.preference_loss(margins, 0.5).item() == pytest.approx((math.log(4 / 3) + math.log(2)) / 2)
    # With beta 1/4, the margin should be 2: (3 - 2)^2 and (-1 - 2)^2.
    assert TreeIPOTrainer.preference_loss(torch.tensor([3.0, -1.0]), 0.25).item() == pytest.approx(5)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("method", ["dpo", "ipo"])
def test_the_trainers_loss_and_gradient_are_the_formulas(paired, monkeypatch, method, fast_path):
    paired.run()
    monkeypatch.setitem(budget.TOKEN_BUDGET, "cpu", 16)  # So that a pair's rows go in different parts.
    trainer = trainer_for(paired, DPO | {"method": method, "fast_path": fast_path})
    loss, gradient = loss_and_gradient(trainer, next(iter(trainer.get_train_dataloader())))
    start = tiny.load(
        tiny.merged(paired.config["model"], paired.stage("train", "sft").folder / "adapter", paired.folder / "m")
    )
    ratios = torch.stack(
        [(plain_log_probs(trainer.model, [row]) - plain_log_probs(start, [row])).sum() for row in trainer.rows]
    )
    margins = ratios[0::2] - ratios[1::2]
    wanted = (margins - 1).square().mean() if method == "ipo" else (1 + (-margins / 2).exp()).log().mean()
    trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    by_hand = torch.cat([part.flatten() for part in torch.autograd.grad(wanted, trainable)])
    assert loss == pytest.approx(wanted.item(), abs=1e-5) and (gradient - by_hand).norm() < 1e-4 * by_hand.norm()
    if method == "dpo":
        rows = zip(trainer.rows[0::2], trainer.rows[1::2], strict=True)
        examples = [{"prompt_ids": a.prompt, "chosen_ids": a.scored_ids, "rejected_ids": b.scored_ids} for a, b in rows]
        trainer.beta = 0.5
        stock = DPOTrainer._compute_loss(trainer, trainer.model, DataCollatorForPreference(2)(examples), False)
        assert loss == pytest.approx(stock.item(), abs=1e-5)


@pytest.mark.parametrize("keys", [{}, SAMPLED], ids=["data", "rollouts"])
@pytest.mark.parametrize(("method", "first"), [("dpo", math.log(2)), ("ipo", 1.0)])
def test_a_healthy_run_is_proved(paired, method, first, keys):
    paired.runs["run"] = DPO | {"method": method, "steps": 10} | keys
    assert paired.codes("run") == set()
    steps, claims = paired.steps("run"), {claim.name: claim for claim in paired.verdict("run").claims}
    assert paired.evidence("run").request.method == method
    assert steps[0].loss == pytest.approx(first) and steps[0].kl == 0 < steps[-1].kl
    assert (claims["rollouts"].status == "does not apply") == (not keys)
    assert keys or np.mean([step.loss for step in steps[-3:]]) < 0.9 * first


@pytest.mark.parametrize("keys", [{}, SAMPLED], ids=["data", "rollouts"])
@pytest.mark.parametrize("method", ["dpo", "ipo"])
def test_a_run_whose_pairs_all_tie_is_rejected(warm, method, keys):
    write_pairs(warm, lambda winner: winner).task["reward"] = warm.function("return 0.35")
    warm.runs["bad"] = DPO | {"method": method, "patience": 3} | keys
    assert warm.codes("bad") == {"no_preference", "weights_unchanged"} and len(warm.steps("bad")) == 3


def test_a_resumed_run_keeps_its_reference(paired, tmp_path, monkeypatch):
    paired.run()
    paired.runs["run"] = DPO | SAMPLED | {"save_every": 2}
    (whole := paired.copy(tmp_path / "whole" / "demo")).run()
    add = EventLog.add
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(EventLog, "add", lambda self, step: add(self, step) if step.step < 4 else 1 / 0)
        paired.run()
    assert paired.codes("run") == set() and "resuming after step 2" in paired.heard.lines
    np.testing.assert_equal(paired.adapter("run"), whole.adapter("run"))


def leaf(*turns):
    """Each turn is one token, which is also its place among its siblings. A 9 stands between turns."""
    ids, taken = [8], []
    for token in turns:
        (completion := Completion(DecodingRules(1))).take(token, 0, True)
        taken.append(Turn(len(ids), completion))
        ids += [token, 9]
    return Rollout(
        Episode(None), TokenRow(ids[:-1], [turn.start for turn in taken], 1), 1, turns=taken, lineage=(0, *turns)
    )


def test_pairs_are_the_best_and_worst_siblings_and_only_their_own_turn_carries_loss():
    leaves = [leaf(0, 0), leaf(0, 1), leaf(1), leaf(2, 0), leaf(2, 1)]
    pairs, groups = sibling_pairs(leaves, [0, 1, 0.75, 0.25, 0.25])
    assert [group.rewards for group in groups] == [[0.5, 0.75, 0.25], [0, 1], [0.25, 0.25]]
    assert [[(row.ids, row.scored) for row in pair] for pair in pairs] == [
        [([8, 1], [1]), ([8, 2], [1])],
        [([8, 0, 9, 1], [3]), ([8, 0, 9, 0], [3])],
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rejected": "rejectd"}, r"train\.csv, line \d+: there is no column 'rejectd'.*Did you mean 'rejected'"),
        ({"width": 3}, 'runs.run.width: it does nothing with `pairs = "data"`'),
        ({"backend": "verl"}, 'DPO. Set `backend = "trl"`'),
        ({"method": "ppo", "backend": "trl", "beta": None}, 'PPO. Set `backend = "verl"`'),
    ],
)
def test_mistakes(paired, keys, message):
    paired.runs["run"] = {key: value for key, value in (DPO | keys).items() if value is not None}
    with pytest.raises(InputError, match=message):
        paired.plan()


def turns(*texts):
    return [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"][-len(texts) :], texts, strict=True)
    ]


FORMS = {
    "standard": lambda q, a, b: {"prompt": q, "chosen": a, "rejected": b},
    "beside an answer": lambda q, a, b: {"prompt": q, "Chosen": a, "Rejected": b, "category": "cat"},
    "conversational": lambda q, a, b: {"prompt": turns(q, a)[:1], "chosen": turns(a), "rejected": turns(b)},
    "whole conversations": lambda q, a, b: {"prompt": q, "chosen": turns(q, a), "rejected": turns(q, b)},
    "implicit prompt": lambda q, a, b: {"chosen": turns(q, a), "rejected": turns(q, b)},
    "parts": lambda q, a, b: {"prompt": q, "chosen": turns(a), "rejected": turns([{"type": "text", "text": b}])},
    "ShareGPT": lambda q, a, b: {
        "prompt": q,
        "chosen": [{"from": "gpt", "value": a}],
        "rejected": [{"from": "gpt", "value": b}],
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_preference_files_as_the_hub_has_them(tmp_path, form):
    (file := tmp_path / "pairs.jsonl").write_text(json.dumps(FORMS[form]("see a red cat", "red", "a blue")) + "\n")
    (example,) = (
        ColumnFinder(Columns())
        .layout(open_table(file, ColumnFinder(Columns()).is_header), str(file), Images(tmp_path))
        .examples()
    )
    assert [(turn.role, turn.content) for turn in example.messages] == [("user", "see a red cat")]
    assert replies(example, "rejected") == ("red", "a blue")
    assert example.answer == ("cat" if form == "beside an answer" else "red")


def test_a_pair_with_an_empty_reply_is_counted_and_left_out(warm):
    write_pairs(warm, lambda winner: "" if winner == "blue" else "cat").runs["run"] = DPO
    assert warm.codes("run") == set()
    counts = warm.verdict("run").claims[0].values
    assert counts["pairs"] + counts["ties"] == 48 and 8 < counts["ties"] < 24


def test_plan_counts_the_leaves_of_a_tree(warm, model):
    warm.task.update(max_turns=3, under_test={"model": str(model), "scorer": "exact"})
    warm.runs.update(narrow=DPO | SAMPLED | {"width": 2}, wide=DPO | SAMPLED | {"width": 4})
    stages = json.loads(invoke("plan", warm.file, "--results", warm.results, "--json").stdout)["stages"]
    tokens = {
        stage["run"]: stage["estimate"]["tokens"] for stage in stages if stage["kind"] == "train" and stage["estimate"]
    }
    assert tokens["wide"] == pytest.approx(8 * tokens["narrow"], rel=1e-3)
