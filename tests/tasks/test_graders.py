import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuneproof.data.example import Example, Message
from tuneproof.errors import InputError
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.graders.built_in import exact
from tuneproof.tasks.graders.numbers import number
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


def graded(name, completion, answer, choices=()):
    prompt = (Message(role="user", content="?"),)
    example = Example(messages=prompt, answer=answer, target=answer, row={}, place="line 1", choices=choices)
    with open_scorer(name, 0.5 if name.startswith("regex") else 30) as score:
        return score([Episode.replying(example, completion)], StepInfo())[0].value


@pytest.mark.parametrize(
    ("name", "answer", "right", "wrong"),
    [
        (
            "choice",
            "B",
            ["B", "b", "(B)", "B.", "**B**", "B) Paris", r"\boxed{\text{B}}", "A cat? No. The answer is (B).",
             "Answer: B", '{"answer": "B"}', "I think so.\nB", "paris.", "The correct option is B because of A's size",
             "Option B", "I think it's B.", "Rome is in Italy, so B.", "b. paris", "B. Paris\n\nA is wrong."],
            ["", "A", "A or B", "B or C", "B, C", "A. Rome\nB. Paris\nC. Oslo", "Because", "Rome", "Both",
             "The answer is A. No, the answer is B.", r"\boxed{A}\boxed{B}", "B) Paris or C) Oslo", "It is not B.",
             "The answer is B. Paris, or C. Oslo", "Answer: B. Or maybe C", "It is A or B."],
        ),
        ("choice", "A", ["A", "The answer is A because of it."], ["A cat", "The answer is a mystery", "I do not"]),
        (
            "json",
            '{"a": [1, 2.50], "b": true}',
            ['{"b":true,"a":[1.0,2.5]}', 'Here:\n```json\n{"a": [1, 2.5], "b": true}\n```'],
            ["", '{"a": [1, 2.5], "b": 1}', '{"a": [2.5, 1], "b": true}', '{"a": [1, 2.5]}', "[" * 100_000,
             '{"a": [1, 2.5], "b": false} or {"a": [1, 2.5], "b": true}', '{"x": {"a": [1, 2.5], "b": true}', "NaN"],
        ),
        ("json", '[{"n": 1}, {"n": 2}]', ['<call>{"n": 1}</call><call>{"n": 2}</call>'], ['{"n": 1}']),
        (
            "math",
            r"\frac{1}{2}",
            ["0.5", "1/2", r"So it is $\boxed{\dfrac{2}{4}}$.", r"\frac12", "The answer is 0.5"],
            ["", "2", r"\boxed{1/3} \boxed{1/2}", "0.4 or 0.5", "no idea"],
        ),
        ("math", r"2\sqrt{3}", [r"\sqrt{12}", r"It is \(\sqrt{3} \cdot 2\)", r"The answer is 2\sqrt{3}."], ["2", "3"]),
        ("math", "3", ["The answer is 3 apples.", "So there are 3"], [r"The area is 3\pi", "The answer is 3!"]),
        ("math", "(1, 2)", ["Final answer: (1, 2)"], ["Final answer: 2"]),
        ("math", "x^2 + 2x + 1", ["(x+1)^2", r"\boxed{1 + 2x + x^{2}}"], ["x^2 + 1", "1"]),
        ("math", "2,400", ["2400", "It costs $2,400.", "#### 2,400"], ["400", "2.4"]),
        ("regex", r"(?i)colou?r", ["Color", " colour\n"], ["", "colors", "a colour"]),
        ("regex", ".*", ["x"], ["", " "]),
        ("regex:<a>(.*?)</a>", "18", ["So <a> 18 </a>", "<a>18</a><a>18</a>"], ["", "18", "<a>17</a><a>18</a>"]),
        (r"regex:^\d+$", "", ["12"], ["", "a 12"]),
        ("number", "18", ["<think>17 or 19</think>18", "Maybe 17.</think>\n18"], ["<think>18", "<think>18</think>"]),
        ("exact", "red", ["<think>\nblue\n</think>\n\nred"], ["<think>red</think>blue"]),
    ],
)  # fmt: skip
def test_each_grader_takes_one_right_answer_in_its_usual_forms(name, answer, right, wrong):
    options = ("Rome", "Paris", "Oslo")
    assert [text for text in right if graded(name, text, answer, options) != 1] == []
    assert [text for text in wrong if graded(name, text, answer, options) != 0] == []


@given(st.sampled_from(["exact", "number", "choice", "json", "regex:(.)"]), st.text('AB{}[]"1,.:() \n\\boxed#'))
def test_no_text_breaks_a_grader(name, text):
    assert graded(name, text, "1") in (0, 1)


def test_an_option_may_be_made_of_letters():
    options = ("O", "A", "AB", "A and B")
    assert [
        graded("choice", text, gold, options) for text, gold in [("B. A", "B"), ("D. A and B", "D"), ("A", "A")]
    ] == [1] * 3


def test_the_math_grader_does_not_execute_a_completion(tmp_path):
    call = f"open('{tmp_path}/made', 'w')"
    assert [graded("math", form.format(call), "1") for form in ("{}", "${}$", "\\boxed{{\\text{{{}}}}}")] == [0, 0, 0]
    assert not (tmp_path / "made").exists()


def test_a_pattern_that_never_ends_is_no_wrong_answer():
    with pytest.raises(InputError, match=r"gave no result within 0\.5 s on the example at line 1"):
        graded("regex:(a+)+$", "a" * 60 + "!", "a")
