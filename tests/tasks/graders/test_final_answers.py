"""Which part of a reply the graders take for its answer, and when they take none."""
# ruff: noqa: RUF001

import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuneproof.data.example import Example, Message
from tuneproof.tasks.contract import Episode
from tuneproof.tasks.graders.built_in import built_in

OPTIONS = ("Rome", "Paris", "Oslo", "Bern")


def episode(reply, answer, choices=(), prompt=""):
    turns = (Message(role="user", content=prompt),)
    example = Example(messages=turns, answer=answer, target=answer, row={}, place="line 1", choices=choices)
    return Episode.replying(example, reply)


def score(grader, *arguments, **keys):
    return built_in(grader).score(episode(*arguments, **keys))


def misread(grader, expected, answer="1", choices=()):
    """Return each reply that is not read as the key that it is listed under, with what it is read as."""
    read = built_in(grader).read
    found = [(reply, read(episode(reply, answer, choices)), due) for due in expected for reply in expected[due]]
    return [(reply, str(given)) for reply, given, due in found if str(given) != str(due)]


WORKINGS = [
    "A tray holds 6 buns. There are 4 trays. So there are 24 buns.",
    "A tray holds 6 buns.\nThere are 4 trays.\nThat makes 24.",
    "6 buns are on each tray. There are 4 trays. That makes 24.",
    "4 trays of 3 buns is 4 * 3 = 12 buns. Twice that is 24.",
    "6 + 6 = 12. 12 * 2 = 24.",
    "1. Add 5 and 7.\n2. Double it.\nThat makes 24.",
    "Step 1: add 5 and 7. Step 2: double it, to get 24.",
    "We have $x = 12$. Then $2x = 24$.",
]
LEAD_INS = [
    "Step-by-Step Answer: ",
    "Answer: ",
    "**Answer:**\n\n",
    "To find the answer:\n",
    "#### 1. Count the buns\n",
    "Schritt-für-Schritt-Antwort: ",
    "逐步解答：",
]


@pytest.mark.parametrize("grader", ["number", "math"])
def test_a_mark_that_opens_the_working_is_no_answer(grader):
    replies = [lead + work + end for lead in LEAD_INS for work in WORKINGS for end in ("", " The answer is 24.")]
    assert [reply for reply in replies if score(grader, reply, "24") != 1] == []


def test_number_takes_the_last_marked_answer_and_none_that_is_ambiguous():
    expected = {
        24: [
            "The answer is 23. No, the answer is 24.", "The answer is 23, no wait, the answer is 24",
            "First I got \\boxed{23}, but I miscounted. It is \\boxed{24}.", "Answer: 23\nFinal answer: 24",
            "\\boxed{23}\nThat was wrong.\n#### 24", "\\boxed{24}\nTo check the answer: 24 + 2 = 26",
            "\\boxed{24}. This answer is in line with the 3 rules.", "The answer is 24 since 24 + 2 = 26.",
            "Answer: 24 miles per hour. That is 48 in 2 hours.", "Answer: $24\n\nWe took 3 steps.",
            "Answer: 24, because 26 - 2 = 24 after 3 days", "Answer: She has 24 buns.\n\nExplanation: 6 on each of 4.",
            "Final answer: She has 24 buns. It took 3 steps.", "The answer is about 24. We used 3 trays.",
            "Final answer: 20 + 4 = \\boxed{24}", "Answer: After 4 weeks she has \\boxed{24}.",
            "Answer: x = 24\nIn 2 steps.", "Answer: She bakes 6 * 4 = 24 buns.", "So she has **24** buns after 4 days.",
            "Answer:\n\\[\n24\n\\]\nIn 2 steps.", "#### 1) Count\n6\n#### 2) Multiply\n6 * 4 = 24",
            "#### 24 buns\nQuestion 2", "<answer>24", '{"answer": 24, "steps": 3}',
            "The answer is found by doubling 12. That makes 24.", "The answer is 24. So the answer is 24.",
            "Answer: 24 m²\nIt took 2 steps", "**Answer:** 24%\nOf 50, 12 did.", "The answer is: **24**. See step 2.",
            "Answer: 24 (6 x 4)\nIn 2 steps", "Answer: 24 - she had 26 and ate 2.",
            "<answer>She has 24 buns.</answer> 2", "Answer: 24\n\nWe have 96 / 4. So it is shared among 4.",
            "Answer: She has 24 buns.\n\nNote: a tray holds 6.", "**3.** She has 24", "It is **24.** Done",
            "The answer to your question is 24, which is 2 more.",
        ],
        20: [
            "Answer:\n- 4 jars\n- 5 crates\n- in all 20", "Answer: 4 jars.\nThen 16 more.\nSo 20 in all.",
            "### Final Answer\n20\n\nIn 3 steps", "#### 1\nCount 4 jars\n#### 2\nSo 20",
            "The answer is 5 jars * $4 = $20.", "If the answer is 19, then 19 + 1 is odd. So it is 20.",
            "The answer is 20 (20 + 2 = 22).",
        ],
        None: [
            "The answer is 2 times 12, which is 24.", "Answer: After 4 weeks she owns 24 stamps.",
            "Answer: She owns 24 stamps after 4 weeks.", "Answer: 23\nAnswer: 24",
            "It is \\boxed{23} or perhaps \\boxed{24}", "x = \\boxed{3}, y = \\boxed{24}",
            "The answer is 23 or the answer is 24", "The answer is not 24.", "The answer is 23 to 24.",
            "The answer is 23-24", "The answer is between 23 and 24.", "They meet at 3:24.", "答案是23或24",
            "Die Antwort ist 23 oder 24.", "\\boxed{24\\sqrt{2}}", "The answer is 23. Alternatively, \\boxed{24}",
            "\\boxed{23 \\text{ or } 24}",
        ],
    }  # fmt: skip
    assert misread("number", expected) == []


def test_number_reads_the_numbers_of_other_languages():
    expected = {
        -12: ["结果为-12度", "気温は－１２度です", "답은-12입니다", "คำตอบคือ-12", "答案是负12", "It is –12.",
            "The answer is minus 12"],
        12: ["答案是12。他买了3个。", "答：他还剩12个。", "重12千克", "정답은 12입니다. 3단계였습니다.", "উত্তর হল ১২।",
             "उत्तर १२ है", "الجواب هو ١٢", "Ответ: 12. Было 3 шага.", "La respuesta es 12. Son 3 pasos.",
             "Jibu ni 12. Hatua 3.", "12 miles", "20元-8元=12元"],
        "5/2": ["Die Antwort lautet 2,5.", "Es sind 2,50 €", "۲٫۵", "２．５", "2分の5", "\\boxed{2{,}5}",
            "Ответ: 2,500"],
        "1/8": ["0,125"],
        32000: ["共3万2000人", "3万2千円", "3.2万", "3万2", "3만 2천 원", "32 000 €", "32'000",
                "Die Antwort ist 32.000.", "32 thousand", "La respuesta es 32.000", "La respuesta es 32,000",
                "La réponse est 32,000", "32 тыс. рублей", "٣٢٬٠٠٠", "３２，０００"],
        "64001/2": ["32.000,5", "32 000,50", "32,000.5"],
        2500000: ["$2.5 million", "2,5 Millionen", "250万", "25,00,000", "25 lakh", "2.500.000",
            "\\boxed{2.5\\text{ million dollars}}"],
        325000000: ["3億2500万", "3億2千500万円", "3.25亿"],
        "9/8": ["1.125"],
    }  # fmt: skip
    assert misread("number", expected) == []


def test_choice_takes_the_last_marked_letter_and_none_that_is_ambiguous():
    walk = "A) too far south\nB) fits\nC) too far north"
    expected = {
        "B": [
            f"Let us try each answer:\n\n{walk}\n\nANSWER: B", f"Answer:\n{walk}\n\nSo it is B.", f"{walk}\nB",
            "The answer is A. No, the answer is B.", "\\boxed{A} was my guess, but it is \\boxed{B}",
            "Step-by-Step Answer: A is in Italy. B is in France. The answer is B.",
            "Answer: A is in Italy. B fits. So B.", "A is in Italy.\nSo it must be B.",
            "Answer: B is correct. A is wrong.", "Answer: B) Paris\nA) is in Italy",
            "#### A\nIn Italy.\n#### B\nIn France.\n#### C\nIn Norway.\n\nSo B.", "#### B", "Answer:\nB",
            "Answer: B fits best", "The answer is B.\n\nTo check each answer:\nA) Italy\nB) France",
            "<answer>B</answer>", "<answer>\nParis\n</answer>",
            "The answer is B. The other answers are A, C and D, which are wrong.",
            "The answer is B. A wrong answer is C.", "The correct answer is:\n\n**B. Paris**\n\nA. Rome is in Italy.",
            "正确选项是B", "故选B。", "Answer: 'B'",
        ],
        "A": ["Answer: A. Rome\n\nB. Paris is in France.", "The answer is A) Rome", "Answer:\nA",
              "**Answer:**\nA. Rome\n\n**Explanation:**\n- Option B: in France",
              "The correct answer is:\n\nA) Rome\n\nThe others are not in Italy:\nB) Paris\nC) Oslo"],
        None: [
            f"Let us try each answer:\n\n{walk}\n\nSo B fits.", f"Answer: {walk}",
            "Answer: A) too far, B) fits, C) too cold.", "Answer: A is in Italy. B is in France.",
            "Answer: A is not right.", "Answer: B) Paris, C) Oslo", "Answer: A\nAnswer: B",
            "The answer is A or the answer is B", "#### Option A\nNo.\n#### Option B\nYes.",
            "Answer:\nB) Paris\nD) Bern", "It can't be A.", "A) no\nB) yes\n\nSo we can rule out A.",
            "Answer: A. Rome\nB. Paris", "解答：A错误，B正确。", "Check each answer:\n- A: no\n- B: yes",
            "Answer: Option A is too far south. Option B fits.",
            "Let us see what the answer is:\nA) too far\n\nB) fits",
        ],
    }  # fmt: skip
    assert misread("choice", expected, "B", OPTIONS) == []


@pytest.mark.parametrize("answer", ["B, D", "BD", '["B", "D"]'])
@pytest.mark.parametrize("choices", [(), OPTIONS])
def test_several_right_options_need_them_all(answer, choices):
    both = ["BD", "DB", "ANSWER: B, D", "The answers are B and D.", '["D", "B"]', "\\boxed{BD}", "(B), (D)", "答案：BD",
            "B、D", "B) Paris\nD) Bern", "Answer:\nB. Paris\nD. Bern", "B) Paris and D) Bern",
            "A is wrong, so B and D."]  # fmt: skip
    due = dict.fromkeys(both, (1, 1)) | {"B": (0, 2 / 3), "A, B, D": (0, 4 / 5), "B or D": (0, 0), "": (0, 0)}
    assert {reply: tuple(score(name, reply, answer, choices) for name in ("choice", "labels")) for reply in due} == due


def test_labels_is_the_f1_of_two_sets():
    due = {
        1: ['["fees", "Late parcel"]', "late parcel, fees", "Fees and late parcel.", "- fees\n- late parcel",
            "['fees', 'late parcel']", 'Here:\n```json\n{"labels": ["fees", "late parcel", "fees"]}\n```',
            "Labels: fees; late parcel", "1. fees\n2. late parcel", 'Not ["damage"]. Answer: ["fees", "late parcel"]',
            "The labels are **fees** and **late parcel**.", "fees、late parcel",
            "Labels: fees, late parcel\n\nExplanation: it cost more, and took a week.",
            "Let me see.\nReasoning: it cost more.\nLabels: fees, late parcel"],
        2 / 3: ['["fees"]', "late parcel", '"fees"'],
        4 / 5: ["fees, damage, late parcel"],
        0: ["", "[]", "none", "not fees", "fees or late parcel", '["fees"] or ["fees", "late parcel"]', "parcel"],
    }  # fmt: skip
    for answer in ('["late parcel", "fees"]', "fees, late parcel"):
        assert {
            value: [reply for reply in due[value] if score("labels", reply, answer) == value] for value in due
        } == due


def test_labels_knows_the_empty_set_and_keeps_a_label_whole():
    assert [score("labels", reply, "[]") for reply in ("[]", "None.", "", "fees")] == [1, 1, 0, 0]
    assert score("labels", "Health and safety, arts, crafts", '["arts, crafts", "health and safety"]') == 1
    assert score("labels", "3, 1", "[1, 3]") == score("labels", "[3, 1]", '["1", "3"]') == 1
    assert score("labels", "BE", "DE", prompt="Which countries?") == score("labels", "C#", "C++") == 0
    assert score("labels", "C, Go", '["C"]', prompt="Which languages?") == 2 / 3
    assert score("labels", ".net", '["net"]') == 0
    assert score("labels", "Tags: spam, area: docs, kind: bug", '["kind: bug"]') == 1 / 2


@given(*[st.sets(st.sampled_from(["fees", "late parcel", "é", "a, b", "7"]), min_size=1)] * 2)
def test_labels_agrees_with_the_f1_of_any_two_sets(first, second):
    due = 2 * len(first & second) / (len(first) + len(second))
    assert score("labels", json.dumps(sorted(first)), json.dumps(sorted(second, reverse=True))) == due


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"\frac{1}{7^{40}}", [r"7^{-40}"], [r"\frac{1}{7^{41}}", r"\frac{2}{7^{40}}", "0.0", "0"]),
        (r"1 - \frac{1}{2^{99}}", [r"\frac{2^{99}-1}{2^{99}}"], [r"1 - \frac{1}{2^{98}}", "1.0"]),
        (r"\frac{x}{5^{60}}", [r"5^{-60} x"], [r"\frac{x}{5^{61}}"]),
        (r"(1, e^{-90})", [r"(1, \frac{1}{e^{90}})"], [r"(1, e^{-91})"]),
        (r"\frac{1}{50!}", [r"\frac{1}{50 \cdot 49!}"], [r"\frac{1}{51!}"]),
        ("3:20", ["3:20", "03:20", r"3\!:\!20"], ["6:40", "0.15", "3:21"]),
        (r"6:10 \text{ p.m.}", ["6:10 PM", "18:10", "6:10", r"\text{6:10 pm}"], [r"6:10 \text{ a.m.}", "3:05 p.m."]),
        (r"9 \text{ a.m.}", ["9 am", "9:00 AM", "9"], [r"9 \text{ p.m.}"]),
        ("2:3", ["4:6", r"\frac{2}{3}"], ["3:2"]),
        ("210_4", ["210_{4}", "210"], ["210_5", "210_{10}"]),
        ("PQR", [r"\text{PQR}", "PQR"], ["QPR"]),
        (r"\text{Nora}", ["Nora", r"\text{nora}"], ["Arno"]),
        ("listen", ["listen"], ["silent"]),
        ("xyz", ["zyx"], ["xy"]),
        ("2ab + c", ["c + 2ba"], ["2ab"]),
        ("3t", ["t + 2t"], ["3", "3d"]),
        (r"\pi r^{2} h", [r"h \pi r^2"], [r"\pi r^2"]),
        ("8", [r"8\text{ cm}", r"8\text{ m}", "8 m"], [r"8\text{ billion}", r"8 \text{ thousand dollars}", "8万"]),
        ("8000000", [r"8\text{ million}", "8 million", "8 000 000"], ["8"]),
        (r"4 \text{ cm}", ["4", r"4\text{ centimetres}"], [r"4\text{ km}"]),
        ("2021-03-09", ["2021-03-09"], ["2020-03-08"]),
        ("0.1234567", ["0.12345670"], ["0.1234568"]),
        (r"6 \text{ cm}^2", ["6"], [r"6 \text{ cm}^3", r"6 \text{ or more}"]),
        ("5:12", [r"\frac{5}{12}"], ["12:05"]),
        ("-3", ["－３"], ["3"]),
    ],
)
def test_math_tells_apart_what_is_another_value(answer, right, wrong):
    for form in ("\\boxed{%s}", "%s", "We need 2 steps. The answer is $%s$."):
        assert [reply for reply in right + wrong if score("math", form % reply, answer)] == right, form


@pytest.mark.parametrize(
    "name", ["exact", "f1", "rouge_l", "chrf", "labels", "regex", "regex:(.+)", "json", "json_fields"]
)
@pytest.mark.parametrize("text", ["Đà Lạt", "부산", "ガス"])
def test_a_text_is_the_same_in_either_unicode_form(name, text):
    forms = [unicodedata.normalize(form, text) for form in ("NFC", "NFD")]
    first, second = [json.dumps({form: [form]}) for form in forms] if "json" in name else forms
    assert score(name, first, second) == score(name, second, first) == 1
    assert score("choice", forms[0], "B", ("Rome", forms[1])) == 1


PIECES = [
    *'ABD1509 .,:\n-[]"(){}万千=$',
    "Answer:",
    "the answer is ",
    "####",
    "\\boxed{",
    "<answer>",
    "</answer>",
    " or ",
    " million",
]


@given(st.sampled_from(["number", "choice", "labels"]), *[st.lists(st.sampled_from(PIECES)).map("".join)] * 2)
def test_no_reply_and_no_gold_breaks_a_grader(name, reply, answer):
    assert 0 <= score(name, reply, answer) <= 1


@pytest.mark.parametrize("last", ["So \\boxed{18}", "The answer is 18."])
def test_math_takes_a_correction(last):
    reply = f"\\boxed{{17}}. No, I miscounted.\n\n{last}"
    assert (score("math", reply, "18"), score("math", reply, "17")) == (1, 0)
