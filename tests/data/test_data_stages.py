"""From a task's keys to its frozen splits: holding out, sampling, filters and images."""

import base64
import hashlib
import io
import json
import random

import pytest
import tomli_w
from PIL import Image
from test_data_files import parquet, workbook
from test_readers import json_lines, read

from harness import Heard
from tuneproof.data.example import read_examples
from tuneproof.errors import InputError
from tuneproof.planning import survey
from tuneproof.planning.planner import expand
from tuneproof.planning.resolve import outlines
from tuneproof.stages.receipts import read_receipt
from tuneproof.workers.runner import run_stage

ROWS = [{"text": f"{'Q' if n % 2 else 'q'} {n // 2}", "label": str(n % 7), "n": n} for n in range(100)]


def planned(folder, rows=None, **task):
    if rows is not None:
        (folder / "data.jsonl").write_text(json_lines(rows))
    config = {"model": f"owner/model@{'0' * 40}", "device": "cpu", "tasks": {"t": {"train": "data.jsonl"} | task}}
    (folder / "pipeline.toml").write_text(tomli_w.dumps(config))
    return expand(folder / "pipeline.toml", folder / "results")


def frozen(folder, rows=None, **task):
    """The examples of each split, which planning must have foreseen."""
    plan = planned(folder, rows, **task)
    before = survey.Surveys(plan.data)
    foreseen = {place: before[place] for place in plan.data}
    for stage in plan.data.values():
        run_stage(stage, Heard())
    after = survey.Surveys(plan.data)
    assert {place: after[place] for place in plan.data} == foreseen
    return {stage.label.split: list(read_examples(place)) for place, stage in plan.data.items()}


def numbers(examples):
    return {example.row["n"] for example in examples}


def png(colour, size=(4, 4), mode="RGB"):
    Image.new(mode, size, colour).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def named(data):
    return f"{hashlib.sha256(data).hexdigest()}.png"


@pytest.mark.parametrize(("count", "size", "held"), [(100, None, 10), (5000, None, 200), (300, 3, 3)])
def test_the_prompts_with_the_smallest_keys_are_held_out(tmp_path, count, size, held):
    rows = [{"text": f"{'Q' if n % 2 else 'q'} {n // 2}", "n": n} for n in range(count)]
    splits = frozen(tmp_path, rows, **({"test_size": size} if size else {}))
    keys = {split: {example.content_key for example in examples} for split, examples in splits.items()}
    assert (len(splits["test"]), len(splits["train"])) == (2 * held, count - 2 * held)
    assert max(keys["test"]) < min(keys["train"])


def test_splits_and_samples_depend_on_the_seed_and_not_on_row_order(tmp_path):
    def chosen(rows, **keys):
        splits = frozen(tmp_path, rows, validation_size=5, test_limit=8, **{"limit": 20} | keys)
        return {split: numbers(examples) for split, examples in splits.items()}

    usual = chosen(ROWS)
    assert {split: len(rows) for split, rows in usual.items()} == {"test": 8, "validation": 10, "train": 20}
    assert len(set.union(*usual.values())) == 38
    assert max(usual["train"]) > 70
    assert chosen(random.Random(0).sample(ROWS, len(ROWS))) == usual
    assert all(rows != usual[split] for split, rows in chosen(ROWS, split_seed=1).items())
    assert chosen(ROWS, limit=30)["train"] > usual["train"]


@pytest.mark.parametrize(
    ("conditions", "passes"),
    [
        ({"label": 3}, lambda n: n % 7 == 3),
        ({"label": ["1", 2], "n": {"min": 9, "max": 50}}, lambda n: n % 7 in (1, 2) and 9 <= n <= 50),
        ({"label": {"not": [0, 1]}}, lambda n: n % 7 > 1),
        ({"about.is_odd": True}, lambda n: n % 2),
    ],
)
def test_a_filter_applies_to_every_split(tmp_path, conditions, passes):
    splits = frozen(tmp_path, [row | {"about": {"is_odd": row["n"] % 2 == 1}} for row in ROWS], filter=conditions)
    assert numbers(splits["test"] + splits["train"]) == set(filter(passes, range(100)))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"filter": {"label": "x"}}, "no row passes `filter`"),
        ({"filter": {"lable": 1}}, "no column 'lable' for the filter"),
        ({"filter": {"text": {"min": 1}}}, "line 1, column 'text': `filter` needs a number"),
        ({"filter": {"n": {"mini": 1}}}, r"tasks\.t\.filter\.n: .*Did you mean 'min'"),
        ({"template": "{text"}, r"tasks\.t\.template: .*a brace is unmatched"),
        ({"template": "text"}, "it names no column"),
        ({"template": "{text}", "prompt": "text"}, "but `prompt` is given"),
        ({"choices": ["text"]}, r"tasks\.t\.choices: .*a column for each option"),
        ({"validation": "data.jsonl", "validation_size": 1}, "but `validation` is given"),
        ({"validation_size": 40}, "none is left for train"),
        ({"sheet": "May"}, r"no source is an \.xlsx"),
        ({"images": True}, "no row has an image"),
        ({"train": {"dataset": "a/b", "splt": "x"}}, r"train\.splt: unknown key\. Did you mean 'split'"),
        ({"train": {"dataset": "."}}, "a folder of its own"),
    ],
)
def test_bad_keys(tmp_path, task, message):
    with pytest.raises(InputError, match=message):
        frozen(tmp_path, ROWS, **task)


def test_a_named_sheet_is_frozen(tmp_path):
    workbook(tmp_path / "a.xlsx", May=[("text",), ("a",), ("b",)], June=[("text",), ("c",), ("d",)])
    splits = frozen(tmp_path, train="a.xlsx", sheet="June")
    assert {example.prompt for example in splits["test"] + splits["train"]} == {"c", "d"}
    splits = frozen(tmp_path, train="a.xlsx", test="a.xlsx", sheet={"train": "June", "test": "May"})
    assert [[example.prompt for example in splits[name]] for name in ("train", "test")] == [["c", "d"], ["a", "b"]]


def test_a_survey_finds_a_late_empty_answer_beyond_its_golds(tmp_path, monkeypatch):
    monkeypatch.setattr(outlines, "GOLDS", 3)
    (tmp_path / "test.csv").write_text("text,label\nother,1\n")
    plan = planned(tmp_path, [*ROWS, {"text": "blank"}], test="test.csv")
    assert [example.answer for example in survey.Surveys(plan.data)[list(plan.data)[-1]].golds] == ["0", "1", "2", ""]


def test_images_in_every_form_are_copied_by_content(tmp_path):
    pictures = [png((n, 0, 0)) for n in range(5)]
    for n in range(3):
        (tmp_path / f"{n}.png").write_bytes(pictures[n])
    uris = [f"data:image/png;base64,{base64.b64encode(data).decode()}" for data in pictures]
    inline = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": uris[4]}}]}]
    rows = [
        {"prompt": "What?", "image": "0.png"},
        {"prompt": "<image><image>\nWhat?", "image": ["1.png", {"path": "2.png", "bytes": None}]},
        {
            "prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}],
            "image": uris[3],
        },
        {"prompt": inline},
    ]
    splits = frozen(tmp_path, rows, images=True, test_size=1)
    examples = sorted(splits["test"] + splits["train"], key=lambda example: example.place)
    assert [example.prompt for example in examples] == ["What?"] * 3 + [""]
    assert [name for example in examples for name in example.messages[0].images] == list(map(named, pictures))
    assert len({example.id for example in examples}) == 4
    for folder, stage in planned(tmp_path, images=True, test_size=1).data.items():
        used = {f"images/{name}" for example in splits[stage.label.split] for name in example.messages[0].images}
        assert {name for name in read_receipt(folder).files if name.startswith("images/")} == used
        assert all(name == f"images/{named((folder / name).read_bytes())}" for name in used)
        assert "base64" not in (folder / "examples.jsonl").read_text()
        assert str(tmp_path) not in (folder / "recipe.json").read_text()
    assert json.loads((folder / "overlap.json").read_text())["near"] == 0


def test_a_template_may_have_only_an_image_to_go_on(tmp_path):
    parquet(tmp_path / "a.parquet", [{"hint": "", "photo": {"bytes": png("red"), "path": "a.png"}}])
    (example,) = read(tmp_path / "a.parquet", template="Name it. {hint}", images="photo")
    assert (example.prompt, example.messages[0].images) == ("Name it.", (named(png("red")),))
    assert example.row["photo"] == {"bytes": None, "path": "a.png"}


def test_an_edited_image_is_refused_by_the_old_plan_and_changes_the_next(tmp_path):
    for colour in ("red", "blue"):
        (tmp_path / f"{colour}.png").write_bytes(png(colour))
    before = planned(tmp_path, [{"text": "?", "image": f"{colour}.png"} for colour in ("red", "blue")], images=True)
    (tmp_path / "red.png").write_bytes(png("green"))
    with pytest.raises(InputError, match="one of its images changed after this run was planned"):
        for stage in before.data.values():
            run_stage(stage, Heard())
    assert not planned(tmp_path, images=True).data.keys() & before.data.keys()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("https://example.invalid/a.png", "never fetched"),
        ("missing.png", "there is no image"),
        ("a.jsonl", "is damaged, or is none of PNG"),
        ("cut.png", "is damaged"),
        ("vast.png", "more than 64,000,000 pixels"),
        ("data:image/png;base64,!", "not valid base64"),
        (7, "not an image"),
    ],
)
def test_bad_images(tmp_path, value, message):
    (tmp_path / "cut.png").write_bytes(png("red", (300, 300))[:200])
    if value == "vast.png":
        (tmp_path / value).write_bytes(png(0, (8001, 8000), "1"))
    with pytest.raises(InputError, match=f"line 1, column 'image': .*{message}"):
        read(tmp_path / "a.jsonl", json.dumps({"text": "?", "image": value}), images=True)
