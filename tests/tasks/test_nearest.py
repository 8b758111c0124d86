"""Shots by similarity."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import tiny
from harness import invoke
from tuneproof.data.example import Example, Message
from tuneproof.errors import InputError
from tuneproof.planning.estimates import Estimator
from tuneproof.planning.survey import Surveys
from tuneproof.tasks.nearest import NearestTexts, terms
from tuneproof.tasks.prompting import nearest_shots

SIMILAR = {"method": "prompt", "shots": 4, "shots_by": "similarity"}


def example(text, system=None, answer=""):
    turns = [*([Message(role="system", content=system)] if system else []), Message(role="user", content=text)]
    return Example(messages=tuple(turns), answer=answer, target=answer, row={}, place="")


def shots(pool, item, count):
    return nearest_shots(count, pool, Path())(item)


def test_the_order_is_that_of_scikit_learns_cosine():
    texts = [f"{text} {text[: len(text) // 2]}" for text, _ in tiny.ROWS] + [""]
    vectors = TfidfVectorizer(analyzer=terms, sublinear_tf=True).fit(texts)
    for query in ("see a red red hat", "drop blue", "paint an unknown cup"):
        cosines = (vectors.transform(texts) @ vectors.transform([query]).T).toarray().ravel()
        assert cosines[NearestTexts(texts).nearest(query, 20)] == pytest.approx(np.sort(cosines)[:-21:-1])


@pytest.mark.parametrize(
    ("query", "far", "near", "nearest"),
    [
        ("My CARD is lost", "where to pay", "a new card", "i lost my card"),
        ("我的银行卡丢了", "今天天气很好", "银行几点开门", "银行卡丢了怎么办"),
        ("บัตรของฉันหาย", "ไปเที่ยว", "สมัครบัตร", "ทำบัตรของฉันตก"),
        ("मेरा कार्ड खो गया", "मेरी किरण", "नया कार्ड चाहिए", "कार्ड खो गया है"),
    ],
)
def test_the_nearest_comes_last_in_any_script(query, far, near, nearest):
    assert [shot.prompt for shot in shots(list(map(example, [nearest, far, near])), example(query), 2)] == [
        near,
        nearest,
    ]


def test_neither_the_item_nor_a_copy_of_a_shot_is_shown():
    pool = list(map(example, ["lost card", "Lost  card!", "lost key", "lost key", "new car"]))
    assert [shot.prompt for shot in shots(pool, example("LOST card"), 5)] == ["new car", "lost key"]


def test_an_item_in_the_system_message_is_compared_by_that():
    pool = [example("Which intent?", system) for system in ("lost card", "lost key", "new car")]
    assert [shot.messages[0].content for shot in shots(pool, pool[0], 1)] == ["lost key"]


def test_ties_are_not_broken_by_the_order_of_a_sorted_file():
    pool = [example(f"item {number}", answer="ab"[number // 50]) for number in range(100)]
    assert {shot.answer for shot in shots(pool, example("nothing alike"), 8)} == {"a", "b"}


def test_the_run_has_no_seed_and_its_shots_are_no_shared_prefix(project):
    project.config["seeds"] = [0, 1]
    project.runs.update(similar=SIMILAR, seeded=SIMILAR | {"shots_by": "seed"})
    rows = {row.run: row for row in project.run().rows}
    assert (rows["similar"].seeds, rows["seeded"].seeds) == ([], [0, 1]) and rows["similar"].rank
    assert rows["similar"].prompt_tokens > 4 * rows["base"].prompt_tokens
    estimator = Estimator(Surveys(project.plan().data), 1)
    similar, seeded = (estimator._load(project.stage("eval", *run)) for run in (("similar", None), ("seeded", 0)))
    assert similar.prompt_tokens == seeded.prompt_tokens and similar.shared_tokens < seeded.shared_tokens / 3


def test_planning_counts_each_items_own_shots_against_the_context(project):
    for name, words in {
        "test": ["zebra " * 30],
        "train": [f"{noun} drop " * 15 + "zebra zebra" for noun in tiny.NOUNS],
    }.items():
        with (project.folder / f"{name}.csv").open("a") as file:
            file.writelines(f"{text},red\n" for text in words)
    project.runs["similar"] = SIMILAR
    with pytest.raises(InputError, match=r"runs\.similar: the held-out prompt .* Lower `shots`"):
        invoke("plan", project.file, "--results", project.results)


def test_it_can_be_swept_and_needs_shots(project):
    project.task["validation_size"] = 9
    project.runs["swept"] = SIMILAR | {"shots": [0, 2], "shots_by": ["seed", "similarity"]}
    assert len({run.eval.folder for run in project.plan().runs if run.role == "candidate"}) == 3
    project.runs["swept"]["shots"] = 0
    with pytest.raises(InputError, match="shots_by: it does nothing"):
        project.plan()
