"""Schedules, `work_seconds`, `evaluate_every` and `keep`, on trl. tests/end_to_end/test_verl.py has their twins."""

import math
import signal
from itertools import accumulate, product

import pytest

from harness import GRPO, OPD, SFT, Project, flip_a_byte, verify
from parity import each_step
from tiny import COLOURS, NOUNS, VERBS
from tuneproof.errors import InputError
from tuneproof.methods.grpo import SPEC
from tuneproof.proof.claims import signal_reached_the_adapter
from tuneproof.proof.thresholds import Thresholds
from tuneproof.records.files import RecordStore, read_record
from tuneproof.workers.rollouts import engine
from tuneproof.workers.training import event_log, validation
from tuneproof.workers.training.work_clock import WorkClock

BEST = {"evaluate_every": 2, "keep": "best", "save_every": 3}
STEADY = SFT | {"steps": 7, "schedule": "constant", "learning_rate": 1e-3}
"""At a constant rate, a shorter run is the beginning of a longer one."""


class Cut(BaseException):
    pass


def where_training_hurts(project):
    """The grader pays for length, and no validation answer is in reach. SFT teaches the model to say one word."""
    combinations = product(VERBS[:2], COLOURS, NOUNS[:2])
    rows = [f"{verb} {colour} {noun} {noun},no {verb} {colour} {noun}\n" for verb, colour, noun in combinations]
    (project.folder / "validation.csv").write_text("".join(["text,category\n", *rows]))
    grader = project.function("return max(completion == answer, min(len(completion.split()), 3) / 4)", name="grader")
    project.task.update(validation="validation.csv", grader=grader)
    return project


@pytest.fixture(scope="module")
def _validated(tmp_path_factory, model):
    project = where_training_hurts(Project(tmp_path_factory.mktemp("curves") / "demo", model))
    project.runs.update(plain=dict(STEADY), best=STEADY | BEST)
    assert project.run().rejected == []
    return project


@pytest.fixture
def validated(_validated, tmp_path):
    return _validated.copy(tmp_path / "demo")


def training_of(project, run):
    records = map(read_record, RecordStore(project.published).paths)
    fingerprint = project.stage("train", run).recipe.fingerprint
    return next(record.training for record in records if record.fingerprint("train") == fingerprint)


def timeless(project, run):
    return [step.model_copy(update={"seconds": 0, "work_seconds": 0}) for step in project.steps(run)]


@pytest.mark.parametrize(
    ("schedule", "after_warm_up"),
    [
        ("constant", [1, 1, 1]),
        ("linear", [1, 2 / 3, 1 / 3]),
        ("cosine", [(1 + math.cos(math.pi * done / 3)) / 2 for done in range(3)]),
    ],
)
def test_the_rate_rises_from_zero_and_then_follows_the_schedule(project, schedule, after_warm_up):
    project.runs["run"] = SFT | {"steps": 5, "warmup_steps": 2, "schedule": schedule}
    assert project.codes("run") == set()
    rates = [SFT["learning_rate"] * share for share in (0, 0.5, *after_warm_up)]
    assert each_step(project, "run", "learning_rate") == pytest.approx(rates)


def test_a_warm_up_that_never_ends_is_refused(project):
    project.runs["run"] = SFT | {"warmup_steps": SFT["steps"]}
    with pytest.raises(InputError, match=r"warmup_steps: 8 leaves none"):
        project.plan()


def test_the_work_clock_leaves_out_pauses_and_counts_each_card(monkeypatch):
    now = 0.0
    monkeypatch.setattr("time.monotonic", lambda: now)
    on_cores, on_cards = WorkClock(0, lambda: now / 2), WorkClock(3)
    now += 2
    with on_cores.paused(), on_cards.paused():
        now += 10
        with on_cores.paused():
            now += 100
    now += 4
    assert (on_cores.lap(), on_cards.lap()) == (3, 18)
    assert (on_cores.lap(), on_cards.lap()) == (0, 0)


def test_waiting_is_no_work(warm):
    warm.runs["run"] = GRPO | {"steps": 1, "batch_size": 2, "reward": warm.function("time.sleep(0.05)\nreturn 1")}
    warm.run(kinds=["train"])
    (step,) = warm.steps("run")
    assert 0 < step.work_seconds < step.seconds - 0.7  # It has 16 samples.


def test_validation_changes_nothing_in_the_training(_validated):
    assert timeless(_validated, "best") == timeless(_validated, "plain")


@pytest.mark.extended
def test_the_best_adapter_is_the_one_that_is_proved_and_scored_and_built_on(validated):
    evidence = validated.evidence("best")
    scores, kept = evidence.validation_scores, evidence.kept_step
    assert list(scores) == [0, 2, 4, 6, 7]
    assert scores[kept] == max(scores[step] for step in (2, 4, 6, 7)) > scores[7]
    assert f"up to step {kept} of 7, whose adapter was kept" in validated.verdict("best").claims[0].measured
    validated.runs.update(short=STEADY | {"steps": kept}, child=SFT | {"start_from": "best", "steps": 1})
    validated.config["evaluate_on"] = "validation"
    rows = {row.run: row.score for row in validated.run().rows}
    assert evidence.adapter == validated.evidence("short").adapter
    assert [rows["base"], rows["best"], rows["plain"]] == pytest.approx([scores[0], scores[kept], scores[7]], abs=1e-4)
    starts = [validated.stage("train", run).folder / name for run, name in (("child", "start"), ("best", "adapter"))]
    assert len({(folder / "adapter_model.safetensors").read_bytes() for folder in starts}) == 1
    assert verify(validated.results)[0] == 0


def test_the_record_has_the_curve_against_work(_validated):
    training, evidence = training_of(_validated, "best"), _validated.evidence("best")
    work = [0, *accumulate(each_step(_validated, "best", "work_seconds"))]
    assert {point.step: point.score for point in training.curve} == evidence.validation_scores
    assert [point.work_seconds for point in training.curve] == pytest.approx([work[step] for step in (0, 2, 4, 6, 7)])
    assert (training.work_seconds, training.kept_step) == (pytest.approx(work[7]), evidence.kept_step)
    plain = training_of(_validated, "plain")
    assert (plain.curve, plain.kept_step) == ([], None) and plain.work_seconds > 0


@pytest.mark.extended
def test_by_default_the_last_adapter_is_kept(validated):
    validated.runs["last"] = STEADY | {"evaluate_every": 4}
    validated.run()
    evidence = validated.evidence("last")
    assert evidence.validation_scores.items() < validated.evidence("best").validation_scores.items()
    assert evidence.model_copy(update={"validation_scores": {}}) == validated.evidence("plain")


@pytest.mark.extended
def test_an_adapter_that_has_not_moved_is_scored_but_not_kept(validated):
    validated.runs["run"] = STEADY | BEST | {"steps": 2, "warmup_steps": 1, "evaluate_every": 1, "learning_rate": 0.05}
    assert validated.codes("run") == set()
    scores = validated.evidence("run").validation_scores
    assert scores[0] == scores[1] > scores[2] and validated.evidence("run").kept_step == 2


@pytest.mark.extended
def test_a_tie_goes_to_the_later_step(validated):
    validated.task["grader"] = "exact"
    validated.config["runs"] = {"run": STEADY | BEST | {"steps": 3}}
    validated.run(kinds=["train"])
    evidence = validated.evidence("run")
    assert (evidence.validation_scores, evidence.kept_step) == ({0: 0, 2: 0, 3: 0}, 3)


def test_signal_after_the_kept_step_does_not_count(trained):
    evidence, steps = trained.evidence("grpo"), trained.steps("grpo")
    flat = [group.model_copy(update={"rewards": [0.0] * len(group.rewards)}) for group in steps[0].groups]
    steps[0] = steps[0].model_copy(update={"groups": flat})

    def status(kept):
        kept_early = evidence.model_copy(update={"kept_step": kept})
        return signal_reached_the_adapter(kept_early, steps, Thresholds(), SPEC.check_signal).status

    assert [status(kept) for kept in (1, 4, None)] == ["fails", "holds", "holds"]


@pytest.mark.extended
def test_an_engine_that_drops_the_adapter_gives_no_curve_and_the_run_is_rejected(validated, monkeypatch):
    monkeypatch.setattr(
        engine, "load_adapter", lambda base, folder, load=engine.load_adapter: load(base, folder.parent / "start")
    )
    validated.runs["run"] = STEADY | BEST | {"steps": 4}
    assert validated.codes("run") == {"probe_mismatch"}
    assert (list(validated.evidence("run").validation_scores), validated.evidence("run").kept_step) == ([0], None)


def cut_at(project, owner, name, is_due):
    original = getattr(owner, name)

    def cutting(*arguments):
        if is_due(*arguments):
            raise Cut
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Cut):
        patch.setattr(owner, name, cutting)
        project.run()
    return project.stage("train", "best").folder


def again(validated, tmp_path):
    project = where_training_hurts(Project(tmp_path / "again", validated.config["model"]))
    project.runs["best"] = validated.runs["best"]
    return project


def assert_same(project, whole):
    assert project.evidence("best") == whole.evidence("best")
    assert timeless(project, "best") == timeless(whole, "best")
    assert verify(project.results)[0] == 0


@pytest.mark.extended
def test_a_run_that_is_cut_in_training_in_validation_and_in_keeping_ends_the_same(_validated, tmp_path):
    project = again(_validated, tmp_path)
    folder = cut_at(project, event_log.EventLog, "add", lambda log, step: step.step == 6)
    work = each_step(project, "best", "work_seconds")[:3]
    cut_at(project, validation, "_score", lambda job, progress, *_: progress.step == 4)
    cut_at(project, validation.shutil, "copytree", lambda source, target, *_: target == folder / "adapter")
    project.run()
    assert_same(project, _validated)
    assert each_step(project, "best", "work_seconds")[:3] == work
    lines = project.heard.lines
    assert [line for line in lines if "resuming" in line] == [
        "resuming after step 3",
        *["resuming after the last step"] * 2,
    ]
    assert sum(line.startswith("validation at step") and "score" in line for line in lines) == 5


@pytest.mark.extended
def test_a_damaged_snapshot_is_trained_again(_validated, tmp_path):
    project = again(_validated, tmp_path)
    folder = cut_at(project, validation, "_score", lambda *_: True)
    flip_a_byte(folder / "checkpoints" / "snapshots" / "4" / "adapter" / "adapter_model.safetensors")
    project.run()
    assert "resuming after step 3" in project.heard.lines
    assert_same(project, _validated)


@pytest.mark.extended
def test_kill_9_in_a_snapshot_and_in_validation(_validated, tmp_path):
    project = again(_validated, tmp_path)
    for file in (r"snapshots/6/adapter/adapter_config\.json$", r"snapshots/4/checkpoints/graded\.jsonl$"):
        assert (
            project.command("--cores", "1", inject={"on": file, "do": "kill everything"}).returncode == -signal.SIGKILL
        )
    result = project.command("--cores", "1")
    assert result.returncode == 0 and "resuming after the last step" in result.stderr, result.stderr
    assert_same(project, _validated)


@pytest.mark.extended
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_methods_that_sample_train_the_same_with_validation(validated, precision):
    validated.config["precision"] = precision
    validated.task["reward"] = validated.function("return (completion == answer) + 0.1 * len(completion)")
    twins = {"grpo": GRPO | {"kl_coef": 0.05, "warmup_steps": 1}, "opd": OPD}
    validated.config["runs"] = {"sft": SFT, **twins}
    validated.runs.update({f"{name}-best": run | BEST | {"evaluate_every": 1} for name, run in twins.items()})
    assert validated.run().rejected == []
    for name in twins:
        assert timeless(validated, f"{name}-best") == timeless(validated, name)
        assert list(validated.evidence(f"{name}-best").validation_scores) == [0, 1, 2, 3, 4]
    assert validated.evidence("grpo-best").kept_step > 1
