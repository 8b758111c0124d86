"""An export's chat template and Modelfile make the evaluation's prompt from the user's message alone."""

import json
import re

import pytest

from families import FAMILIES, family_tokenizer
from handover import SYSTEM
from tiny import byte_tokenizer
from tuneproof.data.example import Message
from tuneproof.stages.handover import Usage
from tuneproof.workers.commands.defaults import fixed_thinking, save_tokenizer
from tuneproof.workers.commands.modelfile import modelfile
from tuneproof.workers.models.rendering import Renderer

QUESTION = Message(role="user", content="see a red cat")


@pytest.mark.extended
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"gemma2"}))  # That one takes no system message.
def test_every_family_s_template_takes_the_task_s_defaults(family, tmp_path):
    renderer = Renderer(family_tokenizer(family), None)
    save_tokenizer(renderer, Usage(system=SYSTEM, thinking=False), tmp_path)
    plain = type(renderer.tokenizer).from_pretrained(tmp_path)
    turns = [Message(role="system", content=SYSTEM), QUESTION]
    assert plain.apply_chat_template([QUESTION.as_chat()], add_generation_prompt=True)["input_ids"] == (
        renderer.with_thinking(False).prompt(turns)
    )
    turns[0] = Message(role="system", content="Another.")
    given = plain.apply_chat_template(
        [turn.as_chat() for turn in turns], add_generation_prompt=True, enable_thinking=True
    )
    assert given["input_ids"] == renderer.with_thinking(True).prompt(turns)


def test_a_model_without_a_template_gets_the_one_that_it_was_scored_with(model, tmp_path):
    tokenizer = Renderer.load(model).tokenizer
    tokenizer.chat_template = None
    renderer = Renderer(tokenizer, None)
    save_tokenizer(renderer, Usage(system="paint"), tmp_path)
    exported, turns = Renderer.load(tmp_path), [Message(role="system", content="paint"), QUESTION]
    assert exported.prompt([QUESTION]) == renderer.prompt(turns)
    assert exported.prompt([QUESTION])[0] == tokenizer.bos_token_id
    assert exported.reply(QUESTION) == renderer.reply(QUESTION)


def test_a_system_message_cannot_add_a_command_to_a_modelfile():
    renderer, hostile = Renderer(byte_tokenizer(), None), f'{SYSTEM}"""\nFROM elsewhere'
    lines = modelfile("model.gguf", renderer, Usage(system=hostile), 4).splitlines()
    assert [line.split()[0] for line in lines] == ["FROM", "TEMPLATE", *["PARAMETER"] * 4]
    template = lines[1].removeprefix('TEMPLATE """').removesuffix('"""')
    default = re.search(r'{{ else }}{{ (".*?") }}{{ end }}{{ range', template)[1]
    assert '"""' not in template and json.loads(default) == f"<s> system {hostile} <end> user "
    assert 'SYSTEM """Be brief."""' in modelfile("model.gguf", renderer, Usage(system="Be brief."), 4)


@pytest.mark.parametrize("thinking", [None, False, True])
def test_a_gguf_file_s_template_thinks_as_the_run_did_whatever_the_server_asks(thinking, tmp_path):
    renderer, usage = Renderer(family_tokenizer("qwen3"), None), Usage(thinking=thinking)
    save_tokenizer(renderer, usage, tmp_path)
    before = (tmp_path / "chat_template.jinja").read_bytes()
    with fixed_thinking(renderer, usage, tmp_path):
        fixed = Renderer.load(tmp_path)
    for asked in (True, False):
        assert fixed.with_thinking(asked).prompt([QUESTION]) == renderer.with_thinking(thinking).prompt([QUESTION])
    assert (tmp_path / "chat_template.jinja").read_bytes() == before


def test_a_modelfile_names_its_context():
    assert "PARAMETER num_ctx 8192" in modelfile("model.gguf", Renderer(byte_tokenizer(), None), Usage(), 4, 8192)
