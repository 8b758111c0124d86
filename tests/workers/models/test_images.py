"""A tiny vision model learns to name an image's colour. Every prompt has the same text."""

import json
import shutil

import pytest
from PIL import Image

import tiny
from handover import run_snippet
from harness import GRPO, OPD, SFT, Project, invoke
from tuneproof.data.example import read_examples
from tuneproof.errors import InputError


def draw(project):
    rows = ["image,question,answer"]
    for number in range(60):
        colour = [number, number, number]
        colour[number % 3] = 250
        Image.new("RGB", (20, 16), tuple(colour)).save(project.folder / f"{number}.png")
        rows.append(f"{number}.png,see a box,{tiny.COLOURS[number % 3]}")
    (project.folder / "data.csv").write_text("\n".join(rows))
    project.config["tasks"]["colours"] = {"train": "data.csv", "images": True, "max_new_tokens": 3}


@pytest.fixture(scope="module")
def _seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    draw(project := Project(folder / "demo", tiny.make_vision_model(folder / "model")))
    project.runs.update(sft=SFT | {"steps": 40, "batch_size": 4}, grpo=GRPO | {"batch_size": 2, "kl_coef": 0.01})
    return project, project.run()


@pytest.fixture
def seeing(_seeing, tmp_path):
    return _seeing[0].copy(tmp_path / "demo")


def test_sft_and_grpo_are_proved_and_the_output_depends_on_the_image(_seeing):
    project, board = _seeing
    assert board.rejected == []
    lines = (project.stage("eval", "sft").folder / "completions.jsonl").read_text().splitlines()
    assert {json.loads(line)["completion"] for line in lines} == set(tiny.COLOURS)
    assert all(row.score > 0.9 and row.items == 12 for row in board.rows if row.run == "sft")
    assert all("text_model" in name for name in project.evidence("grpo").weights.modules)
    assert project.steps("grpo")[-1].sampler_gap < 1e-4


@pytest.mark.extended
def test_a_teacher_reads_the_images(seeing):
    """Every prompt has the same text, so only the images can tell the teacher or the student the colour."""
    seeing.runs["opd"] = OPD | {"steps": 30, "batch_size": 16, "learning_rate": 5e-3, "start_from": "warmup"}
    seeing.runs.update(warmup=SFT | {"steps": 4, "batch_size": 4}, itself=OPD | {"start_from": "sft"})
    assert seeing.codes("itself") >= {"no_teacher_gap"}
    scores = {row.run: row.score for row in seeing.run().rows}
    assert scores["warmup"] < 0.7 < scores["opd"]


@pytest.mark.extended
def test_unlabelled_images_are_labelled_by_what_they_show(seeing):
    for number in range(6):
        Image.new("RGB", (16, 16), tuple(240 * (number % 3 == part) + number for part in range(3))).save(
            seeing.folder / f"more-{number}.png"
        )
    (seeing.folder / "more.csv").write_text("image,question\n" + "".join(f"more-{n}.png,see a box\n" for n in range(6)))
    seeing.task["unlabelled"] = "more.csv"
    seeing.runs["similar"] = {"method": "prompt", "shots": 1, "shots_by": "similarity"}
    seeing.runs.update(written=SFT | {"teacher": "sft", "steps": 7}, opd=OPD | {"teacher": "similar", "steps": 7})
    assert not seeing.run().rejected
    kept = read_examples(seeing.stage("teach", "written").folder)
    assert [example.target for example in kept if not example.answer] == tiny.COLOURS * 2


def test_a_teacher_with_another_tokenizer_is_shown_the_images_through_its_own_processor(seeing, tmp_path):
    teacher = tiny.make_vision_model(tmp_path / "other", merges=False)
    seeing.runs["opd"] = OPD | {"teacher": str(teacher), "start_from": "sft", "steps": 2, "temperature": 0.5}
    assert seeing.codes("opd") == set()
    first = seeing.steps("opd")[0]
    assert first.alignment.coverage > 0.9 and first.alignment.teacher_tokens > first.all_tokens


@pytest.mark.extended
def test_new_rows_are_labelled_by_their_images(seeing, workers_here):
    evaluation = seeing.stage("eval", "sft")
    names = [example.row["image"] for example in read_examples(evaluation.inputs["data"])]
    (file := seeing.folder / "new.csv").write_text(
        "image,question\n" + "".join(f"{name},see a box\n" for name in names)
    )
    invoke("predict", "sft", file, "--output", output := seeing.folder / "out.csv", "--results", seeing.results)
    scored = map(json.loads, (evaluation.folder / "completions.jsonl").read_text().splitlines())
    replies = [line.rpartition(",")[2] for line in output.read_text().splitlines()[1:]]
    assert replies == [line["completion"] for line in scored]


def test_an_edited_image_retrains(seeing):
    assert seeing.todo() == set()
    Image.new("RGB", (8, 8)).save(seeing.folder / "0.png")
    assert "train sft" in seeing.todo()


@pytest.mark.extended
def test_a_vision_run_is_exported_with_its_processor(seeing):
    assert invoke("export", "sft", seeing.folder / "out", "--results", seeing.results, "--merge").exit_code == 0
    assert "AutoModelForImageTextToText" in (seeing.folder / "out" / "README.md").read_text()
    shutil.copy(seeing.folder / "0.png", seeing.folder / "out" / "image.png")
    assert type(run_snippet(seeing.folder / "out")["model"]).__name__ == "Idefics3ForConditionalGeneration"
    assert (seeing.folder / "out" / "processor_config.json").exists()


def test_what_cannot_see_images_is_refused(seeing, model):
    seeing.runs["opd"] = OPD | {"teacher": str(model)}
    with pytest.raises(InputError, match="the teacher has no vision tower"):
        seeing.plan()
    del seeing.runs["opd"]
    seeing.task["image_options"] = {"do_image_spliting": False}
    with pytest.raises(InputError, match="Did you mean 'do_image_splitting'"):
        seeing.run()
    seeing.config["model"] = str(model)
    with pytest.raises(InputError, match="has no vision tower"):
        seeing.plan()
