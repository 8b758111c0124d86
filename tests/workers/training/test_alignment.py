"""Aligned groups, over real tokenizers. The first run fetches two of them, without their weights."""

import copy
import json
import math
import os
import random
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from harness import ROOT
from tuneproof.cli.init import SMALL_MODEL
from tuneproof.data.example import Example, Message
from tuneproof.stages.recipes import Prompting
from tuneproof.tasks.contract import Environment, Episode
from tuneproof.tasks.prompt_recipe import PromptRecipe
from tuneproof.tasks.prompting import Prompter
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.models.token_bytes import TokenBytes
from tuneproof.workers.rollouts.collector import Rollout, Turn
from tuneproof.workers.rollouts.prompts import PromptBuilder
from tuneproof.workers.sampling.completions import Completion, DecodingRules
from tuneproof.workers.training.alignment import TokenGroup, align
from tuneproof.workers.training.teacher import AlignedTeacher

FETCH = """
import sys
from pathlib import Path
from tuneproof.runtime.models import cached_folder, fetch, resolve_model
for name in sys.argv[1:]:
    model = resolve_model(name, Path())[0]
    print(cached_folder(model, weights=False) or fetch(model, weights=False))
"""
PARTS = [
    "un",
    "believable",
    "café",
    "Ångström",
    "e\u0301",
    "日本語",
    "龘",
    "🙂",
    "👩‍👩‍👧",
    "12345",
    " ",
    "  ",
    "\n",
    "\t",
    ".",
    "?",
]
TEXTS = st.lists(st.sampled_from(PARTS) | st.text(st.characters(categories=["L", "N", "S"]), max_size=3), max_size=12)
PAIRS = list(permutations(["SmolLM2", "GPT-2", "SentencePiece"], 2))
EXAMPLE = Example(messages=(Message(role="user", content="Say it."),), answer="", target="", row={}, place="")


def sentencepiece():
    """Build a tokenizer like Llama 2's and Mistral's: a space mark, a leading space of its own, and byte fallback."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.train([str(ROOT / "LICENSE")], trainers.BpeTrainer(vocab_size=600, show_progress=False))
    learnt = json.loads(core.to_str())["model"]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"], "é", "日"]
    vocabulary = {name: index for index, name in enumerate(names)}
    core = Tokenizer(models.BPE(vocabulary, list(map(tuple, learnt["merges"])), unk_token="<unk>", byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module")
def renderers():
    command = [sys.executable, "-c", FETCH, SMALL_MODEL, "distilbert/distilgpt2"]
    folders = subprocess.check_output(command, env=os.environ | {"HF_HUB_OFFLINE": "0"}, text=True).splitlines()
    real = dict(zip(["SmolLM2", "GPT-2"], (Renderer.load(Path(folder)) for folder in folders), strict=True))
    return real | {"SentencePiece": Renderer(sentencepiece(), None)}


def taught(student, teacher, ids, forced=()):
    """Teach with made-up log-probs. Also return the student's, and what the teacher was asked and gave."""
    draw, asked = random.Random(len(ids)), []
    completion = Completion(DecodingRules(len(ids), student.stop_ids))
    for place, token in enumerate(ids):
        completion.take(token, -draw.uniform(0, 9), is_free=place not in forced)

    def score(rows):
        asked.extend((row.scored_ids, [-draw.uniform(0, 9) for _ in row.scored]) for row in rows)
        return [values for _, values in asked]

    rollout = Rollout(Episode(EXAMPLE), TokenRow(ids), 1.0, turns=[Turn(0, completion)])
    builder = PromptBuilder(teacher, Prompting(), Environment(), Path())
    reader = AlignedTeacher(student, builder, Prompter(PromptRecipe()), score, False, math.inf)
    (targets,), health = reader.teach([rollout])
    return targets, health, completion.log_probs, *(asked or [([], [])])[0]


def test_the_example_by_hand():
    groups = align([b"un", b"believ", b"able"], [b"unbe", b"liev", b"able"])
    assert groups == [TokenGroup(range(2), range(2)), TokenGroup(range(2, 3), range(2, 3))]


def test_text_that_the_teachers_tokenizer_changed_is_left_out():
    assert align([b"a", b" B", b" c"], [b"a", b" b", b" c"]) == [TokenGroup(range(1), range(1))]


@pytest.mark.parametrize(("students", "teachers"), PAIRS)
@given(parts=TEXTS)
@example(parts=[" "])
def test_groups_tile_the_text_and_keep_the_teachers_total(renderers, students, teachers, parts):
    student, teacher, text = renderers[students], renderers[teachers], "".join(parts).replace("▁", "")
    ids = [*student.continuation(text), student.stop_ids[0]]
    targets, health, log_probs, read, values = taught(student, teacher, ids)
    # SentencePiece's decoder drops a space at the very start, so the teacher's tokens are decoded after a line break.
    after_a_break = teacher.text([*teacher.continuation("\n"), *read])
    assert read[-1] == teacher.stop_ids[0] and after_a_break == "\n" + student.text(ids)
    if student.text(ids) != text:  # SmolLM2 has no token for a few bytes.
        return
    assert list(targets) == list(range(len(ids))) and health.coverage in (1, None)
    assert sum(targets.values()) == pytest.approx(sum(values))
    assert health.difference == pytest.approx(sum(log_probs) - sum(values))
    assert targets[len(ids) - 1] == pytest.approx(values[-1])


@pytest.mark.parametrize(("students", "teachers"), PAIRS)
@given(parts=TEXTS, ending=st.sampled_from(["龘", "🪿", "𓀀"]), after=st.sampled_from(["", " fine"]))
def test_a_cut_in_mid_character_costs_only_its_own_group(renderers, students, teachers, parts, ending, after):
    student, teacher = renderers[students], renderers[teachers]
    whole = student.continuation("".join(parts).replace("▁", "") + "a")
    broken = student.continuation("a" + ending)[len(student.continuation("a")) : -1]
    rest = student.continuation("a" + after)[len(student.continuation("a")) :]
    targets, health, _, read, values = taught(student, teacher, whole + broken + rest)
    if student.text(whole) != "".join(parts).replace("▁", "") + "a":
        return
    assert broken and list(targets) == [*range(len(whole)), *range(len(whole + broken), len(whole + broken + rest))]
    pieces = TokenBytes(teacher.tokenizer)
    marks = [place for place, token in enumerate(read) if b"?" in pieces.of(token)]
    last_word = max(place for place, token in enumerate(read[: marks[-1]]) if b"?" not in pieces.of(token))
    assert sum(targets.values()) == pytest.approx(sum(values[: last_word + 1] + values[marks[-1] + 1 :]))
    assert health.coverage == len(targets) / len(whole + broken + rest)


def test_a_group_that_a_grammar_forced_is_dropped(renderers):
    student, teacher = renderers["SentencePiece"], renderers["GPT-2"]
    first, ids = student.continuation("zebra"), student.continuation("zebra jazz")
    assert len(first) > 1
    targets, health, *_ = taught(student, teacher, ids, forced=range(len(first) + 1))
    assert list(targets) == list(range(len(first) + 1, len(ids))) and health.forced_groups == len(
        teacher.continuation("zebra")
    )


def templated(renderer, opening):
    tokenizer = copy.deepcopy(renderer.tokenizer)
    turns = "{% for turn in messages %}{{ turn.role }}:{{ '\\n' + turn.content + eos_token }}{% endfor %}"
    tokenizer.chat_template = turns + "{% if add_generation_prompt %}assistant:{{ " + repr(opening) + " }}{% endif %}"
    return Renderer(tokenizer, None)


@pytest.mark.parametrize("other", ["SentencePiece", "GPT-2"])
@pytest.mark.parametrize(
    ("students_opening", "opening", "said", "seen"),
    [
        ("\n", "\n", "the work", "\nthe work"),
        ("\n", "", "the work", "\nthe work"),
        ("\n", "\n<think>\n", "the work", "\n<think>\n</think>\n\nthe work"),
        ("\n<think>\n", "\n", "so</think>the work", "\n<think>\nso</think>the work"),
    ],
)
def test_the_teacher_reads_the_tokens_of_its_own_template(renderers, other, students_opening, opening, said, seen):
    student, teacher = templated(renderers["SmolLM2"], students_opening), templated(renderers[other], opening)
    _, health, _, read, _ = taught(student, teacher, student.continuation(said))
    whole = teacher.tokenizer(f"assistant:{seen}", add_special_tokens=False)["input_ids"]
    assert health.coverage == 1 and read == whole[-len(read) :]
    prompt = len(teacher.prompt(EXAMPLE.messages)) - len(
        teacher.tokenizer(f"assistant:{opening}", add_special_tokens=False)["input_ids"]
    )
    assert health.teacher_tokens == pytest.approx(prompt + len(whole), abs=1)
