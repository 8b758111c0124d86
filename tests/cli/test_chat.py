import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from handover import scored_replies
from harness import flip_a_byte
from tuneproof.cli.main import app
from tuneproof.data.example import Message, ToolCall, read_examples
from tuneproof.errors import InputError
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.user.environment import open_environment
from tuneproof.workers.commands.chat import ToolsOnly


def chat(project, *arguments, lines=()):
    words = ["chat", *map(str, arguments), "--results", str(project.results)]
    return CliRunner().invoke(app, words, input="".join(f"{line}\n" for line in lines), catch_exceptions=False)


@pytest.mark.parametrize("run", ["sft", "base", "shots"])
def test_each_line_gets_the_reply_that_was_scored(instructed, workers_here, run):
    scored = scored_replies(instructed, run)
    result = chat(instructed, run, lines=["", *(prompt.removeprefix("find ") for prompt in scored)])
    assert (result.exit_code, result.stdout.splitlines()) == (0, list(scored.values()))


def test_only_with_history_do_earlier_turns_count(instructed, workers_here):
    def replies(*flags):
        result = chat(instructed, "base", "--json", *flags, lines=["see a red cat"] * 3)
        return [json.loads(line)["completion"] for line in result.stdout.splitlines()]

    alone, in_turn = replies(), replies("--history")
    assert len(set(alone)) == 1 and in_turn[0] == alone[0] and in_turn != alone
    assert chat(instructed, "base", "see a red cat").stdout == f"{alone[0]}\n"


def test_a_template_of_several_columns_takes_json(project, workers_here):
    for name in ("train.csv", "test.csv"):
        header, *rows = (project.folder / name).read_text().splitlines()
        (project.folder / name).write_text(f"{header},pet\n" + "".join(f"{row},cat\n" for row in rows))
    project.task.update(template="{text} a {pet}", answer="category")
    project.run()
    scored = scored_replies(project, "base")
    rows = [dict(zip(("text", "pet"), prompt.rsplit(" a ", 1), strict=True)) for prompt in scored]
    result = chat(project, "base", lines=[*map(json.dumps, rows), "see"])
    assert (result.exit_code, result.stdout.splitlines()) == (2, list(scored.values()))
    assert "line 19: this run's prompt is made of several columns" in result.stderr


def test_what_cannot_be_asked_says_why(instructed, workers_here):
    result = chat(instructed, "sft", lines=["cat " * 200])
    assert (result.exit_code, "line 1: with its reply, the prompt passes" in result.stderr) == (2, True)
    with pytest.raises(InputError, match="Did you mean 'shots'"):
        chat(instructed, "shot")
    training = instructed.stage("train", "sft").folder
    (instructed.folder / "pipeline.toml").unlink()
    assert chat(instructed, training, "see").exit_code == 0, "a trained run needs only its results"
    with pytest.raises(InputError, match="needs the pipeline file"):
        chat(instructed, "shots")
    flip_a_byte(training / "adapter" / "adapter_model.safetensors")
    result = chat(instructed, "sft", "see")
    assert (result.exit_code, "files_altered" in result.stderr, result.stdout) == (3, True, "")


@pytest.mark.extended
def test_a_task_s_tools_are_run_and_its_environment_is_left_to_the_user(project, workers_here):
    (project.folder / "game.py").write_text("class Game:\n    def step(self, reply):\n        return 'hat'\n")
    project.task.update(environment="game.py:Game", max_turns=2, stop=["a"], max_new_tokens=12)
    project.run()
    result = chat(project, "base", "--json", lines=scored_replies(project, "base"))
    answers = list(map(json.loads, result.stdout.splitlines()))
    assert "finished" in {answer["ending"] for answer in answers}
    assert len(answers) == 18 and not any("turns" in answer for answer in answers)

    (project.folder / "tools.py").write_text("def double(number: int) -> int:\n    return 2 * number\n")
    project.task["tools"] = ["tools.py:double"]
    job = project.stage("eval", "base")
    calling = Message(role="assistant", content="", tool_calls=(ToolCall(name="double", arguments={"number": 4}),))
    example = read_examples(job.inputs["data"])[0]
    with open_environment(job.environment_code(), job.time_limit) as environment:
        episodes = [Episode(example, [calling]), Episode.replying(example, "red")]
        assert ToolsOnly(environment).advance(episodes, StepInfo()) == [[Message(role="tool", content="8")], []]


@pytest.mark.extended
@pytest.mark.parametrize("source", ["pipe", "terminal"])
def test_the_command_reads_a_pipe_and_a_terminal(instructed, source):
    prompt, reply = next(iter(scored_replies(instructed, "sft").items()))
    reading, writing = os.pipe() if source == "pipe" else reversed(pty.openpty())
    command = [sys.executable, "-m", "tuneproof", "chat", "sft", "--results", instructed.results]
    with subprocess.Popen(command, stdin=reading, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        os.write(writing, f"{prompt.removeprefix('find ')}\n".encode())
        first = process.stdout.readline()
        process.stdout.close()
        # A pipe's reader has left while its writer goes on. At a terminal, the user types Ctrl-D.
        os.write(writing, b"see\n" if source == "pipe" else b"\x04")
        errors = process.stderr.read()
    assert (process.returncode, first) == (0, f"{reply}\n")
    assert ("Ctrl-D ends" in errors) == (source == "terminal")


@pytest.mark.extended
def test_ctrl_c_ends_the_command_quietly(instructed):
    heeding = ["env", "--default-signal=INT"]  # A job in a shell's background inherits that SIGINT is ignored.
    command = [*heeding, sys.executable, "-m", "tuneproof", "chat", "sft", "--results", instructed.results]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as process:
        print("see", file=process.stdin, flush=True)
        assert process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        errors = process.stderr.read()
    assert process.returncode == 128 + signal.SIGINT and "Traceback" not in errors


@pytest.mark.extended
def test_a_commands_worker_sets_the_idle_threads_before_torch_reads_them(instructed):
    variables = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-m", "tuneproof", "chat", "base", "see a red cat", "--results", instructed.results]
    result = subprocess.run(command, env=variables | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True, text=True)
    assert (result.returncode, "GOMP_SPINCOUNT = '5000'" in result.stderr) == (0, True)
    assert "GOMP_SPINCOUNT = '300000'" not in result.stderr


@pytest.mark.extended
def test_rendering_an_example_for_check_does_not_import_peft():
    script = "import sys, tuneproof.workers.commands.check; sys.exit('peft' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
