"""On verl too, a run that did not train is rejected and a killed one resumes. Each start takes minutes."""

import sys

import pytest

import tiny
from harness import GRPO, LOOPBACK_ONLY, OPD, ROOT, SFT, verify
from parity import SHOWS_ITS_GRADIENT, each_step, relative_gap
from tuneproof.runtime import locks

pytestmark = [pytest.mark.verl, pytest.mark.slow]

VERL = {"backend": "verl"}
EARLY_STOP = """
common = _common_settings
_common_settings = lambda *arguments: common(*arguments) | {"trainer.total_training_steps": 3}
"""
STALE_SAMPLER = "set_peft_model_state_dict = lambda *arguments: None"
BARE_BASE = """
save = save_file
def save_file(tensors, *rest):
    save({name: tensor * 0 if "lora_B" in name else tensor for name, tensor in tensors.items()}, *rest)
"""


@pytest.fixture(scope="module", autouse=True)
def environment():
    locks.create("verl", print)


def test_a_constant_reward(warm):
    warm.runs["bad"] = GRPO | VERL | {"reward": warm.function("return 0.35"), "steps": 9, "patience": 2}
    assert warm.command(prefix=LOOPBACK_ONLY).returncode == 3
    assert warm.codes("bad") == {"no_reward_variance", "weights_unchanged"}
    assert each_step(warm, "bad", "grad_norm") == [0, 0]


def test_a_noisy_reward_on_identical_samples(warm):
    noisy = {"reward": warm.function("return random.random()"), "temperature": 0.001, "mask_truncated": False}
    warm.runs["bad"] = GRPO | VERL | noisy | {"steps": 2}
    assert warm.command(prefix=LOOPBACK_ONLY).returncode == 3
    assert warm.codes("bad") == {"no_reward_variance", "weights_unchanged"}


def test_a_teacher_whose_adapter_is_lost_in_the_merge(warm):
    warm.runs["bad"] = OPD | VERL | {"estimator": "sampled"}
    fault = "import peft; peft.LoraModel.merge_and_unload = peft.LoraModel.unload"
    result = warm.command(prefix=LOOPBACK_ONLY, inject={"in": "tuneproof.workers.verl.training", "run": fault})
    assert result.returncode == 1 and "does not reproduce its probe" in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("run", "module", "fault", "code"),
    [
        (SFT, "translation", EARLY_STOP, "steps_missing"),
        (GRPO, "cpu_sampler", STALE_SAMPLER, "stale_sampler"),
        (SFT, "training", BARE_BASE, "weights_unchanged"),
    ],
    ids=["early stop", "stale sampler", "bare base"],
)
def test_a_fault_inside_the_backend(warm, run, module, fault, code):
    warm.runs["bad"] = run | VERL
    result = warm.command(prefix=LOOPBACK_ONLY, inject={"in": f"tuneproof.workers.verl.{module}", "run": fault})
    assert result.returncode == 3, result.stderr
    assert code in warm.codes("bad")


@pytest.mark.parametrize("run", [SFT, GRPO | {"kl_coef": 0.5, "loss": "grpo"}], ids=["sft", "grpo"])
def test_a_killed_run_resumes_with_its_evidence_whole(warm, run):
    curve = {"schedule": "cosine", "warmup_steps": 1, "evaluate_every": 1, "keep": "best"}
    twin = run | SHOWS_ITS_GRADIENT | curve | {"steps": 6, "save_every": 2}
    warm.task["validation_size"] = 12
    warm.runs["twin"] = twin
    warm.run()
    warm.runs["run"] = twin | VERL | {"gpus": 1 + (run["method"] == "grpo")}
    killed = warm.command(prefix=LOOPBACK_ONLY, inject={"on": r"events\.jsonl$", "nth": 4, "do": "kill the worker"})
    assert (killed.returncode, len(warm.steps("run"))) == (1, 3), killed.stderr
    result = warm.command(prefix=LOOPBACK_ONLY)
    assert result.returncode == 0 and "resuming after step 2" in result.stderr, result.stderr
    assert verify(warm.results)[0] == 0
    for field in ("step", "prompts", "groups", "learning_rate"):
        assert each_step(warm, "run", field) == each_step(warm, "twin", field)
    assert relative_gap(warm, "run", "twin") < 1e-3
    evidence, expected = warm.evidence("run"), warm.evidence("twin")
    assert list(evidence.validation_scores) == list(range(7))
    assert (evidence.validation_scores, evidence.kept_step) == (expected.validation_scores, expected.kept_step)


def test_sequence_parallelism_changes_no_loss(warm):
    warm.runs["split"] = SFT | VERL | {"gpus": 2, "sequence_parallel": 2}
    result = warm.command(prefix=LOOPBACK_ONLY)
    assert result.returncode == 0, result.stderr
    assert each_step(warm, "split", "loss") == pytest.approx(each_step(warm, "sft", "loss"), abs=1e-4)


def test_several_turns_on_a_cluster_that_is_running(warm, monkeypatch):
    """The cluster is started with plain `ray start`, as a user would."""
    monkeypatch.setenv("RAY_AUTH_TOKEN", "of-the-users-own-cluster")
    (warm.folder / "game.py").write_text(
        "class Again:\n"
        "    def __init__(self, answer):\n        self.answer, self.replies = answer, []\n"
        "    def step(self, reply):\n        self.replies.append(reply.strip())\n"
        "        return None if self.answer in self.replies else 'find a ' + self.answer\n"
        "    def score(self):\n        return (self.answer in self.replies) / 2 ** len(self.replies)\n"
    )
    warm.task.update(environment="game.py:Again", grader="environment", max_turns=3)
    twin = GRPO | SHOWS_ITS_GRADIENT | {"loss": "dapo", "temperature": 1.3}
    warm.config["ray_address"] = "127.0.0.1:6390"
    warm.runs.update(twin=twin, run=twin | VERL)
    start = "--head --port 6390 --num-gpus 1 --num-cpus 16 --include-dashboard false --disable-usage-stats"
    shell_line = f'RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 "$0" start {start} && "$@"'
    result = warm.command(prefix=[*LOOPBACK_ONLY, "sh", "-c", shell_line, locks.python_of("verl").with_name("ray")])
    assert result.returncode == 0, result.stderr
    assert each_step(warm, "run", "groups") == each_step(warm, "twin", "groups")
    assert max(max(group.tokens) for step in warm.steps("run") for group in step.groups) > warm.task["max_new_tokens"]
    assert relative_gap(warm, "run", "twin") < 1e-3


def test_teachers_with_another_tokenizer_local_and_served(warm, tmp_path):
    other = tiny.make_byte_model(tmp_path / "other")
    served = {"url": "http://127.0.0.1:1/v1", "model": "tiny", "tokenizer": str(other), "api_key_env": "TEACHER_KEY"}
    served["id"] = "other"  # Its port is known only inside the namespace.
    twin = OPD | SHOWS_ITS_GRADIENT | {"teacher": str(other), "start_from": "sft", "score_teacher": False}
    warm.runs["twin"] = twin
    warm.run()
    warm.runs.update(local=twin | VERL, served=twin | VERL | {"teacher": served})
    result = warm.command(prefix=[*LOOPBACK_ONLY, sys.executable, ROOT / "tests" / "serving.py", other])
    assert result.returncode == 0, result.stderr
    del warm.runs["served"]["teacher"]["api_key_env"]
    for run in ("local", "served"):
        assert [step.groups for step in each_step(warm, run, "alignment")] == [
            step.groups for step in each_step(warm, "twin", "alignment")
        ]
        assert relative_gap(warm, run, "twin") < 1e-3


def test_ppo_with_a_constant_reward(warm, tmp_path):
    """On an architecture for which transformers has no token classifier."""
    warm.config.update(model=str(tiny.make_model(tmp_path / "granite", "granite")), runs={})
    warm.runs["bad"] = {"method": "ppo", "reward": warm.function("return 0.35"), "patience": 2}
    assert warm.command(prefix=LOOPBACK_ONLY).returncode == 3
    assert "no_reward_variance" in warm.codes("bad") and len(warm.steps("bad")) == 2


def test_ppo_with_a_reward_that_ignores_the_reply(warm):
    warm.runs["bad"] = {"method": "ppo", "reward": warm.function("return len(prompt) + random.random()"), "patience": 2}
    assert warm.command(prefix=LOOPBACK_ONLY).returncode == 3
    assert warm.codes("bad") == {"no_reward_variance"} and len(warm.steps("bad")) == 2


def test_a_served_teacher_that_is_the_student_in_bf16(project, model):
    served = {"url": "http://127.0.0.1:1/v1", "model": "tiny", "tokenizer": str(model), "api_key_env": "TEACHER_KEY"}
    project.config["precision"] = "bf16"
    project.runs["bad"] = OPD | VERL | {"teacher": served, "score_teacher": False}
    result = project.command(prefix=[*LOOPBACK_ONLY, sys.executable, ROOT / "tests" / "serving.py", model])
    assert result.returncode == 3 and "no_teacher_gap" in result.stderr, result.stderr


def test_ppo_against_a_target_resumes_with_its_critic(warm, model):
    scorer = warm.function("return 'cat' in completion")
    warm.task.update(max_turns=2, under_test={"model": str(model), "scorer": scorer, "max_new_tokens": 3})
    reward = {"success": 1, "naturalness": 0.05}
    warm.run()
    warm.runs["run"] = {"method": "ppo", "start_from": "sft", "reward": reward, "steps": 4, "save_every": 2}
    warm.runs["run"] |= {"learning_rate": 3e-3, "gpus": 2}
    killed = warm.command(prefix=LOOPBACK_ONLY, inject={"on": r"events\.jsonl$", "nth": 4, "do": "kill the worker"})
    assert killed.returncode == 1, killed.stderr
    before, result = warm.steps("run")[2], warm.command(prefix=LOOPBACK_ONLY)
    assert result.returncode == 0 and "resuming after step 2" in result.stderr, result.stderr
    assert warm.steps("run")[2].critic.plain() == pytest.approx(before.critic.plain(), rel=1e-4)
