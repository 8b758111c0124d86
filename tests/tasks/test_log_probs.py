"""The checks on log-probs that users' own components return."""

import pytest
import torch

from tuneproof.tasks.log_probs import check_log_probs

GOOD = torch.tensor([[-0.1, -2.0], [0.0, -1.0]], requires_grad=True)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (GOOD.sum(1), r"the shape \[sequences, tokens\]"),
        (GOOD[:, :, None], "one number a token"),
        (GOOD[:1], "for 1 sequences, not 2"),
        (GOOD[:, :1], "sequence 1 has 1 log-probs for 2 tokens"),
        (GOOD.to("meta"), "on meta, not on cpu"),
        (GOOD.detach(), "have no gradient"),
    ],
)
def test_what_is_wrong_is_named(values, message):
    with pytest.raises(ValueError, match=f"mine: .*{message}"):
        check_log_probs("mine", values, [2, 2], GOOD.device, needs_gradient=True)


@pytest.mark.filterwarnings("error")
def test_only_what_looks_like_probabilities_or_logits_draws_a_warning():
    assert check_log_probs("mine", GOOD, [2, 2], GOOD.device, needs_gradient=True) == GOOD.tolist()
    check_log_probs("mine", [[0.0], (0.0, None)], [1, None])
    for values, kind in [(GOOD.exp(), "probabilities"), (GOOD + 1.5, "logits")]:
        with pytest.warns(UserWarning, match=f"look like {kind}"):
            check_log_probs("mine", values, [2, 2])
