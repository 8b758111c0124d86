"""Each pipeline file has a folder of results to itself."""

import json
import shutil

import pytest
import tomli_w

from harness import SFT, invoke
from tuneproof.errors import InputError
from tuneproof.export.stored_run import find_run
from tuneproof.records.files import pipeline_folders, read_manifest
from tuneproof.records.finding import Wanted, find_by_name, likeliest_scores, only_model
from tuneproof.records.publishing import publish
from tuneproof.workers.runner import run_stage
from tuneproof.workflow.rounds import Rounds


@pytest.fixture
def write(project):
    def write(name, run="sft"):
        file = project.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        task = {key: str(project.folder / project.task[key]) for key in ("train", "test")}
        file.write_text(tomli_w.dumps(project.config | {"tasks": {"colours": task}, "runs": {run: SFT}}))
        return file

    return write


@pytest.fixture
def published(project):
    """Publish a file's manifest, as a start does, and return the name of its folder."""
    return lambda file, results=project.results: publish(Rounds(file, results).plan).name


def test_a_second_file_in_the_folder_costs_the_first_neither_its_table_nor_its_adapters(trained):
    file, manifest = trained.file, (trained.published / "manifest.json").read_bytes()
    adapters = set(trained.results.glob("stages/train-*"))
    second = file.with_name("second.toml")
    second.write_text(tomli_w.dumps(trained.config | {"runs": {"short": SFT | {"steps": 1}}}))
    plan = Rounds(second, trained.results).plan
    for stage in plan.pending():
        run_stage(stage, trained.heard)
    assert publish(plan).name == "demo-second"
    invoke("clean", "--results", trained.results, "--yes", "--superseded")
    assert (trained.published / "manifest.json").read_bytes() == manifest
    assert adapters < set(trained.results.glob("stages/train-*"))


@pytest.mark.parametrize("second_run", ["sft", "other"])
def test_each_keeps_its_folder_in_a_fresh_clone_and_when_the_other_is_gone(project, write, published, second_run):
    first, second = write("a.toml"), write("b.toml", second_run)
    assert [published(file) for file in (first, second, first)] == ["demo", "demo-b", "demo"]
    for order in ([first, second], [second, first]):
        shutil.rmtree(project.results / "stages")
        assert {file: published(file) for file in order} == {first: "demo", second: "demo-b"}
    first.unlink()
    assert published(second) == "demo-b"


def as_an_earlier_version_committed_them(results):
    shutil.rmtree(results / "stages")
    for manifest in results.glob("*/manifest.json"):
        read_manifest(manifest.parent).replace(owner=None).write(manifest)


def test_results_without_an_owner_are_not_guessed_at(project, write, published):
    published(older := write("z.toml", "older"))
    as_an_earlier_version_committed_them(project.results)
    newer = write("pipeline.toml")
    for file in (older, newer):
        with pytest.raises(InputError, match=r'does not say whose it is.*Set `name = "demo"`'):
            published(file)
    older.write_text('name = "demo"\n' + older.read_text())
    assert [published(newer), published(older)] == ["demo-pipeline", "demo"]


def test_results_without_an_owner_stay_with_their_files_where_that_is_certain(project, write, published):
    first, second = write("a.toml"), write("b.toml")
    assert [published(first), published(second)] == ["demo", "demo-b"]
    as_an_earlier_version_committed_them(project.results)
    assert [published(second), published(first)] == ["demo-b", "demo"]


def test_in_a_fresh_clone_a_pipeline_of_the_same_name_elsewhere_is_refused(project, write, published):
    published(write("x/task/pipeline.toml"))
    shutil.rmtree(project.results / "stages")
    with pytest.raises(InputError, match="goes by the same name"):
        published(write("y/task/pipeline.toml"))


def test_a_path_from_outside_the_project_is_not_published(project, write, published, tmp_path):
    results = tmp_path / "scratch" / "results"
    published(write("x/task/pipeline.toml"), results)
    assert read_manifest(results / "task").owner is None
    with pytest.raises(InputError, match="goes by the same name"):
        published(write("y/task/pipeline.toml"), results)


def test_the_users_home_is_not_published_from_results_beside_it(project, write, published, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(project.folder))
    published(write("task/pipeline.toml"), results := tmp_path / "results")
    assert read_manifest(results / "task").owner is None


def test_a_renamed_project_takes_its_results_along_even_after_an_edit(trained, tmp_path):
    records = {path.name for path in trained.published.glob("records/*")}
    moved = trained.copy(tmp_path / "renamed")
    moved.runs.pop("grpo")
    board = moved.run()
    assert [folder.name for folder in pipeline_folders(moved.results)] == ["renamed"]
    assert records <= {path.name for path in moved.published.glob("records/*")}
    assert [old.run for old in board.superseded] == ["grpo"]
    assert find_run(moved.results, Wanted("sft")).result.record_path.is_relative_to(moved.published)


def test_both_files_of_a_renamed_project_keep_their_tables(project, write, published, tmp_path):
    assert [published(write(name)) for name in ("a.toml", "b.toml")] == ["demo", "demo-b"]
    copy = shutil.copytree(project.folder, tmp_path / "new")
    assert [published(copy / name, copy / "results") for name in ("b.toml", "a.toml")] == ["new-b", "new"]
    assert len(pipeline_folders(copy / "results")) == 2


@pytest.mark.parametrize("how", ["its folder", "its name"])
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_renamed_pipeline_leaves_no_twin_and_loses_no_table(project, write, published, how, is_edited):
    published(file := write("old/pipeline.toml"))
    if how == "its folder":
        file = file.parent.rename(project.folder / "new") / file.name
    text = file.read_text().replace("steps = ", "steps = 1") if is_edited else file.read_text()
    file.write_text(('name = "new"\n' if how == "its name" else "") + text)
    assert published(file) == "new"
    assert {folder.name for folder in pipeline_folders(project.results)} == ({"new", "old"} if is_edited else {"new"})
    matches = find_by_name(project.results, Wanted("sft"))
    assert only_model(matches).folder.name == likeliest_scores([(each,) for each in matches])[0].folder.name == "new"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"name": "a.toml", "called": "same"}, {"name": "b.toml", "called": "same"}),
        ({"name": "a.toml", "called": "same"}, {"name": "b.toml", "called": "SAME"}),
        ({"name": "a.toml"}, {"name": "b.toml", "called": "demo"}),
        ({"name": "x/task/pipeline.toml"}, {"name": "y/task/pipeline.toml"}),
        ({"name": "x/task/pipeline.toml"}, {"name": "y/Task/pipeline.toml"}),
    ],
)
def test_other_clashes_are_refused_until_one_is_renamed(write, published, first, second):
    def written(name, called=None):
        file = write(name)
        file.write_text((f"name = {json.dumps(called)}\n" if called else "") + file.read_text())
        return file

    name = published(owner := written(**first))
    with pytest.raises(InputError, match=f"name: {owner} goes by the same name.* Set another `name`"):
        published(written(**second))
    assert [published(owner), published(written(second["name"], "another"))] == [name, "another"]


def test_of_two_that_were_planned_at_once_the_second_does_not_publish(project, write):
    first, second = (Rounds(write(name), project.results).plan for name in ("a.toml", "b.toml"))
    publish(first)
    with pytest.raises(InputError, match="goes by the same name"):
        publish(second)


def test_a_renamed_file_and_a_copied_checkout_keep_their_name(project, write, published, tmp_path):
    (project.folder / "pyproject.toml").write_text("[project]\nname = 'demo'\n")
    published(file := write("a.toml"))
    assert published(file.rename(file.with_name("b.toml"))) == "demo"
    copy = shutil.copytree(project.folder, tmp_path / "elsewhere" / "demo")
    assert published(copy / "b.toml", copy / "results") == "demo"


def test_a_file_that_is_being_edited_keeps_its_folder(write, published):
    published(first := write("a.toml"))
    first.write_text("[unfinished")
    assert published(write("b.toml")) == "demo-b"
