"""A prompted run as the teacher of OPD and of demonstrations, with real trainers."""

import pytest

import tiny
from chat_server import serve_chat
from harness import OPD, SFT, verify
from tuneproof.data.example import read_examples
from tuneproof.errors import InputError
from tuneproof.workers.rollouts.prompts import PromptBuilder

SERVED = {"url": "http://127.0.0.1:9/v1", "model": "large"}


@pytest.fixture
def expert(warm, model, tmp_path):
    """A model that does the task fairly well."""
    return str(tiny.merged(model, warm.stage("train", "sft").folder / "adapter", tmp_path / "expert"))


@pytest.fixture
def shown(monkeypatch):
    """Each example that is rendered, with the turns that its model is shown."""
    calls, prompt = [], PromptBuilder.prompt

    def noting(self, example, messages=None, prefill=""):
        calls.append((example, [turn.content for turn in messages or example.messages]))
        return prompt(self, example, messages, prefill)

    monkeypatch.setattr(PromptBuilder, "prompt", noting)
    return calls


@pytest.mark.parametrize("shots_by", ["seed", "similarity"])
def test_only_the_teacher_of_opd_sees_its_prompt_and_never_the_item_as_a_shot(project, shown, shots_by):
    project.task["limit"] = 8
    project.runs["shots"] = {"method": "prompt", "shots": 4, "shots_by": shots_by, "system": "paint"}
    project.run()
    shown.clear()
    project.runs["opd"] = OPD | {"teacher": "shots", "steps": 1}
    project.run(kinds=["train", "prove"])
    assert project.verdict("opd").reasons == [] and project.steps("opd")[0].teacher_gap > 1e-3
    assert project.evidence("opd").notes["estimator"] == "sampled"
    teachers = [(example, turns) for example, turns in shown if len(turns) > 1]
    assert len(teachers) == len(shown) - 8 == 8
    assert all(turns[0] == "paint" and turns.index(example.prompt) == len(turns) - 1 for example, turns in teachers)
    assert {len(turns) // 2 - 1 for _, turns in teachers} == ({3, 4} if shots_by == "seed" else {4})


def test_a_teacher_whose_prompt_changes_nothing_has_nothing_to_teach(warm):
    warm.runs.update(plain={"method": "prompt"}, opd=OPD | {"teacher": "plain"})
    assert "no_teacher_gap" in warm.codes("opd")


def test_the_winner_of_a_sweep_writes_as_many_demonstrations_as_are_used(warm, expert, model, shown):
    warm.task["validation_size"] = 9
    warm.runs.clear()
    warm.runs["asked"] = {"method": "prompt", "model": [str(model), expert], "template": "find {prompt}"}
    warm.runs["student"] = SFT | {"teacher": "asked", "steps": 3}
    rows = {row.run: row for row in warm.run().rows}
    teach = warm.stage("teach", "student", seed=None)
    assert str(teach.files["model"]) == expert and rows["student"].cost_caveat
    training = {example.prompt for example in read_examples(teach.inputs["data"])}
    validation = {example.prompt for example in read_examples(warm.stage("data", "validation").folder)}
    taught = [turns for example, turns in shown if example.prompt in training - validation]
    kept = read_examples(teach.folder)
    assert len(taught) == 24 + len(kept) and all(turns[0].removeprefix("find ") in training for turns in taught[:24])
    assert all(turns[0] in training for turns in taught[24:]) and all(each.target == each.answer for each in kept)
    assert verify(warm.results)[0] == 0


def test_a_prompted_chat_model_labels_prompts_and_a_longer_run_pays_only_for_more(project):
    (project.folder / "more.csv").write_text("text\n" + "".join(f"{noun} red\n" for noun in tiny.NOUNS))
    project.task.update(unlabelled="more.csv", limit=6, test_limit=2)
    with serve_chat() as server:
        project.runs["asked"] = {"method": "prompt", "model": server.table(), "shots": 2, "shots_by": "similarity"}
        project.runs["student"] = SFT | {"teacher": "asked", "steps": 2, "batch_size": 4}
        project.run(kinds=["data", "teach"])
        assert len(server.paid) == 8
        project.runs["student"]["steps"] = 3
        assert not project.codes("student")
    assert [len(body["messages"]) for body in server.paid] == [5] * (12 + 2)
    assert project.evidence("student").notes["demonstrations"].startswith("the teacher solved 6 of 6 prompts")
    kept = read_examples(project.stage("teach", "student", seed=None).folder)
    assert [example.target for example in kept if not example.answer] == ["red"] * 6


def test_the_student_learns_what_follows_the_teachers_prefill(project, tmp_path):
    project.config["model"] = str(tiny.make_byte_model(tmp_path / "bytes"))
    project.task.update(limit=2, test_limit=1, grader="regex:red", max_new_tokens=8)
    project.runs["asked"] = {"method": "prompt", "prefill": "a", "constraint": {"regex": " red"}}
    project.runs["student"] = SFT | {"teacher": "asked"}
    project.run(kinds=["data", "teach"])
    assert [each.target for each in read_examples(project.stage("teach", "student", None).folder)] == ["red"] * 2


def test_students_share_a_teacher_without_a_seed_and_follow_one_with(project):
    project.config["seeds"] = [0, 1]
    for by in ("seed", "similarity"):
        project.runs[by] = {"method": "prompt", "shots": 2, "shots_by": by}
        project.runs[f"of-{by}"] = SFT | {"teacher": by}
    teaching = {
        (run.label.run, run.before.prompt.shots.seed, run.before.folder) for run in project.plan().runs if run.before
    }
    assert sorted((name, str(seed)) for name, seed, _ in teaching) == [
        ("of-seed", "0"),
        ("of-seed", "1"),
        ("of-similarity", "None"),
    ]


def test_a_served_teacher_takes_no_card_from_verl(project, model):
    project.runs["asked"] = {"method": "prompt", "system": "paint", "model": SERVED | {"tokenizer": str(model)}}
    project.runs["opd"] = OPD | {"teacher": "asked", "backend": "verl"}
    train = project.stage("train", "opd")
    assert train.server and train.recipe.layout.teachers == 0


@pytest.mark.parametrize(
    ("teacher", "student", "message"),
    [
        ({"prefill": "a"}, OPD, "teacher: runs.asked has a `prefill`"),
        ({}, OPD | {"estimator": "full"}, "estimator: a prompted teacher"),
        ({"model": SERVED}, OPD | {"temperature": 0.5}, "temperature: a server's"),
        ({"model": SERVED | {"api": "chat"}}, OPD, "teacher: a chat model gives no log-probs"),
        ({}, SFT | {"start_from": "asked"}, "start_from: 'asked' trains nothing"),
    ],
)
def test_what_cannot_be_honoured_is_refused(project, teacher, student, message):
    project.runs.update(asked={"method": "prompt"} | teacher, student=student | {"teacher": "asked"})
    with pytest.raises(InputError, match=message):
        project.plan()
