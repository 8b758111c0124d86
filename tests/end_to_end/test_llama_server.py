"""SmolLM2 behind llama.cpp's real server. It needs what test_gguf.py does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tiny
from harness import SFT, Project
from judges import RUBRIC
from tuneproof.errors import InputError
from tuneproof.export.llama_cpp import find_llama_cpp
from tuneproof.stages.scores import COMPLETIONS
from tuneproof.workers.commands.llama_server import llama_server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("TUNEPROOF_LLAMA_CPP" not in os.environ, reason="TUNEPROOF_LLAMA_CPP names no llama.cpp"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory, smollm2):
    programs = find_llama_cpp("F32", Path(os.environ["TUNEPROOF_LLAMA_CPP"]))
    file = tmp_path_factory.mktemp("served") / "model.gguf"
    subprocess.run([sys.executable, programs.converter, smollm2, "--outfile", file, "--outtype", "f32"], check=True)
    with (
        llama_server(programs.server, file, 1024, file.with_suffix(".log")) as client,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("LLAMA_KEY", client.headers["authorization"].removeprefix("Bearer "))
        yield {"url": f"{client.base_url}/v1", "model": "smol", "api_key_env": "LLAMA_KEY", "retries": 0}


def small(tmp_path, model):
    project = Project(tmp_path / "demo", model)
    project.task.update(limit=8, test_limit=8, template="Which colour is in '{text}'?", answer="category")
    return project


def replies(project, run, seed=None):
    lines = (project.stage("eval", run, seed).folder / COMPLETIONS).read_text().splitlines()
    return [json.loads(line)["completion"] for line in lines]


def test_by_either_api_it_answers_as_the_same_model_does_locally(tmp_path, smollm2, server):
    project, prompted = small(tmp_path, smollm2), {"method": "prompt", "shots": 3, "max_new_tokens": 6}
    project.runs["local"] = prompted
    project.runs["chat"] = prompted | {"model": server | {"api": "chat"}}
    project.runs["completions"] = prompted | {"model": server | {"tokenizer": smollm2}}
    board = project.run()
    assert replies(project, "chat", 0) == replies(project, "completions", 0) == replies(project, "local", 0)
    rows = {row.run: (row.prompt_tokens, row.reply_tokens, row.truncated) for row in board.rows}
    assert rows["chat"] == rows["local"]
    (paid,) = [paid for paid in board.paid if paid.run == "chat"]
    assert (paid.requests, paid.prompt_tokens, paid.reply_tokens) == (8, 8 * rows["local"][0], 8 * rows["local"][1])


def test_held_to_a_choice_it_competes_and_teaches(tmp_path, model, server):
    project, chat = small(tmp_path, model), server | {"api": "chat"}
    project.runs["chat"] = {"method": "prompt", "model": chat, "constraint": {"choice": tiny.COLOURS}}
    project.runs["pupil"] = SFT | {"teacher": "chat", "steps": 4}
    rows = {row.run: row for row in project.run().rows}
    assert set(replies(project, "chat")) <= set(tiny.COLOURS)
    assert (rows["chat"].score > 0.5, rows["pupil"].verdict) == (True, "proved")


def test_as_a_judge_it_gives_verdicts_and_is_too_weak_for_its_trial(tmp_path, model, server):
    project = small(tmp_path, model)
    one_word = {"grammar": 'root ::= "Yes" | "No"'}
    project.task["grader"] = {"judge": server | {"api": "chat", "extra_body": one_word}, "rubric": RUBRIC}
    with pytest.raises(InputError, match=r"the judge smol is refused: of \d+ items"):
        project.run()


def test_a_wrong_tokenizer_is_found_although_the_server_echoes_nothing(tmp_path, model, server):
    project = small(tmp_path, model)
    project.runs["far"] = {"method": "prompt", "model": server | {"tokenizer": str(model)}}
    with pytest.raises(InputError, match=r"it reads \d+ tokens in a text of which the tokenizer makes"):
        project.run()
