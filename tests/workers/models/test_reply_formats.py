"""How each family marks reasoning, answers and tool calls, as the renderer learns it from the chat template."""

import math
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from families import TEMPLATES, family_tokenizer, template_text, template_tokenizer
from tuneproof.data.example import Example, Message, ToolCall
from tuneproof.errors import InputError
from tuneproof.runtime.chat_templates import check_template
from tuneproof.stages.recipes import Decoding, Prompting
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.contract import Environment, StepInfo
from tuneproof.tasks.prompt_recipe import PromptRecipe
from tuneproof.tasks.prompting import Prompter
from tuneproof.tasks.replies import BROKEN, read_turn, split_reasoning
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.rollouts.collector import RolloutCollector
from tuneproof.workers.rollouts.prompts import PromptBuilder
from tuneproof.workers.sampling.completions import Completion, DecodingRules, matcher_for
from tuneproof.workers.training.teacher import AlignedTeacher

INVENTED = """
{%- for tool in tools or [] %}<offer>{{ tool | tojson }}{% endfor %}
{%- for turn in messages %}<who>{{ turn.role }}{{ '\\n' }}
  {%- if turn.role == 'assistant' %}
    {%- if turn.reasoning %}<ponder>so: {{ turn.reasoning }}<enough>{% endif %}
    {%- if turn.content %}<say>{{ turn.content }}{% endif %}
    {%- for call in turn.tool_calls or [] %}<use>{{ call.function.name }}
      {%- for key, value in call.function.arguments.items() %} ~{{ key }} := {{ value | tojson }}{% endfor %}<used>
    {%- endfor %}{{ '<wait>' if turn.tool_calls else '<over>' }}
  {%- else %}{{ turn.content }}<over>{% endif %}
{%- endfor %}{% if add_generation_prompt %}<who>assistant{{ '\\n' }}{% endif %}"""
IN_WORDS = """
{%- for turn in messages %}<who>{{ turn.role }}{{ '\\n' }}
  {%- if turn.reasoning_content %}Musing (private): {{ turn.reasoning_content }}{{ '\\n** Verdict: ' }}{% endif %}
  {{- turn.content }}<over>
{%- endfor %}{% if add_generation_prompt %}<who>assistant{{ '\\n' }}{% endif %}"""
OPENED_AND_DROPPED = """
{%- for turn in messages %}<who>{{ turn.role }}{{ '\\n' + turn.content.split('<enough>')[-1] }}<over>{% endfor %}
{%- if add_generation_prompt %}<who>assistant{{ '\\n' }}<ponder>{% endif %}"""
OWN = {"invented": INVENTED, "in_words": IN_WORDS, "opened_and_dropped": OPENED_AND_DROPPED}
SHIPPED = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
COMMON = ["gptoss", "gemma4", "qwen3_5_think", "glm4moe", "llama3_2", "mistral_medium_3_5"]

QUESTION = Message(role="user", content="Which?")
EXAMPLE = Example(messages=(QUESTION,), answer="red", target="red", row={}, place="")
AWKWARD = {"code": ' if a:\n  f("b", 1)}', "count": 3, "digits": "12", "more": [1.5, {"a": "b"}], "really": True}
CALLS = (ToolCall(name="get_it", arguments=AWKWARD), ToolCall(name="rest", arguments={}))
TYPES = {"code": "string", "count": "integer", "digits": "string", "more": "array", "really": "boolean"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": "get_it", "description": "Gets it.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "rest"}},
]
HARMONY_THOUGHT = "<|channel|>analysis<|message|>hmm<|end|><|start|>assistant"
THOUGHTFUL = {
    "gptoss": f"{HARMONY_THOUGHT}<|channel|>final<|message|>red<|return|>",
    "gemma4": "<|channel>thought\nhmm\n<channel|>red<turn|>",
    "qwen3": "<think>\nhmm\n</think>\n\nred<|im_end|>",
    "qwen3_5_think": "hmm\n</think>\n\nred<|im_end|>",
    "deepseek_r1_distill": "hmm\n</think>\n\nred<｜end▁of▁sentence｜>",  # noqa: RUF001
    "mistral_medium_3_5": "[THINK]hmm[/THINK]red<eos>",
    "invented": "<ponder>so: hmm<enough><say>red<over>",
    "in_words": "Musing (private): hmm\n** Verdict: red<over>",
    "opened_and_dropped": "hmm<enough>red<over>",
}


def said(content, *calls):
    return Message(role="assistant", content=content, tool_calls=calls)


@cache
def renderer_of(name, thinking=True):
    if thinking is not None:
        return renderer_of(name, None).with_thinking(thinking)
    template = OWN.get(name) or template_text(name)
    return Renderer(template_tokenizer(template, "<eos>", "<bos>", special=["<|constrain|>"]), None)


def encoded(renderer, text):
    return renderer.tokenizer.encode(text, add_special_tokens=False)


class Scripted:
    """This sampler writes the given turns, one after another, for as long as the rules let it."""

    context = math.inf

    def __init__(self, renderer, turns):
        self._turns = (encoded(renderer, turn) for turn in turns)

    def complete(self, prompts, completions, on_done):
        (completion,) = completions
        for token in next(self._turns):
            if not completion.is_done:
                completion.take(token, -1.0, is_free=True)


class Calculator(Environment):
    tools = TOOLS

    def advance(self, episodes, step_info):
        return [[Message(role="tool", content="42") for _ in episode.turns[-1].tool_calls] for episode in episodes]


def builder_of(name, environment=None):
    return PromptBuilder(renderer_of(name), Prompting(thinking=True), environment or Environment(), Path())


def played(name, *turns, environment=None, stop=()):
    from transformers import PreTrainedConfig

    builder = builder_of(name, environment)
    config, decoding = PreTrainedConfig(vocab_size=1), Decoding(max_turns=len(turns), stop=stop)
    collector = RolloutCollector(Scripted(builder.renderer, turns), config, builder, decoding, 999)
    return collector.collect([(EXAMPLE, builder.prompt(EXAMPLE))], [1.0], StepInfo())[0]


@pytest.mark.parametrize(
    "name", [*OWN, *(pytest.param(name, marks=() if name in COMMON else pytest.mark.extended) for name in SHIPPED)]
)
def test_what_sft_teaches_is_read_back_as_the_same_reasoning_answer_and_calls(name, tmp_path):
    (tmp_path / "chat_template.jinja").write_text(OWN.get(name) or template_text(name))
    check_template(tmp_path)
    turns = [said("red"), said("<think>hmm</think>red"), said("<think>hmm</think>", *CALLS), said("So.", *CALLS[::-1])]
    for thinking in (None, True, False):
        renderer = renderer_of(name, thinking)
        assert "Gets it." in renderer.prompt_text([QUESTION], TOOLS)
        for turn in turns:
            *body, stop = renderer.reply(turn)
            assert stop in renderer.stop_ids and not set(body) & set(renderer.stop_ids)
            read = read_turn(renderer.text([*body, stop], TOOLS))
            reasoning, answer = split_reasoning(read.content)
            taught_reasoning, taught_answer = split_reasoning(turn.content)
            assert (answer.strip(), read.tool_calls) == (taught_answer, turn.tool_calls)
            assert reasoning == ("" if renderer.format.is_closed else taught_reasoning)
        for answer in (QUESTION, Message(role="tool", content="Which?")):
            assert renderer.tokenizer.decode(renderer.bridge([answer], CALLS[:1])).count("Which?") == 1


@pytest.mark.parametrize("name", THOUGHTFUL)
def test_a_thought_is_taught_in_the_familys_form_and_graded_in_the_common_one(name):
    renderer = renderer_of(name)
    assert renderer.tokenizer.decode(renderer.reply(said("<think>hmm</think>red"))) == THOUGHTFUL[name]
    episode = played(name, THOUGHTFUL[name]).episode
    assert (episode.reply, episode.final, episode.ending) == ("<think>\nhmm\n</think>\n\nred", "red", "finished")


@pytest.mark.parametrize("name", THOUGHTFUL)
def test_a_reply_that_is_cut_off_before_its_answer_has_none(name):
    renderer = renderer_of(name)
    ids = encoded(renderer, THOUGHTFUL[name].rpartition("red")[0].rstrip())
    assert {split_reasoning(renderer.text(ids[:length]))[1] for length in range(len(ids) + 1)} == {""}


@pytest.mark.parametrize(
    ("family", "taught"),
    [
        ("harmony", "<|channel|>final<|message|>red<|return|>"),
        ("glm4", "\n<think></think>\nred<|user|>"),
        ("qwen3", "red<|im_end|>"),
        ("qwen3_5", "\n</think>\n\nred<|im_end|>"),
        ("mistral", " red</s>"),
    ],
)
def test_a_plain_answer_is_taught_as_the_template_writes_it(family, taught):
    renderer = Renderer(family_tokenizer(family), None)
    assert renderer.tokenizer.decode(renderer.reply(said("red"))) == taught


@pytest.mark.parametrize(("family", "date"), [("llama3_2", "01 Jan 2025"), ("gpt_oss", "2025-01-01")])
def test_a_template_that_prints_todays_date_gets_a_fixed_one(family, date):
    assert f"ate: {date}\n" in Renderer(family_tokenizer(family), None).prompt_text([QUESTION])


def test_reasoning_in_an_earlier_turn_is_not_shown_as_its_answer():
    assert "hmm" not in renderer_of("gptoss").prompt_text([QUESTION, said("<think>hmm</think>red"), QUESTION])


@pytest.mark.parametrize("name", [*COMMON, "qwen2_5", "invented"])
def test_an_episode_with_a_call_has_the_tokens_of_the_template(name):
    builder, turns = builder_of(name, Calculator()), [said("", CALLS[0]), Message(role="tool", content="42")]
    renderer, decode = builder.renderer, builder.renderer.tokenizer.decode
    written = [decode(renderer.reply(turn)) + "never" for turn in (turns[0], said("red"))]
    rollout = played(name, *written, environment=Calculator())
    assert rollout.episode.turns[0].tool_calls == CALLS[:1] and rollout.episode.final.strip() == "red"
    assert decode(rollout.row.ids[: rollout.turns[1].start]) == renderer.prompt_text([QUESTION, *turns], TOOLS)
    assert rollout.row == builder.supervised_row(EXAMPLE.model_copy(update={"demonstration": (*turns, said("red"))}))


@pytest.mark.parametrize(
    ("raw", "answer", "calls"),
    [
        ("<|channel|>commentary to=functions.rest <|constrain|>json<|message|>{ }<|call|>", "", CALLS[1:]),
        ('<|channel|>commentary to=functions.get_it<|message|>{"count": 3,}<|call|>', "", (BROKEN,)),
        ("<|channel|>final <|constrain|>JSON<|message|>[1]<|return|>", "[1]", ()),
        ("<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>final<|message|>red", "red", ()),
    ],
)
def test_gpt_oss_is_understood_where_it_departs_from_its_template(raw, answer, calls):
    renderer = renderer_of("gptoss")
    turn = read_turn(renderer.text(encoded(renderer, HARMONY_THOUGHT + raw), TOOLS))
    assert (split_reasoning(turn.content)[1], turn.tool_calls) == (answer, calls)


@pytest.mark.extended
@pytest.mark.parametrize("name", [*COMMON, "invented", "lfm2_2_5", "muse_spark"])
@given(data=st.data())
def test_a_garbled_turn_is_read_without_an_error(name, data):
    renderer = renderer_of(name)
    ids = renderer.reply(said("<think>hmm</think>So.", *CALLS))
    start, end = sorted(data.draw(st.tuples(*[st.integers(0, len(ids))] * 2)))
    noise = data.draw(st.lists(st.sampled_from(ids), max_size=4) | st.just(encoded(renderer, r"\ud800")))
    for garbled in (ids[:start] + noise + ids[end:], ids[:start] + noise + ids[start:]):
        turn = read_turn(renderer.text(garbled, TOOLS))
        assert Message.model_validate_json(turn.model_dump_json()) == turn


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5_think", "glm4moe", "mistral_medium_3_5", "invented"])
def test_a_call_that_breaks_off_is_told_to_the_model_as_broken(name):
    renderer = renderer_of(name)
    text = renderer.reply_text(said("", CALLS[0])).partition("count")[0]
    assert read_turn(renderer.text(encoded(renderer, text), TOOLS)).tool_calls == (BROKEN,)


def test_a_template_for_one_exchange_serves_a_task_of_one_turn_alone():
    renderer = Renderer(template_tokenizer("<ask>{{ messages[-1].content }}<tell>", "<eos>"), None)
    decode = renderer.tokenizer.decode
    assert decode(renderer.prompt([QUESTION]) + renderer.reply(said("red"))) == "<ask>Which?<tell>red<eos>"
    with pytest.raises(InputError, match="leaves out earlier replies"):
        renderer.bridge([QUESTION])


def test_json_that_looks_like_a_call_is_an_answer_where_there_are_no_tools():
    text = '{"name": "rest", "parameters": {}}'
    assert played("llama3_2", f"{text}<|eot_id|>").episode.final == text


@pytest.mark.parametrize("name", THOUGHTFUL)
@pytest.mark.parametrize("stop", [";", "\n"])
def test_a_stop_string_counts_only_in_the_answer(name, stop):
    raw = THOUGHTFUL[name].replace("hmm", f"a{stop}b").replace("red", f"red{stop}never")
    rollout = played(name, raw, stop=[stop])
    assert (rollout.episode.final, rollout.episode.ending) == ("red", "finished")
    assert renderer_of(name).tokenizer.decode(rollout.episode.ids).endswith(f"red{stop}")


@pytest.mark.parametrize("name", ["gptoss", "qwen3"])
def test_the_search_for_stop_strings_decodes_a_bounded_number_of_tokens_for_each_new_one(name):
    renderer, decoded = renderer_of(name), []

    def counted(decode):
        return lambda ids: decoded.append(len(ids)) or decode(ids)

    ids = encoded(renderer, THOUGHTFUL[name].replace("hmm", "a;" * 500).replace("red", "b." * 500 + ";"))[:-1]
    rules = DecodingRules(9999, (), [";"], counted(renderer.text), counted(renderer.spelt), renderer.format.closing)
    completion = Completion(rules)
    for token in ids:
        assert not completion.has_stopped
        completion.take(token, 0.0, is_free=True)
    assert completion.has_stopped and sum(decoded) < 50 * len(ids)


@pytest.mark.extended
@pytest.mark.parametrize("name", [*THOUGHTFUL, "glm4moe", "inkling"])
@pytest.mark.parametrize("thinking", [None, True, False])
def test_a_constraint_allows_what_sft_teaches_and_no_other_answer(name, thinking):
    renderer = renderer_of(name, thinking)
    matcher = matcher_for(Constraint(choice=["red", "green"]), renderer, len(renderer.tokenizer))
    thought = "<think>a blue cat?</think>" if thinking else ""
    right, wrong = (renderer.reply(said(thought + colour)) for colour in ("red", "blue"))
    assert matcher.validate_tokens(right) == len(right) and matcher.validate_tokens(wrong) < len(wrong)


@pytest.mark.extended
@pytest.mark.parametrize("teacher", ["gptoss", "gemma4", "qwen3_5_think", "invented"])
@pytest.mark.parametrize("student", ["gptoss", "qwen3", "deepseek_r1_distill"])
def test_a_teacher_reads_an_episode_in_its_own_familys_form(student, teacher):
    turns = (said("<think>hmm</think>", CALLS[0]), Message(role="tool", content="42"), said("<think>so</think>red"))
    ours, theirs, rows = renderer_of(student), builder_of(teacher, Calculator()), []
    rollout = played(
        student, *(ours.tokenizer.decode(ours.reply(turn)) for turn in turns[::2]), environment=Calculator()
    )

    def score(asked):
        rows.extend(asked)
        return [[-2.0] * len(row.scored) for row in asked]

    reader = AlignedTeacher(ours, theirs, Prompter(PromptRecipe()), score, False, math.inf)
    (targets,), health = reader.teach([rollout])
    expected = theirs.supervised_row(EXAMPLE.model_copy(update={"demonstration": turns}))
    assert rows[0].ids == expected.ids
    assert sorted(targets) == list(rollout.row.scored) and health.coverage == 1
    assert targets[len(rollout.row.ids) - 2] == -2.0  # The answer is a group of its own, apart from the markup.


@pytest.mark.parametrize("thinking", [None, True, False])
@pytest.mark.parametrize("name", [*COMMON, *OWN])
def test_a_prefill_starts_the_answer_and_only_what_follows_is_graded(name, thinking):
    renderer = renderer_of(name).with_thinking(thinking)
    whole, prefill = renderer.reply(said("It is red")), renderer.prefilled("It is")
    assert whole[: len(prefill)] == prefill
    assert split_reasoning(renderer.after_prefill().text(whole[len(prefill) :]))[1].strip() == "red"
