"""A metric that the data or the grader cannot honour is refused by the plan, with the remedy."""

import json
import unicodedata

import pytest

from harness import SFT
from tuneproof.errors import InputError

MOODS = ["Negative", "Negative", "Neutral", "Positive"]


def use(project, keys, answer=lambda n: MOODS[n % 4], **fields):
    """Makes a task of 40 training rows and 12 test rows, whose fields are functions of their number."""
    fields = {"text": lambda n: f"tweet{n}", "answer": answer} | fields
    for split, numbers in {"test": range(12), "train": range(12, 52)}.items():
        rows = [{name: value(n) for name, value in fields.items()} for n in numbers]
        (project.folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    project.task.update(
        {"train": "train.jsonl", "test": "test.jsonl", "max_new_tokens": 20, "metric": "macro_f1"} | keys
    )


def refusal(project):
    with pytest.raises(InputError, match=r"tasks\.colours\.metric: ") as error:
        project.plan()
    return str(error.value)


@pytest.mark.parametrize("metric", ["accuracy", "macro-f1", "F1:Neutral", "f1", "f1:", ""])
def test_an_unknown_metric_gets_the_list(project, metric):
    project.task["metric"] = metric
    assert "'macro_f1'; 'balanced_accuracy'; and 'f1:CLASS'" in refusal(project)


@pytest.mark.parametrize("name", ["neutral", "NEUTRAL", "Nuetral", " Neutral"])
def test_a_near_miss_of_a_class_gets_its_spelling(project, name):
    use(project, {"metric": f"f1:{name}"})
    assert "Did you mean 'f1:Neutral'?" in refusal(project)


def test_an_unknown_class_gets_the_list(project):
    use(project, {"metric": "f1:spam"})
    assert "'Negative', 'Neutral', 'Positive'" in refusal(project)


def test_a_class_is_the_same_in_either_unicode_form(project):
    def fingerprint(form):
        use(project, {"metric": unicodedata.normalize(form, "f1:déçu")}, lambda n: ["de\u0301c\u0327u", "ravi"][n % 2])
        return project.stage("eval", "base").recipe.fingerprint

    assert fingerprint("NFC") == fingerprint("NFD")


def test_options_are_classes_by_their_letters_if_every_row_has_the_same(project):
    keys = {"choices": "options", "answer": "answer", "grader": "choice", "metric": "f1:neutral"}
    use(project, keys, options=lambda n: MOODS[1:])
    assert "Did you mean 'f1:B'?" in refusal(project)
    project.task["metric"] = "f1:B"
    assert project.plan().pending()
    use(project, keys, options=lambda n: MOODS[1:][:: -1 if n == 5 else 1])
    assert "line 6 has other options than line 1" in refusal(project)


@pytest.mark.parametrize(
    ("keys", "answer", "why"),
    [
        ({}, lambda n: f"reply{n}", "52 prompts have 52 different answers"),
        ({}, lambda n: "same", "needs 2 to 200 classes"),
        ({"grader": "exact"}, lambda n: MOODS[1:3] if n == 3 else MOODS[n % 4], "line 4 has several golds"),
        ({"grader": "labels"}, lambda n: "Neutral, Positive" if n == 3 else MOODS[n % 4], "line 4 has several golds"),
        ({"grader": "choice"}, lambda n: ["A", "B", "A, B"][n % 3], "line 3 has several golds"),
        ({"grader": "chrf"}, lambda n: MOODS[n % 4], "right or wrong by its answer"),
        ({"grader": "regex:Neg"}, lambda n: MOODS[n % 4], "right or wrong by its answer"),
        ({"grader": "number"}, lambda n: ["1", "1.0", "2"][n % 3], "as '1' and as '1.0'"),
        ({"metric": "f1:Rare"}, lambda n: "Rare" if n == 20 else MOODS[n % 4], "no item of that class in the test"),
        ({"test_limit": 1}, lambda n: MOODS[n % 4], "needs two classes, but the test split"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_place(project, keys, answer, why):
    use(project, keys, answer)
    assert why in refusal(project)
    del project.task["metric"]
    assert project.plan().pending()


@pytest.mark.parametrize("choosing", [{"keep": "best"}, {"learning_rate": [1e-3, 1e-2]}])
def test_the_validation_split_must_have_the_classes_only_if_it_is_scored(project, choosing):
    use(project, {"validation_size": 1})
    project.runs["sft"] = dict(SFT)
    assert project.plan().pending()
    project.runs["sft"] |= choosing
    assert "`validation_size`" in refusal(project)


@pytest.mark.parametrize(
    "body",
    ["return float(completion == row['answer'])", "return float(completion in row['answer'] and completion != '')"],
)
def test_a_function_that_ignores_the_answer_can_give_only_balanced_accuracy(project, body):
    use(project, {"grader": project.function(body)})
    assert "Make it compare the reply with `answer`" in refusal(project)
    project.task["metric"] = "balanced_accuracy"
    assert project.plan().pending()


def test_a_function_must_give_the_golds_full_marks(project):
    use(project, {"grader": project.function("return 0.9 * (completion == answer)"), "metric": "balanced_accuracy"})
    assert "only with full marks" in refusal(project)


def test_a_judge_can_give_only_balanced_accuracy_and_only_of_one_gold_a_prompt(project):
    judge = {"judge": project.config["model"], "rubric": "Right?"}
    use(project, {"grader": judge})
    assert 'set `metric = "balanced_accuracy"`' in refusal(project)
    use(project, {"grader": judge, "metric": "balanced_accuracy"}, text=lambda n: f"tweet{2 if n == 3 else n}")
    assert "line 4 has several golds" in refusal(project)


def test_classes_that_differ_only_in_letter_case_get_a_warning(project, capsys):
    use(project, {}, lambda n: "neutral" if n == 6 else MOODS[n % 4])
    assert project.plan().pending()
    assert "line 7: 'neutral' and 'Neutral' count as two classes" in capsys.readouterr().err
