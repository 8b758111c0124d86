"""The graders that give partial credit, held to their reference libraries."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuneproof.tasks.graders.documents import same_fields, same_json
from tuneproof.tasks.graders.overlap import chrf, f1, rouge_l

WORDS = ["the", "A", "an", "Mill", "mill's", "naïve", "café", "£20-25", "3.5", "by", "river,", "(cheap)", "", "\n", "—"]
ENGLISH = st.lists(st.sampled_from([word for word in WORDS if word not in ("naïve", "café")]), max_size=12).map(
    " ".join
)
ANY_TEXT = st.lists(st.sampled_from([*WORDS, "река", "河边"]), max_size=12).map(" ".join) | st.text(max_size=20)
DOCUMENTS = st.recursive(
    st.sampled_from([None, True, 1, 2.5, "1", "x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b", "0", "a.b"]), inner),
    max_leaves=5,
).map(json.dumps)


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        ("the old mill", "An Old Mill.", 1),
        ("mill by the river", "the mill", 1 / 2),
        ("very very cheap", "very cheap", 4 / 5),
        ("theatre", "the atre", 0),
        ("Река Волга", "волга", 2 / 3),
        ("A", "a", 1),
        ("mill", "the", 0),
    ],
)
def test_f1_agrees_with_squads(completion, answer, score):
    """The scores are those of `squad_metrics.compute_f1` in transformers 4.57.1. Version 5.27 no longer has it."""
    assert f1(completion, answer) == pytest.approx(score)


@pytest.mark.parametrize(
    ("same", "different"),
    [
        (["नई दिल्ली।", "नई दिल्ली"], "नई दिल्लि"),
        (["„Köln“", "«köln»", "¿Köln?", "KÖLN…", "Ko\u0308ln"], "Kiln"),
        (["İstanbul", "istanbul", "İSTANBUL"], "stanbul"),
        (["gül", "GÜL!"], "göl"),
        (["Straße", "STRASSE"], "stra e"),
        (["بيروت؟", "بيروت"], "بروت"),
        (["「東京」、大阪。", "東京大阪"], "名古屋"),
        (["mill\u2019s", "mill's"], "mile"),
        (["-40", "\u221240", "(-40)", "\uff0d\uff14\uff10"], "40"),
        (["2.5", "2.5.", "$2.5"], "75"),
        (["A", "a."], "."),
        (["?"], "!"),
    ],
)
@pytest.mark.parametrize("grader", [f1, rouge_l])
def test_words_are_the_same_without_the_case_and_punctuation_of_any_script(grader, same, different):
    assert [grader(text, same[0]) for text in same] == [1] * len(same)
    assert grader(different, same[0]) <= 0.5


@pytest.mark.parametrize(
    ("first", "second"),
    [("4.5", "45"), ("1/2", "12"), ("2:30", "230"), ("20-25", "2025"), (".5", "5"), ("C++", "C#"), ("<5", ">5"), ("A",
        "the")],
)  # fmt: skip
def test_f1_keeps_the_marks_that_make_another_answer(first, second):
    assert (f1(first, second), f1("1,200", "1200"), f1("U.S.", "US")) == (0, 1, 1)


@given(ENGLISH, ENGLISH.map("{} mill".format))
def test_rouge_l_agrees_with_rouge_score_on_english(completion, answer):
    from rouge_score.rouge_scorer import RougeScorer

    assert rouge_l(completion, answer) == RougeScorer(["rougeL"]).score(answer, completion)["rougeL"].fmeasure


@given(ANY_TEXT, st.lists(ANY_TEXT.filter(str.strip), min_size=1, max_size=3))
def test_the_best_chrf_agrees_with_sacrebleu_on_several_references(completion, references):
    from sacrebleu import sentence_chrf

    best = max(chrf(completion, reference) for reference in references)
    assert 100 * best == pytest.approx(sentence_chrf(completion, references).score)


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        ("the mills by the river", "The mill, by the river.", 4 / 5),
        ("кошка спит дома", "Кошка крепко спит дома.", 6 / 7),
        ("совсем другое, 2020", "Кошка спит до 2020", 2 / 7),
        ("猫在睡觉", "猫在家睡觉。", 8 / 9),
        ("बिल्ली सो रही", "बिल्ली सो रही है", 6 / 7),
        ("con mèo ở đây", "con mèo ổ đây", 3 / 4),
        ("é", "É", 1),
        ("👍", "👍", 1),
        ("собака", "кошка", 0),
    ],
)
def test_rouge_l_keeps_the_words_of_any_script(completion, answer, score):
    assert rouge_l(completion, answer) == pytest.approx(score)


@given(st.sampled_from([f1, rouge_l, chrf]), ANY_TEXT, ANY_TEXT.filter(lambda text: any(map(str.isalnum, text))))
def test_a_gold_gets_full_marks_an_empty_reply_none_and_any_other_something_between(grader, completion, answer):
    assert (grader(answer, answer), grader("", answer), grader(" \n", answer)) == (1, 0, 0)
    assert 0 <= grader(completion, answer) <= 1


@pytest.mark.parametrize(
    ("completion", "score"),
    [
        ('Here:\n```json\n{"tags": ["x", "y"], "who": {"age": 30.0, "name": "Ida"}}\n```', 1),
        ('{"who": {"name": "Ida"}}', 2 / 5),
        ('{"who": {"name": "Ida", "age": "30"}, "tags": ["x", "y"]}', 3 / 4),
        ('{"who": {"name": "Ida", "age": 30}, "tags": ["y", "x"]}', 2 / 4),
        ('{"who": {"name": "Ida", "age": 30}, "tags": ["x", "y"], "more": null}', 8 / 9),
        ('{"name": "Ida", "who.age": 30, "tags": {"0": "x"}}', 0),
        ('{"who": {"name": "Ida"}} or {"who": {"name": "Eva"}}', 0),
        ('{"who": {"name": "Ida"}, "tags": [', 0),
        ("{}", 0),
        ("", 0),
        ("[" * 100_000, 0),
    ],
    ids=lambda value: str(value)[:40],
)
def test_json_fields_is_the_f1_over_paths_with_their_values(completion, score):
    assert same_fields(completion, '{"who": {"name": "Ida", "age": 30}, "tags": ["x", "y"]}') == pytest.approx(score)


@given(DOCUMENTS, DOCUMENTS)
def test_json_fields_is_symmetric_and_gives_full_marks_just_where_json_does(first, second):
    assert same_fields(first, first) == 1
    assert same_fields(first, second) == same_fields(second, first)
    are_equal = json.dumps(json.loads(first), sort_keys=True) == json.dumps(json.loads(second), sort_keys=True)
    assert (same_fields(first, second) == 1) == same_json(first, second) == are_equal
