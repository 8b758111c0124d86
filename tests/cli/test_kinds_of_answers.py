"""Sets of labels, several right options, code and ordered lists, through `examples`, `init`, `plan` and `grade`."""
# ruff: noqa: RUF001

import json
import random
import runpy
import tomllib
import unicodedata

import pytest

from harness import invoke
from tuneproof.data.cells import as_text
from tuneproof.data.example import Example, Message
from tuneproof.data.references import read_supervised
from tuneproof.errors import InputError
from tuneproof.tasks.grader_suggestion import CODE, ORDERED, suggest_grader
from tuneproof.workflow.rounds import Rounds

COLOURS = ["red", "green", "blue", "grey", "pink"]


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def printed(*command):
    return [json.loads(line) for line in invoke(*command).stdout.splitlines()]


def some_colours(number, count=None):
    return random.Random(number).sample(COLOURS, count or 1 + number % 3)


def use(project, rows):
    write(project.folder / "train.jsonl", rows[8:])
    write(project.folder / "test.jsonl", rows[:8])
    project.task.update(train="train.jsonl", test="test.jsonl", max_new_tokens=24)


@pytest.mark.parametrize("column", ["label", "answer"])
def test_a_list_of_labels_is_one_answer_and_needs_its_grader(project, column):
    rows = [{"text": f"see {number}", column: some_colours(number)} for number in range(32)]
    shown = printed("examples", write(project.folder / "all.jsonl", rows))
    assert [json.loads(example["answer"]) for example in shown] == [row[column] for row in rows]
    assert not any("alternatives" in example for example in shown)
    use(project, rows)
    with pytest.raises(InputError, match='Set `grader = "labels"`'):
        project.plan()
    for grader in ("exact", "labels"):
        project.task["grader"] = grader
        project.plan()


def test_a_guess_earns_the_f1_of_its_set_and_sft_is_taught_the_whole_set(project):
    sets = [["red", "blue"], ["red", "blue"], ["blue", "red"], ["red"]]
    use(project, [{"text": f"see {number}", "tags": sets[number % 4]} for number in range(32)])
    project.task.update(answer="tags", grader="labels", baseline="majority")
    assert next(row.score for row in project.run().rows if row.run == "majority") == pytest.approx(11 / 12, abs=1e-4)
    taught = {example.target for example in read_supervised(project.stage("data", "train").folder)}
    assert taught == set(map(json.dumps, sets))


def test_grade_asks_what_a_list_means(tmp_path):
    file = write(tmp_path / "a.jsonl", [{"completion": "red", "answer": ["red", other]} for other in COLOURS[1:]])
    with pytest.raises(InputError, match="look like sets of labels"):
        invoke("grade", file)
    assert [printed("grade", file, "--grader", name)[0]["score"] for name in ("exact", "labels")] == [1, 2 / 3]
    write(file, [{"completion": "grey", "answer": ["gray", "grey"]}])
    assert printed("grade", file)[0]["score"] == 1 and "any one text" in invoke("grade", file).stderr


@pytest.mark.parametrize(
    ("several", "one"),
    [(["C", "A"], "B"), ("AC", "B"), ("A, C", "B"), ([0, 2], [1]), (["owl", "lark"], "eel"), ("['A', 'C']", "['B']")],
)
@pytest.mark.parametrize("options", [["owl", "eel", "lark"], ["A) owl", "B) eel", "C) lark"]])
def test_several_right_options_mean_them_all_and_options_are_lettered_once(tmp_path, several, one, options):
    rows = [{"question": f"Pick {n}", "options": options, "answer": gold} for n, gold in enumerate([several, one])]
    first, second = printed("examples", write(tmp_path / "a.jsonl", rows))
    assert first["messages"][0]["content"] == "Pick 0\nA. owl\nB. eel\nC. lark"
    assert (first["answer"], second["answer"], first.keys()) == ("A, C", "B", {"messages", "answer", "choices"})


def test_a_ranking_of_all_options_is_no_set_of_them(tmp_path):
    rows = [{"question": "Lightest first", "options": ["owl", "eel", "lark"], "answer": "C, A, B"}]
    assert printed("examples", write(tmp_path / "a.jsonl", rows))[0]["answer"] == "C, A, B"


def test_likelihood_refuses_several_right_options(project):
    golds = [["A", "C"], ["B"]]
    use(project, [{"question": f"see {n}", "options": COLOURS, "answer": golds[n % 2]} for n in range(32)])
    project.plan()
    project.task.update(grader="likelihood", choices="options")
    with pytest.raises(InputError, match="A, C are all right"):
        project.plan()


def suggested(answer, prompt="Item {n}", column="answer"):
    examples = []
    for number in range(60):
        value = answer(number) if callable(answer) else answer.replace("{n}", str(number))
        turns = (Message(role="user", content=prompt.replace("{n}", str(number))),)
        text = as_text(value)
        examples.append(Example(messages=turns, answer=text, target=text, row={column: value}, place=""))
    return suggest_grader(examples, column)[0]


KINDS = {
    CODE: [
        "SELECT name FROM staff WHERE age > {n}", "select count(*) from t{n};", "select a from t{n}",
        "WITH old AS (SELECT {n}) SELECT * FROM old", "UPDATE staff SET age = {n}", "MATCH (a)-->(b) RETURN {n}",
        "def add(x):\n    return x + {n}", "    return sorted(xs)[{n}]", "Try this:\n```\nputs {n}\n```",
        "int f() { return {n}; }", "const f = (x) => x + {n};", "df.head({n})", "print(sum(range({n})))",
        "find . -size {n}", "cat $A{n} $B | wc", "=SUM(A1:A{n})", "<ul><li>item {n}</li></ul>",
        r"^[a-z]+\d{{n}}(x|y)$", "(count (filter (> age {n})))", "# 求和\ndef f(x):\n    return x + {n}",
        lambda n: [f"SELECT {n}", f"SELECT {n} + 0"],
    ],
    ORDERED: [
        "{n}, 70, 95", "3 {n} 7 9", "mill -> barn {n} -> river", "1. Boil the water.\n2. Wait {n} minutes.",
        lambda n: " > ".join(some_colours(n, 4)), lambda n: some_colours(n, 5), lambda n: ", ".join(some_colours(n, 5)),
        lambda n: ["O", "O", f"B-{n % 7}", "O"],
    ],
    "labels": [
        some_colours, lambda n: json.dumps(some_colours(n)), lambda n: ", ".join(some_colours(n)),
        lambda n: "|".join(sorted(some_colours(n))), lambda n: some_colours(n) if n % 5 else [],
        lambda n: some_colours(n) if n % 2 else "red",
    ],
    "f1": ["Mill {n}, France", "Paris (France) {n}", "Select committee {n}", lambda n: [f"mill {n}", f"the mill {n}"]],
    "chrf": [
        "Select the blue one from the menu, and then wait {n} minutes.", "It is cheap, clean, quiet and {n} years old.",
        "the mill - a ruin since {n} - stands by the river (see the map);",
        "河边有{n}家餐馆，价格便宜，环境很好，欢迎大家周末来品尝。",
    ],
    "math": [r"\frac{{n}}{7}", r"$f(x) = x^{n}$", r"\sqrt{{n}}, \sqrt{2}, 3"],
    "exact": [
        lambda n: ["Yes", "No", "Yes, partly"][n % 3], "AB-{n}", "2024-01-{n}",
        lambda n: ["home > garden > tools", "home > kitchen > pans"][n % 2],
    ],
}  # fmt: skip


def test_no_overlap_is_suggested_for_code_or_ordered_lists():
    found = [(kind, index, suggested(answer)) for kind in KINDS for index, answer in enumerate(KINDS[kind])]
    assert [(kind, index, given) for kind, index, given in found if given != kind] == []
    assert suggested("apple fig{n} pear", prompt="Sort these words: pear fig{n} apple") == ORDERED
    assert suggested(lambda n: some_colours(n, 2 + n % 3), prompt="Rank the colours of flag {n}") == ORDERED
    assert suggested(lambda n: some_colours(n, 2 + n % 3), column="steps") == ORDERED
    assert suggested(lambda n: ["AC", "B", "BD"][n % 3], prompt="{n}? A. w B. x C. y D. z") == "labels"
    assert suggested(lambda n: random.Random(n).sample("ABCD", 4), prompt="{n}? A. w B. x C. y D. z") == ORDERED
    assert suggested(lambda n: ["DE", "BE", "CH"][n % 3]) == "exact"


@pytest.mark.parametrize(
    ("answer", "is_sandboxed"), [("SELECT age FROM staff WHERE id = {}", True), ("4, {}, 9", None)]
)
def test_init_writes_a_skeleton_that_scores_nothing_until_it_is_written(tmp_path, model, answer, is_sandboxed):
    data = write(tmp_path / "a.jsonl", [{"question": f"see {n}", "answer": answer.format(n)} for n in range(30)])
    new = tmp_path / "new"
    assert "Write its function" in invoke("init", new, "--data", data, "--model", model).stdout
    task = tomllib.loads((new / "pipeline.toml").read_text())["tasks"]["a"]
    assert (task["grader"], task.get("executes_output")) == ("grading.py:score", is_sandboxed)
    with pytest.raises(NotImplementedError):
        runpy.run_path(str(new / "grading.py"))["score"]("x", "x", {})
    (new / "pipeline.toml").rename(new / "kept.toml")
    with pytest.raises(InputError, match=r"grading\.py: it is there already"):
        invoke("init", new, "--data", data, "--model", model)
    if not is_sandboxed:
        with pytest.raises(InputError, match="write this function"):
            Rounds(new / "kept.toml", tmp_path / "results")


def test_a_class_is_one_class_in_either_unicode_form(project):
    names = [unicodedata.normalize(form, "café") for form in ("NFC", "NFD")] * 2 + ["bar"] * 3
    use(project, [{"text": f"see {number}", "label": names[number % 7]} for number in range(43)])
    project.task.update(baseline="majority")
    assert next(row.score for row in project.run().rows if row.run == "majority") == 5 / 8


@pytest.mark.parametrize(
    "topics", [("运费太贵", "屏幕碎了"), ("ค่าส่งแพง", "จอแตก"), ("送料が高い", "画面が割れた"), ("दिल", "दाल")]
)
def test_the_words_baseline_reads_any_script(project, topics):
    gap = " " * (topics[0] == "दिल")
    rows = [{"text": f"{chr(0x4E20 + n)}{gap}{topics[n % 2]}{gap}{n}", "label": COLOURS[n % 2]} for n in range(32)]
    use(project, rows)
    project.task.update(baseline="words")
    assert next(row.score for row in project.run().rows if row.run == "words") == 1


@pytest.mark.parametrize("place", ["train", "test"])
def test_init_leaves_room_for_the_longest_gold_however_rare(tmp_path, model, place):
    from tokenizers import Tokenizer

    longest = "a " * 30 + "car"
    for name in ("train", "test"):
        rows = [{"text": f"{name} {number}", "label": COLOURS[number % 3]} for number in range(300)]
        write(tmp_path / f"{name}.jsonl", rows + [{"text": "odd", "label": longest}] * (name == place))
    files = ["--data", tmp_path / "train.jsonl", "--test", tmp_path / "test.jsonl"]
    invoke("init", tmp_path / "new", *files, "--model", model)
    written = tomllib.loads((tmp_path / "new" / "pipeline.toml").read_text())["tasks"]["train"]["max_new_tokens"]
    needed = len(Tokenizer.from_file(str(model / "tokenizer.json")).encode(longest)) + 1
    assert needed <= written < 2 * needed


@pytest.mark.parametrize(("answer", "is_taught"), [("red " * 70 + "{}", False), ("red " * 70 + "\n#### {}", True)])
def test_a_limit_that_cuts_right_replies_off_is_refused_unless_it_is_set(project, capsys, answer, is_taught):
    use(project, [{"text": f"see {number}", "answer": answer.format(number % 4)} for number in range(32)])
    del project.task["max_new_tokens"]
    if is_taught:
        project.plan()
        project.runs["sft"] = {"method": "sft", "steps": 2}
    with pytest.raises(InputError, match="cut off at 64 tokens"):
        project.plan()
    project.task["max_new_tokens"] = 8
    project.plan()
    assert capsys.readouterr().err.count("cut off at 8 tokens") == 1
