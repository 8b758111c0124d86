"""Real GGUF files, made and run by llama.cpp. benchmarks/measurements.md says what these tests need."""

import os
import subprocess
import sys
import tomllib
from itertools import pairwise
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import tiny
from families import FAMILIES, template_text
from handover import SYSTEM, run_snippet, scored_replies
from harness import ROOT, SFT, Project, invoke
from tuneproof.errors import InputError
from tuneproof.export.stored_run import find_run
from tuneproof.records.finding import Wanted
from tuneproof.stages.handover import GGUF_RECORD, GgufScore
from tuneproof.stages.scores import Scores

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("TUNEPROOF_LLAMA_CPP" not in os.environ, reason="TUNEPROOF_LLAMA_CPP names no llama.cpp"),
]
BANKING77 = ROOT / "benchmarks" / "six-intents"
PIPELINE = tomllib.loads((BANKING77 / "pipeline.toml").read_text())


def exported(project, kind):
    """Returns the file's record, and the scores of the run."""
    result = invoke("export", "sft", project.folder / "out", "--results", project.results, "--gguf", kind)
    assert result.exit_code == 0, result.stderr
    print(result.stdout)
    private = [str(project.folder.parent), *Scores.read(project.stage("eval", "sft").folder / "scores.json").items]
    for data in map(Path.read_bytes, (project.folder / "out").iterdir()):
        assert not any(text.encode() in data for text in private)
    return GgufScore.read(project.folder / "out" / GGUF_RECORD), find_run(project.results, Wanted("sft")).record.scores


@pytest.mark.skipif("BANKING77" not in os.environ, reason="BANKING77 names no folder with that data set")
def test_a_banking77_export_answers_as_scored_and_its_gguf_file_nearly_so(tmp_path, smollm2, workers_here):
    project = Project(tmp_path / "banking77", smollm2)
    script = [sys.executable, BANKING77 / "prepare.py", os.environ["BANKING77"], "--to", project.folder]
    subprocess.run(script, check=True)
    task = {key: PIPELINE["tasks"]["intents"][key] for key in ("prompt", "answer", "system", "max_new_tokens")}
    project.task.update(task)
    project.runs["sft"] = PIPELINE["runs"]["sft"] | {"steps": 20}
    project.run()
    gguf, scores = exported(project, "Q4_K_M")
    assert scores.score > 0.8 and gguf.scores.score == pytest.approx(scores.score, abs=0.1)
    assert gguf.scores.items.keys() == scores.items.keys() and gguf.prompts_alike == gguf.prompts
    card = (project.folder / "out" / "README.md").read_text()
    assert f"| As trained | {scores.score:.1%} |" in card and f"| {gguf.scores.score:.1%} |" in card
    reply, scored = run_snippet(project.folder / "out")["reply"], scored_replies(project, "sft")
    assert {prompt: reply(prompt) for prompt in scored} == scored


def test_in_f32_a_constrained_task_with_its_own_grader_gets_the_same_replies(tmp_path, smollm2, workers_here):
    project = small_project(tmp_path, smollm2, max_position_embeddings=256)
    project.task.update(system=SYSTEM, constraint={"regex": "(red|green|blue)[^e]*"}, max_new_tokens=4)
    project.runs["sft"] = SFT | {"steps": 2}
    project.run()
    with pytest.raises(InputError, match=r"no type 'Q4_KM'\. Did you mean 'q4_k_m'"):
        exported(project, "Q4_KM")
    gguf, scores = exported(project, "f32")
    assert len(set(scores.items.values())) > 3 and gguf.scores.items == scores.items
    assert (gguf.prompts_alike, gguf.prompts) == (18, 18)
    assert (project.folder / "out" / "Modelfile").read_text().startswith("FROM ./model-F32.gguf\n")


def test_a_file_is_scored_by_the_tasks_metric_and_names_no_private_class(tmp_path, smollm2, workers_here):
    project = small_project(tmp_path, smollm2, max_position_embeddings=256)
    project.task.update(grader="exact", constraint={"regex": "red|green|blue"}, max_new_tokens=6)
    project.task.update(metric="f1:green", per_class=False)
    project.runs["sft"] = SFT | {"steps": 20}
    project.run()
    gguf, scores = exported(project, "f32")
    assert gguf.scores.classified == scores.classified and scores.score > 0
    assert "green" not in (project.folder / "out" / GGUF_RECORD).read_text()


def small_project(tmp_path, smollm2, architecture="llama", template=None, **settings):
    """Returns a project whose replies each have a score of their own, on a tiny model with a real tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    model = tiny.make_model(tmp_path / "tiny", architecture, vocab_size=len(tokenizer), **settings)
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.save_pretrained(model)
    project = Project(tmp_path / "demo", model)
    grader = "return 1 if completion == answer else sum(map(ord, completion)) % 997 / 1000"
    project.task["grader"] = project.function(grader)
    project.runs["sft"] = SFT | {"steps": 2, "learning_rate": 1e-3}
    return project


def test_a_reply_with_a_broken_character_is_scored_and_a_long_prompt_fits(tmp_path, smollm2, workers_here):
    project = small_project(tmp_path, smollm2, max_position_embeddings=16384, initializer_range=0.02)
    folder = project.config["model"]
    model, tokenizer = tiny.load(folder), AutoTokenizer.from_pretrained(folder)
    # After the prompt's line break, it writes the first byte of a character and then a word.
    said = [*tokenizer.encode("\n"), tokenizer.encode("\N{SNOWMAN}")[0], *tokenizer.encode(" cat"), 2]
    for axis, (before, after) in enumerate(pairwise(said)):
        model.get_input_embeddings().weight.data[before, axis] = 1
        model.get_output_embeddings().weight.data[after, axis] = 4
    model.save_pretrained(folder)
    (project.folder / "test.csv").write_text(f"text,category\n{'a cup and ' * 1500}a red hat,red\nsome blue,blue\n")
    project.run()
    assert set(scored_replies(project, "sft").values()) == {"\N{REPLACEMENT CHARACTER} cat"}
    gguf, scores = exported(project, "f32")
    assert gguf.scores.items == scores.items
    assert "PARAMETER num_ctx 8192" in (project.folder / "out" / "Modelfile").read_text()


def test_qwen3_5_loads_without_its_prediction_layer_and_does_not_start_to_think(tmp_path, smollm2, workers_here):
    family = FAMILIES["qwen3_5"]
    layers = {"num_hidden_layers": 4, "layer_types": [*["linear_attention"] * 3, "full_attention"]}
    settings = family.settings | layers | {"mtp_num_hidden_layers": 1, "max_position_embeddings": 256}
    project = small_project(tmp_path, smollm2, "qwen3_5_text", template_text(family.template), **settings)
    project.task["thinking"] = False
    project.run()
    gguf, _ = exported(project, "f32")
    assert (gguf.prompts_alike, gguf.prompts) == (18, 18)
