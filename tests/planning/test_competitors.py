"""Runs that train nothing: prompts, a linear model on words, and adapters that were made elsewhere."""

import json
import shutil
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import tiny
from harness import SFT, verify
from tuneproof.data.example import Example, Message, read_examples
from tuneproof.errors import InputError
from tuneproof.stages.scores import Scores
from tuneproof.tasks.prompt_recipe import PromptRecipe, Shots
from tuneproof.tasks.prompting import Prompter, draw_shots
from tuneproof.workers.sampling.samplers import LocalSampler
from tuneproof.workflow.selection import select

PROMPT = {"method": "prompt"}
WEIGHTS = "adapter_model.safetensors"


def example(text, answer="", **fields):
    messages = (Message(role="system", content="Be brief."), Message(role="user", content=text))
    return Example(messages=messages, answer=answer, target=answer, row={"Text": text}, place="", **fields)


def rows_of(board):
    return {row.run: row for row in board.rows}


@pytest.fixture
def shown(monkeypatch):
    """The prompts that the model is given, as text."""
    prompts, complete = [], LocalSampler.complete

    def listen(sampler, rows, *rest):
        prompts.extend(" ".join(tiny.WORDS[token] for token in row.ids) for row in rows)
        complete(sampler, rows, *rest)

    monkeypatch.setattr(LocalSampler, "complete", listen)
    return prompts


def test_a_prompted_run_is_scored_on_the_tasks_own_items_and_ranked_with_the_rest(warm, shown):
    warm.runs["few"] = PROMPT | {"shots": 2, "system": "paint", "template": "find {text}", "prefill": "a"}
    rows = rows_of(warm.run())
    scores, base = (Scores.read(warm.stage("eval", run).folder / "scores.json") for run in ("few", "base"))
    assert scores.items.keys() == base.items.keys()
    assert rows["few"].rank and rows["few"].lift is not None and rows["few"].verdict == "not trained"
    for prompt in shown:
        start, *shots, question = prompt.split(" user ")
        assert (start, len(shots)) == ("<s> system paint <end>", 2)
        assert question.startswith("find ") and question.endswith("<end> assistant a")
        assert all(shot.split(" assistant ")[1] in {f"a {colour} <end>" for colour in tiny.COLOURS} for shot in shots)
    held_out = {f"find {item.prompt}" for item in read_examples(warm.stage("eval", "base").inputs["data"])}
    assert not held_out & {shot.split(" <end>")[0] for shot in shots}
    assert scores.tokens.prompt == pytest.approx(sum(len(prompt.split()) for prompt in shown) / len(shown))
    assert scores.tokens.prompt > 3 * base.tokens.prompt


def test_only_shots_depend_on_the_seed_and_on_the_training_data(warm):
    warm.config["seeds"] = [0, 1]
    warm.runs.update(few=PROMPT | {"shots": 2}, none=PROMPT | {"system": "paint"})

    def folders():
        return {(run.label.run, run.label.seed): run.eval.folder for run in warm.plan().runs if run.method == "prompt"}

    before = folders()
    assert len(set(before.values())) == 3 and set(before) == {("few", 0), ("few", 1), ("none", None)}
    with (warm.folder / "train.csv").open("a") as file:
        file.write("see a a red hat,red\n")
    assert {key for key, folder in folders().items() if folder == before[key]} == {("none", None)}


def test_prompts_are_swept_on_validation(project, tmp_path):
    other = tiny.make_model(tmp_path / "other", seed=1)
    project.config["seeds"] = [0, 1]
    project.task["validation_size"] = 9
    project.runs["swept"] = PROMPT | {"shots": [0, 1], "model": [project.config["model"], str(other)]}
    board = project.run()
    assert len(board.sweeps) == 4 and sum(candidate.chosen for candidate in board.sweeps) == 1
    assert rows_of(board)["swept"].variant == next(found.variant for found in board.sweeps if found.chosen)
    assert str(tmp_path) not in (project.published / "manifest.json").read_text()
    assert {run.method for run in select(project.plan(), [], ["prompt"]).runs} == {"base", "prompt"}


def test_a_prompted_run_has_its_own_decoding(warm):
    warm.runs["short"] = PROMPT | {"max_new_tokens": 1, "thinking": False, "constraint": {"choice": tiny.COLOURS}}
    recipe = warm.stage("eval", "short", None).recipe
    assert (recipe.max_new_tokens, recipe.prompting.thinking, recipe.decoding.constraint.choice) == (
        1,
        False,
        tiny.COLOURS,
    )
    assert "llguidance" in recipe.runtime.software and warm.todo() == {"eval short"}


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (PROMPT | {"prefill": "{category}"}, r"prefill: \{category\} is each item's answer"),
        (PROMPT | {"template": "{txt}"}, "template: .* no column 'txt'. Did you mean 'text'"),
        (PROMPT | {"template": "hello"}, "template: it names no column"),
        (PROMPT | {"shots": 500}, "shots: tasks.colours has only"),
        (PROMPT | {"shots": [1, 2]}, "never chosen on the test split"),
        (PROMPT | {"steps": 3}, "steps: this key is for"),
        (PROMPT | {"constraint": {"regex": "a"}, "stop": "b"}, "stop: it could cut"),
        (PROMPT | {"model": {"url": "ftp://a", "model": "b"}}, "runs.bad.model.url: write it as"),
        ({"method": "import", "adapter": "nowhere"}, "adapter: there is no folder"),
        ({"method": "import", "adapter": "."}, "lacks adapter_config.json"),
        (SFT | {"start_from": "few"}, "'few' trains nothing"),
    ],
)
def test_refusals(project, run, message):
    project.runs.update(few=PROMPT, bad=run)
    with pytest.raises(InputError, match=message):
        project.plan()


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=30), st.integers(1, 30), st.integers(0, 9))
def test_shots_are_distinct_and_show_every_answer_before_repeating_one(tmp_path_factory, answers, count, seed):
    examples = [example(str(index), answer) for index, answer in enumerate(answers)]
    shots = draw_shots(Shots(count=count, seed=seed, data=""), examples, tmp_path_factory.getbasetemp())
    assert len({shot.prompt for shot in shots}) == min(count, len(answers))
    assert len(Counter(shot.answer for shot in shots)) == min(count, len(set(answers)))


def test_a_template_keeps_the_options_and_an_empty_system_message_removes_the_tasks():
    item = example("Which?\nA. x\nB. y", "B", choices=("x", "y"))
    prompter = Prompter(PromptRecipe(system="", template="Q: {prompt}", prefill="It is ("), [item])
    assert [turn.content for turn in prompter.messages(item)] == [
        "Q: Which?\nA. x\nB. y",
        "It is (B",
        "Q: Which?\nA. x\nB. y",
    ]
    text = Prompter(PromptRecipe(system="", prefill="Answer:"), [item]).bare_text(item)
    assert text == "Which? Answer: y\n\nWhich? Answer:"


@pytest.mark.parametrize(("of_the_run", "start"), [(None, "Be brief.\n\n"), ("Think.", "Think.\n\n"), ("", "")])
def test_options_are_weighed_after_the_system_message(of_the_run, start):
    item = example("Which?\nA. x\nB. y", "B", choices=("x", "y"))
    assert Prompter(PromptRecipe(system=of_the_run)).bare_text(item) == f"{start}Which?"


def test_a_linear_model_on_words(warm):
    warm.task["baseline"] = ["majority", "words"]
    rows = rows_of(warm.run())
    assert (rows["words"].score, rows["words"].rank) == (1, None) and rows["majority"].score < 0.5
    (warm.folder / "train.csv").write_text("text,category\n" + "".join(f"see {n},{n}\n" for n in range(9)))
    with pytest.raises(InputError, match="9 examples have 9 different answers"):
        warm.plan()


def imported(project, change=lambda tensor: tensor):
    folder = shutil.copytree(project.stage("train", "sft").folder / "adapter", project.folder / "theirs")
    save_file({name: change(tensor) for name, tensor in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS)
    project.runs["theirs"] = {"method": "import", "adapter": "theirs"}
    return folder


def test_an_imported_adapter_is_scored_but_neither_proved_nor_ranked(warm):
    folder = imported(warm)
    rows = rows_of(warm.run())
    assert (rows["theirs"].score, rows["theirs"].rank, rows["theirs"].role) == (rows["sft"].score, None, "imported")
    report = next(run for run in verify(warm.results)[1] if run["run"] == "theirs")
    assert report["verdict"] == "cannot tell"
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": 1, "max_steps": 1}))
    assert warm.todo() == {"eval theirs"}


def test_a_dead_imported_adapter_gets_no_score(warm):
    imported(warm, torch.zeros_like)
    assert warm.codes("theirs") == {"weights_unchanged"}
    assert verify(warm.results)[0] == 3 and not warm.todo()


def test_an_imported_adapter_of_another_model(warm):
    imported(warm, lambda tensor: tensor[:, :8].contiguous() if tensor.shape[1] > 16 else tensor)
    with pytest.raises(InputError, match=r"runs\.theirs\.adapter: it does not fit"):
        warm.plan()
