"""What a training on trl does about a card's memory and kernels, as far as a CPU can show it."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from cards import qwen3_config
from counting import count_starts
from harness import GRPO, SFT
from parity import each_step
from tuneproof.runtime.budgets import SMALLEST_BUSY_TREE, STARTING_TOKEN_BUDGET, activations_fit, budgets_for
from tuneproof.runtime.sizes import model_sizes
from tuneproof.runtime.vllm_memory import GIB
from tuneproof.workers.models import budget
from tuneproof.workers.trl import training


def passes_in_training(project, monkeypatch, free_bytes, most_tokens=None):
    """Trains as if on a card with this much free. Returns whether each pass with a gradient is a repeat."""
    forward, are_repeated = LlamaMLP.forward, []

    def watched(layer, hidden):
        if torch.is_grad_enabled():
            are_repeated.append(torch._C._current_graph_task_id() != -1)
            if most_tokens and hidden.shape[:-1].numel() > most_tokens:
                torch.empty(2**58)
        return forward(layer, hidden)

    with monkeypatch.context() as patch:
        patch.setattr(budget, "free_bytes", lambda model: free_bytes)
        patch.setattr(LlamaMLP, "forward", watched)
        project.run(kinds=["data", "train"])
    return are_repeated


@pytest.fixture(autouse=True)
def _own_budget(monkeypatch):
    monkeypatch.setitem(budget.TOKEN_BUDGET, "cpu", STARTING_TOKEN_BUDGET["cpu"])


@pytest.mark.extended
@pytest.mark.parametrize("fast_path", [True, False])
def test_activations_are_checkpointed_only_where_memory_is_short(project, tmp_path, monkeypatch, fast_path):
    project.config.update(precision="bf16", runs={"sft": SFT | {"steps": 2, "fast_path": fast_path}})
    tight, failing = (project.copy(tmp_path / name / "demo") for name in ("tight", "failing"))
    assert not any(passes_in_training(project, monkeypatch, GIB))
    assert any(passes_in_training(tight, monkeypatch, 2**18))
    assert any(passes_in_training(failing, monkeypatch, GIB, most_tokens=24)), "the estimate was too low"
    for other in (tight, failing):
        assert each_step(other, "sft", "loss") == pytest.approx(each_step(project, "sft", "loss"), rel=0.02)


@pytest.mark.parametrize(
    ("size", "tokens", "free", "fits"),
    [
        ("1.7B", 100, 70, True),
        ("1.7B", 100, 6, True),
        ("8B", 2048, 40, True),
        ("8B", 100, 6, False),
        ("8B", 16_384, 60, False),
    ],
)
def test_an_update_without_checkpointing_has_trees_that_keep_the_card_busy(size, tokens, free, fits):
    sizes = model_sizes(qwen3_config(size))
    assert activations_fit(sizes, "bf16", tokens, True, free * GIB) == fits
    tree = budgets_for(sizes, "bf16", "cuda", STARTING_TOKEN_BUDGET["cuda"], free * GIB, keeps_activations=fits).tree
    assert tree >= SMALLEST_BUSY_TREE
    assert tree * sizes.activation_bytes_per_token("bf16", is_checkpointed=not fits) < free * GIB


@pytest.mark.extended
@pytest.mark.parametrize(
    ("owner", "name", "fast_path", "loads"),
    [
        (training, "with_starting_adapter", True, 1),
        (torch.optim.AdamW, "step", False, 1),
        (torch.Tensor, "backward", True, 1),
        (torch.Tensor, "backward", False, len([4, 2, 1])),
    ],
)
def test_a_model_is_loaded_again_only_for_a_smaller_micro_batch(project, monkeypatch, owner, name, fast_path, loads):
    project.runs["sft"] = SFT | {"batch_size": 4, "fast_path": fast_path}
    monkeypatch.setattr(owner, name, lambda *_, **__: torch.empty(2**58))
    starts = count_starts(monkeypatch)
    with pytest.raises(RuntimeError, match="allocate memory"):
        project.run(kinds=["data", "train"])
    assert starts == {"transformers": loads}


def test_no_pass_may_take_cudnns_attention(warm, monkeypatch):
    forward, may_take_it = LlamaMLP.forward, set()
    monkeypatch.setattr(
        LlamaMLP, "forward", lambda *given: may_take_it.add(torch.backends.cuda.cudnn_sdp_enabled()) or forward(*given)
    )
    warm.runs["run"] = GRPO | {"steps": 1, "fast_path": False}
    for kind in ("train", "prove"):
        torch.backends.cuda.enable_cudnn_sdp(True)
        warm.run(kinds=[kind])
    assert may_take_it == {False}
