"""No held-out item can be answered from memory, and healthy data keeps its rows."""

import json
import random
import tempfile
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st
from test_data_stages import png
from test_readers import json_lines

from harness import SFT, Heard, invoke
from tuneproof.data.example import read_examples
from tuneproof.data.splits.passages import AT_ONCE
from tuneproof.errors import InputError
from tuneproof.planning.planner import expand
from tuneproof.tasks.prompt_recipe import PromptRecipe
from tuneproof.tasks.prompting import Prompter
from tuneproof.workers.runner import run_stage

DRAW = random.Random(7)
WORDS = ["".join(DRAW.choices("bdgklmnprs", k=3) + DRAW.choices("aeiou", k=2)) for _ in range(400)]
TEXTS = [" ".join(DRAW.sample(WORDS, 8)) for _ in range(200)]
LABELS = {text: DRAW.choice(["north", "south", "east", "west"]) for text in TEXTS}
HELD = TEXTS[:30]


@pytest.fixture(autouse=True)
def same_draws():
    """A test's rows must not depend on the tests that ran before it."""
    DRAW.seed(0)


def row(text, change=str, **more):
    return {"text": change(text), "label": LABELS[text]} | more


def chat(*turns, system=None):
    roles = ["user", "assistant"] * len(turns)
    opening = [{"role": "system", "content": system}] if system else []
    return {"messages": opening + [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]}


def filler(count):
    return " ".join(DRAW.sample(WORDS, count))


class Splits(dict):
    """The frozen examples of a pipeline, by "split" for its first task and by "task/split" for the others."""

    def __init__(self, folder, train, test=None, others=None, **keys):
        def table(name, task):
            for split in ("train", "validation", "test"):
                if isinstance(task.get(split), list):
                    (folder / f"{name}-{split}.jsonl").write_text(json_lines(task[split]))
                    task[split] = f"{name}-{split}.jsonl"
            return {key: value for key, value in task.items() if value is not None}

        tasks = {"t": {"train": train, "test": test, "also_test": list(others or ()) or None} | keys} | (others or {})
        config = {"model": f"owner/model@{'0' * 40}", "device": "cpu"}
        (folder / "p.toml").write_text(tomli_w.dumps(config | {"tasks": {k: table(k, t) for k, t in tasks.items()}}))
        for place, stage in expand(folder / "p.toml", folder / "results").data.items():
            run_stage(stage, Heard())
            self[str(stage.label).removeprefix("t/")] = list(read_examples(place))
            self.overlap = stage.recipe.overlap

    def texts(self, split):
        """Those of TEXTS that stand anywhere in the split's examples."""
        everything = " ".join(example.model_dump_json().lower() for example in self[split])
        return {text for text in TEXTS if text in everything}

    def count(self, split):
        return len({example.id for example in self[split]})


def thanked(text):
    return chat(text, LABELS[text], f"thanks {filler(2)}", "welcome")


REPEATS = {
    "a stop": lambda text: row(text, lambda text: f"“{text.upper()}!”"),
    "commas": lambda text: row(text, lambda text: text.replace(" ", ", ")),
    "an id and a date": lambda text: row(
        text, lambda text: f"{DRAW.getrandbits(60):x}1 2024-05-{DRAW.randrange(30)} {text}"
    ),
    "a changed word": lambda text: row(text, lambda text: text.replace(text.split()[3], filler(1))),
    "a quotation": lambda text: row(text, lambda text: f"{filler(30)}\n> {text}\n{filler(30)}"),
    "a longer answer": lambda text: {"text": f"Q: {text}", "label": f"It is {LABELS[text]}."},
    "a tool call": lambda text: {
        "messages": [
            {"role": "user", "content": f"Re: {text}"},
            {"role": "assistant", "tool_calls": [{"name": "go", "arguments": {"to": LABELS[text]}}]},
            {"role": "tool", "content": "ok"},
            {"role": "assistant", "content": "Done."},
        ]
    },
    "a worked example": lambda text: {"text": f"{text} -> {LABELS[text]}. Now: {filler(8)}", "label": "up"},
    "a reply": lambda text: {"text": f"Write a quiz on {filler(3)}", "label": f"{text}? {LABELS[text]}"},
    "a log": thanked,
    "a log that starts earlier": lambda text: chat(filler(9), filler(9), text, LABELS[text], "bye", "bye"),
    "a system message": lambda text: chat("Where to?", LABELS[text], system=text),
    "a persona": lambda text: chat(text, LABELS[text], system=" ".join(WORDS[:80])),
}


@pytest.mark.parametrize("repeat", REPEATS.values(), ids=REPEATS)
def test_a_training_row_that_repeats_a_test_item_is_removed_and_no_other(tmp_path, repeat):
    splits = Splits(tmp_path, list(map(repeat, TEXTS)), list(map(row, HELD)))
    assert (len(splits["train"]), splits.overlap.removed, len(splits["test"])) == (170, 30, 30)
    assert not splits.texts("train") & set(HELD)


@pytest.mark.parametrize(
    "name", ["an id and a date", "a longer answer", "a quotation", "a system message", "a persona"]
)
def test_it_is_removed_too_if_the_test_item_is_the_longer(tmp_path, name):
    assert Splits(tmp_path, list(map(row, TEXTS)), list(map(REPEATS[name], HELD))).texts("train") == set(TEXTS[30:])


@pytest.mark.parametrize("letters", [range(0x4E00, 0x5200), range(0x430, 0x450)], ids=["Chinese", "Russian"])
def test_other_scripts(tmp_path, letters):
    space = "" if letters.start > 0x3000 else " "
    words = {word: "".join(map(chr, DRAW.choices(letters, k=4 if space else 2))) for word in WORDS}

    def translated(text):
        return space.join(map(words.get, text.split()))

    train = [row(text, lambda text: f"{translated(text)}（{DRAW.randrange(10**6)}）") for text in TEXTS]  # noqa: RUF001
    assert len(Splits(tmp_path, train, [row(text, translated) for text in HELD])["train"]) == 170


def test_an_option_is_the_same_answer_under_another_letter(tmp_path):
    def asked(text, step):
        options = ["north", "south", "east", "west"][::step]
        return {"question": text, "choices": options, "answer": "ABCD"[options.index(LABELS[text])]}

    assert len(Splits(tmp_path, [asked(t, 1) for t in TEXTS], [asked(t, -1) for t in HELD])["train"]) == 170


def test_repeats_are_found_across_batches(tmp_path):
    train = [{"text": f"filler {number}", "label": "up"} for number in range(AT_ONCE - 10)]
    assert (
        Splits(tmp_path, train + [row(t, "Re: {}".format) for t in TEXTS], list(map(row, HELD))).overlap.repeats == 30
    )


def test_a_copy_is_found_among_thousands_of_rows_of_its_template(tmp_path):
    rows = [{"text": f"{TEXTS[n % 25]} {1000 + n}", "label": DRAW.choice("xy")} for n in range(3000)]
    test = [{"question": f"Q: {each['text']}", "answer": each["label"]} for each in rows[:50]]
    left = {example.prompt for example in Splits(tmp_path, rows, test)["train"]}
    assert left.isdisjoint(each["text"] for each in rows[:50]) and len(left) >= 0.99 * len(rows[50:])


def test_a_repeat_must_have_the_same_images(tmp_path):
    for name, colour in {"a.png": "red", "b.png": "blue"}.items():
        (tmp_path / name).write_bytes(png(colour))
    train = [row(text, "Re: {}".format, image="ab"[place % 2] + ".png") for place, text in enumerate(TEXTS)]
    splits = Splits(tmp_path, train, [row(text, image="a.png") for text in HELD], images=True)
    assert splits.texts("train") == set(TEXTS) - set(HELD[::2])


ALTERED = {
    "a signature": lambda text: f"{text}\nBest regards, {filler(3)}",
    "a greeting and a sign-off": lambda text: f"{filler(1)}, {text}. {filler(2)}",
    "a slip": lambda text: text.replace(word := DRAW.choice(text.split()[::3]), word[1:] + filler(1)),
}


@pytest.mark.parametrize("size", [30, 200])
@pytest.mark.parametrize("alter", ALTERED.values(), ids=ALTERED)
def test_copies_that_are_each_altered_are_removed(tmp_path, alter, size):
    train, test = ([row(text, alter, original=text) for text in texts] for texts in (TEXTS[:size] * 2, HELD[:10]))
    left = Splits(tmp_path, train, test, answer="label")["train"]
    assert [example.row["original"] for example in left] == TEXTS[10:size] * 2


def test_neighbours_whose_answers_are_their_own_stay(tmp_path):
    rows = [{"text": f"{text} {filler(5)}", "label": DRAW.choice("xy")} for text in TEXTS * 2]
    assert Splits(tmp_path, rows).overlap.removed <= len(rows) / 100


def test_a_near_copy_with_another_answer_stays(tmp_path):
    train = [{"text": f"{text} not", "label": "nowhere"} for text in TEXTS]
    assert len(Splits(tmp_path, train, list(map(row, HELD)))["train"]) == 200


def stock_opening(text):
    return [chat("Hello", "Hi", text, LABELS[text]), chat("Hello", "Hi", text, LABELS[text], "Sure?", "yes")]


FAMILIES = {
    "stops": (lambda text: [row(text), row(text, lambda text: f"{text.title()}.")], 1),
    "ids": (lambda text: [row(text, lambda text: f"#{DRAW.randrange(10**9)}: {text}") for _ in range(12)], 1),
    "a log": (lambda text: [chat(*[text, "yes", "go on", "so", "and?", LABELS[text]][:end]) for end in (2, 4, 6)], 3),
    "a stock opening": (stock_opening, 2),
    "system messages": (lambda text: [chat(f"Which {word}?", LABELS[text], system=text) for word in WORDS[:3]], 3),
    "personas": (lambda text: [chat(text, LABELS[text], system=f"Be {word}.") for word in WORDS[:3]], 1),
}


@pytest.mark.parametrize(("family", "items"), FAMILIES.values(), ids=FAMILIES)
def test_related_rows_stay_on_one_side_and_copies_count_once(tmp_path, family, items):
    rows = [each for text in TEXTS for each in family(text)]
    splits = Splits(tmp_path, rows, test_size=24, validation_size=12)
    sides = [splits.texts(split) for split in ("test", "validation", "train")]
    assert list(map(len, sides)) == [24 // items, 12 // items, 200 - 36 // items]
    assert (splits.count("test"), splits.count("validation")) == (24, 12)
    assert sum(map(len, splits.values())) == len(rows)


def test_a_prompted_run_keeps_the_items_that_stand_in_system_messages(project):
    rows = [chat("Where to?", LABELS[text], system=text) for text in TEXTS[:20]]
    (project.folder / "log.jsonl").write_text(json_lines(rows))
    project.config["tasks"]["colours"] = {"train": "log.jsonl"}
    project.run(kinds=["data"])
    shot, item, *_ = read_examples(project.stage("data", "train").folder)
    shown = [turn.content for turn in Prompter(PromptRecipe(), [shot]).messages(item)]
    assert shown == [item.messages[0].content, f"{shot.messages[0].content}\n\nWhere to?", shot.answer, "Where to?"]
    project.runs["told"] = {"method": "prompt", "system": "Be brief."}
    with pytest.raises(InputError, match=r"runs\.told\.system: .* hold the items"):
        project.plan()


def test_a_follow_up_that_is_answered_by_copying_is_never_scored(tmp_path):
    def log(texts, second=LABELS.get):
        return [chat(*[text, LABELS[text], "Sure?", second(text)][:end]) for text in texts for end in (2, 4)]

    for splits in (Splits(tmp_path, log(TEXTS), test_size=30), Splits(tmp_path, log(TEXTS[30:]), log(HELD))):
        assert [len(example.messages) for example in splits["test"]] == [1] * 30
        assert (len(splits["train"]), splits.overlap.echoes) == (340, 30)
    assert len(Splits(tmp_path, None, log(HELD, lambda text: DRAW.choice(["north", "south"])))["test"]) == 60
    with pytest.raises(InputError, match="every gold repeats the reply before it, as at line 1"):
        Splits(tmp_path, log(TEXTS)[1::2])


def test_copies_in_a_test_file_count_once_where_nothing_trains(tmp_path):
    changes = (str, str.upper, "{}.".format, lambda text: f"{DRAW.randrange(10**6)} {text}")
    splits = Splits(tmp_path, None, [row(text, change) for text in TEXTS for change in changes])
    assert (len(splits["test"]), splits.count("test")) == (800, 200)


def test_every_split_that_is_scored_is_kept_out_of_training(tmp_path):
    other = {
        "test": list(map(row, HELD)),
        "validation": list(map(row, TEXTS[25:50])),
        "template": "Say where {text} is",
    }
    validation = [row(text, "{} please".format) for text in TEXTS[55:80]]
    splits = Splits(tmp_path, list(map(row, TEXTS)), list(map(row, TEXTS[50:60])), {"o": other}, validation=validation)
    assert splits.texts("train") == set(TEXTS[80:])
    assert (splits.texts("validation"), splits.texts("o/validation")) == (set(TEXTS[60:80]), set(TEXTS[30:50]))


def test_a_row_that_another_task_puts_in_other_words_is_removed(tmp_path):
    rows = [{"a": a, "b": b, "answer": a + b} for a in range(10) for b in range(10)]
    other = {"test": rows[:20], "template": "Add {b} to {a}."}
    splits = Splits(tmp_path, rows, [{"a": 10, "b": 10, "answer": 20}], {"o": other}, template="{a} + {b}")
    assert [example.row for example in splits["train"]] == rows[20:]


def test_a_group_stays_on_one_side_within_a_file_and_across_two(tmp_path):
    rows = [row(text, Customer="big" if place < 100 else f"c{place % 20}") for place, text in enumerate(TEXTS)]
    for seed in range(4):
        splits = Splits(tmp_path, rows, group="customer", test_size=18, validation_size=5, split_seed=seed)
        sides = [{example.row["Customer"] for example in splits[name]} for name in ("test", "validation", "train")]
        assert list(map(len, sides)) == [4, 1, 16] and len(set.union(*sides)) == 21
    splits = Splits(tmp_path, rows[:-1], [rows[-1] | {"Customer": " C19"}], group="customer")
    assert (len(splits["train"]), splits.overlap.grouped) == (195, 4)
    with pytest.raises(InputError, match="no column 'client' for the group"):
        Splits(tmp_path, rows, group="client")


def test_a_published_split_can_keep_its_near_duplicates_and_says_so(tmp_path):
    train = [row(HELD[0], str.upper), *(row(text, "{} please".format) for text in TEXTS)]
    splits = Splits(tmp_path, train, list(map(row, HELD)), near_duplicates="keep")
    assert (len(splits["train"]), splits.overlap.removed, splits.overlap.near) == (200, 1, 30)


def test_too_little_left_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(InputError, match=r"t-train\.jsonl: 190 rows repeat .* line 1 .* only 10 rows .* `group`"):
        Splits(tmp_path, [row(text, "Q: {}".format) for text in TEXTS], list(map(row, TEXTS[:190])))


def test_a_file_that_cannot_be_divided_is_refused_with_the_reason(tmp_path):
    with pytest.raises(InputError, match="belong together"):
        Splits(tmp_path, [row(text, shop="ours") for text in HELD], group="shop")


def numbered(count, make):
    return [dict(zip(("text", "label"), make(DRAW.randrange(100, 10**5)), strict=True)) for _ in range(count)]


HEALTHY = {
    "one template": numbered(600, lambda n: (f"Tell me whether the number {n} is even", n % 2)),
    "many templates": numbered(1000, lambda n: (f"{TEXTS[n % 25]} {n}", n // 25 % 2)),
    "a wording for each class": numbered(300, lambda n: (f"my {' '.join(WORDS[n % 6 :: 100])} order {n}", n % 6)),
    "comparisons": numbered(600, lambda n: (f"Is {n % 900} > {n // 111}?", n % 900 > n // 111)),
    "digits": numbered(600, lambda n: (" ".join(f"{n:b}"), n.bit_count() % 2)),
    "a keyword": numbered(600, lambda n: (WORDS[n % 20] + f" {filler(5)}" * (n % 7 > 0), n % 20)),
    "one passage, many questions": numbered(
        600, lambda n: (f"{' '.join(TEXTS[n % 20 :: 40])} {filler(6)}", n // 20 % 2)
    ),
    "few words": numbered(600, lambda n: (text := " ".join(DRAW.sample(WORDS[:12], 5)), WORDS[0] in text)),
    "morse": numbered(300, lambda n: (f"{n:b}".replace("0", ".").replace("1", "-"), n % 2)),
}


@pytest.mark.parametrize("rows", HEALTHY.values(), ids=HEALTHY)
def test_healthy_data_keeps_its_rows_and_its_items(tmp_path, rows):
    splits = Splits(tmp_path, rows, test_size=60)
    assert splits.overlap.removed <= len(rows) / 100
    assert splits.count("test") == len({example.prompt for example in splits["test"]}) == 60


@settings(max_examples=12)
@given(st.lists(st.sampled_from([*FAMILIES.values()][2:]), min_size=30, max_size=30), st.randoms(), st.integers(0, 3))
def test_the_order_of_the_rows_has_no_say_and_no_text_is_on_both_sides(families, draw, seed):
    rows = [each for text, (family, _) in zip(TEXTS, families, strict=False) for each in family(text)]
    found = []
    for order in (rows, draw.sample(rows, len(rows))):
        with tempfile.TemporaryDirectory() as folder:
            splits = Splits(Path(folder), order, split_seed=seed)
        found.append({split: sorted(example.prompt_id for example in splits[split]) for split in splits})
        assert not splits.texts("test") & splits.texts("train")
    assert found[0] == found[1]


@pytest.mark.parametrize("run", [SFT, {"method": "prompt", "shots": 1}, None], ids=["sft", "shots", "a baseline"])
def test_what_was_removed_is_in_the_record_and_the_conclusion(project, run, tmp_path, workers_here):
    train = [row(HELD[0]), row(HELD[1], str.upper), row(HELD[2], "Re: {}".format), *map(row, TEXTS[30:])]
    for name, rows in {"train": train, "test": list(map(row, HELD[:3]))}.items():
        (project.folder / f"{name}.jsonl").write_text(json_lines(rows))
        project.task[name] = f"{name}.jsonl"
    project.task["baseline"] = [] if run else "majority"
    project.runs.update({"mine": run} if run else {})
    board = project.run()
    overlap = board.overlap["colours"]
    assert (overlap.exact, overlap.normalised, overlap.repeats, overlap.near) == (1, 1, 1, 0)
    assert "3 training rows were removed" in " ".join([board.conclusions[0].text, *board.conclusions[0].notes])
    listed = json.loads((project.stage("data", "train").folder / "near-duplicates.jsonl").read_text())
    assert listed == {"test": HELD[2], "train": f"Re: {HELD[2]}", "place": "line 3"}
    if run is SFT:
        assert invoke("export", "mine", tmp_path / "out", "--results", project.results).exit_code == 0
        assert "3 training rows were removed" in (tmp_path / "out" / "README.md").read_text().split("## Scores")[1]
