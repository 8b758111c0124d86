import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuneproof.tasks.columns import Columns
from tuneproof.tasks.graders import exact, number
from tuneproof.tasks.scoring import open_scorer


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("$1,200.", "1200"),
        (r"So \boxed{18}. That took 3 steps.", "18"),
        (r"\boxed{\frac{1}{2}}", "0.5"),
        (r"\boxed{1{,}200}", "1,200"),
        ("18.00", "18"),
        ("-5", "-5"),
        ("-$5", "-5"),
        ("\N{MINUS SIGN}5", "-5"),
        ("48 + 24 = 72\n#### 72\nQuestion 2", "72"),
        ("10-5", "5"),
        ("42 - 25 = 17", "17"),
        ("The answer is 18. We used 3 boxes.", "18"),
        ("The answer is 3 + 4 = 7", "7"),
        (r"The answer is 18, so \boxed{18}", "18"),
        ("#### Step 1\nShe has 4 left.", "4"),
        ("Step 1: think. " * 2000 + "It costs 12 dollars.", "12"),
        ("1" * 5000, "1" * 5000),
    ],
    ids=lambda text: text[:20],
)
def test_number_finds_the_final_answer(completion, answer):
    assert number(completion, answer) == 1


@pytest.mark.parametrize(
    "completion",
    [
        "",
        "eighteen",
        "180",
        "-18",
        "1.8",
        "18 or 19",
        "17 or 18",
        "17 dollars, or maybe 18",
        "16, 17, 18",
        "16 17 18",
        r"\boxed{17} \boxed{18}",
        r"\boxed{17, 18}",
        "#### 17\n#### 18",
        "The answer is 18 or 19",
        "The answer is 17. No, the answer is 18.",
        "18, so 20",
    ],
)
def test_number_rejects_nothing_wrong_or_hedged(completion):
    assert number(completion, "18") == 0


@given(
    st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "It is {:,}.", "#### {}", "\\boxed{{{}}}", "{}.0"])
)
def test_number_reads_any_integer_in_any_usual_form(value, form):
    assert (number(form.format(value), str(value)), number(form.format(value + 1), str(value))) == (1, 0)


@given(st.text())
def test_graders_take_any_text_and_never_pass_an_empty_one(text):
    assert number(text, "18") in (0, 1)
    assert number("", text) == exact("", text) == exact(" ", text) == 0


def test_exact_ignores_only_the_whitespace_at_the_ends():
    assert [exact(text, "007") for text in (" 007\n", "7", "007.", "It is 007")] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("parameters", "body", "expected"),
    [
        ("completion", "return len(completion)", 3),
        ("*, answer, prompt", "return (answer, prompt) == ('4', '2 + 2')", 1),
        ("row, bonus=0.5", "print('noise')\nreturn row['weight'] + bonus", 2.5),
        ("**everything", "return len(everything)", 4),
    ],
)
def test_a_users_function_takes_the_arguments_that_it_wants(project, parameters, body, expected):
    project.function(body, parameters=parameters)
    examples = Columns().examples(iter([("", {"question": "2 + 2", "answer": 4, "weight": 2})]), "")
    with open_scorer("score", project.folder / "reward.py", 30) as score:
        assert score(examples, ["abc"]) == [expected]
