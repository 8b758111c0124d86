"""The token tree must be the same mathematics as stock trl and a plain forward pass."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from batches import loss_and_gradient, sampled_batch, trainer_for
from harness import GRPO, OPD, RUNS, SFT, Project
from tuneproof.recipe.recipes import Runtime
from tuneproof.workers import tree
from tuneproof.workers.applicability import tree_obstacle
from tuneproof.workers.decoding import decode_on_tree, decode_plainly
from tuneproof.workers.models import load_base
from tuneproof.workers.rendering import Renderer
from tuneproof.workers.rows import Row
from tuneproof.workers.rules import Completion, Rules
from tuneproof.workers.trl.session import Session

RUNTIME = Runtime(device="cpu", precision="fp32", gpus=0, fast_path=True, software={})
SEQUENCES = st.lists(st.lists(st.integers(3, 5), min_size=2, max_size=7), min_size=1, max_size=6)


def load(folder):
    return load_base(folder, RUNTIME, Renderer.load(folder))


def decoded(model, prompts, max_new_tokens, stop_ids=(), temperature=0, decode=decode_on_tree):
    torch.manual_seed(0)
    completions = [Completion(Rules(max_new_tokens, stop_ids), temperature) for _ in prompts]
    assert sorted(decode(model, list(map(Row, prompts)), completions)) == list(range(len(prompts)))
    return [completion.ids for completion in completions]


@pytest.fixture(scope="module")
def base(model):
    return load(model)


@pytest.mark.parametrize("budget", [768, 12], ids=["one tree", "many trees"])
@pytest.mark.parametrize(
    "run",
    [
        SFT,
        GRPO,
        GRPO | {"kl_coef": 0.1, "temperature": 1.3},
        GRPO | {"loss": "dapo", "mask_truncated": False},
        GRPO | {"loss": "grpo", "kl_coef": 0.1},
        OPD,
        OPD | {"estimator": "sampled", "temperature": 0.8},
    ],
    ids=["sft", "dr_grpo", "dr_grpo with kl", "dapo", "grpo with kl", "opd", "opd sampled"],
)
def test_same_loss_and_gradients_as_stock_trl(warm, monkeypatch, run, budget):
    monkeypatch.setitem(tree.TOKEN_BUDGET, "cpu", budget)
    stock, fast = (trainer_for(warm, run | {"fast_path": is_fast}) for is_fast in (False, True))
    assert (stock.watch.on_tree, fast.watch.on_tree) == (False, True)
    batch = sampled_batch(fast)
    if "ref_per_token_logps" in batch:
        assert batch["ref_per_token_logps"].abs().max() > 0.1

    (stock_loss, stock_gradient), (loss, gradient) = (loss_and_gradient(one, batch) for one in (stock, fast))

    assert stock_gradient.abs().max() > 1e-2
    assert loss == pytest.approx(stock_loss, abs=1e-5)
    assert (gradient - stock_gradient).abs().max() < 1e-4
    assert (gradient - stock_gradient).norm() / stock_gradient.norm() < 1e-4


def test_a_whole_sft_run_matches_stock_trl_with_its_gradient_accumulation(project):
    project.runs.update(fast=SFT | {"batch_size": 12}, stock=SFT | {"batch_size": 12, "fast_path": False})
    assert not project.run().rejected
    losses = [[step.loss for step in project.steps(run)] for run in ("fast", "stock")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.mark.parametrize("method", ["grpo", "opd"])
def test_stock_trl_is_proved_too(warm, method):
    warm.runs["stock"] = RUNS[method] | {"fast_path": False, "batch_size": 12}
    assert warm.codes("stock") == set()
    assert warm.evidence("stock").notes["fast_path"] == "off"
    assert warm.steps("stock")[-1].sampler_gap < 1e-5


@given(SEQUENCES)
def test_log_probs_on_a_tree_equal_a_plain_pass(base, sequences):
    rows = [Row(sequence, range(1, len(sequence), 1 + sequence[0] % 2)) for sequence in sequences]
    on_tree, plain = (f(base, rows, 0.7) for f in (tree.tree_log_probs, tree.plain_log_probs))
    assert torch.allclose(on_tree, plain, atol=1e-5)


@given(SEQUENCES, st.sampled_from([0, 1.3]))
def test_decoding_on_a_tree_equals_generate(base, prompts, temperature):
    on_tree, plain = (decoded(base, prompts, 4, [2, 7], temperature, way) for way in (decode_on_tree, decode_plainly))
    assert on_tree == plain


def test_a_prompt_may_be_the_start_of_another(base):
    short = [1, 4, 8]
    long = short + decoded(base, [short], 2)[0]
    together = decoded(base, [short, long], 4)
    assert together[0][2:] == together[1][:2]


def test_each_distinct_prefix_is_computed_once():
    shared = tree.TokenTree()
    paths = [shared.add(sequence) for sequence in ([1, 2, 3], [1, 2, 4], [1, 2, 3], [5])]
    assert paths == [[0, 1, 2], [0, 1, 3], [0, 1, 2], [4]]
    assert shared.depths == [0, 1, 2, 2, 0]
    assert shared.ancestry()[3].tolist() == [True, True, False, True, False]


def test_samples_follow_the_models_distribution(base):
    torch.manual_seed(0)
    drawn = [ids[0] for ids in decoded(base, [[1, 4, 8]] * 20_000, 1, temperature=0.7)]
    expected = (base(torch.tensor([[1, 4, 8]])).logits[0, -1] / 0.7).softmax(-1).numpy()
    assert np.abs(np.bincount(drawn, minlength=len(expected)) / len(drawn) - expected).max() < 0.01


def test_samples_do_not_depend_on_the_budget(base, monkeypatch):
    samples = []
    for budget in (768, 4):
        monkeypatch.setitem(tree.TOKEN_BUDGET, "cpu", budget)
        samples.append(decoded(base, [[1, 4, token] for token in range(7, 15)] * 3, 5, [2], temperature=1.0))
    assert samples[0] == samples[1]


@pytest.mark.parametrize(
    ("architecture", "settings", "obstacle"),
    [
        ("qwen3", {}, None),
        ("gpt2", {}, None),
        ("mistral", {"sliding_window": 4}, "window"),
        ("granite", {"logits_scaling": 4.0}, "differ from a plain pass"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
    ],
)
def test_other_architectures_train_by_whichever_path_is_right(tmp_path, architecture, settings, obstacle):
    folder = tiny.make_model(tmp_path / "model", architecture, **settings)
    found = tree_obstacle(load(folder))
    assert found is None if obstacle is None else obstacle in found
    prompts = [[1, 4, 8], [1, 4, 9, 10, 11, 12, 13, 5], [1, 3, 4, 5, 6]]
    alone = [decoded(load(folder), [prompt], 6, decode=decode_plainly)[0] for prompt in prompts]
    assert decoded(load(folder), prompts, 6, decode=decode_plainly) == alone, "padding has no say"
    project = Project(tmp_path / "demo", folder)
    project.runs.update(
        sft=SFT, opd=OPD, grpo=GRPO | {"mask_truncated": False, "reward": project.function("return len(completion)")}
    )
    assert project.run().rejected == []
    assert project.evidence("grpo").notes["fast_path"].startswith("off, because" if obstacle else "on")


def test_what_a_gpu_would_use_works_on_a_cpu(project, monkeypatch):
    """bf16 weights under autocast, with activation checkpointing."""
    arguments = Session.arguments
    monkeypatch.setattr(Session, "arguments", lambda *args: arguments(*args) | {"activation_checkpointing": True})
    project.config["precision"] = "bf16"
    project.runs.update(RUNS)
    assert project.run().rejected == []
    assert {str(tensor.dtype) for tensor in project.adapter("grpo").values()} == {"float32"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_all_methods_are_proved_on_a_gpu(project):
    project.config["device"] = "cuda"
    project.runs.update(RUNS)
    assert project.run().rejected == []
