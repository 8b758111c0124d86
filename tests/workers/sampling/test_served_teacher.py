"""A teacher behind a real server on loopback."""

import json
import subprocess

import numpy as np
import pytest
import torch

import tiny
from harness import OPD, SFT, snapshot
from parity import each_step
from serving import KEY, serve
from tuneproof.errors import InputError
from tuneproof.stages.placement import Server
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.sampling import client
from tuneproof.workers.sampling.served import ServedScorer

ROWS = [TokenRow.ending([1, 4, *range(7, 9 + count)], 2) for count in range(6)]


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", KEY)
    monkeypatch.setattr(client, "FIRST_WAIT", 0.001)
    with serve(tiny.make_model(tmp_path / "teacher", seed=1)) as served:
        yield served


def scorer(served, tokenizer=None, **keys):
    settings = {"api_key_env": "TEACHER_KEY", "timeout": 1, "retries": 2, "batch_size": 6, "concurrency": 3} | keys
    server = Server(url=served.url, model="tiny", **settings)
    return ServedScorer(client.Client(server), Renderer.load(tokenizer or served.folder))


def setting(value, place=2):
    return lambda choices: choices[0]["logprobs"]["token_logprobs"].__setitem__(place, value)


def test_as_a_prompted_competitor_it_scores_as_the_same_model_does_locally(project, served):
    (project.folder / "quiz.csv").write_text(
        "query,a,b,answer\n" + "".join(f"see {n},red,a hat,A\n" for n in tiny.NOUNS)
    )
    project.config["tasks"]["quiz"] = {"test": "quiz.csv", "choices": ["a", "b"], "grader": "likelihood"}
    prompted = {"method": "prompt", "system": "paint", "prefill": "a", "tasks": ["colours", "quiz"]}
    project.runs.update(local=prompted | {"model": str(served.folder)}, served=prompted | {"model": served.table()})
    project.run()
    replies = {"local": [], "served": []}
    for run in [run for run in project.plan().runs if run.method == "prompt"]:
        lines = (run.eval.folder / "completions.jsonl").read_text().splitlines()
        replies[run.label.run] += [json.loads(line)["completion"] for line in lines]
    assert replies["served"] == replies["local"] and len(replies["local"]) == 18 + 6


@pytest.mark.parametrize("form", ["echo", "prompt_logprobs"])
def test_it_gives_the_local_teachers_scores_and_updates(project, served, form):
    served.forms = {form}
    project.runs["local"] = OPD | {"teacher": str(served.folder), "estimator": "sampled"}
    project.runs["served"] = OPD | {"teacher": served.table()}
    board = project.run()
    assert board.rejected == [] and form in served.requests[-1]
    for field in ("teacher_gap", "loss", "grad_norm"):
        assert each_step(project, "served", field) == pytest.approx(each_step(project, "local", field), rel=1e-3)
    evaluations = (project.stage("eval", name, None).folder for name in ("teacher teacher", "teacher tiny"))
    local, remote = ((folder / "completions.jsonl").read_text() for folder in evaluations)
    assert [json.loads(line)["completion"] for line in remote.splitlines()] == [
        json.loads(line)["completion"] for line in local.splitlines()
    ]


@pytest.mark.parametrize(("precision", "served_in"), [("bf16", "float32"), ("bf16", "bfloat16"), ("fp32", "bfloat16")])
def test_a_teacher_that_only_rounds_otherwise_has_nothing_to_teach(project, served, model, precision, served_in):
    project.config["precision"] = precision
    with serve(model) as itself:
        itself.model.to(getattr(torch, served_in))
        for name, server in {"itself": itself, "other": served}.items():
            project.runs[name] = OPD | {"teacher": server.table(), "score_teacher": False}
        assert "no_teacher_gap" in project.codes("itself")
    assert len(project.steps("itself")) == 1 and project.verdict("other").outcome == "proved"


PASSING = {
    "rate limit": (429, "it answers 429"),
    "overload": (503, "it answers 503"),
    "timeout": ("stall", "no answer within 1 s"),
    "dropped connection": ("drop", "the connection failed"),
    "cut body": ("cut", "its reply is not a completion"),
    "NaN": (setting(float("nan")), "a log-prob is nan"),
    "null": (setting(None), "a log-prob is None"),
    "probability": (setting(0.4), "a log-prob is 0.4"),
    "missing choice": (list.pop, "not one for each of 6 prompts"),
}


@pytest.mark.parametrize(("fault", "cause"), PASSING.values(), ids=PASSING)
def test_a_passing_fault_is_retried_and_a_lasting_one_is_named(served, fault, cause):
    score = scorer(served, retries=1)
    wanted, before = score(ROWS), len(served.requests)
    served.fault = lambda number: fault if number == before + 1 else None
    assert score(ROWS) == wanted and len(served.requests) == before + 2
    served.fault = lambda number: fault
    with pytest.raises(InputError, match=f"failed 2 times: .*{cause}"):
        score(ROWS)
    assert len(served.requests) == before + 4


def test_choices_are_matched_by_index_and_batches_go_together(served):
    wanted = scorer(served)(ROWS)
    served.fault = lambda number: list.reverse
    assert scorer(served)(ROWS) == wanted
    served.fault = lambda number: "linger"
    assert scorer(served, batch_size=1)(ROWS) == wanted and served.most_at_once == 3


def test_what_would_never_work_is_refused_at_the_start_without_retries(served, tmp_path, monkeypatch):
    other = tiny.make_model(tmp_path / "other", words=[*tiny.WORDS[:7], *reversed(tiny.WORDS[7:])])
    with pytest.raises(InputError, match="it reads the token 'red' as 'drop'"):
        scorer(served, tokenizer=other)
    served.forms, served.fault = {"echo"}, lambda number: setting(-1.0, 0) if number % 2 else None
    with pytest.raises(InputError, match="scores the first token"):
        scorer(served)
    served.forms, served.fault = set(), lambda number: None
    with pytest.raises(InputError, match="honours neither `echo` nor `prompt_logprobs`"):
        scorer(served)
    monkeypatch.setenv("TEACHER_KEY", "sk-wrong-key")
    with pytest.raises(InputError, match=r"it answers 401: .*Bearer \(the key\)"):
        scorer(served)
    assert len(served.requests) == 8


def test_no_finished_step_is_lost_when_the_server_goes_down(project, served, tmp_path):
    project.runs["opd"] = OPD | {"teacher": served.table(retries=0), "steps": 6, "score_teacher": False}
    whole = project.copy(tmp_path / "whole" / "demo")
    whole.run()
    served.requests, served.fault = [], lambda number: 503 if number > 4 else None
    with pytest.raises(InputError, match="finished steps are kept"):
        project.run()
    served.requests, served.fault = [], lambda number: None
    assert project.codes("opd") == set() and "resuming after step 3" in project.heard.lines
    assert len(served.requests) == 1 + 3
    assert each_step(project, "opd", "alignment") == each_step(whole, "opd", "alignment")
    np.testing.assert_equal(project.adapter("opd"), whole.adapter("opd"))


def test_what_passes_the_servers_context_is_not_sent(project, served):
    project.runs["opd"] = OPD | {"teacher": served.table(context=11), "score_teacher": False, "steps": 1}
    project.run()
    assert max(len(ids) for body in served.requests[1:] for ids in body["prompt"]) == 10
    assert project.steps("opd")[0].alignment.empty_sequences > 0


def test_the_address_is_part_of_the_recipe_unless_an_id_stands_for_it(project, served):
    def fingerprint(**keys):
        project.runs["opd"] = OPD | {"teacher": served.table(**keys)}
        return project.stage("train", "opd").recipe.fingerprint

    elsewhere = "http://127.0.0.1:1/v1"
    assert fingerprint() == fingerprint(url=f"{served.url}/completions", concurrency=1)
    assert fingerprint(id="ours") == fingerprint(id="ours", url=elsewhere)
    others = [{}, {"url": elsewhere}, {"revision": "2"}, {"model": "/a/tiny"}, {"id": "ours"}, {"id": "theirs"}]
    assert len({fingerprint(**keys) for keys in others}) == len(others)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"api_key": KEY}, "teacher.api_key: unknown key. Did you mean 'api_key_env'"),
        ({"api_key_env": KEY}, "teacher.api_key_env: .*a key goes in a variable only"),
        ({"url": f"http://me:{KEY}@127.0.0.1:1/v1"}, "teacher.url: .*no login or query"),
        ({"url": f"http://127.0.0.1:1/v1?key={KEY}"}, "teacher.url: .*no login or query"),
        ({"url": "127.0.0.1:1"}, "teacher.url: write it as http://HOST:PORT/v1"),
        ({"api_key_env": "NOT_SET_ANYWHERE"}, "the variable NOT_SET_ANYWHERE is not set"),
    ],
)
def test_a_key_in_the_pipeline_file_is_refused_and_not_repeated(project, served, keys, message):
    project.runs["opd"] = OPD | {"teacher": served.table(**keys)}
    with pytest.raises(InputError, match=message) as error:
        project.plan()
    assert KEY not in str(error.value)


@pytest.mark.extended
def test_the_key_is_in_nothing_that_a_run_writes(project, served, tmp_path, monkeypatch):
    for name in ("HOME", "TMPDIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(project.folder))
    project.task["grader"] = project.function("return len(completion) > 0", "lenient")
    project.task["max_new_tokens"] = 12
    project.config["report_to"] = "tensorboard"
    project.runs.update(opd=OPD | {"teacher": served.table()}, sft=SFT | {"teacher": served.table(), "attempts": 1})
    seen, outputs = {}, ""
    # First a server that repeats the key as it refuses, so that failure notes and logs are searched too.
    for fault, code in [(lambda number: 400, 2), (lambda number: 429 if number % 9 == 0 else None, 0)]:
        served.fault, process = fault, project.start("--verbose")
        while process.poll() is None:
            try:
                seen |= {(path, state[0]): state[1] for path, state in snapshot(project.folder).items()}
                outputs += "".join(process.communicate(timeout=0.5))
            except (FileNotFoundError, subprocess.TimeoutExpired):
                continue
        assert process.returncode == code, outputs
    seen |= {(path, state[0]): state[1] for path, state in snapshot(project.folder).items()}
    for kind in (".snakemake/tuneproof/*/train-*.json", "*.failure.json", "log.txt", "evidence.json"):
        assert any(path.match(kind) for path, _ in seen), kind
    assert [path for (path, _), content in seen.items() if content and KEY.encode() in content] == []
    assert KEY not in outputs and "(the key)" in outputs
