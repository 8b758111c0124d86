"""The renderer, against the chat templates of real models, which trl ships."""

import re
from pathlib import Path

import pytest
import trl

import tiny
from tuneproof.data.example import Example, Message, ToolCall
from tuneproof.stages.recipes import Prompting
from tuneproof.tasks.contract import Environment
from tuneproof.tasks.replies import read_turn, split_reasoning
from tuneproof.workers.models.call_format import TOOL
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.rollouts.prompts import PromptBuilder

CALLS = (ToolCall(name="f", arguments={"x": 1}), ToolCall(name="f", arguments={"x": 2}))
QUESTION = Message(role="user", content="Which?")
WITH_TOOLS = [
    Message(role="assistant", content="", tool_calls=CALLS),
    Message(role="tool", content="one"),
    Message(role="tool", content="two"),
    Message(role="assistant", content="Both."),
]
CHAT = [
    Message(role=role, content=text)
    for role, text in [("assistant", "This."), ("user", "Sure?"), ("assistant", "Yes.")]
]


def prompt_builder(name, thinking=False):
    template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    special = sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_\w+>", template)))
    tokenizer = tiny.byte_tokenizer(template, special, ["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return PromptBuilder(Renderer(tokenizer, None), Prompting(thinking=thinking), Environment(), Path())


def supervised_text(prompt_builder, turns, tools=()):
    """The whole text, and each stretch that carries loss."""
    row = prompt_builder.supervised_row(
        Example(messages=(QUESTION,), answer="", target="", row={}, place="", demonstration=turns, tools=tools)
    )
    stretches = []
    for position in row.scored:
        if position - 1 not in row.scored:
            stretches.append([])
        stretches[-1].append(row.ids[position])
    assert all(ids[-1] == prompt_builder.renderer.stop_ids[0] for ids in stretches)
    return prompt_builder.renderer.tokenizer.decode(row.ids), [
        prompt_builder.renderer.text(ids, tools) for ids in stretches
    ]


def test_a_reply_of_weight_zero_is_in_the_row_and_carries_no_loss():
    builder = prompt_builder("qwen2_5")
    text, replies = supervised_text(builder, [CHAT[0].model_copy(update={"is_taught": False}), *CHAT[1:]])
    assert (text, replies) == (supervised_text(builder, CHAT)[0], ["Yes."])


@pytest.mark.parametrize("name", ["qwen2_5", "smollm2", "llama3", "gemma3", "phi4", "mistral"])
def test_turn_by_turn_gives_what_the_template_gives_at_once(name):
    builder = prompt_builder(name)
    text, replies = supervised_text(builder, CHAT)
    whole = builder.renderer.tokenizer.apply_chat_template(
        [turn.as_chat() for turn in (QUESTION, *CHAT)], tokenize=False
    )
    assert whole.startswith(text) and len(whole) - len(text) < 20
    assert [reply.strip() for reply in replies] == ["This.", "Yes."]


def test_a_template_that_knows_tools_writes_them_its_own_way():
    builder = prompt_builder("qwen2_5")
    turns = [turn.as_chat() for turn in (QUESTION, *WITH_TOOLS)]
    assert supervised_text(builder, WITH_TOOLS, [TOOL])[0] + "\n" == builder.renderer.tokenizer.apply_chat_template(
        turns, [TOOL], tokenize=False
    )


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "smollm2", "llama3_1", "gemma3", "mistral", "deepseek_r1_distill"]
)
def test_with_any_template_the_calls_that_are_taught_can_be_read_back(name, thinking):
    text, (*calling, answering) = supervised_text(prompt_builder(name, thinking), WITH_TOOLS, [TOOL])
    assert len(calling) == (2 if name == "llama3_1" else 1)  # Its template allows one call in a turn.
    assert tuple(call for turn in calling for call in read_turn(turn).tool_calls) == CALLS
    assert split_reasoning(answering)[1].strip() == "Both."
    assert re.search(r"DESCRIPTION.*Which\?.*one.*two.*Both\.", text, re.DOTALL)


def test_thinking_is_switched_in_the_template():
    off, on = (prompt_builder("qwen3", thinking).renderer.prompt_text([QUESTION]) for thinking in (False, True))
    assert off == on + "<think>\n\n</think>\n\n"


def test_a_thought_that_the_template_opens_and_the_model_never_closes_is_no_answer():
    renderer = prompt_builder("qwen3_5_think", thinking=True).renderer
    texts = [renderer.text(renderer.tokenizer(text)["input_ids"]) for text in ("maybe 18", "hm</think>\n\n18")]
    assert [split_reasoning(text)[1] for text in texts] == ["", "18"]
