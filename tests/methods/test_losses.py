"""Each loss against its formula, written out with nothing but the models' logits."""

import pytest
import torch

from batches import loss_and_gradient, sampled_batch, trainer_for
from harness import GRPO, OPD, SFT
from tuneproof.workers.trl.rows import labelled_rows, sampled_rows


def distributions(model, row):
    """Return log-probs over the vocabulary where the row has loss, and those of the tokens that stand there."""
    every = model(input_ids=torch.tensor([row.ids])).logits[0, [place - 1 for place in row.scored]].log_softmax(-1)
    return every, every[range(len(every)), row.scored_ids]


def assert_is(trainer, batch, loss, surrogate=None):
    trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(surrogate or loss, trainable)])
    actual, gradient = loss_and_gradient(trainer, batch)
    assert actual == pytest.approx(loss.item(), abs=1e-5)
    assert expected.norm() > 1e-2
    assert torch.allclose(gradient, expected, atol=1e-5)


def test_sft_is_the_mean_loss_of_the_answer_and_its_stop_token(warm):
    trainer = trainer_for(warm, SFT)
    batch = sampled_batch(trainer)
    rows = labelled_rows(batch)
    for row in rows:
        words = trainer.recorder.renderer.tokenizer.convert_ids_to_tokens(row.ids)
        assert (len(row.scored), words[-3], words[-1], words.count("<s>")) == (2, "assistant", "<end>", 1)
    assert_is(trainer, batch, -torch.cat([distributions(trainer.model, row)[1] for row in rows]).mean())


def test_dr_grpo_divides_by_sequences_times_maximum_length(warm):
    trainer = trainer_for(warm, GRPO)
    batch = sampled_batch(trainer)
    advantages = [r - sum(group.rewards) / 8 for group in trainer.recorder.step.groups for r in group.rewards]
    assert batch["advantages"].tolist() == pytest.approx(advantages)
    rows = [row for row in sampled_rows(batch) if row.scored]
    assert 0 < len(rows) < 32, "some samples should be truncated and masked"
    loss = torch.tensor(-sum(advantages[row.place] * len(row.scored) for row in rows) / (32 * 3))
    surrogate = -sum(advantages[row.place] * distributions(trainer.model, row)[1].sum() for row in rows) / (32 * 3)
    assert_is(trainer, batch, loss, surrogate)


@pytest.mark.parametrize("estimator", ["full", "sampled"])
def test_opd_is_the_reverse_kl(warm, estimator):
    trainer = trainer_for(warm, OPD | {"estimator": estimator})
    batch = sampled_batch(trainer)
    terms = []
    for row in sampled_rows(batch):
        (student, s), (teacher, t) = distributions(trainer.model, row), distributions(trainer.teacher, row)
        terms.append((student.exp() * (student - teacher)).sum(-1) if estimator == "full" else (s - t).detach() * s)
    assert_is(trainer, batch, torch.cat(terms).mean())
