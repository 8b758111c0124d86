"""Data that would give a meaningless score, or fail after the training, is refused by the plan. Healthy data is not."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

import tiny
from harness import SFT
from tuneproof.data.example import Message
from tuneproof.errors import InputError
from tuneproof.workers.models.rendering import Renderer

TEAMS = ["billing", "repairs", "sales"]


def use(project, keys=(), **files):
    """Makes a task of these rows, with a file for each split."""
    for split, rows in files.items():
        (project.folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    project.config["tasks"]["colours"] = {split: f"{split}.jsonl" for split in files} | {"max_new_tokens": 3}
    project.task.update(keys)


def tickets(count=30, start=0, **fields):
    rows = [{"text": f"ticket{n}", "label": TEAMS[n % 3]} for n in range(start, start + count)]
    return [row | {name: value(n) for name, value in fields.items()} for n, row in enumerate(rows)]


QUIZ = [{"question": f"q{n}", "choices": ["x", "y", "z"], "gold": n % 3, "level": n % 2} for n in range(30)]


@pytest.mark.parametrize(
    ("rows", "keys"),
    [
        (tickets(), {"template": "{text} [{Label}]", "answer": "label"}),
        (tickets(), {"prompt": "label", "answer": "label", "test_size": 1}),
        (tickets(team=lambda n: TEAMS[n % 3]), {"template": "{team}: {text}"}),
        (tickets(label_id=lambda n: n % 3), {"template": "{text} {label_id}"}),
        (tickets(meta=lambda n: {"n": n, "team": TEAMS[n % 3]}), {"template": "{text} {meta}", "answer": "meta.team"}),
        (tickets(work=lambda n: f"So.\n#### {TEAMS[n % 3]}"), {"template": "{text} {work}"}),
        (QUIZ, {"template": "{question} {gold}", "choices": "choices", "answer": "gold"}),
        (tickets(wrong=lambda n: "none"), {"choices": ["label", "wrong"], "answer": "label", "grader": "choice"}),
    ],
)
def test_a_prompt_that_shows_its_answer_is_refused(project, rows, keys):
    use(project, keys, train=rows)
    with pytest.raises(InputError, match=r"the model must not see|gives the answer away"):
        project.plan()


@pytest.mark.parametrize("key", ["template", "prefill"])
def test_a_prompted_run_must_not_show_the_number_of_the_right_option(project, key):
    use(project, {"grader": "choice"}, train=QUIZ)
    project.runs["hinted"] = {"method": "prompt", key: "{question} {gold}"}
    with pytest.raises(InputError, match=rf"runs\.hinted\.{key}: {{gold}} is each item's answer"):
        project.plan()


@pytest.mark.parametrize(
    ("rows", "keys"),
    [
        (tickets(text=lambda n: f"ticket{n} goes to {TEAMS[n % 3]}"), {"template": "Route: {text}"}),
        (tickets(label=lambda n: f"ticket{n}"), {"template": "Repeat: {text}"}),
        (tickets(label=lambda n: f"ticket{n}"), {}),
        (tickets(teams=lambda n: TEAMS), {"template": "{text} One of {teams}"}),
        (tickets(guess=lambda n: TEAMS[n % 3 if n % 9 else 1]), {"template": "{text} {guess}"}),
        (QUIZ, {"template": "{question} {level} {choices}", "choices": "choices", "answer": "gold"}),
    ],
)
def test_an_answer_within_a_text_or_among_options_is_healthy(project, rows, keys):
    use(project, keys, train=rows)
    assert project.plan().pending()


def test_a_users_grader_decides_whether_a_shown_answer_matters(project):
    keys = {"template": "{text} without the word {label}", "answer": "label", "target": "text"}
    use(
        project,
        keys | {"grader": project.function("return bool(completion) and answer not in completion")},
        train=tickets(),
    )
    assert project.plan().pending()
    use(
        project,
        {"template": "{text} {label}", "answer": "label", "grader": project.function("return completion == answer")},
        train=tickets(),
    )
    with pytest.raises(InputError, match="the model must not see"):
        project.plan()


@pytest.mark.parametrize("split", ["test", "validation"])
@pytest.mark.parametrize(
    ("label", "message"),
    [
        (lambda n: -1, "every answer is '-1'"),
        (lambda n: "withheld", "every answer is 'withheld'"),
        (lambda n: "?" if n == 4 else TEAMS[n % 3], r"line 5: the answer is '\?'"),
        (lambda n: n % 3, "Spell the labels alike"),
    ],
)
def test_held_out_labels_that_training_never_has_are_refused(project, split, label, message):
    use(project, train=tickets(), **{split: tickets(9, start=100, label=label)})
    project.runs["sft"] = SFT | ({"evaluate_every": 4} if split == "validation" else {})
    with pytest.raises(InputError, match=rf"{split}\.jsonl.*{message}"):
        project.plan()


@pytest.mark.parametrize(
    ("trained", "tested", "grader"),
    [
        (lambda n: TEAMS[n % 3], lambda n: "sales", "exact"),
        (lambda n: TEAMS[n % 3], lambda n: "legal" if n == 4 else TEAMS[n % 3], "exact"),
        (lambda n: f"reply {n}", lambda n: f"other {n}", "exact"),
        (lambda n: n % 3, lambda n: n % 3 - 1, "number"),
        (lambda n: n % 3, lambda n: n % 3 + 5, "exact"),
    ],
)
def test_a_rare_class_or_a_new_answer_is_healthy(project, trained, tested, grader):
    use(project, {"grader": grader}, train=tickets(label=trained), test=tickets(9, start=100, label=tested))
    assert project.plan().pending()


def test_where_a_question_came_from_is_no_rival_to_its_category(project):
    use(project, train=[{"question": f"q{n}", "category": TEAMS[n % 3], "source": "web"} for n in range(30)])
    assert project.plan().pending()


@pytest.mark.parametrize("size", [9, 1100])
def test_a_held_out_prompt_is_counted_as_the_worker_counts_it(project, model, size):
    overhead = len(Renderer.load(model).prompt([Message(role="user", content="red")])) - 1
    fitting = tiny.SIZES["max_position_embeddings"] - overhead - 3
    for words in (fitting, fitting + 1):
        test = tickets(size, start=100, text=lambda n, words=words: "red " * words if n == 7 else f"item{n}")
        use(project, train=tickets(), test=test)
        if words == fitting:
            assert project.plan().pending()
    with pytest.raises(InputError, match=r"test\.jsonl, line 8 has 126 tokens, and with 3 new ones"):
        project.plan()


def test_shots_that_cannot_fit_are_refused(project):
    project.runs["shots"] = {"method": "prompt", "shots": 40}
    with pytest.raises(InputError, match=r"runs\.shots: .* Lower `shots`"):
        project.plan()


@pytest.mark.parametrize("where", ["nowhere", "unused", "text", "label", "system", "padding"])
def test_a_token_without_an_embedding_is_refused_where_it_is_used(project, model, tmp_path, where):
    tokenizer = AutoTokenizer.from_pretrained(folder := shutil.copytree(model, tmp_path / "grown"))
    tokenizer.add_special_tokens({"pad_token": "<new>"}) if where == "padding" else tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    rows = tickets(1200)
    rows[601] |= {where: "a <new> one"} if where in ("unused", "text", "label") else {}
    use(project, {"system": "<new>"} if where == "system" else {}, train=rows)
    project.config["model"] = str(folder)
    project.runs["sft"] = SFT
    if where in ("nowhere", "unused"):
        assert project.plan().pending()
        return
    with pytest.raises(InputError, match=r"more tokens .* than the model has embeddings .*'<new>'"):
        project.plan()
