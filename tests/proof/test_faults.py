"""Silent failures that users of trl, verl and PEFT have reported, each injected into a real run or its files.

Faults of resuming are in test_resume.py, and edits after publication in test_verification.py.
"""

import shutil

import pytest
import torch
import trl
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import DefaultFlowCallback, Gemma3Config, Gemma3ForConditionalGeneration, GenerationConfig

import tiny
from harness import GRPO, OPD, SFT, Project
from tuneproof.errors import InputError
from tuneproof.proof.evidence import RewardGroup, first_copies
from tuneproof.runtime.budgets import MOST_ROWS
from tuneproof.stages.scores import Scores
from tuneproof.workers.models import budget
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.reproduction import NotReproduced
from tuneproof.workers.rollouts import engine
from tuneproof.workers.sampling import samplers
from tuneproof.workers.token_tree import applicability
from tuneproof.workers.token_tree.tree import TokenTree
from tuneproof.workers.training import adapters, event_log, policy
from tuneproof.workers.trl import grpo, sft, training
from tuneproof.workers.trl.rows import IGNORED

COLD = {key: value for key, value in GRPO.items() if key != "start_from"}
WEIGHTS = "adapter_model.safetensors"


def after(monkeypatch, owner, name, change):
    """Make `owner.name` return `change(result, *args)`, or its own result if that gives None."""
    original = getattr(owner, name)

    def patched(*args, **kwargs):
        result = original(*args, **kwargs)
        changed = change(result, *args)
        return result if changed is None else changed

    monkeypatch.setattr(owner, name, patched)


def test_every_answer_wrong_from_the_base_model(project):
    project.runs["bad"] = COLD | {"reward": project.function("return completion == 'mauve'")}
    assert project.codes("bad") == {"no_reward_variance", "weights_unchanged"}
    reason = project.verdict("bad").reasons[0]
    assert "all 16 groups were all-wrong" in reason.message
    assert "start_from" in reason.remedy


def test_constant_reward_from_a_parent_leaves_the_parent(warm):
    warm.runs["bad"] = GRPO | {"reward": warm.function("return 1")}
    assert warm.codes("bad") == {"no_reward_variance", "weights_unchanged"}
    assert "all 16 groups were all-right" in warm.verdict("bad").reasons[0].message
    assert all(tensor.any() for tensor in warm.adapter("bad").values()), "LoRA-B is nonzero, and that proves nothing"


def test_weight_decay_is_not_learning(warm):
    warm.runs["bad"] = GRPO | {"reward": warm.function("return 1"), "weight_decay": 0.1}
    assert warm.codes("bad") == {"no_reward_variance", "weights_unchanged"}
    assert all(change.b > 0 for change in warm.evidence("bad").weights.modules.values())
    assert "only by weight decay" in warm.verdict("bad").reasons[1].message


def test_a_gradient_from_the_kl_term_is_not_signal(warm):
    warm.runs["bad"] = GRPO | {"reward": warm.function("return 1"), "weight_decay": 0.1, "kl_coef": 0.04}
    assert warm.codes("bad") == {"no_reward_variance"}
    assert warm.steps("bad")[-1].grad_norm > 0


@pytest.mark.parametrize("fast_path", [True, False])
def test_rounding_gives_a_flat_group_no_advantage(warm, fast_path):
    warm.runs["bad"] = GRPO | {"reward": warm.function("return 0.1"), "loss": "grpo", "fast_path": fast_path}
    assert warm.codes("bad") == {"no_reward_variance", "weights_unchanged"}


def test_a_step_made_of_rounding_is_rejected_all_the_same(warm, monkeypatch):
    monkeypatch.setattr(grpo.TreeGRPOTrainer, "advantages", lambda _, rewards, usual: usual)
    warm.runs["bad"] = GRPO | {"reward": warm.function("return 0.1"), "loss": "grpo"}
    assert warm.codes("bad") == {"no_reward_variance"}
    assert warm.verdict("bad").claims[2].status == "holds", "Adam moved the weights"


@pytest.mark.parametrize("is_zeroed", [True, False])
def test_a_noisy_reward_on_identical_samples(project, monkeypatch, is_zeroed):
    if not is_zeroed:  # As in a user's own script, where trl's advantages are left alone.
        monkeypatch.setattr(grpo.TreeGRPOTrainer, "advantages", lambda _, rewards, usual: usual)
    settings = {"temperature": 0.001, "batch_size": 2, "steps": 2, "loss": "grpo", "mask_truncated": False}
    project.runs["bad"] = (
        COLD | settings | {"fast_path": False} | {"reward": project.function("return random.random()")}
    )
    assert "no_reward_variance" in project.codes("bad")
    assert "varied in 4 groups, but only among identical samples" in project.verdict("bad").reasons[0].message
    assert ("weights_unchanged" in project.codes("bad")) == is_zeroed


@pytest.mark.parametrize(
    ("samples", "rewards", "is_informative"),
    [("aabb", [0, 1, 1, 0], False), ("aabb", [0, 1, 1, 1], True), ("aab", [0, 1, 0.5], False), ("ab", [0, 1], True)],
)
def test_only_rewards_that_tell_different_samples_apart_are_signal(samples, rewards, is_informative):
    copies = first_copies([[ord(letter)] for letter in samples])
    group = RewardGroup(prompts=1, rewards=rewards, tokens=[1] * len(rewards), truncated=0, copies=copies)
    assert group.is_informative() == is_informative


def test_rewards_that_differ_only_between_prompts(warm):
    warm.runs["bad"] = GRPO | {"reward": warm.function("return len(prompt) / 7")}
    assert warm.codes("bad") == {"no_reward_variance", "weights_unchanged"}
    assert len({reward for step in warm.steps("bad") for reward in step.rewards}) > 1


def test_groups_that_mix_prompts(warm, monkeypatch):
    after(monkeypatch, trl.GRPOTrainer, "_get_train_sampler", lambda order, *_: [*list(order)[1:], 0])
    warm.runs["bad"] = GRPO | {"steps": 3}
    assert warm.codes("bad") == {"group_incomplete", "wrong_examples"}


def test_a_short_group(warm, monkeypatch):
    after(monkeypatch, grpo.TreeGRPOTrainer, "__init__", lambda _, trainer, __: setattr(trainer, "num_generations", 4))
    warm.runs["bad"] = GRPO | {"steps": 3}
    assert "group_incomplete" in warm.codes("bad")


def test_every_completion_truncated_and_masked(warm):
    warm.task["max_new_tokens"] = 1
    warm.runs["bad"] = GRPO | {"temperature": 0.05, "reward": warm.function("return random.random()")}
    assert warm.codes("bad") == {"signal_masked", "weights_unchanged"}


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_second_stop_token_ends_a_completion(tmp_path, fast_path):
    folder = tiny.make_model(tmp_path / "model")
    second = [tiny.WORDS.index(word) for word in tiny.NOUNS]
    GenerationConfig(eos_token_id=[2, *second], top_k=1, do_sample=True).save_pretrained(folder)
    project = Project(tmp_path / "demo", folder)
    project.runs["run"] = COLD | {"reward": project.function("return random.random()"), "fast_path": fast_path}
    assert project.codes("run") == set()
    samples = [sample.completion.split() for step in project.steps("run") for sample in step.samples]
    assert not any(word in tiny.NOUNS for words in samples for word in words[:-1])
    assert len(set(map(tuple, samples))) > 2, "the model's own top_k must not apply"
    group = next(group for group in project.steps("run")[0].groups if group.is_informative())
    stopped = [words[-1] in [*tiny.NOUNS, "<end>"] for words in samples[:8]]
    assert any(words[-1] in tiny.NOUNS for words in samples[:8])
    assert [tokens > 0 for tokens in group.tokens] == stopped


def test_sft_rows_are_left_out_and_counted_but_never_truncated(project):
    with (project.folder / "train.csv").open("a") as file:
        file.write(f"{'a ' * 200}red cat,red\n")
    project.runs["run"] = SFT | {"steps": 10}
    assert project.codes("run") == set()
    assert project.evidence("run").notes["rows_too_long"] == "1"
    assert all(step.tokens == 16 for step in project.steps("run"))


def test_no_sft_row_fits(project):
    (project.folder / "train.csv").write_text(f"text,category\n{'a ' * 200}red cat,red\n")
    project.runs["bad"] = SFT
    with pytest.raises(InputError, match="no training example fits the model's 128 tokens"):
        project.run()


def masking(monkeypatch, mask):
    def change(batch, *_):
        batch["labels"][mask(batch["labels"])] = IGNORED

    after(monkeypatch, trl.trainer.sft_trainer.DataCollatorForLanguageModeling, "torch_call", change)


def test_every_sft_label_removed(project, monkeypatch):
    masking(monkeypatch, lambda labels: labels >= 0)
    project.runs["bad"] = SFT
    assert {"no_supervised_tokens", "weights_unchanged"} <= project.codes("bad")


def test_the_stop_token_masked_as_padding(project, monkeypatch):
    masking(monkeypatch, lambda labels: labels == 2)
    project.runs["bad"] = SFT
    assert project.codes("bad") == {"stop_token_masked"}


def test_a_warm_start_loaded_frozen(warm, monkeypatch):
    monkeypatch.setattr(
        adapters, "load_adapter", lambda base, folder, trainable: PeftModel.from_pretrained(base, folder)
    )
    warm.runs["bad"] = GRPO | {"steps": 3}
    assert warm.codes("bad") == {"adapter_frozen"}


def test_only_some_modules_get_gradients(project, monkeypatch):
    def freeze_first_layer(_, trainer, __):
        trainer.model.get_base_model().model.layers[0].requires_grad_(False)

    after(monkeypatch, sft.TreeSFTTrainer, "__init__", freeze_first_layer)
    project.runs["bad"] = SFT
    assert project.codes("bad") == {"modules_unmoved"}
    assert "7 of 14 modules never moved: model.layers.0.mlp.down_proj" in project.verdict("bad").reasons[0].message


def test_a_nan_loss_with_its_update_skipped(project, monkeypatch):
    after(
        monkeypatch,
        sft.TreeSFTTrainer,
        "loss_of",
        lambda loss, self, *_: loss * torch.nan if self.state.global_step == 2 else None,
    )

    def skip_nan(optimizer):
        if all(parameter.grad.isfinite().all() for parameter in optimizer.param_groups[0]["params"]):
            optimizer.step()

    monkeypatch.setattr("accelerate.optimizer.AcceleratedOptimizer.step", lambda self: skip_nan(self.optimizer))
    project.runs["bad"] = SFT
    assert project.codes("bad") == {"loss_not_finite", "update_skipped"}
    assert len(project.steps("bad")) == 3


def test_an_update_that_is_skipped_in_silence(project, monkeypatch):
    calls = iter(range(100))
    monkeypatch.setattr(
        "accelerate.optimizer.AcceleratedOptimizer.step", lambda self: next(calls) == 4 or self.optimizer.step()
    )
    project.runs["bad"] = SFT
    assert project.codes("bad") == {"update_skipped"}
    assert "first at step 5" in project.verdict("bad").reasons[0].message


def test_a_run_that_diverges(project):
    project.runs["bad"] = SFT | {"learning_rate": 1e30}
    assert {"loss_not_finite", "weights_not_finite"} <= project.codes("bad")


def test_a_loss_that_does_not_reach_the_adapter(project, monkeypatch):
    after(monkeypatch, sft.TreeSFTTrainer, "loss_of", lambda loss, *_: loss.detach() + 0 * loss)
    project.runs["bad"] = SFT
    assert project.codes("bad") == {"no_gradient", "weights_unchanged"}


def test_a_learning_rate_of_zero_is_refused(project):
    project.runs["bad"] = SFT | {"learning_rate": 0}
    with pytest.raises(InputError, match=r"runs\.bad\.learning_rate: got 0\. Input should be greater than 0"):
        project.plan()


def test_a_learning_rate_too_small_to_matter(project):
    project.runs["bad"] = SFT | {"learning_rate": 1e-12}
    assert project.codes("bad") == {"no_effect"}


def test_half_precision_rounds_the_update_away(warm, monkeypatch):
    after(monkeypatch, adapters, "load_adapter", lambda model, *_: model.to(torch.bfloat16))
    warm.runs["bad"] = SFT | {"start_from": "sft", "learning_rate": 1e-9}
    assert warm.codes("bad") == {"weights_unchanged"}


def test_the_base_weights_change(project, monkeypatch):
    def unfreeze_norm(_, trainer, __):
        trainer.model.get_base_model().model.norm.requires_grad_()

    after(monkeypatch, sft.TreeSFTTrainer, "__init__", unfreeze_norm)
    project.runs["bad"] = SFT
    assert project.codes("bad") == {"base_changed"}


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("method", ["grpo", "opd"])
def test_a_sampler_that_keeps_serving_the_base_weights(warm, monkeypatch, method, fast_path):
    def stale(sample):
        def without_adapter(model, *args, **kwargs):
            with model.disable_adapter():
                return list(sample(model, *args, **kwargs))

        return without_adapter

    for name in ("decode_on_tree", "decode_plainly"):
        monkeypatch.setattr(training, name, stale(getattr(training, name)))
    noisy = COLD | {"reward": warm.function("return random.random()"), "mask_truncated": False}
    warm.runs["bad"] = (noisy if method == "grpo" else OPD) | {"fast_path": fast_path, "steps": 5}
    assert warm.codes("bad") == {"stale_sampler"}


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_kl_reference_after_a_warm_start(warm, monkeypatch, is_faulty):
    if is_faulty:
        monkeypatch.setattr("trl.trainer.grpo_trainer.use_adapter", lambda model, adapter_name: model.disable_adapter())
    warm.runs["run"] = GRPO | {"kl_coef": 0.04}
    assert warm.codes("run") == ({"wrong_kl_reference"} if is_faulty else set())
    assert warm.steps("run")[-1].kl > 1e-4


@pytest.mark.parametrize("value", ["None", "float('nan')", "float('inf')", "'1.0'"])
def test_a_reward_that_is_no_number(warm, value):
    warm.runs["bad"] = GRPO | {"reward": warm.function(f"return {value} if len(completion) % 2 else 0")}
    assert "reward_not_finite" in warm.codes("bad")
    assert len(warm.steps("bad")) == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", r"reward\.py:score failed on the example at line \d+: ZeroDivisionError.*\(line 4\)"),
        ("while True: pass", r"reward\.py:score gave no result within 0\.5 s"),
        ("os._exit(0)", "ended its process"),
    ],
)
def test_a_reward_that_raises_or_hangs_stops_the_run_and_scores_nothing(warm, body, message):
    warm.task["time_limit"] = 0.5
    warm.runs["bad"] = GRPO | {"reward": warm.function(body)}
    with pytest.raises(InputError, match=message):
        warm.run()
    assert warm.todo() == {"train bad", "prove bad", "eval bad"}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return completion in answer", "gives an empty answer full marks"),
        ("return completion == answer.upper()", "scores no gold answer above an empty one"),
        ("return 100 * (completion == answer)", "from 0 to 1, but it gave 100"),
    ],
)
def test_a_grader_that_cannot_tell_gold_from_nothing_is_refused(project, body, message):
    project.task["grader"] = project.function(body, "grader")
    with pytest.raises(InputError, match=message):
        project.plan()


def test_a_gold_that_the_grader_cannot_read_is_refused(project):
    project.task["grader"] = "number"
    with pytest.raises(InputError, match=r"test\.csv, line 2: the 'number' grader cannot read the answer 'red'"):
        project.plan()


def test_a_double_bos_in_evaluation(project, monkeypatch):
    project.runs["bad"] = SFT
    project.run(kinds=["data", "train"])
    after(monkeypatch, Renderer, "prompt", lambda ids, *_: [1, *ids])
    assert project.codes("bad") == {"prompt_mismatch"}


def test_a_trainer_that_stops_before_the_last_step(project, monkeypatch):
    def stop(control, _, args, state, *__):
        control.should_training_stop |= state.global_step == 7

    after(monkeypatch, DefaultFlowCallback, "on_step_end", stop)
    project.runs["bad"] = SFT
    assert project.codes("bad") == {"steps_missing"}


def test_a_loss_curve_that_is_one_short(project, monkeypatch):
    add = event_log.EventLog.add
    monkeypatch.setattr(event_log.EventLog, "add", lambda self, step: step.step == 8 or add(self, step))
    project.runs["bad"] = SFT
    assert project.codes("bad") == {"steps_missing"}


@pytest.mark.parametrize("damage", ["empty", "cut short", "swapped"])
@pytest.mark.parametrize("when", ["as it is saved", "afterwards"])
def test_a_damaged_adapter(trained, monkeypatch, damage, when):
    other = trained.stage("train", "opd").folder / "adapter" / WEIGHTS

    def spoil(folder):
        if damage == "empty":
            save_file({}, folder / WEIGHTS)
        elif damage == "cut short":
            (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-100])
        else:
            shutil.copy(other, folder / WEIGHTS)

    trained.runs["bad"] = SFT | {"steps": 5}
    if when == "afterwards":
        trained.run(kinds=["train"])
        spoil(trained.stage("train", "bad").folder / "adapter")
        assert trained.codes("bad") == {"files_altered"}
    else:
        after(
            monkeypatch,
            policy,
            "save_adapter",
            lambda _, model, folder: spoil(folder) if folder.name == "adapter" else None,
        )
        assert trained.codes("bad") == {"probe_mismatch" if damage == "swapped" else "adapter_unreadable"}


def test_adapter_keys_that_match_nothing(project, monkeypatch):
    def rename(_, model, folder):
        save_file(
            {key.replace("layers", "blocks"): t for key, t in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS
        )

    after(monkeypatch, policy, "save_adapter", rename)
    project.runs["bad"] = SFT
    assert project.codes("bad") == {"adapter_unreadable"}


def test_an_evaluator_that_forgets_the_adapter(project, monkeypatch):
    monkeypatch.setattr("peft.LoraModel.merge_and_unload", lambda self: self.unload())
    project.runs["bad"] = SFT
    assert project.codes("bad") == {"probe_mismatch"}


def test_a_teacher_with_as_many_tokens_but_other_ones_is_never_compared_by_id(project, tmp_path):
    teacher = tiny.make_model(tmp_path / "teacher", words=[*tiny.WORDS[:7], *reversed(tiny.WORDS[7:])])
    project.runs["bad"] = OPD | {"teacher": str(teacher), "estimator": "full"}
    with pytest.raises(InputError, match=r"runs\.bad\.estimator: the teacher's tokenizer or vocabulary size differs"):
        project.plan()


def test_a_teacher_of_its_own_with_the_same_tokens_teaches(project, tmp_path):
    project.runs["run"] = OPD | {"teacher": str(tiny.make_model(tmp_path / "teacher", seed=1, num_hidden_layers=3))}
    assert project.codes("run") == set()


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("estimator", ["full", "sampled"])
def test_a_model_that_teaches_itself_shows_no_gap(warm, estimator, fast_path):
    """A teacher whose log-probs were shifted by one would show a large gap here."""
    warm.runs["bad"] = OPD | {"start_from": "sft", "estimator": estimator, "fast_path": fast_path}
    assert "no_teacher_gap" in warm.codes("bad")
    assert [abs(step.teacher_gap) < 1e-7 for step in warm.steps("bad")] == [True]


def test_a_shifted_teacher_misses_its_probe_and_would_show_a_gap(warm, monkeypatch):
    def shift(hidden, tree, model, *_):
        is_teacher = isinstance(model, PeftModel) and not any(weight.requires_grad for weight in model.parameters())
        return hidden.roll(1, 0) if is_teacher else None

    after(monkeypatch, TokenTree, "forward", shift)
    warm.runs["run"] = OPD | {"start_from": "sft", "steps": 1}
    with pytest.raises(NotReproduced):
        warm.run(kinds=["train"])
    monkeypatch.setattr(training.TrlTraining, "check_loaded", lambda *_: None)  # As for a teacher that is no run.
    warm.run(kinds=["train"])
    assert warm.steps("run")[0].teacher_gap > 0.1


def test_test_items_are_taken_out_of_the_training_data(project):
    test_rows = (project.folder / "test.csv").read_text().splitlines()[1:]
    with (project.folder / "train.csv").open("a") as file:
        file.write(f"{test_rows[0]}\n{test_rows[1].upper().replace(' ', '  ')}\n")
    project.run(kinds=["data"])
    assert "72 examples; 2 more belong to the test split" in project.heard.lines


@pytest.mark.parametrize("batching", ["small trees", "generate", "generate one by one"])
def test_the_score_does_not_depend_on_batching(trained, monkeypatch, batching):
    def outcome():
        folder = trained.stage("eval", "sft").folder
        return Scores.read(folder / "scores.json").items, (folder / "completions.jsonl").read_text()

    before = outcome()
    shutil.rmtree(trained.stage("eval", "sft").folder)
    engine.close_engine()
    monkeypatch.setitem(budget.TOKEN_BUDGET, "cpu", 32 if batching == "generate" else 8)
    monkeypatch.setattr(samplers, "MAX_ROWS", rows := 1 if "one by one" in batching else 16)
    monkeypatch.setitem(MOST_ROWS, "cpu", rows)
    if "generate" in batching:
        monkeypatch.setattr(applicability, "tree_obstacle", lambda *_: "asked for")
    trained.run()
    assert outcome() == before
    assert 0 < sum(before[0].values()) < len(before[0])


def test_a_run_without_signal_stops_early(warm):
    warm.runs["bad"] = GRPO | {"reward": warm.function("return 0"), "steps": 500, "patience": 5}
    assert warm.codes("bad") == {"no_reward_variance", "weights_unchanged"}
    assert len(warm.steps("bad")) == 5
    assert "stopped after step 5 of 500" in warm.heard.lines


def test_signal_that_dries_up_is_no_reason_to_stop(warm):
    body = "score.calls = getattr(score, 'calls', 0) + 1\nreturn random.random() if score.calls <= 32 else 1"
    warm.runs["run"] = GRPO | {"reward": warm.function(body), "steps": 6, "patience": 2}
    assert warm.codes("run") == set()
    assert [step.grad_norm > 0 for step in warm.steps("run")] == [True] + [False] * 5


def test_a_rejected_run_keeps_its_diagnostics_and_blocks_its_descendants(warm):
    warm.runs["bad"] = GRPO | {"reward": warm.function("return 0.5")}
    warm.runs["child"] = SFT | {"start_from": "bad"}
    warm.runs["pupil"] = OPD | {"teacher": "child"}
    board = warm.run()
    assert [row.run for row in board.rows] == ["sft", "base"]
    assert [run.run for run in board.blocked] == ["child", "pupil"]
    states = {(stage.recipe.kind, stage.label.run): state for stage, state in warm.plan().states()}
    assert [states[kind, "bad"] for kind in ("train", "prove", "eval")] == ["rejected", "rejected", "blocked"]
    assert {state for (_, run), state in states.items() if run in ("child", "pupil")} == {"blocked"}
    assert "reward 0.5: " in (warm.stage("train", "bad").folder / "rollouts.txt").read_text()
    assert not warm.stage("train", "child").folder.exists()


@pytest.mark.parametrize("modules", [None, ["q_proj"]])
def test_a_vision_tower_gets_no_lora_on_a_text_task(tmp_path, modules):
    folder = tiny.make_model(tmp_path / "model")
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    text = tiny.SIZES | {"vocab_size": len(tiny.WORDS), "initializer_range": 0.15}
    Gemma3ForConditionalGeneration(
        Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    ).save_pretrained(folder)
    project = Project(tmp_path / "demo", folder)
    project.runs["run"] = SFT | ({"lora_modules": modules} if modules else {})
    assert project.codes("run") == set()
    assert len(project.evidence("run").weights.modules) == (2 if modules else 14)


def test_a_layer_that_cannot_take_lora_is_bad_input(project):
    project.runs["bad"] = SFT | {"lora_modules": ["lm_head"]}
    with pytest.raises(InputError, match=r"no linear layer 'lm_head'\. Choose from: down_proj"):
        project.run()
