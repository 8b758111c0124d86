"""With fractions, held-out splits stay as rows come and go, and `plan` says what came and went."""

import json
import random
import tomllib

import pytest
import tomli_w
from test_leaks import LABELS, TEXTS, WORDS, chat
from test_readers import json_lines

from harness import invoke
from tuneproof.errors import InputError
from tuneproof.planning.planner import expand

FRACTIONS = {"test_size": 0.25, "validation_size": 0.15}
CLASSES = sorted(set(LABELS.values()))


def sides(folder, rows, **keys):
    """Return the split of each row that is used, by its `n`."""
    (folder / "rows.jsonl").write_text(json_lines(rows))
    task = {"train": "rows.jsonl"} | FRACTIONS | keys
    config = {"model": f"owner/model@{'0' * 40}", "device": "cpu", "tasks": {"t": task}}
    (folder / "p.toml").write_text(tomli_w.dumps(config))
    stages = expand(folder / "p.toml", folder / "results").data.values()
    found = [(rows[row]["n"], stage.label.split) for stage in stages for row in stage.outline.positions()]
    assert len(found) == len(dict(found))
    return dict(found)


def numbered(rows):
    return [row | {"n": number} for number, row in enumerate(rows)]


def plain(texts):
    return numbered({"text": text, "label": LABELS[text]} for text in texts)


def spellings(text, draw):
    return [{"text": each, "label": LABELS[text]} for each in (text, text.upper(), f"{text}?", f"“{text}.”")]


def conversation(text, draw, opening=()):
    turns = [*opening, text, LABELS[text]]
    for _ in range(2):
        turns += [" ".join(draw.sample(WORDS, 4)), draw.choice(CLASSES)]
    return [chat(*turns[:end]) for end in range(len(opening) + 2, len(turns) + 1, 2)]


def customer(text, draw):
    return [{"text": " ".join(draw.sample(WORDS, 8)), "label": draw.choice(CLASSES), "who": text} for _ in range(3)]


def copies(text, draw):
    count = draw.choice([1, 1, 3])
    return [{"text": f"Ticket {draw.randrange(10**6)}: {text}", "label": LABELS[text]} for _ in range(count)]


FAMILIES = {
    "spellings": spellings,
    "conversations": conversation,
    "a stock opening": lambda text, draw: conversation(text, draw, opening=("Hello", "Hi")),
    "personas": lambda text, draw: [chat(text, LABELS[text], system=f"Be {mood}.") for mood in ("kind", "brief")],
    "documents": lambda text, draw: [chat(ask, draw.choice(CLASSES), system=text) for ask in ("Where?", "Whence?")],
    "customers": customer,
    "numbered copies": copies,
}
"""Each makes the rows that belong together for one text."""


def relabelled(row, draw):
    if "label" in row:
        return row | {"label": draw.choice(CLASSES), "note": "corrected"}
    return row | {"messages": [*row["messages"][:-1], {"role": "assistant", "content": draw.choice(CLASSES)}]}


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("seed", range(3))
def test_added_removed_and_corrected_rows_move_no_other_row(tmp_path, kind, seed):
    draw = random.Random(seed)
    pool = numbered(row | {"of": text} for text in TEXTS for row in FAMILIES[kind](text, draw))
    keys = {"split_seed": seed} | ({"group": "who"} if kind == "customers" else {})
    first_seen = {}
    for share in (0.5, 0.3, 0.9, 0.6):
        rows = draw.sample(pool, int(share * len(pool)))  # Any member of a family may come or go, in any order.
        is_corrected = kind != "numbered copies" or share == 0.6
        rows = [relabelled(row, draw) if is_corrected and draw.random() < 0.1 else row for row in rows]
        found = sides(tmp_path, rows, **keys)
        assert set(found.values()) == {"test", "validation", "train"}
        assert all(first_seen.setdefault(n, split) == split for n, split in found.items())
        assert all(first_seen.get(row["n"]) != "test" for row in rows if row["n"] not in found)
        assert len(found) == len(rows) or kind == "numbered copies"
        if kind != "numbered copies" or not is_corrected:  # A copy with another answer gives nothing away.
            families = {(pool[n]["of"], split) for n, split in found.items()}
            assert len(families) == len(dict(families))


def test_a_row_that_ties_two_groups_moves_neither_and_leaks_nothing(tmp_path):
    rows = [row | {"who": f"customer {row['n'] // 2}"} for row in plain(TEXTS)]
    before = sides(tmp_path, rows, group="who")
    tested, trained = (next(row for row in rows if before[row["n"]] == split) for split in ("test", "train"))
    after = sides(tmp_path, [*rows, trained | {"who": tested["who"], "n": "new"}], group="who")
    del before[trained["n"]]
    assert after == before | {"new": "test"}


def test_parting_the_conversations_of_an_opening_moves_only_those(tmp_path):
    others = [chat(text, LABELS[text]) for text in TEXTS[:100]]
    rows = numbered([*others, *(chat("Hello", "Hi", text, LABELS[text]) for text in TEXTS[100:151])])
    joined, parted = sides(tmp_path, rows[:-1]), sides(tmp_path, rows)
    assert all(joined[n] == parted[n] for n in range(100))
    assert len({joined[n] for n in range(100, 150)}) == 1 < len({parted[n] for n in range(100, 150)})


def test_the_rows_of_a_template_are_drawn_one_by_one_in_the_right_shares(tmp_path):
    rows = numbered({"text": f"What is {a} + {b}?", "label": str(a + b)} for a in range(50) for b in range(50, 90))
    found = list(sides(tmp_path, rows).values())
    assert [found.count(split) / 2000 for split in ("test", "validation")] == pytest.approx([0.25, 0.15], abs=0.03)


@pytest.mark.parametrize(
    ("keys", "moves"),
    [
        ({"test_size": 0.4}, {("train", "test")}),
        ({"validation_size": 0.3}, {("train", "validation")}),
        ({"test_limit": 10}, {("test", None)}),
        ({"system": "Name the way."}, set()),
    ],
)
def test_another_key_moves_only_what_it_must(tmp_path, keys, moves):
    before, after = sides(tmp_path, plain(TEXTS)), sides(tmp_path, plain(TEXTS), **keys)
    assert {(split, after.get(n)) for n, split in before.items() if after.get(n) != split} == moves


@pytest.mark.parametrize("split", ["test", "validation"])
def test_a_number_and_a_fraction_go_together(tmp_path, split):
    found = list(sides(tmp_path, plain(TEXTS), **{f"{split}_size": 20}).values())
    assert found.count(split) == 20 and len(found) == len(TEXTS) and len(set(found)) == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *(({"test_size": size}, "t.test_size: got .* as 0.2 for 20%") for size in (1.0, 0.0, "20%", 20.0, 0, True)),
        ({"validation_size": float("nan")}, "t.validation_size: got nan"),
        ({"test_size": 0.7, "validation_size": 0.3}, "nothing is left to train on"),
        ({"test_size": 1e-9}, "leaves the test split empty"),
        ({"validation_size": 1e-9}, "leaves the validation split empty"),
        ({"test_size": 0.5, "validation_size": 0.499999}, "none is left for train.* Lower `test_size` or"),
        ({"group": "label", "test_size": 0.001}, "the 200 rows have 4"),
    ],
)
def test_a_size_that_cannot_work_is_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        sides(tmp_path, plain(TEXTS), **keys)


def test_data_that_is_all_copies_gets_a_number_from_init_and_no_fraction(tmp_path, model):
    rows = numbered({"text": f"Ticket {n}: {TEXTS[n % 100]}", "label": LABELS[TEXTS[n % 100]]} for n in range(1200))
    with pytest.raises(InputError, match="hold out a number of items instead"):
        sides(tmp_path, rows)
    invoke("init", tmp_path / "new", "--data", tmp_path / "rows.jsonl", "--model", model)
    task = tomllib.loads((tmp_path / "new" / "pipeline.toml").read_text())["tasks"]["rows"]
    assert (task["test_size"], task["validation_size"]) == (20, 10)


def test_plan_says_what_came_and_went_since_the_last_run(project):
    def write(rows):
        (project.folder / "rows.jsonl").write_text(json_lines(rows))

    def turnovers():
        stages = json.loads(invoke("plan", project.file, "--results", project.results, "--json").stdout)["stages"]
        return [stage["turnover"] for stage in stages if stage["turnover"]]

    rows = numbered({"text": f"see {n}", "label": CLASSES[n % 4]} for n in range(100))
    tested = [n for n, split in sides(project.folder, rows).items() if split == "test"]
    old = [n for n in tested if n < 60]
    project.config["tasks"]["colours"] = {"train": "rows.jsonl", "test_size": 0.25, "max_new_tokens": 5}
    write(rows[:60])
    assert not turnovers()
    project.run()
    assert not turnovers()

    for n in old[:2]:
        rows[n]["label"] = CLASSES[(n + 1) % 4]
    write([row for row in rows if row["n"] not in old[2:5]])
    project.task["system"] = "Name the way."
    came = len(tested) - len(old)
    assert turnovers() == [{"items": len(tested) - 3, "came": came, "went": 3, "new_golds": 2}]
    assert f"{came} came and 3 went" in invoke("plan", project.file, "--results", project.results).stdout

    for stage in project.results.glob("stages/data-*/examples.jsonl"):
        stage.unlink()
    assert not turnovers()
