"""A model behind a chat API, as a competitor, a teacher and a judge: what it is asked, and what is paid for."""

import base64
import datetime
import io
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from itertools import count

import pytest
from PIL import Image

import tiny
from chat_server import colour_in, rightly, saying, serve_chat
from harness import OPD, SFT, finished, invoke
from judges import RUBRIC
from racing import even_pace, with_budget
from tuneproof.data.example import read_examples
from tuneproof.errors import InputError
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.leaderboard.render.terminal import show
from tuneproof.runtime import devices
from tuneproof.stages.payments import Paid
from tuneproof.stages.placement import Server
from tuneproof.stages.scores import COMPLETIONS, SCORES, Scores
from tuneproof.workers.runner import run_stage
from tuneproof.workers.sampling import client
from tuneproof.workers.sampling.chat import ChatClient, ChatReply
from tuneproof.workers.sampling.client import Request

ITEMS = 6


@pytest.fixture
def server():
    with serve_chat() as served:
        yield served


@pytest.fixture
def hosted(project, server):
    project.task.update(limit=8, test_limit=ITEMS)
    project.runs["hosted"] = {"method": "prompt", "model": server.table()}
    return project


def finish(project, kind="eval", run="hosted"):
    """Runs the data stages and one more, without the base model's evaluation."""
    stages = project.plan().stages()
    stage = next(stage for stage in stages if (stage.recipe.kind, stage.label.run) == (kind, run))
    for each in [*(data for data in stages if data.recipe.kind == "data"), stage]:
        run_stage(each, project.heard)
    return stage


def scores(project):
    return Scores.read(finish(project).folder / SCORES)


def test_it_competes_teaches_and_judges_and_what_it_costs_is_shown_without_a_secret(hosted, server, monkeypatch):
    monkeypatch.setenv("KEY", "sk-very-secret")
    table = server.table(api_key_env="KEY", extra_body={"user": "a-private-name"})
    hosted.runs["hosted"].update(model=table, shots=2, system="paint")
    hosted.runs["pupil"] = SFT | {"teacher": table, "steps": 4}
    hosted.task["grader"] = {"judge": table, "rubric": RUBRIC}
    board = hosted.run()
    rows = {row.run: row for row in board.rows}
    assert (rows["hosted"].score, rows["teacher large"].score, rows["pupil"].verdict) == (1, 1, "proved")
    assert (rows["hosted"].prompt_tokens, rows["hosted"].reply_tokens) == (10, 7)
    turns = next(body["messages"] for body in server.paid if len(body["messages"]) > 1)
    assert [turn["role"] for turn in turns] == ["system", *["user", "assistant"] * 2, "user"]
    assert {body["user"] for body in server.paid} == {"a-private-name"}

    assert len({json.dumps(body) for body in server.paid}) == (asked := len(server.paid))
    counts = ("requests", "prompt_tokens", "reply_tokens", "reasoning_tokens")
    totals = [sum(getattr(paid, name) for paid in board.paid) for name in counts]
    assert totals == [asked, 10 * asked, 7 * asked, 5 * asked]
    assert {(paid.run, paid.role): paid.requests for paid in board.paid}["pupil", "teacher"] == 8
    assert "model: paid for 60 tokens read and 42 written (30 of them reasoning), in 6 requests." in hosted.heard.lines
    show(build_leaderboard(hosted.published), terminal := io.StringIO())
    assert "Tokens paid for" in terminal.getvalue()
    published = "".join(file.read_text() for file in hosted.published.rglob("*.*"))
    assert not any(secret in published for secret in ("sk-very-secret", "a-private-name", "127.0.0.1"))
    assert invoke("show", "hosted", "--results", hosted.results).exit_code == 0


def test_what_the_losers_of_a_race_cost_is_counted(hosted, server):
    with even_pace():
        board = with_budget(hosted, "2m").run()
    assert len(board.races[0].race.results) > 1
    assert sum(paid.requests for paid in board.paid) == len(server.paid) > ITEMS


def test_it_takes_no_card_and_its_fingerprint_holds_extra_body(hosted, server, monkeypatch):
    def stage(**keys):
        hosted.runs["hosted"]["model"] = server.table(**keys)
        return hosted.stage("eval", "hosted", None)

    monkeypatch.setattr(devices, "_gpu_capabilities", lambda: [8.9])
    hosted.config["device"] = "cuda"
    plain, low, high = stage(), *(stage(extra_body={"reasoning_effort": effort}) for effort in ("low", "high"))
    assert (plain.gpus, plain.hub_models()) == (0, {})
    assert len({each.recipe.fingerprint for each in (plain, low, high)}) == 3
    assert len({each.server.replies for each in (plain, low, high, stage(revision="2"))}) == 4
    assert "extra_body" not in plain.recipe.plain()["model"]


def test_a_reasoning_model_gets_the_fields_that_it_takes(hosted, server):
    server.refused = {"max_tokens", "temperature", "stop", "logprobs"}
    server.rule = lambda body: saying(f"{colour_in(body)}. More", reasoning_content="Is it blue.")
    hosted.runs["hosted"].update(stop=".", thinking=False)
    assert scores(hosted).score == 1
    assert [body["max_completion_tokens"] for body in server.paid] == [3] * ITEMS
    assert server.paid[0]["chat_template_kwargs"] == {"enable_thinking": False}
    assert finish(hosted).receipt().paid[0].refused == ("temperature",)
    hosted.runs["hosted"]["model"]["extra_body"] = {"max_completion_tokens": 900}
    server.refused = set()
    assert scores(hosted).score == 1
    assert (server.paid[-1]["max_completion_tokens"], "max_tokens" in server.paid[-1]) == (900, False)


def test_a_reply_is_paid_for_once_whatever_stage_wants_it_and_samples_stay_apart(hosted, server):
    hosted.task["pass_at"] = [3]
    server.rule = lambda body: rightly(body) if body.get("seed", 0) % 2 == 0 else saying("cat")
    first = scores(hosted)
    assert len({json.dumps(body) for body in server.paid}) == len(server.paid) == 4 * ITEMS
    hosted.task["grader"] = hosted.function("return float(completion == answer)")
    assert scores(hosted).pass_at == first.pass_at
    assert finish(hosted).receipt().paid == [Paid(role="model", reused=4 * ITEMS)]
    hosted.task.update(test_limit=ITEMS + 3, pass_at=[4])
    server.refused = {"seed"}  # Its requests for samples are then all alike.
    finish(hosted)
    assert len(server.paid) == 5 * (ITEMS + 3)


@pytest.mark.parametrize(("thinking", "taught"), [(None, "{}"), (True, "<think>\nHm\n</think>\n\n{}")])
def test_a_teacher_tries_anew_and_its_thought_is_taught_only_if_thinking_is_on(hosted, server, thinking, taught):
    seen = set()

    def wrong_at_first(body):
        is_new = str(body["messages"]) not in seen
        seen.add(str(body["messages"]))
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
        return saying("cat" if is_new else [thought, {"type": "text", "text": colour_in(body)}])

    server.rule, server.refused = wrong_at_first, {"seed"}
    hosted.task.update({"thinking": thinking} if thinking else {})
    hosted.runs["pupil"] = SFT | {"teacher": server.table()}
    examples = read_examples(finish(hosted, "teach", "pupil").folder)
    assert [example.target for example in examples] == [taught.format(example.answer) for example in examples]
    assert (len(examples), len(server.paid)) == (8, 16)


BROKEN = {
    "refusal": (saying(None, refusal="Not this."), "withheld a reply: 'Not this.'"),
    "filter": (saying("red", "content_filter"), "withheld"),
    "null": (saying(None), "has no content"),
    "no text": (saying("", "length", usage=None), "ran out of tokens and gave no text"),
    "odd content": (saying({"text": "red"}), "not a completion"),
    "no choice": ({"choices": []}, "not a completion"),
    "too long": ((400, {"error": "context exceeded"}, {}), "answers 400: .*context exceeded"),
    "quota": ((429, {"error": {"code": "insufficient_quota"}}, {}), "insufficient_quota.*Add credit"),
}


def test_a_fault_is_no_wrong_answer_and_only_the_rest_is_asked_of_the_mended_server(hosted, server):
    hosted.runs["hosted"]["model"]["concurrency"] = 1
    stage, sound = hosted.stage("eval", "hosted", None), []
    hosted.run(kinds=["data"])
    for response, message in BROKEN.values():
        server.rule = lambda body, bad=response: bad if len(sound) == 2 else sound.append(body) or rightly(body)
        with pytest.raises(InputError, match=message):
            run_stage(stage, hosted.heard)
    server.rule, before = rightly, len(server.paid)
    assert scores(hosted).score == 1
    assert len(server.paid) - before == ITEMS - 2
    (paid,) = stage.receipt().paid
    assert (paid.requests, paid.uncounted) == (len(server.paid), 2)


def test_a_few_replies_may_be_cut_off_while_reasoning_but_many_stop_the_stage(hosted, server):
    hosted.runs["hosted"]["model"]["concurrency"] = 1
    server.rule = lambda body: saying(None, "length")
    for _ in range(2):
        with pytest.raises(InputError, match=r"more than 2 of 6 replies ran out.*Raise `max_new_tokens`"):
            finish(hosted)
        assert len(server.paid) == 3
    hosted.runs["hosted"]["max_new_tokens"] = 100
    replies = iter([saying("<think>It is red", "length"), saying("It is", "length"), saying("")])
    server.rule = lambda body: next(replies, None) or rightly(body)
    found = scores(hosted)
    assert (found.score, found.truncated) == (pytest.approx(3 / ITEMS), pytest.approx(2 / ITEMS))


def test_a_constraint_becomes_a_response_format_that_the_server_must_honour(hosted, server):
    hosted.runs["hosted"]["constraint"] = {"choice": tiny.COLOURS}
    with pytest.raises(InputError, match="it ignores `response_format`"):
        finish(hosted)
    server.rule = lambda body: saying(json.dumps({"answer": colour_in(body)}), usage=None)
    found = scores(hosted)
    assert (found.score, found.tokens) == (1, None)
    assert server.paid[-1]["response_format"]["json_schema"]["schema"]["properties"]["answer"]["enum"] == tiny.COLOURS
    hosted.runs["hosted"]["max_new_tokens"], server.rule = 1, lambda body: saying('{"answer": "red"', "length")
    with pytest.raises(InputError, match="ran out of tokens before their answer"):
        finish(hosted)


def test_it_calls_the_tasks_tools_and_sees_images(hosted, server):
    tool = 'def lower(word: str) -> str:\n    """Lower a word.\n\n    Args:\n        word: Any.\n    """\n'
    (hosted.folder / "tools.py").write_text(f"{tool}    return word.lower()\n")
    Image.new("RGB", (8, 8)).save(hosted.folder / "dot.png")
    (hosted.folder / "shown.csv").write_text("text,image,answer\nsee red cat,dot.png,red\nsee blue cat,dot.png,blue\n")
    task = {"test": "shown.csv", "tools": "tools.py:lower", "images": "image", "max_turns": 2, "max_new_tokens": 9}
    hosted.config.update(tasks={"colours": task}, model=str(tiny.make_vision_model(hosted.folder / "eyes")))

    def call_then_answer(body):
        *_, last = body["messages"]
        if last["role"] == "tool":
            return saying(last["content"])
        function = {
            "name": body["tools"][0]["function"]["name"],
            "arguments": f'{{"word": "{colour_in(body).upper()}"}}',
        }
        return saying(None, "tool_calls", tool_calls=[{"id": "x", "type": "function", "function": function}])

    server.rule = call_then_answer
    found = scores(hosted)
    assert (found.score, found.tokens.prompt) == (1, 20)
    question, call, result = server.paid[-1]["messages"]
    assert result["tool_call_id"] == call["tool_calls"][0]["id"]
    encoded = base64.b64encode((hosted.folder / "dot.png").read_bytes()).decode()
    assert question["content"][0]["image_url"]["url"] == f"data:image/png;base64,{encoded}"
    assert "turns" in json.loads((finish(hosted).folder / COMPLETIONS).read_text().splitlines()[0])


def test_chat_asks_it_and_leaves_the_finished_stage_alone(hosted, server, workers_here, capfd):
    hosted.run()
    folder = hosted.stage("eval", "hosted", None).folder
    before = sorted(folder.iterdir())
    assert invoke("chat", "hosted", "any green thing", "--results", hosted.results).stdout.strip() == "green"
    assert sorted(folder.iterdir()) == before


@pytest.mark.parametrize(
    ("cut_off", "message"), [("No, wait. The reply", "ran out of tokens before its verdict"), ("", "ran out")]
)
def test_a_judge_that_is_cut_off_gives_no_verdict(hosted, server, cut_off, message):
    hosted.task["grader"] = {"judge": server.table(), "rubric": RUBRIC}
    server.rule = lambda body: rightly(body) if "1 + 1" in str(body) else saying(cut_off, "length")
    with pytest.raises(InputError, match=f"{message}.*`extra_body`"):
        finish(hosted, "trial", "judge")
    server.rule = lambda body: saying(rightly(body)["choices"][0]["message"]["content"], "length")
    assert finish(hosted, "trial", "judge").receipt()


def test_a_judge_without_a_tokenizer_is_a_chat_model_whether_or_not_it_says_so(hosted, server):
    def trial(**keys):
        hosted.task["grader"] = {"judge": {"url": server.url, "model": "large", **keys}, "rubric": RUBRIC}
        return hosted.stage("trial", "judge", None)

    assert trial().recipe == trial(api="chat").recipe
    assert trial(context=4000).judges["judge"].server.is_chat


def test_a_judge_that_stops_listing_log_probs_is_not_the_one_that_was_tried(hosted, server):
    def with_log_probs(body):
        (choice,) = (response := rightly(body))["choices"]
        choice["logprobs"] = {"content": [{"top_logprobs": [{"token": choice["message"]["content"], "logprob": 0}]}]}
        return response | {"usage": None}  # A judge that reasons is read by its text.

    hosted.task["grader"], server.rule = {"judge": server.table(), "rubric": RUBRIC}, with_log_probs
    finish(hosted, "trial", "judge")
    server.rule = lambda body: rightly(body) if "Reply to grade" in str(body) else saying("a hat")
    with pytest.raises(InputError, match=r"no longer lists log-probs.*`revision`"):
        finish(hosted)


@pytest.mark.parametrize(
    ("model", "run", "task", "message"),
    [
        ({"tokenizer": "a/b"}, {}, {}, r"runs\.hosted\.model: .*remove `tokenizer`"),
        ({"extra_body": {"stream": True}}, {}, {}, r"model\.extra_body: .*`stream`"),
        ({"extra_body": {"a": [datetime.date.min]}}, {}, {}, r"model\.extra_body: .*no dates"),
        ({}, {"prefill": "a"}, {}, r"runs\.hosted\.prefill: .*`template`"),
        ({}, {"constraint": {"regex": "red"}}, {}, r"runs\.hosted\.model: .*`choice` or `json_schema`"),
        (
            {},
            {},
            {"grader": "likelihood", "choices": ["text", "category"]},
            r'runs\.hosted\.model: .*`grader = "choice"`',
        ),
    ],
)
def test_planning_refuses_what_needs_tokens(hosted, server, model, run, task, message):
    hosted.runs["hosted"].update(run, model=server.table(**model))
    hosted.task.update(task)
    with pytest.raises(InputError, match=message):
        hosted.plan()


def test_it_cannot_teach_opd_or_be_a_target(hosted, server):
    for teacher in (server.table(), "hosted"):
        hosted.runs["opd"] = OPD | {"teacher": teacher}
        with pytest.raises(InputError, match=r'runs\.opd\.teacher: .*`method = "sft"`'):
            hosted.plan()
    del hosted.runs["opd"]
    hosted.task["under_test"] = {"model": server.table(), "scorer": "exact"}
    with pytest.raises(InputError, match=r"under_test.*`api`"):
        hosted.plan()


def ask(server, words, **keys):
    settings = {"api_key_env": None, "timeout": 5, "retries": 6, "batch_size": 1, "concurrency": 2} | keys
    requests = [Request([{"role": "user", "content": word}], {}) for word in words]
    asking = ChatClient(Server(url=server.url, model="large", **settings), "model")
    return asking.complete(requests, lambda _, choice: ChatReply.of(choice).text)


def test_stages_side_by_side_do_not_both_pay(server, tmp_path):
    server.rule = lambda body: time.sleep(0.05) or rightly(body)
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda _: ask(server, tiny.COLOURS, replies=tmp_path / "kept.jsonl"), range(3)))
    assert (replies, len(server.paid)) == ([tiny.COLOURS] * 3, 3)


@pytest.mark.parametrize(
    ("retry_after", "least", "most"), [(None, 61, 200), ("1.5", 9, 9), (lambda: formatdate(time.time() + 20), 100, 120)]
)
def test_the_retries_outlast_a_limit_per_minute_and_the_reason_is_told(server, monkeypatch, retry_after, least, most):
    waits, seconds_to_wait = [], client._seconds_to_wait
    monkeypatch.setattr(client, "_seconds_to_wait", lambda state: waits.append(seconds_to_wait(state)) or 0)
    headers = {"retry-after": retry_after() if callable(retry_after) else retry_after} if retry_after else {}
    server.rule = lambda body: (429, {"error": "3 requests per minute"}, headers)
    with pytest.raises(InputError, match=r"failed 7 times.*3 requests per minute.*Lower `concurrency`"):
        ask(server, ["red"])
    assert least <= sum(waits[:6]) <= most


def test_a_request_waits_its_turn_for_as_long_as_others_get_through(server):
    tries, turn = count(), threading.Semaphore(0)

    def red_loses_three_times(body):
        if colour_in(body) != "red":
            turn.acquire(timeout=5)
        elif next(tries) < 3:
            turn.release()
            time.sleep(0.2)
            return 429, {}, {"retry-after": "0"}
        return rightly(body)

    server.rule = red_loses_three_times
    assert ask(server, ["red", "blue", "a blue", "green"], retries=1) == ["red", "blue", "blue", "green"]


def test_reasoning_that_only_the_total_holds_is_counted():
    assert (
        Paid.of_request("model", {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 99}).reply_tokens == 89
    )


@pytest.mark.extended
def test_a_killed_command_pays_only_for_the_rest(hosted, server):
    hosted.runs["hosted"]["model"]["concurrency"] = 1
    command = hosted.start()

    def kill_at_the_fourth(body):
        if len(server.paid) < 3:
            return rightly(body)
        os.killpg(command.pid, signal.SIGKILL)
        return 503, {}, {}

    server.rule = kill_at_the_fourth
    assert finished(command).returncode == -signal.SIGKILL
    server.rule = rightly
    again = hosted.command()
    assert again.returncode == 0, again.stderr
    assert len(server.paid) == ITEMS
    assert f"in {ITEMS} requests; 3 replies were reused" in again.stdout + again.stderr


@pytest.mark.extended
def test_the_trial_that_check_holds_is_not_paid_for_again(hosted, server):
    hosted.task["grader"] = {"judge": server.table(), "rubric": RUBRIC}
    assert invoke("check", hosted.file, "--results", hosted.results).exit_code == 0
    asked = len(server.paid)
    assert finish(hosted, "trial", "judge").receipt()
    assert len(server.paid) == asked > 0
