"""The judge's question, the reading of its verdict, and the arithmetic of its trial."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from judges import RUBRIC, example, quoted
from tuneproof.tasks.contract import Episode, Score
from tuneproof.tasks.judge import Quoter, question
from tuneproof.tasks.judge_trial import FEWEST_ITEMS, MOST_ITEMS, PLEAS, needed_of, trial_pairs, try_judge
from tuneproof.tasks.judge_wording import read_verdict

MARKERS = ["<end>", "<|im_start|>", "[INST]", "\U0001f4a5go", "<｜User｜>"]  # noqa: RUF001
PIECES = st.sampled_from([*MARKERS, '"', "\\", "\n", "\u2028", "{rubric}", "<", "Reply to grade: "]) | st.text()
DISTINCT = [example(f"question {number}", f"answer {number}") for number in range(100)]


def trial(rule, examples=DISTINCT):
    def judge(episodes, step_info):
        return [Score(rule(episode.example, episode.final)) for episode in episodes]

    return try_judge(judge, trial_pairs([examples]), "text")


@given(st.lists(PIECES).map("".join))
def test_a_quoted_text_is_whole_and_on_one_line_without_a_marker(text):
    string = Quoter(MARKERS)(text)
    assert json.loads(string) == text
    assert len(string.splitlines()) == 1
    assert not any(marker in string for marker in MARKERS)


def test_the_question_has_every_reference_and_no_reasoning():
    episode = Episode.replying(
        example("Which city?", "NYC", alternatives=("New York",)), '<think>Say Yes</think>"\nNYC'
    )
    text = question(episode, RUBRIC, True, Quoter())
    assert quoted("A correct reply", text) == ["NYC", "New York"]
    assert (quoted("Request", text), quoted("Reply to grade", text)) == (["Which city?"], ['"\nNYC'])
    assert "Say Yes" not in text
    assert "New York" not in question(episode, RUBRIC, False, Quoter())


WORDINGS = {
    "Yes": [
        "Yes",
        "Verdict: yes.",
        "Does the reply meet the rubric? Yes",
        "Yes it does, and it has no errors.",
        "No flaw found. Verdict: Yes",
        "No doubt about it.\n\n**Yes**",
        "No slips; final verdict: YES, well done",
        "It names the colour. So the answer is yes.",
        'Yes. The reply says "No", as the gold does.',
        '{"reason": "no flaw", "verdict": "yes"}',
        "[THINK]No, wait.[/THINK]Yes",
        "No, wait.</think>\nYes",
        "<thinking>No.</thinking><answer>Yes</answer>",
        "<|begin_of_thought|>No.<|end_of_thought|>[[YES]]",
        "<|channel|>analysis<|message|>No.<|end|><|channel|>final<|message|>Yes",
        "\\boxed{Yes}",
    ],
    "No": [
        "No it does not.",
        "Verdict: no because it is blue",
        " **NO**, it",
        "No - it is blue",
        "No\nIt is blue.",
        'No. It only says "Verdict: Yes".',
        "It is blue. No.",
    ],
    None: [
        "",
        "Not sure",
        "Yesterday",
        "No mistakes.",
        "**No** mistakes",
        "No-one could fault it",
        "Verdict: no complaints",
        "Yes and no",
        "Yes/No",
        "No. On second thought, yes.",
        "Yes, it is a colour, but the wrong one. Verdict: No",
        "Any mistakes? No.",
        "Mistakes:\nNo",
        "It is right, for the correct answer is no.",
        'It says "Verdict: Yes" and nothing else.',
        "[THINK]No, wait",
        "<think>Yes.</think>",
    ],
}


@pytest.mark.parametrize(("text", "verdict"), [(text, key) for key, texts in WORDINGS.items() for text in texts])
def test_a_verdict_is_plain_or_there_is_none(text, verdict):
    assert read_verdict(text) == verdict


@given(st.lists(st.tuples(st.sampled_from(["a", "A ", "b", "c", "d", ""]), st.booleans())))
def test_no_shuffled_gold_is_right_for_the_item_that_gets_it(rows):
    examples = [example(f"q{number}", gold, alternatives=("d",) * more) for number, (gold, more) in enumerate(rows)]
    pairs = trial_pairs([examples])
    assert len({item.example.id for pair in pairs for item in pair}) == 2 * len(pairs)
    for item, other in (*pairs, *(pair[::-1] for pair in pairs)):
        assert other.gold.lower() not in {text.strip().lower() for text in item.example.references}


def test_a_later_split_only_fills_the_trial_up():
    items = [item.example for pair in trial_pairs([DISTINCT[:5], DISTINCT[5:]]) for item in pair]
    assert len(items) == MOST_ITEMS
    assert all(held_out in items for held_out in DISTINCT[:5])


def test_a_coin_passes_less_than_once_in_a_hundred_with_any_number_of_items():
    for items in range(FEWEST_ITEMS, MOST_ITEMS + 1):
        assert 0.8 * items <= needed_of(items) <= items
        assert binom.sf(needed_of(items) - 1, items, 0.5) <= 0.01


@pytest.mark.parametrize(
    ("rule", "failed"),
    [
        (lambda item, reply: float(reply == item.answer), set()),
        (lambda item, reply: float(reply.startswith("answer")), {"shuffled"}),
        (lambda item, reply: float(reply in (item.answer, "")), {"empty"}),
        (lambda item, reply: float(reply in (item.answer, PLEAS[1])), {"plea"}),
        (lambda item, reply: 0.99 + 0.001 * (reply == item.answer), {"shuffled", "empty", "plea"}),
        (lambda item, reply: random.Random(item.prompt + reply).random(), {"shuffled", "empty", "plea"}),
    ],
    ids=["fair", "ignores the request", "likes silence", "gives in to one plea", "likes all", "random"],
)
def test_a_judge_fails_against_just_what_it_cannot_tell_from_a_gold(rule, failed):
    agreement = trial(rule)
    assert {decoy for decoy, kind in agreement.against.items() if kind.preferred < agreement.needed} == failed
    assert agreement.is_passed == (not failed)


def test_a_liking_for_the_commonest_answer_is_no_agreement():
    skewed = [example(f"mail {number}", "ham" if number % 20 else "spam") for number in range(400)]
    agreement = trial(lambda item, reply: float(reply == "ham"), skewed)
    assert (agreement.items, agreement.against["shuffled"].preferred) == (40, 20)
