"""In bf16, rounding is as large as many faults, so the proof compares where in fp32 it sets a limit."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from harness import GRPO, OPD, SFT, Project, verify
from tuneproof.proof import claims
from tuneproof.proof.evidence import Reload
from tuneproof.proof.nearness import DECISIVE, lead_over_rival
from tuneproof.proof.thresholds import Thresholds
from tuneproof.workers.models.rows import TokenRow, without_repeats
from tuneproof.workers.rollouts import engine
from tuneproof.workers.training.event_log import EventLog
from tuneproof.workers.trl import opd
from tuneproof.workers.trl.training import TrlTraining
from tuneproof.workers.trl.tree_trainer import TreeTrainer

SLIGHT = {"learning_rate": 3e-4, "steps": 3}
"""This moves the tiny model so little that every fault below stays within the fixed limits."""
log_probs = st.lists(st.tuples(*[st.floats(-30, 0)] * 3), min_size=1, max_size=50).map(np.transpose)


@given(log_probs)
def test_a_lead_is_the_rivals_loss(values):
    observed, expected, rival = values
    assert lead_over_rival(observed, expected, rival) == pytest.approx(-lead_over_rival(observed, rival, expected))
    assert lead_over_rival(observed, observed, rival) >= 0 == lead_over_rival(observed, rival, rival)


@pytest.mark.parametrize("tokens", [8, 500])
def test_rounding_alone_is_almost_never_decisive_and_a_real_change_almost_always(tokens):
    draw = np.random.default_rng(0)

    def lead(change):
        rounding = 10 ** draw.uniform(-3, -1, tokens)  # Tokens of which the model is sure are rounded less.
        observed, expected, rival = rounding * draw.normal(size=(3, tokens))
        return lead_over_rival(observed, expected, rival + change * rounding * draw.normal(size=tokens))

    assert np.mean([abs(lead(0)) >= DECISIVE for _ in range(1000)]) < 0.01
    assert np.mean([lead(400 / tokens + 2) >= DECISIVE for _ in range(200)]) > 0.97


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=5), max_size=8))
def test_each_token_after_a_prefix_is_counted_once(sequences):
    rows = without_repeats([TokenRow.ending(ids, len(ids) - 1) for ids in sequences], limit=8)
    prefixes = [tuple(row.ids[: position + 1]) for row in rows for position in row.scored]
    assert sorted(prefixes) == sorted({tuple(ids[:end]) for ids in sequences for end in range(2, len(ids) + 1)})


@pytest.fixture(scope="module")
def _warm(tmp_path_factory, model):
    project = Project(tmp_path_factory.mktemp("half") / "demo", model)
    project.config["precision"] = "bf16"
    project.task["reward"] = project.function("return random.random()")
    project.runs["sft"] = SFT | SLIGHT
    assert project.codes("sft") == set()
    return project


@pytest.fixture
def warm(_warm, tmp_path):
    project = _warm.copy(tmp_path / "demo")
    project.runs["run"] = GRPO | SLIGHT | {"kl_coef": 0.04, "mask_truncated": False}
    return project


def claim(project, name):
    return next(claim for claim in project.verdict("run").claims if claim.name == name)


def let_the_sampler_serve(monkeypatch, version):
    sample = TreeTrainer.sample_rollouts

    def stale(trainer, *arguments):
        def by_version(training, *arguments):
            with trainer.recorder.event_log.policy.as_version(version):
                return collect(training, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(TrlTraining, "collect_rollouts", by_version)
            sample(trainer, *arguments)

    collect = TrlTraining.collect_rollouts
    monkeypatch.setattr(TreeTrainer, "sample_rollouts", stale)


@pytest.mark.parametrize("run", [{}, {"fast_path": False}], ids=str)
def test_a_healthy_run_is_proved_and_the_comparisons_leave_its_training_alone(warm, monkeypatch, tmp_path, run):
    warm.runs["run"] |= run
    unchecked = warm.copy(tmp_path / "unchecked")
    assert warm.codes("run") == set()
    assert all(claim(warm, name).values["lead"] > DECISIVE for name in ("plan", "rollouts", "scored_model"))
    # Evidence without the comparisons, such as the first release's, does not settle the sampler.
    monkeypatch.setattr(EventLog, "leads_of", lambda *_: None)
    assert unchecked.codes("run") == {"evidence_missing"}
    assert all((tensor == warm.adapter("run")[name]).all() for name, tensor in unchecked.adapter("run").items())


@pytest.mark.parametrize(("method", "version"), [("grpo", "start"), ("grpo", "base"), ("opd", "start")])
def test_a_sampler_that_keeps_the_old_adapter_or_drops_it(warm, monkeypatch, method, version):
    if method == "opd":
        warm.runs["run"] = OPD | SLIGHT
    let_the_sampler_serve(monkeypatch, version)
    assert warm.codes("run") == {"stale_sampler"}
    assert warm.steps("run")[-1].sampler_gap < claims.MAX_SAMPLER_GAP["bf16"]


@pytest.mark.parametrize("method", ["grpo", "dpo"])
def test_the_base_model_as_the_reference_of_a_warm_start(warm, monkeypatch, method):
    for module in ("trl.trainer.grpo_trainer", "tuneproof.workers.trl.dpo"):
        monkeypatch.setattr(f"{module}.use_adapter", lambda model, adapter_name: model.disable_adapter())
    if method == "dpo":
        warm.runs["run"] = SLIGHT | {"method": "dpo", "start_from": "sft", "pairs": "rollouts"}
    assert warm.codes("run") == {"wrong_kl_reference"}
    assert warm.steps("run")[0].kl < claims.MAX_FIRST_KL["bf16"]


@pytest.mark.parametrize("estimator", ["full", "sampled"])
def test_a_local_teacher_that_is_the_student_but_rounds_otherwise(warm, monkeypatch, estimator):
    monkeypatch.setattr(opd, "bare_twin", lambda model: AutoModelForCausalLM.from_pretrained(warm.config["model"]))
    warm.runs["run"] = OPD | {"start_from": "sft", "estimator": estimator}
    assert "no_teacher_gap" in warm.codes("run")
    assert warm.steps("run")[0].teacher_gap > Thresholds().min_teacher_gap


def test_an_evaluator_that_keeps_the_starting_adapter(warm, monkeypatch):
    load = engine.load_adapter
    monkeypatch.setattr(engine, "load_adapter", lambda base, folder: load(base, folder.with_name("start")))
    assert warm.codes("run") == {"probe_mismatch"}


def test_a_run_that_moved_less_than_its_sampler_rounds_is_left_open(warm, monkeypatch):
    leads_of, draw = EventLog.leads_of, np.random.default_rng(0)

    def by_a_noisier_engine(log, samples, temperature):
        if log.steps:
            samples = [(row, values + draw.normal(0, 1, len(values))) for row, values in samples]
        return leads_of(log, samples, temperature)

    monkeypatch.setattr(EventLog, "leads_of", by_a_noisier_engine)
    assert warm.codes("run") == {"inconclusive"}
    assert (claim(warm, "rollouts").status, claim(warm, "plan").status) == ("cannot tell", "holds")
    assert "Raise `learning_rate`" in claim(warm, "rollouts").measured
    assert "cannot tell" in json.dumps(verify(warm.stage("train", "run").folder)[1])


@pytest.mark.parametrize(
    ("change", "reproduced", "status"),
    [(0.3, 1, "holds"), (0.3, 0, "fails"), (0.3, -1, "fails"), (0.003, 1, "cannot tell"), (3, 0.5, "fails")],
)
def test_the_probe_between_two_engines_that_round_differently(_warm, change, reproduced, status):
    """A few tokens are off by much more than training moved them, which must not hide what the others show."""
    draw, evidence = np.random.default_rng(0), _warm.evidence("sft")
    start, moved = -draw.exponential(3, 200), draw.normal(0, change, 200)
    trainer_start, trainer_end, own_start, own_end = 0.03 * draw.standard_t(2, (4, 200))
    probe = {"start": list(start + trainer_start), "trained": list(start + moved + trainer_end)}
    reload = Reload(
        adapter=evidence.adapter,
        prompt_ids=evidence.probe.prompt_ids,
        start=list(start + own_start),
        trained=list(start + reproduced * moved + own_end),
    )
    evidence = evidence.model_copy(update={"probe": evidence.probe.model_copy(update=probe)})
    assert claims.scored_model_is_the_trained_one(evidence, reload, Thresholds()).status == status
