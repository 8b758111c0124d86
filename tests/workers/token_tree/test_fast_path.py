"""The token tree must be the same mathematics as trl's forward passes, and as a plain one.

Both sides here are our trainers. methods/test_parity_with_trl.py compares them with unmodified ones.
"""

import io
import itertools
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers.models.llama.modeling_llama import LlamaMLP

import tiny
from batches import loss_and_gradient, sampled_batch, trainer_for
from families import LINEAR_ATTENTION, make_family
from harness import GRPO, OPD, RUNS, SFT, Project
from tuneproof.proof.evidence import read_steps
from tuneproof.runtime import budgets
from tuneproof.runtime.budgets import MOST_ROWS, STARTING_TOKEN_BUDGET, Budgets, Decoding, budgets_for, plan_lanes
from tuneproof.runtime.sizes import model_sizes
from tuneproof.stages.recipes import Runtime
from tuneproof.workers.models.budget import TOKEN_BUDGET
from tuneproof.workers.models.loading import load_base
from tuneproof.workers.models.log_probs import plain_log_probs
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.progress import Progress
from tuneproof.workers.runner import run_stage
from tuneproof.workers.sampling.completions import Completion, DecodingRules
from tuneproof.workers.sampling.samplers import decode_plainly
from tuneproof.workers.token_tree import layers, segments, shelves, stretches
from tuneproof.workers.token_tree.activations import ActivationCache
from tuneproof.workers.token_tree.applicability import tree_obstacle
from tuneproof.workers.token_tree.decoding import decode_on_tree
from tuneproof.workers.token_tree.scoring import tree_log_probs
from tuneproof.workers.token_tree.tree import TokenTree, split_by_budget
from tuneproof.workers.token_tree.update import update_in_parts
from tuneproof.workers.trl.rows import sampled_rows

RUNTIME = Runtime(device="cpu", precision="fp32", gpus=0, fast_path=True, software={})
ALTERNATING = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
GEMMA4 = ALTERNATING | {
    "num_hidden_layers": 4,
    "layer_types": ALTERNATING["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": len(tiny.WORDS),
    "final_logit_softcapping": 2.0,
}
ON_TREE = {"llama": {}, "qwen3": {}, "gpt2": {}, "mistral": {"sliding_window": 4}}
ON_TREE |= {"gemma3_text": ALTERNATING, "gemma4_text": GEMMA4}
ON_TREE |= {"qwen3_5_text": LINEAR_ATTENTION, "lfm2": {"layer_types": ["conv", "full_attention"]}}
KINDS = ["llama", "gemma3_text", "qwen3_5_text"]
SEQUENCES = st.lists(st.lists(st.integers(3, 5), min_size=2, max_size=7), min_size=1, max_size=6)


def load(folder):
    return load_base(folder, RUNTIME, Renderer.load(folder))


def decoded(model, prompts, max_new_tokens, stop_ids=(), temperature=0, decode=decode_on_tree):
    completions = [
        Completion(DecodingRules(max_new_tokens, stop_ids), temperature, seed) for seed in range(len(prompts))
    ]
    assert sorted(decode(model, list(map(TokenRow, prompts)), completions)) == list(range(len(prompts)))
    return [completion.ids for completion in completions]


@pytest.fixture(scope="module")
def base(model):
    return load(model)


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    return {name: load(tiny.make_model(tmp_path_factory.mktemp(name), name, **ON_TREE[name])) for name in KINDS}


def with_adapter(base):
    return get_peft_model(base, LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False))


def shapes_read_by(model):
    """Return a list that gets the shape of the ids of each pass from now on."""
    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(tuple(ids[0].shape)))
    return shapes


@pytest.fixture(params=["one tree", "many trees", "segments"])
def layout(request, monkeypatch):
    """Give settings at which tiny batches take each of the ways that large ones do."""
    if request.param == "many trees":
        monkeypatch.setitem(TOKEN_BUDGET, "cpu", 6)
        monkeypatch.setitem(MOST_ROWS, "cpu", 5)
    elif request.param != "one tree":
        monkeypatch.setitem(segments.SEGMENT, "cpu", 3)
        monkeypatch.setattr(layers, "LARGE_WEIGHT", 0)
        monkeypatch.setattr(stretches, "SHORTEST_SHARED", 2)
        monkeypatch.setattr(budgets, "WORTH_A_SHELF", 1)
        monkeypatch.setattr(shelves, "_attention_and_log_sum", shelves.plain_attention_and_log_sum)  # As on a card.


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
def test_same_loss_and_gradients_as_without_the_fast_path(warm, layout, run):
    stock, fast = (trainer_for(warm, run | {"fast_path": is_fast}) for is_fast in (False, True))
    assert (stock.recorder.on_tree, fast.recorder.on_tree) == (False, True)
    batch = sampled_batch(fast)
    if "ref_per_token_logps" in batch:
        assert batch["ref_per_token_logps"].abs().max() > 0.1

    (stock_loss, stock_gradient), (loss, gradient) = (loss_and_gradient(side, batch) for side in (stock, fast))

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


@given(SEQUENCES, st.sampled_from(KINDS), st.integers(1, 9))
def test_log_probs_on_a_tree_equal_a_plain_pass(kinds, sequences, kind, segment):
    model = kinds[kind]
    rows = [TokenRow(sequence, range(1, len(sequence), 1 + sequence[0] % 2)) for sequence in sequences]
    with patch.dict(segments.SEGMENT, cpu=segment), patch.object(stretches, "SHORTEST_SHARED", segment):
        on_tree, plain = (f(model, rows, 0.7) for f in (tree_log_probs, plain_log_probs))
    assert torch.allclose(on_tree, plain, atol=1e-5)


@given(
    SEQUENCES, st.sampled_from(KINDS), st.sampled_from([0, 1.3]), st.integers(1, 12), st.integers(0, 5), st.booleans()
)
def test_decoding_on_a_tree_equals_generate(kinds, prompts, kind, temperature, most_rows, shared, has_shelves):
    """The activation cache, which it fills, then gives the plain log-probs too."""
    model, activations = kinds[kind], ActivationCache()
    prompts = [[*range(8, 8 + shared), *prompt] for prompt in prompts] * 3
    activations.clear(capacity=24)
    with patch.dict(MOST_ROWS, cpu=most_rows), patch.object(budgets, "WORTH_A_SHELF", 1 if has_shelves else 1000):
        on_tree = decoded(model, prompts, 4, [2, 7], temperature, partial(decode_on_tree, activations=activations))
    assert on_tree == decoded(model, prompts, 4, [2, 7], temperature, decode_plainly)
    activations.stop_recording()
    rows = [TokenRow.ending(prompt + ids, len(ids)) for prompt, ids in zip(prompts, on_tree, strict=True)]
    assert torch.allclose(tree_log_probs(model, rows, 1.0, activations), plain_log_probs(model, rows), atol=1e-5)


def test_a_prompt_may_be_the_start_of_another(base):
    short = [1, 4, 8]
    long = short + decoded(base, [short], 2)[0]
    together = decoded(base, [short, long], 4)
    assert together[0][2:] == together[1][:2]


def test_each_distinct_prefix_is_computed_once():
    shared = TokenTree([[5], [1, 2, 4], [1, 2, 3], [1, 2, 4]])
    assert shared.paths == [[4], [0, 1, 3], [0, 1, 2], [0, 1, 3]]
    assert (shared.depths, shared.parents) == ([0, 1, 2, 2, 0], [-1, 0, 1, 1, -1])


@given(SEQUENCES, st.integers(1, 12))
def test_batches_hold_each_sequence_once_and_fit_the_budget(sequences, budget):
    batches = list(split_by_budget(sequences, budget))
    assert sorted(index for batch in batches for index in batch) == list(range(len(sequences)))
    for members in ([sequences[index] for index in batch] for batch in batches):
        assert len(TokenTree(members)) <= budget + max(map(len, members))


@pytest.mark.parametrize("architecture", ON_TREE)
def test_every_layout_gives_the_plain_passs_log_probs_gradient_and_samples(tmp_path, layout, architecture):
    base = load(tiny.make_model(tmp_path / "model", architecture, **ON_TREE[architecture]))
    assert tree_obstacle(base) is None
    model, draw = with_adapter(base), np.random.default_rng(0)
    sequences = [[1, 3, 6, 7, *draw.integers(7, 10, draw.integers(1, 9)).tolist()] for _ in range(24)]
    rows = [TokenRow.ending(ids, 3) for ids in sequences]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    on_tree, plain = tree_log_probs(model, rows, 0.8), plain_log_probs(model, rows, 0.8)
    tree_gradient, plain_gradient = (
        torch.cat([part.flatten() for part in torch.autograd.grad(log_probs @ torch.linspace(-1, 1, 72), trainable)])
        for log_probs in (on_tree, plain)
    )
    assert torch.allclose(on_tree, plain, atol=1e-4)
    assert (tree_gradient - plain_gradient).norm() < 1e-4 * plain_gradient.norm()
    assert decoded(model, sequences, 5, [2], 1.0) == decoded(model, sequences, 5, [2], 1.0, decode_plainly)


LONG_START = [1, 3, 6, 7, 8, 9, 5]
ONE_GROUP = [[*LONG_START, token, 8, 9, token, 2] for token in range(7, 13)]
TWO_GROUPS = [[*LONG_START, *[own] * 3, token, 8, 9, token, 2] for own in (7, 8) for token in range(7, 11)]
SEVERAL_PROMPTS = [[*LONG_START, *[own] * 3, 7, 2] for own in range(7, 11)]


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "gemma4_text", "qwen3_5_text"])
@pytest.mark.parametrize(
    ("sequences", "answer_length", "passes"),
    [(ONE_GROUP, 5, [6, 9, 9, 9]), (TWO_GROUPS, 5, [7, 2, 9, 9, 2, 9, 9]), (SEVERAL_PROMPTS, 2, [7, 8, 8])],
    ids=["one group", "two groups", "several prompts"],
)
def test_an_update_in_several_parts_computes_each_prompt_and_a_long_common_start_once(
    tmp_path, monkeypatch, architecture, is_checkpointed, sequences, answer_length, passes
):
    model = with_adapter(load(tiny.make_model(tmp_path, architecture, **ON_TREE[architecture])))
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    rows = [TokenRow.ending(ids, answer_length) for ids in sequences]
    # In fp32, the plain pass of the tiny Gemma is itself off by more than the tolerance.
    expected = torch.autograd.grad(plain_log_probs(model.double(), rows).sum(), trainable)
    model.float()
    if is_checkpointed:
        model.train().activation_checkpointing_enable()
    monkeypatch.setitem(TOKEN_BUDGET, "cpu", 9)
    shapes = shapes_read_by(model)
    with layers.fused_linear_layers(model):  # A checkpoint's second forward pass must be like its first.
        for part, prefix in update_in_parts(model, rows, None):
            tree_log_probs(model, part, prefix=prefix).sum().backward()
    assert shapes == [(1, tokens) for tokens in passes]
    for weight, gradient in zip(trainable, expected, strict=True):
        assert (weight.grad - gradient).norm() < 1e-4 * gradient.norm()


def test_finished_rows_make_room_for_waiting_ones(model, monkeypatch):
    monkeypatch.setitem(MOST_ROWS, "cpu", 8)
    base = load(model)
    shapes = shapes_read_by(base)
    prompts = [[1, 4, first, second] for first in range(7, 15) for second in range(7, 15)]
    lengths = list(map(len, decoded(base, prompts, 20, [2, 7, 8], temperature=1.0)))
    steps = [rows for rows, tokens in shapes if tokens == 1]
    in_fixed_batches = sum(max(lengths[start : start + 8]) - 1 for start in range(0, 64, 8))
    assert max(steps) <= 8 and len(steps) < 0.75 * in_fixed_batches


def test_masks_grow_no_faster_than_the_batch_and_long_answers_need_none(base, monkeypatch):
    sizes, as_bias = [], segments.as_bias
    monkeypatch.setattr(segments, "as_bias", lambda seen, dtype: sizes.append(seen.numel()) or as_bias(seen, dtype))
    monkeypatch.setitem(segments.SEGMENT, "cpu", 16)

    def masked(rows, tokens):
        sizes.clear()
        TokenTree([[1, 7 + row // 8, 7 + row % 8, *[9] * tokens] for row in range(rows)]).forward(base)
        return sum(sizes)

    assert 0 < masked(64, 6) < 10 * masked(8, 6), "one dense mask would be 64 times as large"
    assert masked(8, 40) == 0


def test_what_rows_share_is_stored_once_so_that_many_more_fit():
    room = Budgets(tree=512, cache=16_000)
    behind_shots = plan_lanes(Decoding(240, 240, shared=3000, longest_prompt=3040, max_new_tokens=8), room, "cpu")
    groups = plan_lanes(Decoding(32, 4, shared=0, longest_prompt=3000, max_new_tokens=100), room, "cpu")
    apart = plan_lanes(Decoding(32, 32, shared=0, longest_prompt=3000, max_new_tokens=100), room, "cpu")
    assert (behind_shots.lanes, groups.lanes, apart.lanes) == (MOST_ROWS["cpu"], 32, 5)
    assert max(plan.tokens for plan in (behind_shots, groups, apart)) <= room.cache
    assert plan_lanes(Decoding(240, 240, 0, 40, 8), room._replace(state=952), "cpu").lanes == 16


def test_a_card_decodes_hundreds_of_long_rows_and_halving_halves_them():
    config = {"hidden_size": 576, "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    sizes, budget = model_sizes(config | {"vocab_size": 49152}), STARTING_TOKEN_BUDGET["cuda"]
    whole, halved, small = (
        budgets_for(sizes, "bf16", "cuda", tokens, gib * 2**30)
        for tokens, gib in [(budget, 76), (budget // 2, 76), (budget, 4)]
    )
    assert whole.cache // 8200 > 200 and whole.cache * sizes.cache_bytes_per_token("bf16") < 76 * 2**30
    assert (halved.tree, halved.cache) == (whole.tree // 2, whole.cache // 2)
    assert small.tree < whole.tree and small.cache * sizes.cache_bytes_per_token("bf16") < 4 * 2**30


MAMBA = {"layer_types": ["linear_attention", "full_attention"], "mamba_n_heads": 2, "mamba_d_state": 4}
GROWING_ROPE = {
    "full_attention": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("architecture", "settings", "obstacle"),
    [
        ("gpt_neox", {"sliding_window": 64}, "a mask of its own"),  # It does not apply that window.
        ("granitemoehybrid", MAMBA, "recurrent layers"),
        ("doge", {}, "a mask of its own"),
        ("stablelm", {}, "call transformers' attention once"),
        ("granite", {"logits_scaling": 1.1}, "transforms its logits"),
        ("bert-generation", {}, "a mask of its own"),  # It sees later tokens too.
        ("blenderbot-small", {"decoder_layers": 2, "decoder_attention_heads": 4}, "takes no positions"),
        ("gemma3_text", ALTERNATING | {"rope_parameters": GROWING_ROPE}, "depends on the batch's length"),
        *((architecture, settings, None) for architecture, settings in ON_TREE.items()),
    ],
)
def test_the_same_models_are_kept_off_the_tree_in_either_precision(tmp_path, dtype, architecture, settings, obstacle):
    model = load(tiny.make_model(tmp_path, architecture, **settings)).to(dtype)
    config = model.config.to_dict()
    reported = tree_obstacle(model)
    assert reported is None if obstacle is None else obstacle in reported
    assert model.config.to_dict() == config


def test_only_what_is_needed_is_computed(warm):
    """Flat groups are skipped, equal samples are merged, and a prompt is read once for sampling."""
    trainer, seen = trainer_for(warm, GRPO | {"temperature": 0.4, "batch_size": 8}), []
    trainer.state.max_steps = 4  # The last step would check the sampler too.
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    batch = sampled_batch(trainer)
    rows = sampled_rows(batch)
    assert sum(seen) == len(TokenTree([row.ids[:-1] for row in rows])) < sum(len(row.ids) for row in rows) / 5
    trainer.recorder.event_log.starting_state = "taken"
    learning = [row for row in rows if batch["advantages"][row.place] and row.scored]
    seen.clear()
    loss_and_gradient(trainer, batch)
    assert trainer.training.activations.replayed == seen[0], "sampling made every product of the forward pass"
    assert 0 < len(learning) < len(rows) and seen == [len(TokenTree([row.context for row in learning]))]


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("run", [SFT, GRPO | {"kl_coef": 0.1}, OPD], ids=lambda run: run["method"])
@pytest.mark.extended
def test_running_out_of_memory_halves_the_batch_and_changes_nothing(warm, tmp_path, monkeypatch, run, fast_path):
    warm.runs["run"] = run | {"fast_path": fast_path, "steps": 3, "save_every": 1, "learning_rate": 1e-3}
    tight = warm.copy(tmp_path / "other" / "demo")
    warm.run(kinds=["train"])
    forward, calls = LlamaMLP.forward, itertools.count()
    checkpoints = tight.stage("train", "run").folder / "checkpoints"

    def too_large(self, hidden):
        # In the second step, and not in its first pass, so that a gradient or a sample is half made.
        is_due = (checkpoints / "checkpoint-1").exists() and next(calls) > 1
        if is_due and hidden.numel() > 32 * 8 and TOKEN_BUDGET["cpu"] > 16:
            torch.empty(2**58)
        return forward(self, hidden)

    monkeypatch.setitem(TOKEN_BUDGET, "cpu", 32 if fast_path else 64)
    monkeypatch.setattr(LlamaMLP, "forward", too_large)
    tight.run(kinds=["train"])
    assert TOKEN_BUDGET["cpu"] < (32 if fast_path else 64)
    for roomy, halved in zip(warm.steps("run"), tight.steps("run"), strict=True):
        assert halved.rewards == roomy.rewards
        values = [
            [step.loss, step.grad_norm, step.kl or 0, step.teacher_gap or 0, step.tokens] for step in (halved, roomy)
        ]
        assert values[0] == pytest.approx(values[1], rel=1e-2, abs=1e-5)
    assert tight.codes("run") == set()


@pytest.mark.parametrize(("failing_step", "save_every"), [(1, 20), (2, 20), (2, 1)])
def test_without_the_fast_path_a_run_goes_on_after_a_failed_allocation(warm, monkeypatch, failing_step, save_every):
    """The retry tells the real progress printer of a step that it has heard of before."""
    warm.runs["run"] = GRPO | {"fast_path": False, "steps": 3, "save_every": save_every}
    stage, output, forward = warm.stage("train", "run"), io.StringIO(), LlamaMLP.forward

    def too_large(self, hidden):
        is_due = torch.is_grad_enabled() and len(read_steps(stage.folder)) + 1 == failing_step
        if is_due and TOKEN_BUDGET["cpu"] == 64:
            torch.empty(2**58)
        return forward(self, hidden)

    monkeypatch.setitem(TOKEN_BUDGET, "cpu", 64)
    monkeypatch.setattr(LlamaMLP, "forward", too_large)
    run_stage(stage, Progress(stage, output))
    assert TOKEN_BUDGET["cpu"] == 32 and "step 3/3" in output.getvalue()
    assert ("resuming after step 1" in output.getvalue()) == (save_every == 1)
    assert warm.codes("run") == set()
    assert [step.step for step in warm.steps("run")] == [1, 2, 3]


def test_a_teacher_of_the_students_model_shares_its_weights_but_not_its_adapter(warm):
    trainer = trainer_for(warm, OPD | {"teacher": "base", "start_from": "sft"})
    assert trainer.teacher.lm_head.weight is trainer.model.get_output_embeddings().weight
    assert not any("lora" in name for name, _ in trainer.teacher.named_parameters())
    assert loss_and_gradient(trainer, sampled_batch(trainer))[0] > 0.1


def test_samples_follow_the_models_distribution(base):
    torch.manual_seed(0)
    drawn = [ids[0] for ids in decoded(base, [[1, 4, 8]] * 20_000, 1, temperature=0.7)]
    expected = (base(torch.tensor([[1, 4, 8]])).logits[0, -1] / 0.7).softmax(-1).numpy()
    assert np.abs(np.bincount(drawn, minlength=len(expected)) / len(drawn) - expected).max() < 0.01


def test_samples_do_not_depend_on_the_budget(base, monkeypatch):
    samples = []
    for budget in (768, 4):
        monkeypatch.setitem(TOKEN_BUDGET, "cpu", budget)
        monkeypatch.setitem(MOST_ROWS, "cpu", budget)
        samples.append(decoded(base, [[1, 4, token] for token in range(7, 15)] * 3, 5, [2], temperature=1.0))
    assert samples[0] == samples[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_that_are_narrower_than_keys_stay_on_the_tree(tmp_path, dtype):
    heads = {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8, "num_key_value_heads": 4}
    ranks = {"q_lora_rank": 8, "kv_lora_rank": 8, "first_k_dense_replace": 2}
    assert tree_obstacle(load(tiny.make_model(tmp_path, "deepseek_v3", **heads, **ranks)).to(dtype)) is None


@pytest.mark.parametrize(
    ("architecture", "settings", "obstacle"),
    [
        ("qwen3", {}, None),
        ("gpt2", {}, None),
        ("mistral", {"sliding_window": 4}, None),
        ("granite", {"logits_scaling": 4.0}, "transforms its logits"),
        ("qwen3_5_text", LINEAR_ATTENTION, None),
        ("gemma2", {"head_dim": 8}, "scaled dot-product"),
    ],
)
def test_other_architectures_train_by_whichever_path_is_right(tmp_path, architecture, settings, obstacle):
    folder = tiny.make_model(tmp_path / "model", architecture, **settings)
    reported = tree_obstacle(load(folder))
    assert reported is None if obstacle is None else obstacle in reported
    prompts = [[1, 4, 8], [1, 4, 9, 10, 11, 12, 13, 5], [1, 3, 4, 5, 6]]
    alone = [decoded(load(folder), [prompt], 6, decode=decode_plainly)[0] for prompt in prompts]
    assert decoded(load(folder), prompts, 6, decode=decode_plainly) == alone, "padding has no say"
    model = load(folder)
    copies, shapes = [prompt for prompt in prompts for _ in range(3)], shapes_read_by(model)
    shared = decoded(model, copies, 6, temperature=1.0, decode=partial(decode_plainly, shares_prompts=True))
    assert shapes[:2] == [(3, 7), (9, 1)], "each prompt is read once"
    assert shared == decoded(model, copies, 6, temperature=1.0, decode=decode_plainly)
    project = Project(tmp_path / "demo", folder)
    project.runs.update(
        sft=SFT, opd=OPD, grpo=GRPO | {"mask_truncated": False, "reward": project.function("return len(completion)")}
    )
    assert project.run().rejected == []
    assert project.evidence("grpo").notes["fast_path"].startswith("off, because" if obstacle else "on")


def test_a_model_with_a_vision_tower_samples_the_same_from_shared_prompts(tmp_path):
    model = load(make_family(tmp_path, "qwen3_5"))
    assert tree_obstacle(model) is None
    copies = [[11, 14, 18]] * 3 + [[11, 14, 19, 20, 21, 22]] * 3
    shared = decoded(model, copies, 6, temperature=1.0, decode=partial(decode_plainly, shares_prompts=True))
    assert shared == decoded(model, copies, 6, temperature=1.0, decode=decode_plainly)
    assert shared == decoded(model, copies, 6, temperature=1.0)


def test_what_a_gpu_would_use_works_on_a_cpu(project, monkeypatch, capsys):
    """bf16 weights under autocast, with activation checkpointing."""
    monkeypatch.setattr("tuneproof.workers.models.budget.free_bytes", lambda model: 2**22)
    project.config["precision"] = "bf16"
    project.runs.update(RUNS)
    assert project.run().rejected == []
    assert capsys.readouterr().out.count("checkpointing activations") == len(RUNS)
    assert {str(tensor.dtype) for tensor in project.adapter("grpo").values()} == {"float32"}
