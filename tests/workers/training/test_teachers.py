"""Teachers with another tokenizer, demonstrations, the teacher's own row, and gates, with real trainers."""

import json
import shutil

import numpy as np
import pytest
import torch

import tiny
from batches import loss_and_gradient, sampled_batch, trainer_for
from harness import GRPO, OPD, SFT, Project, invoke, verify
from parity import each_step
from tuneproof.data.example import read_examples
from tuneproof.errors import InputError
from tuneproof.workers.models.log_probs import plain_log_probs
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.runner import run_stage
from tuneproof.workers.sampling.samplers import follow
from tuneproof.workers.stages import demonstrate
from tuneproof.workers.training import teacher
from tuneproof.workers.training import teacher as reading
from tuneproof.workers.training.alignment import TokenGroup
from tuneproof.workers.training.event_log import EventLog


class Cut(Exception):
    pass


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A teacher that knows the task, and numbers the words otherwise than the student."""
    folder = tmp_path_factory.mktemp("tuned")
    words = [*tiny.WORDS[:3], *reversed(tiny.WORDS[3:])]
    project = Project(folder / "demo", tiny.make_model(folder / "base", words=words, seed=1))
    project.runs["sft"] = SFT | {"steps": 40}
    project.run()
    return str(tiny.merged(folder / "base", project.stage("train", "sft").folder / "adapter", folder / "tuned"))


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_student_learns_from_another_tokenizer_and_stops(project, tuned, fast_path):
    project.runs["opd"] = OPD | {"teacher": tuned, "steps": 40, "batch_size": 16, "fast_path": fast_path}
    rows = {row.run: row for row in project.run().rows}
    assert rows["opd"].lift_interval[0] > 0 and rows["opd"].truncated == 0
    reference = rows["teacher tuned"]
    assert (reference.role, reference.rank, reference.score > 0.9) == ("reference", None, True)
    assert project.evidence("opd").notes["teacher"] == "local, by aligned groups"
    assert not any("warning" in line for line in project.heard.lines)
    page = (project.published / "leaderboard.html").read_text()
    assert all(words in page for words in ("alignment coverage", "granularity 1.00", "teacher tokens", "40 of 40"))
    assert verify(project.results)[0] == 0


class Reciting:
    """This sampler says the prompt's last words again, with the model's own log-probs."""

    context = 512

    def __init__(self, training):
        self.model, self.renderer = training.model, training.renderer

    @torch.no_grad()
    def complete(self, prompts, completions, on_done):
        for row, completion in zip(prompts, completions, strict=True):
            ids = [*self.renderer.continuation(" ".join(self.renderer.text(row.ids).split()[-3:-1])), 2]
            follow(completion, ids, plain_log_probs(self.model, [row.plus(ids, [True] * len(ids))]).tolist())


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("finer", ["student", "teacher"])
def test_the_gradient_is_that_of_the_groups_written_out(project, tmp_path, fast_path, finer):
    """One side has a token for each word and the other for each byte, so a group is a word or the stop token."""
    student, teacher = (tiny.make_byte_model(tmp_path / role, merges=role != finer) for role in ("student", "teacher"))
    project.config["model"], project.task["max_new_tokens"] = str(student), 20
    project.run(kinds=["data"])
    trainer = trainer_for(project, OPD | {"teacher": str(teacher), "fast_path": fast_path})
    trainer.training.sampler = Reciting(trainer.training)
    _, gradient = loss_and_gradient(trainer, sampled_batch(trainer))

    def by_word(model, renderer, episode):
        first, second = episode.reply.split()
        words = [renderer.continuation(first), renderer.continuation(f" {second}"), [2]]
        row = TokenRow.ending(renderer.prompt(episode.example.messages) + (ids := sum(words, [])), len(ids))  # noqa: RUF017
        return plain_log_probs(model, [row]).split(list(map(len, words)))

    sides = [(trainer.model, trainer.training.renderer), (tiny.load(teacher), Renderer.load(teacher))]
    groups = [
        pair
        for rollout in trainer.rollouts
        for pair in zip(*(by_word(*side, rollout.episode) for side in sides), strict=True)
    ]
    loss = sum((s.sum() - t.sum()).detach() / len(s) * s.sum() for s, t in groups) / sum(len(s) for s, _ in groups)
    wanted = torch.autograd.grad(loss, [weight for weight in trainer.model.parameters() if weight.requires_grad])
    assert (gradient - torch.cat([part.flatten() for part in wanted])).norm() < 1e-4 * gradient.norm()
    assert (trainer.recorder.step.alignment.granularity > 3) == (finer == "student")


def test_a_model_teaching_itself_through_aligned_groups_shows_no_gap(warm, tmp_path, model):
    """Its copy numbers the tokens otherwise, so every step of the alignment is taken."""
    copy = tiny.renumbered(tiny.merged(model, warm.stage("train", "sft").folder / "adapter", tmp_path / "copy"))
    warm.runs["bad"] = OPD | {"teacher": str(copy), "start_from": "sft", "temperature": 0.5}
    assert "no_teacher_gap" in warm.codes("bad") and not teacher.has_same_tokens(warm.stage("train", "bad"))
    (step,) = warm.steps("bad")
    assert step.teacher_gap < 1e-9 and step.alignment.coverage == 1
    assert any(
        "warning: the teacher scores 66.7%, no better than the student's 66.7%" in line for line in warm.heard.lines
    )


@pytest.mark.parametrize(
    ("groups", "code"),
    [
        (
            lambda student, teacher: [TokenGroup(range(len(student)), range(len(teacher)))] if student else [],
            "alignment_coarse",
        ),
        (lambda student, teacher: [TokenGroup(range(1), range(1))] if student else [], "alignment_sparse"),
        (lambda student, teacher: [], "nothing_aligned"),
    ],
    ids=["collapsed", "sparse", "empty"],
)
def test_a_broken_alignment_is_rejected(project, tuned, monkeypatch, groups, code):
    monkeypatch.setattr(reading, "align", groups)
    project.task["max_new_tokens"], project.runs["bad"] = 16, OPD | {"teacher": tuned, "learning_rate": 1e-3}
    assert code in project.codes("bad")
    if code == "alignment_coarse":
        assert project.verdict("bad").claims[0].values["coverage"] == 1


def test_the_alignments_health_survives_a_resume(project, tuned, tmp_path, monkeypatch):
    project.runs["opd"] = OPD | {"teacher": tuned, "steps": 5, "save_every": 2}
    (whole := project.copy(tmp_path / "whole" / "demo")).run()
    add = EventLog.add
    with monkeypatch.context() as patch, pytest.raises(Cut):
        patch.setattr(EventLog, "add", lambda self, step: add(self, step) if step.step < 4 else throw())
        project.run()
    assert project.codes("opd") == set() and "resuming after step 2" in project.heard.lines
    assert each_step(project, "opd", "alignment") == each_step(whole, "opd", "alignment")
    assert project.verdict("opd").claims[0] == whole.verdict("opd").claims[0]


def throw():
    raise Cut


def test_over_several_turns_the_teacher_reads_the_whole_episode(warm, tuned):
    (warm.folder / "again.py").write_text("class Again:\n    def step(self, reply):\n        return 'find a cup'\n")
    warm.task.update(environment="again.py:Again", max_turns=2)
    warm.runs["opd"] = OPD | {"teacher": tuned, "start_from": "sft", "temperature": 0.5}
    assert warm.codes("opd") == set()
    first = warm.steps("opd")[0]
    assert "find a cup" in first.samples[0].completion
    # Both cut text into the same words, so the teacher's rows are as long as the student's.
    assert (first.alignment.teacher_tokens, first.alignment.coverage) == (first.all_tokens, 1)


def test_demonstrations_are_what_the_grader_accepted(project, tuned):
    (project.folder / "train.csv").write_text((project.folder / "train.csv").read_text().replace(",blue", ",cup"))
    project.config["seeds"], project.runs["sft"] = (
        [0, 1],
        SFT | {"teacher": tuned, "attempts": 3, "teacher_temperature": 0.3},
    )
    assert project.run().rejected == []
    (stage,) = {stage.folder: stage for stage in project.plan().stages() if stage.recipe.kind == "teach"}.values()
    examples, coverage = read_examples(stage.folder), json.loads((stage.folder / "coverage.json").read_text())
    assert {example.target for example in examples} == {example.answer for example in examples} == {"red", "green"}
    assert (coverage["prompts"], coverage["solved"]) == (72, 48) and 48 + 3 * 24 <= coverage["attempts"] < 3 * 72
    assert "solved 48 of 72 prompts (66.7%)" in project.evidence("sft").notes["demonstrations"]
    assert not any("blue" in sample.prompt for step in project.steps("sft") for sample in step.samples)
    assert verify(project.results)[0] == 0
    project.runs["sft"]["steps"] = 3
    assert project.todo() == {"train sft", "prove sft", "eval sft"}


def test_with_partial_credit_a_demonstration_needs_no_full_marks_but_some(project, tuned):
    train = project.folder / "train.csv"
    train.write_text(train.read_text().replace(",blue", ",cup").replace(",red", ",red hat"))
    project.task["grader"] = "f1"
    project.runs["sft"] = SFT | {"teacher": tuned, "attempts": 2, "teacher_temperature": 0.3}
    project.run(kinds=("data", "teach"))
    taught = {(example.answer, example.target) for example in read_examples(project.stage("teach", "sft", None).folder)}
    assert taught == {("red hat", "red"), ("green", "green")}


def test_demonstrations_go_on_where_they_stopped(warm, tmp_path, monkeypatch):
    warm.runs["pupil"] = SFT | {"teacher": "sft"}
    (whole := warm.copy(tmp_path / "whole" / "demo")).run()
    attempt, starts = demonstrate._attempt, []
    with monkeypatch.context() as patch, pytest.raises(Cut):
        patch.setattr(demonstrate, "_attempt", lambda *given: throw() if 64 in given[2] else attempt(*given))
        warm.run()
    with (warm.stage("teach", "pupil").folder / "checkpoints" / "batches.jsonl").open("a") as journal:
        journal.write('{"kept": {"6')
    monkeypatch.setattr(demonstrate, "_attempt", lambda *given: starts.append(min(given[2])) or attempt(*given))
    assert warm.codes("pupil") == set() and starts == [64]
    np.testing.assert_equal(warm.adapter("pupil"), whole.adapter("pupil"))


def test_a_teacher_that_solves_nothing_is_named(project):
    project.task["max_new_tokens"] = 1  # No room for the stop token.
    project.runs["sft"] = SFT | {"teacher": "base", "attempts": 1}
    with pytest.raises(InputError, match=r"runs\.sft\.teacher: the teacher solved 0 of 72 prompts"):
        project.run()


def test_a_grader_that_fails_on_a_teachers_reply_leaves_its_evaluation_to_be_done(project, tmp_path):
    outage = tmp_path / "outage"
    project.task["grader"] = project.function(
        f"assert not os.path.exists({str(outage)!r})\nreturn completion == answer"
    )
    project.runs["opd"] = OPD | {"teacher": str(tiny.make_model(tmp_path / "teacher", seed=1))}
    project.run(kinds=["data"])
    (evaluation,) = [run.eval for run in project.plan().runs if run.role == "reference"]
    outage.touch()
    with pytest.raises(InputError, match="AssertionError"):
        run_stage(evaluation, project.heard)
    outage.unlink()
    assert "reference" in {row.role for row in project.run().rows}


def test_a_teacher_that_cannot_play_the_task_still_teaches(project, tmp_path):
    teacher = tiny.make_model(tmp_path / "teacher", seed=1)
    (teacher / "chat_template.jinja").write_text(
        "{{ raise_exception('no') if messages[0].role == 'system' }}" + tiny.TEMPLATE
    )
    project.task["system"], project.runs["opd"] = "find", OPD | {"teacher": str(teacher)}
    board = project.run()
    assert ({row.run for row in board.rows}, board.unfinished) == ({"base", "opd"}, [])
    assert any("the teacher gets no score of its own" in line for line in project.heard.lines)


def test_a_gate_skips_a_run_whose_parent_earns_nothing(warm):
    gated = GRPO | {"gate": True, "gate_prompts": 4}
    hopeless = gated | {"reward": warm.function("return completion == 'cat cat dog'")}
    warm.runs.update(open=gated, ungated=GRPO, shut=hopeless, child=SFT | {"start_from": "shut"})
    warm.runs.update({f"{name}2": run | {"steps": 2} for name, run in [("shut", hopeless), ("free", hopeless)]})
    del warm.runs["free2"]["gate"], warm.runs["free2"]["gate_prompts"]
    board = warm.run()
    assert {row.run for row in board.rows} == {"base", "sft", "open", "ungated"}
    assert {run.run for run in board.skipped} == {"shut", "shut2", "child"} and [run.run for run in board.rejected] == [
        "free2"
    ]
    assert board.blocked == board.unfinished == [] and warm.todo() == set()
    assert not warm.stage("train", "shut").folder.exists()
    assert warm.stage("train", "open").folder == warm.stage("train", "ungated").folder
    assert all("Skipped" in (warm.published / f"leaderboard.{kind}").read_text() for kind in ("md", "html"))
    assert invoke("leaderboard", "--results", warm.results, "--check").exit_code == 0
    shutil.rmtree(warm.results / "stages")
    assert warm.run(kinds=[]).skipped == board.skipped


@pytest.mark.extended
def test_the_workflow_runs_gates_and_demonstrations_in_order(project, tuned):
    hopeless = project.function("return completion == 'cat cat dog'")
    project.runs.update(sft=SFT | {"teacher": tuned}, grpo=GRPO | {"gate": True, "reward": hopeless})
    result = project.command()
    assert result.returncode == 0, result.stderr
    assert "Skipped" in result.stdout and "so the run is skipped" in result.stderr
