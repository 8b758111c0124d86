"""Whatever a server does, a score is its model's: it is not another server's, a filter's or an outage's."""

import json
import socket
import threading
from contextlib import contextmanager, suppress

import pytest
import torch

import tiny
from harness import Project
from serving import KEY, serve
from tuneproof.errors import InputError
from tuneproof.runtime import devices
from tuneproof.stages.placement import Server
from tuneproof.stages.scores import SCORES, Scores
from tuneproof.workers.runner import run_stage
from tuneproof.workers.sampling.client import Client, Request

ITEMS = 18


@pytest.fixture
def served(model, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", KEY)
    with serve(model) as served:
        answer_rightly(served)
        yield served


def answer_rightly(served, change=lambda colour, choice: {}):
    """Has the server name each prompt's colour. `change` gives fields that replace those of its choice."""

    def choice(index, ids, body):
        colour = next((word for word in served.tokenizer.decode(ids).split() if word in tiny.COLOURS), None)
        right = {"index": index, "text": colour or "a", "finish_reason": "stop"}
        return right | (change(colour, right) if body["max_tokens"] > 1 else {})

    served.choice, served.requests = choice, []


def compete(project, **servers):
    tables = {name: server.table(retries=0, concurrency=2) for name, server in servers.items()}
    project.runs.update({name: {"method": "prompt", "model": table} for name, table in tables.items()})


def scores(project):
    return {row.run: row.score for row in project.run().rows if row.run != "base"}


def asked(served):
    return sum(body["max_tokens"] > 1 for body in served.requests)


def test_two_servers_with_one_model_name_get_a_score_each_and_no_record_tells_where_they_are(project, served, model):
    with serve(model) as other:
        answer_rightly(other, lambda colour, choice: {"text": "cat"})
        compete(project, good=served, bad=other)
        assert scores(project) == {"good": 1, "bad": 0}
    published = "".join(file.read_text() for file in project.published.rglob("*.*"))
    assert not any(secret in published for secret in (KEY, "127.0.0.1"))
    # Someone who has the records, and guesses the whole pipeline file, still cannot tell that the guess is right.
    guess = Project(project.folder.parent / "guess" / "demo", model)
    guess.config = project.config
    assert project.stage("eval", "good", None).recipe.fingerprint in published
    assert guess.stage("eval", "good", None).recipe.fingerprint not in published


def test_a_served_competitor_on_a_gpu_takes_no_card_unless_it_runs_the_users_code(project, served, monkeypatch):
    compete(project, served=served)
    project.run(kinds=["data"])
    monkeypatch.setattr(devices, "_gpu_capabilities", lambda: [8.9])
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("it started CUDA"))
    project.config["device"] = "cuda"
    stage = project.stage("eval", "served", None)
    assert (stage.recipe.runtime.device, stage.gpus, project.stage("eval", "base").gpus) == ("cuda", 0, 1)
    run_stage(stage, project.heard)
    assert Scores.read(stage.folder / SCORES).score == 1
    project.task["grader"] = project.function("return float(completion == answer)")
    assert project.stage("eval", "served", None).gpus == 1


WITHHELD = {
    "filter": {"text": "", "finish_reason": "content_filter"},
    "filter after some text": {"text": "a", "finish_reason": "content_filter"},
    "filter's report": {"text": "", "content_filter_results": {"hate": {"filtered": True}}},
    "unknown reason": {"text": "", "finish_reason": "SAFETY"},
    "refusal": {"text": "", "refusal": "Not this one."},
    "error": {"text": "", "error": {"message": "upstream died"}},
    "null": {"text": None},
    "nothing before the limit": {"text": "", "finish_reason": "length"},
}


@pytest.mark.parametrize("fields", WITHHELD.values(), ids=WITHHELD)
def test_a_withheld_reply_is_no_wrong_answer_and_only_the_rest_is_asked_of_the_mended_server(project, served, fields):
    compete(project, hosted=served)
    sound = []

    def filtered(colour, choice):
        if len(sound) >= 5 and colour == "red":
            return fields
        sound.append(colour)
        return {}

    answer_rightly(served, filtered)
    with pytest.raises(InputError, match="Mend the server"):
        project.run()
    assert not project.stage("eval", "hosted", None).receipt()
    answer_rightly(served)
    assert scores(project) == {"hosted": 1}
    assert asked(served) == ITEMS - len(sound)


def test_a_model_that_stops_at_once_is_wrong(project, served):
    compete(project, hosted=served)
    answer_rightly(served, lambda colour, choice: {"text": ""})
    assert scores(project) == {"hosted": 0}


def test_a_targets_replies_are_kept_too(project, served):
    scorer = project.function("return completion == 'cat'")
    project.task["under_test"] = {"model": served.table(retries=0, concurrency=1), "scorer": scorer}
    project.task["max_new_tokens"] = 40  # A probe that is cut off is never sent.
    compete(project, hosted=served)
    stage = project.stage("eval", "hosted", None)
    project.run(kinds=["data"])
    is_target = lambda body: body["max_tokens"] == stage.recipe.prompting.target.max_new_tokens  # noqa: E731
    served.fault = lambda number: 503 if sum(map(is_target, served.requests)) > 2 else None
    with pytest.raises(InputError, match=r"under_test\.model"):
        run_stage(stage, project.heard)
    served.fault, before, served.requests = lambda number: None, served.requests, []
    run_stage(stage, project.heard)
    assert [body for body in served.requests if body["max_tokens"] > 1 and body in before] == before[-1:]


def client_of(url, **keys):
    settings = {"api_key_env": None, "timeout": 5, "retries": 0, "batch_size": 8, "concurrency": 1} | keys
    return Client(Server(url=url, model="tiny", **settings))


def test_a_retry_asks_only_for_the_broken_choice_of_a_batch(served):
    served.fault = lambda number: (lambda choices: choices[1].update(finish_reason="abort")) if number == 1 else None
    requests = [Request([token], {"max_tokens": 1}) for token in (7, 8, 9)]
    client = client_of(served.url, api_key_env="TEACHER_KEY", retries=1)
    assert client.complete(requests, lambda request, choice: request.prompt) == [[7], [8], [9]]
    assert served.requests[-1]["prompt"] == [[8]]


@contextmanager
def sending(start, again=b""):
    """A server that sends `start`, and then `again` some hundred times, before it ends with a sound reply."""
    over = threading.Event()

    def answer():
        with suppress(OSError), listener.accept()[0] as connection:
            connection.recv(2**16)
            connection.sendall(start)
            for _ in range(300 if again else 0):
                over.wait(0.02)
                connection.sendall(again)
            connection.sendall(b'\r\n\r\n{"choices": [{"index": 0}]}' if again else b"")
            connection.shutdown(socket.SHUT_WR)
            over.wait()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            over.set()


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\n\r\n", b"HTTP/1.0 200 OK\r\nx: y"], ids=["body", "header"])
def test_the_timeout_bounds_a_reply_that_trickles(start):
    with sending(start, b" ") as url, pytest.raises(InputError, match=r"no answer within 0\.3 s"):
        client_of(url, timeout=0.3).complete([Request([7], {})], lambda *_: None)


def test_an_error_inside_a_200_is_named():
    body = json.dumps(
        {"error": {"message": "quota spent"}, "choices": [{"index": 0, "text": "", "finish_reason": "stop"}]}
    )
    with sending(f"HTTP/1.0 200 OK\r\n\r\n{body}".encode()) as url, pytest.raises(InputError, match="quota spent"):
        client_of(url).complete([Request([7], {})], lambda *_: None)


def test_a_competitor_whose_server_has_another_tokenizer_gets_no_score(project, model, tmp_path, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", KEY)
    with serve(tiny.make_model(tmp_path / "other", words=[*tiny.SPECIAL, *tiny.WORDS[:2:-1]])) as served:
        project.runs["far"] = {"method": "prompt", "model": served.table(tokenizer=str(model))}
        with pytest.raises(InputError, match="it reads the token 'drop' as 'system'"):
            project.run()
