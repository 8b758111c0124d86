import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuneproof.data.example import Example, Message
from tuneproof.errors import InputError
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.graders.exact import exact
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
        "The answer is 17. Or maybe the answer is 18.",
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
             "The answer is A. The answer is B.", r"\boxed{A}\boxed{B}", "B) Paris or C) Oslo", "It is not B.",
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


@pytest.mark.parametrize(
    ("name", "answer", "right", "wrong"),
    [
        (
            "number",
            "7",
            [r"\boxed{7\text{ cm}^2}", r"\boxed{7^\circ}", r"\boxed{x = 7}", "It covers 7 m².", r"\boxed{\textbf{7}}",
             "The answer is 7!", "<answer>7</answer> in 2 steps", r"\boxed{7\,\%}", "Sum:\n* 7", "It is **7**"],
            [r"\boxed{7\sqrt{3}}", r"\boxed{\sqrt{7}}", r"\boxed{7^{2}}", r"\boxed{2^7}", r"\boxed{7\pi}", "7π", "√7",
             r"It is $3\sqrt{7}$", r"\boxed{\frac{\sqrt{2}}{7}}", r"\boxed{\frac{7}{\pi}}", r"\boxed{7 + 2}", "7²",
             r"\boxed{7 - \sqrt{2}}", r"\boxed{7!}", r"\boxed{7x}", r"\boxed{x-7}", r"\boxed{\ln 7}", r"\boxed{7^n}",
             r"\boxed{7 \times 10^{2}}", r"\boxed{7\frac{1}{3}}", r"\boxed{7.\overline{3}}", r"\boxed{\pi/7}",
             "<answer>6</answer><answer>7</answer>"],
        ),
        ("number", "2.25", [r"\boxed{2\frac{1}{4}}", r"2 \dfrac14", "2 1/4", "2¼", r"\frac{4.5}{2}"], ["2", "1/4"]),
        ("number", "-2.25", [r"\boxed{-2\tfrac{1}{4}}"], [r"\boxed{2\frac{1}{4}}"]),
        ("number", "5.25", [], [r"\boxed{2\frac{1}{4}}"]),
        (
            "number",
            "64000",
            [r"\boxed{64,\!000}", r"\boxed{64\,000}", r"\boxed{64\ 000}", "64\u202f000", r"\boxed{6.4\times10^4}",
             r"6.4 \cdot 10^{4}", "6.4 x 10⁴", r"\boxed{40^{3}}", r"\boxed{\$64{,}000}"],
            [r"\boxed{64\,001}", r"6.4 \times 10^{-4}"],
        ),
        (
            "number",
            "52",
            ["**Final Answer:**\nShe owns 52 stamps.", "Answer: It takes **52** days to read 4 books.",
             "Answer: He has 52 (that is 4 sets).", "The answer is 52 stamps and 4 albums", "52^o"],
            ["Final Answer:\nAfter 52 weeks she owns 4 stamps.", "Answer: She owns 51 or 52 stamps.",
             "Answer: He is 53, not 52.", "Answer: She needs 60 cups, 52 more than before.", r"\boxed{x \le 52}",
             r"\boxed{\pm 52}", r"\boxed{52:3}", r"\boxed{52n+1}"],
        ),
        ("number", r"7\sqrt{3}", [], [r"7\sqrt{3}", r"2\sqrt{5}", "7"]),
        ("math", "5e4", [r"\boxed{50000}", r"\boxed{5 \times 10^{4}}", "5E+4", "It is 0.5e5"], [r"\boxed{4e5}", "20"]),
        ("math", "0.0015", ["1.5e-3", r"\boxed{1.5\cdot10^{-3}}", r"\frac{3}{2000}"], ["1.5e3", "3e-1.5"]),
        ("math", "3e-1", ["0.3", r"\boxed{-1 + 3e}"], ["1e-3", "3"]),
        (
            "math",
            "0.00000003",
            ["3e-8", r"\boxed{3 \times 10^{-8}}", r"\frac{3}{10^8}"],
            [r"\boxed{0.00000001}", "0", "0.0", "3.1e-8", r"\frac{1}{10^8}"],
        ),
        ("math", r"6.6 \times 10^{-34}", ["6.6e-34"], [r"\boxed{6.7 \times 10^{-34}}", "0"]),
        ("math", r"\frac{1}{3}", ["0.333333", r"The error is 0.0000001, so \boxed{0.333333}"], ["0.33"]),
        ("math", "9/4", ["2 1/4", r"\boxed{2 1/4}", r"2\frac{1}{4}", "2¼", "The answer is 2 1/4"], ["1/2", "21/4"]),
        (
            "math",
            "58",
            ["<answer>58</answer>", "2 + 3\n<answer>\n$58$\n</answer>", r"<answer>\boxed{58}</answer>",
             "It covers 58 cm²", r"Put it in \boxed{}. The answer is 58"],
            ["58 <answer>57</answer>", "<answer>57</answer><answer>58</answer>", r"58\sqrt(2)", "58 sqrt(2)", "58√2",
             r"\boxed{58\sqrt(2)}", "58π", "58 pi", r"58\unknown{", r"\boxed{58 \frac{}}"],
        ),
        ("math", r"4\sqrt{2}", [r"4\sqrt(2)", "4*sqrt(2)", "4√2", "The answer is sqrt(32)."], ["4", "2", "4 sqrt 3"]),
        ("math", r"\frac{\pi}{2}", ["π/2", "pi/2"], ["2"]),
        (
            "choice",
            "(N)",
            ["N", "So the answer is (N).", r"\boxed{N}", "Answer: N. U.S. law", "n"],
            ["M", "The answer is (M).", "N or P", "Answer: B", "No"],
        ),
        ("choice", "Q", ["Q", "It must be (Q)."], ["R"]),
        (
            "choice",
            "C",
            ["答案\uff1aC", "答案是C。", "所以正确答案为\uff08\uff23\uff09", "答案\uff1aC选项",
             "答えはCです。", "정답은 C입니다", "Ответ: C", "La respuesta correcta es la C.", "Réponse : C",
             "Die Antwort ist C, denn A ist falsch.", "Q: which?\nC", "Answer: C, T cells",
             "A项错误\n所以是 C", "B细胞\nC", "Cです", "X\nC", "C\nP. aeruginosa needs phosphorus (P)"],
            ["答案\uff1aA", "答案\uff1aC或D", "答案是C、D", "Antwort: C oder D", "The answer is C or M",
             r"\boxed{C} \boxed{M}", "Answer: C, M", "(L) Vitamin C", "L) Vitamin C"],
        ),
    ],
)  # fmt: skip
def test_each_grader_reads_other_notations_whole(name, answer, right, wrong):
    assert [text for text in right if graded(name, text, answer) != 1] == []
    assert [text for text in wrong if graded(name, text, answer) != 0] == []


@given(
    st.lists(st.sampled_from([*"0129 ./^{}-e,²½", r"\frac", r"\times", "10^", r"\boxed{", "Answer: He "])).map("".join)
)
def test_no_notation_breaks_the_number_grader(text):
    assert number(text, "1") in (0, 1)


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
