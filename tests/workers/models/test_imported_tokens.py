"""An imported adapter is scored with the chat template, tokenizer and embeddings that it was saved with."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import tiny
from handover import scored_replies
from tuneproof.errors import InputError

TEMPLATE = (
    "{% for message in messages %}cup {{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}cup assistant {% endif %}"
)
BOTH = {"modules_to_save": ["embed_tokens", "lm_head"]}


def theirs(project, added=(), template=tiny.TEMPLATE, resizes=True, saves_embeddings=False, **options):
    """Saves an adapter with its tokenizer, and returns how its maker's model replies."""
    model, tokenizer = tiny.load(project.config["model"]), AutoTokenizer.from_pretrained(project.config["model"])
    tokenizer.chat_template = template
    tokenizer.add_tokens(list(added))
    torch.manual_seed(0)
    if added and resizes:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        model.lm_head.weight.data[-len(added) :] *= 4
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, **options))
    model.save_pretrained(project.folder / "theirs", save_embedding_layers=saves_embeddings)
    tokenizer.save_pretrained(project.folder / "theirs")
    project.runs["theirs"] = {"method": "import", "adapter": "theirs"}

    def reply(prompt):
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.eval().generate(**inputs, max_new_tokens=3, do_sample=False)
        return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    return reply


def assert_scored_as(project, reply):
    project.run()
    scored = scored_replies(project, "theirs", seed=None)
    assert scored == {prompt: reply(prompt) for prompt in scored}
    return " ".join(scored.values())


@pytest.mark.parametrize("removed", [[], ["tokenizer.json", "tokenizer_config.json"]], ids=["tokenizer", "template"])
def test_its_own_chat_template_prompts_it_and_is_in_its_fingerprint(project, removed):
    reply = theirs(project, template=TEMPLATE)
    for name in removed:
        (project.folder / "theirs" / name).unlink()
    assert_scored_as(project, reply)
    (project.folder / "theirs" / "chat_template.jinja").write_text(tiny.TEMPLATE)
    assert project.todo() == {"eval theirs"}


@pytest.mark.parametrize("options", [BOTH, {"saves_embeddings": True}], ids=["trained", "saved"])
def test_it_can_write_the_tokens_that_it_adds(project, options):
    assert "purple" in assert_scored_as(project, theirs(project, added=["pink", "purple"], **options))


@pytest.mark.parametrize(
    ("options", "removed", "why"),
    [
        ({"resizes": False}, None, "adds 2 tokens, for which it has no embeddings"),
        ({"modules_to_save": ["embed_tokens"]}, None, "no output embeddings"),
        (BOTH, "tokenizer.json", "no tokenizer that knows them"),
    ],
)
def test_added_tokens_that_cannot_be_restored_are_refused(project, options, removed, why):
    theirs(project, added=["pink", "purple"], **options)
    if removed:
        (project.folder / "theirs" / removed).unlink()
    with pytest.raises(InputError, match=rf"runs\.theirs\.adapter: .*{why}"):
        project.run()
