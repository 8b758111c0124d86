"""A model from last week is scored on its own base, as it would be served, and on the items that it has not seen."""

import csv
import json
import shutil

import pytest
from peft import LoraConfig, get_peft_model
from sklearn.metrics import f1_score
from transformers import AutoConfig

import tiny
from families import FAMILIES, make_family
from handover import scored_replies
from harness import SFT, invoke, verify
from tuneproof.errors import InputError
from tuneproof.planning.checks.adapters import misfit
from tuneproof.stages.recipes import HubModel
from tuneproof.workers.models.loading import model_class

TEST, TRAIN = tiny.ROWS[::5], [row for place, row in enumerate(tiny.ROWS) if place % 5]
LONG = "my {} parcel from Lisbon never reached the warehouse although the courier scanned its label twice on Tuesday"


def export(project, run="sft", *flags, name="last-week"):
    assert invoke("export", run, project.folder / name, "--results", project.results, *flags).exit_code == 0
    project.runs["production"] = {"method": "import", "adapter": name}
    return project.folder / name


def write_rows(project, name, rows, header=("text", "category")):
    with (project.folder / name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def rows_of(board):
    return {row.run: row for row in board.rows}


def production(project):
    return project.stage("eval", "production", seed=None)


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    """Another model of the same shapes."""
    return tiny.make_model(tmp_path_factory.mktemp("models") / "newer", seed=1)


@pytest.mark.extended
@pytest.mark.parametrize("flags", [[], ["--merge"]], ids=["adapter", "merged"])
def test_an_export_gives_last_weeks_replies_whatever_has_changed_since(instructed, workers_here, newer, flags):
    replies = scored_replies(instructed, "sft")
    export(instructed, "sft", *flags)
    del instructed.runs["sft"], instructed.runs["shots"]
    board = instructed.run()
    row = rows_of(board)["production"]
    assert (row.model, row.training_data, row.left_out) == ("tiny", "known", 0) and row.lift is not None

    instructed.config["model"] = str(newer)
    instructed.task.update(system="drop a box", template="want {text} a car", max_new_tokens=1)
    board = instructed.run()
    row = rows_of(board)["production"]
    assert list(scored_replies(instructed, "production", seed=None).values()) == list(replies.values())
    assert (row.role, row.verdict, row.lift, row.gained) == ("imported", "not proved", None, None)
    assert row.model != row.pipeline_model and "the imported production" in board.conclusions[0].text
    assert verify(instructed.results)[0] == 0

    instructed.runs["production"].update(system="", template="{prompt}", max_new_tokens=2)
    recipe = production(instructed).recipe
    assert (recipe.prompt.system, recipe.prompt.template, recipe.max_new_tokens) == ("", "{prompt}", 2)


def test_an_export_gets_no_system_message_or_template_that_it_never_had(warm, workers_here):
    export(warm)
    warm.task.update(system="drop a box")
    assert production(warm).recipe.prompt.system == ""
    warm.task.update(template="want {text}", answer="category")
    with pytest.raises(InputError, match=r'runs\.production\.template: .*without the template.*"\{text\}"'):
        warm.plan()
    warm.config["tasks"] = {"another": warm.task}
    assert production(warm).recipe.prompt is None


def test_a_wrong_base_is_refused_at_planning(warm, workers_here, newer, model, tmp_path):
    folder = export(warm)
    warm.runs["production"]["model"] = str(newer)
    with pytest.raises(InputError, match=r"runs\.production\.model: last-week was trained on a local model"):
        warm.plan()
    warm.runs["production"]["model"] = str(moved := shutil.copytree(model, tmp_path / "moved"))
    warm.config["model"] = str(newer)
    assert production(warm).files["model"] == moved

    del warm.runs["production"]["model"]
    shutil.rmtree(warm.results)
    with pytest.raises(InputError, match=r"runs\.production\.adapter: its base was the local model tiny"):
        warm.plan()
    assert shutil.copytree(model, warm.folder / "tiny") == production(warm).files["model"]

    (folder / "tuneproof-record.json").write_text("{}")
    with pytest.raises(InputError, match="does not match its digest"):
        warm.plan()


def foreign(project, base, named=None, **options):
    settings = {"r": 2, "target_modules": ["v_proj", "down_proj"], "init_lora_weights": False} | options
    get_peft_model(tiny.load(base), LoraConfig(**settings)).save_pretrained(folder := project.folder / "theirs")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | (named or {})))
    project.runs["production"] = {"method": "import", "adapter": "theirs"}


@pytest.mark.parametrize(
    ("other", "why"),
    [
        ({"hidden_size": 16}, "a width of 32, and the model has 16"),
        ({"intermediate_size": 48}, r"mlp\.down_proj in layer 0 is \[32, 64\]"),
        ({"num_hidden_layers": 1}, "at least 2 layers"),
        ({"num_hidden_layers": 3}, "2 layers, and the model has 3"),
        ({"architecture": "gpt2"}, "none of the layers"),
    ],
)
def test_an_adapter_is_refused_on_other_shapes(project, model, tmp_path, other, why):
    foreign(project, model)
    project.config["model"] = str(tiny.make_model(tmp_path / "other", **other))
    assert production(project).files["model"] == model
    project.runs["production"]["model"] = project.config["model"]
    with pytest.raises(InputError, match=rf"runs\.production\.adapter: it does not fit .*{why}"):
        project.plan()


def test_an_adapter_on_some_layers_fits(project, model):
    foreign(project, model, layers_to_transform=[0])
    assert "eval production" in project.todo()


@pytest.mark.extended
@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_fits_its_own_base_in_every_family(tmp_path, family):
    base = make_family(tmp_path / "base", family)
    model = model_class(AutoConfig.from_pretrained(base), vision=False).from_pretrained(base)
    get_peft_model(model, LoraConfig(r=2, target_modules="all-linear")).save_pretrained(tmp_path / "adapter")
    assert misfit(tmp_path / "adapter", base, has_weights=True) is None


def test_the_base_that_an_adapter_names(project, model, newer):
    foreign(project, model, {"base_model_name_or_path": "/elsewhere/tiny"})
    assert production(project).files["model"] == model
    project.config["model"] = [str(newer), str(model)]
    assert [run.label.model for run in project.plan().runs if run.role == "imported"] == [str(model)]
    project.config["model"] = str(newer)
    with pytest.raises(InputError, match=r"runs\.production\.adapter: .*/elsewhere/tiny.*as this run's `model`"):
        project.plan()

    foreign(project, model, {"base_model_name_or_path": "org/old", "revision": "a" * 40})
    assert production(project).recipe.model == HubModel(id="org/old", commit="a" * 40)
    project.runs["production"]["model"] = "org/old"
    assert production(project).recipe.model.commit == "a" * 40
    project.runs["production"]["model"] = f"org/old@{'b' * 40}"
    with pytest.raises(InputError, match=f"trained on org/old@{'a' * 40}"):
        project.plan()


@pytest.mark.extended
def test_seen_items_are_left_out_of_its_score_and_of_every_comparison(warm, workers_here):
    export(warm)
    seen = [(text.upper(), colour) for text, colour in TRAIN[:3]] + [(text, "red") for text, _ in TRAIN[3:9]]
    write_rows(warm, "test.csv", [*TEST, *seen])
    warm.task["metric"], warm.runs["sft"] = "f1:red", SFT | {"steps": 20}
    assert "left out: 9" in invoke("plan", warm.file, "--results", warm.results).stderr
    board = warm.run()
    row = rows_of(board)["production"]
    assert (row.items, row.left_out, row.training_data) == (18, 9, "known")
    assert "held 9 of the 27 items" in board.conclusions[0].text
    assert "27 items." in (warm.published / "leaderboard.md").read_text()

    def f1(run, seed):
        replies = scored_replies(warm, run, seed)
        return f1_score([colour == "red" for _, colour in TEST], [replies[text].strip() == "red" for text, _ in TEST])

    assert list(scored_replies(warm, "production", None)) == [text for text, _ in TEST]
    (pair,) = (each for each in board.comparisons if {each.a, each.b} == {"production", "sft"})
    lead = pair.difference if pair.a == "production" else -pair.difference
    assert lead == pytest.approx(f1("production", None) - f1("sft", 0), abs=1e-5)
    assert lead != pytest.approx(row.score - rows_of(board)["sft"].score, abs=0.01)

    published = "".join(path.read_text() for path in warm.published.rglob("*.json"))
    assert not any(item in published for item in production(warm).seen.items)
    assert verify(warm.results)[0] == 0
    assert len(invoke("show", "production", "--results", warm.results, "--json").stdout.splitlines()) == 18
    compared = json.loads(invoke("compare", "production", "sft", "--results", warm.results, "--json").stdout)
    assert compared["difference"] == pytest.approx(lead, abs=1e-5)

    invoke("clean", "--results", warm.results, "--yes", "--superseded")
    assert not warm.todo()
    shutil.rmtree(warm.results / "stages")
    board = warm.run()
    assert (rows_of(board)["production"].items, rows_of(board)["production"].training_data) == (27, "unknown")
    assert "What production trained on is unknown" in board.conclusions[0].text


@pytest.mark.extended
def test_what_it_has_seen_includes_near_copies_groups_and_the_rows_of_its_parent_and_teacher(project, workers_here):
    header = ("text", "category", "customer")

    def write(name, rows):
        write_rows(project, name, [(*row, f"customer {row[0]}")[:3] for row in rows], header)

    write("test.csv", TEST)
    write("train.csv", [*TRAIN[:20], (LONG.format("small"), "red")])
    write("parent.csv", [*TRAIN[20:40], ("drop a cup a cup", "red", "Ada")])
    write("own.csv", TRAIN[40:60])
    project.task.update(prompt="text", answer="category")
    project.runs["shots"] = {"method": "prompt", "shots": 1}
    project.runs["parent"] = SFT | {"steps": 2, "train": "parent.csv"}
    project.runs["opd"] = {"method": "opd", "steps": 2, "start_from": "parent", "teacher": "shots", "train": "own.csv"}
    project.run()
    parent_data = project.stage("train", "parent").inputs["data"]
    export(project, "opd")
    project.config["runs"] = {"production": project.runs["production"]}

    def seen(*rows):
        write("test.csv", [*TEST, *rows])
        return len(production(project).seen.items), production(project).seen.is_complete

    assert [seen(TRAIN[place]) for place in (0, 20, 40, 60)] == [(1, True)] * 3 + [(0, True)]
    assert seen((LONG.format("big"), "red"), (LONG.format("heavy"), "red")) == (2, True)
    project.task["group"] = "customer"
    assert seen(("see a car a car", "blue", "Ada"), ("see a hat a hat", "green", "ada")) == (2, True)
    shutil.rmtree(parent_data)
    assert seen(TRAIN[0], TRAIN[20]) == (1, False)

    write("test.csv", TRAIN[40:50])
    with pytest.raises(InputError, match=r"runs\.production: its training data held every item"):
        project.plan()


@pytest.mark.parametrize(
    ("fixture", "template"), [("warm", "want {text}"), ("instructed", "want {text}"), ("instructed", None)]
)
def test_a_seen_row_is_found_under_another_template_although_it_was_edited(request, workers_here, fixture, template):
    export(project := request.getfixturevalue(fixture))
    project.runs.pop("shots", None)
    rows = [(text, "red", "mail") for text, _ in [*TEST, *TRAIN[:5]]]
    write_rows(project, "test.csv", rows, ("text", "category", "source"))
    project.task.pop("template", None)
    project.task.update({"template": template} if template else {"prompt": "text"}, answer="category")
    project.runs["production"]["template"] = "{text}"
    assert len(production(project).seen.items) == 5


@pytest.mark.parametrize("wording", ["Ticket: {}", "{} What is the colour?", "[a] {} [b]"])
def test_a_seen_row_is_found_although_prepare_now_words_it_otherwise(warm, workers_here, wording):
    export(warm)
    write_rows(warm, "test.csv", [*TEST, *TRAIN[:5]])
    shape = f'def shape(row): return {{"text": {wording!r}.format(row["text"]), "category": row["category"]}}'
    (warm.folder / "rows.py").write_text(shape)
    warm.task["prepare"] = "rows.py:shape"
    assert len(production(warm).seen.items) == 5


def test_without_its_stages_an_unchanged_test_set_is_known_to_be_unseen(warm, workers_here):
    export(warm)
    shutil.rmtree(warm.results)
    assert production(warm).seen.is_complete
    write_rows(warm, "test.csv", TEST[1:])
    assert production(warm).seen is None


@pytest.mark.extended
def test_a_score_is_kept_where_less_is_known_of_its_training_but_not_where_more_is(warm, workers_here, tmp_path):
    def kept(project):
        return {row.run: row.left_out for row in project.run(only=["colours/base"]).rows}.get("production")

    export(warm)
    del warm.runs["sft"]
    write_rows(warm, "test.csv", [*TEST, *TRAIN[:3]])
    clone, other = warm.copy(tmp_path / "clone" / "demo"), warm.copy(tmp_path / "other" / "demo")
    shutil.rmtree(clone.results / "stages")
    assert rows_of(clone.run())["production"].left_out == 0
    shutil.copytree(clone.published, other.published, dirs_exist_ok=True)
    assert kept(other) is None

    warm.run()
    shutil.rmtree(warm.results / "stages")
    assert kept(warm) == 3


def test_clean_keeps_what_a_recorded_adapter_trained_on(warm):
    training = warm.stage("train", "sft")
    shutil.copytree(training.folder / "adapter", warm.folder / "copy")
    write_rows(warm, "test.csv", [*TEST, TRAIN[0]])
    warm.run(kinds=[])
    assert "seed 0 trained on" in invoke("clean", "--results", warm.results, "--yes").stdout
    warm.runs["production"] = {"method": "import", "adapter": "copy"}
    assert len(production(warm).seen.items) == 1


@pytest.mark.extended
def test_a_merged_export_that_is_prompted_is_not_called_untrained(warm, workers_here):
    export(warm, "sft", "--merge")
    warm.config["runs"] = {"production": {"method": "prompt", "model": "last-week"}}
    write_rows(warm, "test.csv", [*TEST, TRAIN[0]])
    row = rows_of(warm.run())["production"]
    assert (row.role, row.verdict, row.lift, row.left_out) == ("imported", "not proved", None, 1)
    assert "prompting, no training" not in (warm.published / "leaderboard.html").read_text()


@pytest.mark.extended
def test_an_export_keeps_its_4_bit_weights_and_is_searched_for_on_other_tasks_too(project, workers_here):
    project.config["quantization"], project.runs["sft"] = "nf4", SFT
    project.run()
    replies = scored_replies(project, "sft")
    export(project)
    del project.config["quantization"], project.runs["sft"]
    write_rows(project, "other.csv", [*TEST[:6], *TRAIN[:2]])
    project.config["tasks"]["other"] = {"test": "other.csv", "max_new_tokens": 3}
    project.task["also_test"] = ["other"]
    assert [score.run for score in project.run().transfer] == ["production"]
    assert scored_replies(project, "production", None) == replies
    scored = [run.eval for run in project.plan().runs if run.label.run == "production"]
    assert [(stage.recipe.runtime.quantization, len(stage.seen.items)) for stage in scored] == [("nf4", 0), ("nf4", 2)]
