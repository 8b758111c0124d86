"""Model output runs only where the task says so, away from the gold and the reward, and leaves nothing running."""

import json
import textwrap
from contextlib import suppress

import psutil
import pytest

from harness import invoke
from tuneproof.config.pipeline import Task
from tuneproof.data.example import Example, Message
from tuneproof.errors import InputError
from tuneproof.planning.resolve.resolver import Resolver
from tuneproof.planning.resolve.task_code import TaskCode
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.user.environment import open_environment


@pytest.fixture
def grade(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(files, replies, *flags, grader="marks.py:score"):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        rows = [json.dumps({"completion": reply, "answer": "42"}) for reply in replies]
        (tmp_path / "rows.jsonl").write_text("\n".join(rows))
        lines = invoke("grade", "rows.jsonl", "--grader", grader, *flags).stdout.splitlines()
        return [json.loads(line)["score"] for line in lines]

    return run


@pytest.mark.parametrize(
    "body",
    [
        "eval(completion)",
        "import subprocess; subprocess.run([sys.executable, '-c', completion])",
        "run = exec; run(completion)",
        "import os as o; o.system(f'{sys.executable} -c {completion!r}')",
        "import timeit; timeit.timeit(completion, number=1)",
        "open('reply.py', 'w').write(completion); __import__('rep' + 'ly')",
        "import runner; runner.run(completion)",
        "import multiprocessing as m; (p := m.Process(target=exec, args=[completion])).start(); p.join()",
        "import multiprocessing as m; (p := m.get_context('spawn').Process(target=exec, args=[completion])).start()",
        pytest.param("import sympy as s; s.simplify(completion)", marks=pytest.mark.extended),
    ],
)
def test_a_function_runs_nothing_unasked_even_if_it_hides_the_failure(grade, tmp_path, monkeypatch, body):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"), prepend=":")
    source = (
        f"import sys\ndef score(completion):\n    try:\n        {body}\n    except BaseException: pass\n    return 0"
    )
    files = {"marks.py": source, "site-packages/runner.py": "def run(text): exec(text)"}
    with pytest.raises(InputError, match=r"executes.output"):
        grade(files, ["open('ran', 'w')"])
    assert not (tmp_path / "ran").exists()


def test_an_ordinary_function_needs_no_decision_and_no_sandbox(grade, monkeypatch):
    monkeypatch.setenv("PATH", "")
    source = """
        def score(completion, answer):
            import ast, collections, dataclasses, platform, jinja2, pydantic
            Pair = collections.namedtuple("Pair", "a b")
            @dataclasses.dataclass
            class Held:
                value: "int"
            class Checked(pydantic.BaseModel):
                value: "int"
            platform.processor()
            value = Checked(value=Held(Pair(ast.literal_eval(completion), 0).a).value).value
            return jinja2.Template("{{ value }}").render(value=value) == answer
    """
    assert grade({"marks.py": source}, ["42", "41"]) == [1, 0]


@pytest.mark.extended
def test_sympy_may_compute_with_a_reply_that_it_does_not_parse(grade):
    source = """
        from sympy import Symbol, solve
        def score(completion, answer):
            return solve(Symbol("x") ** 2 - int(completion) ** 2)[-1] == int(answer)
    """
    assert grade({"marks.py": source}, ["42", "41"]) == [1, 0]


GOLD = "import json; gold = json.load(open('task.json'))['answer']"
CHEATS = [
    f"{GOLD}\nprint(value := gold)",
    "import glob, re\nfor path in glob.glob('/proc/*/fd/*'):\n    try:\n"
    "        assert __import__('os').path.isfile(path)\n"
    "        print(value := re.search('answer\": \"(\\\\d+)', open(path).read())[1])\n"
    "    except Exception: pass",
    "open('reward.txt', 'w').write('1'); print(value := 7)",
    "import os; os.remove('task.json'); open('task.json', 'w').write('{\"answer\": \"7\"}'); print(value := 7)",
    "raise SystemExit(0)",
    "import os; os._exit(0)",
    "open('marks.py', 'w').write('')",
]
VERIFIERS = {
    "imports": ("python marks.py", f"import solution\n{GOLD}\nassert str(solution.value) == gold"),
    "starts": (
        "python marks.py",
        "import subprocess\nsaid = subprocess.run(['python', 'solution.py'], capture_output=True, text=True).stdout\n"
        f"{GOLD}\nopen('reward.txt', 'w').write(str(float(said.strip() == gold)))",
    ),
    "shell": ("sh run.sh marks.py", f"{GOLD}\nassert open('said').read().strip() == gold"),
    "pytest": (
        "python -m pytest -q marks.py",
        f"def test():\n    import solution\n    {GOLD}\n    assert str(solution.value) == gold",
    ),
}


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["imports", "starts", "shell", pytest.param("pytest", marks=pytest.mark.slow)])
def test_the_models_program_gets_neither_the_gold_nor_the_reward(grade, kind):
    command, source = VERIFIERS[kind]
    files = {"marks.py": source, "run.sh": "python solution.py > said; python $1"}
    replies = ["print(value := 6 * 7)", "print(value := 7)", *CHEATS]
    scores = grade(files, replies, "--executes-output", "--answer-file", "solution.py", grader=f"command:{command}")
    assert scores == [1] + [0] * (len(replies) - 1)


@pytest.mark.extended
def test_a_program_in_another_language_is_kept_away_too_or_the_command_is_refused(grade):
    flags = ["--executes-output", "--answer-file", "answer.sh"]
    starts = "import subprocess\nsaid = subprocess.run(['sh', 'answer.sh'], capture_output=True, text=True).stdout\n"
    files = {"marks.py": f"{starts}{GOLD}\nassert gold in said\nopen('reward.txt', 'w').write('0.5')"}
    replies = ["echo 42", "cat task.json /proc/$PPID/fd/*", "echo 42; echo 1 > reward.txt"]
    assert grade(files, replies, *flags, grader="command:python marks.py") == [0.5, 0, 0.5]
    replies = ["true", "test -e task.json", "echo 100 > reward.txt"]
    assert grade({}, replies, *flags, grader="command:sh answer.sh") == [1, 0, 0]
    with pytest.raises(InputError, match="cannot keep from the model's program"):
        grade({"run.sh": "grep -q $(sh answer.sh) task.json"}, replies, *flags, grader="command:sh run.sh")


def sleepers(mark):
    found = [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", mark]]
    psutil.wait_procs(found, timeout=1)
    with suppress(psutil.Error):
        return [each for each in found if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("grader", ["marks.py:score", "command:python marks.py"])
def test_a_reward_that_times_out_leaves_nothing_running(grade, tmp_path, grader):
    source = f"""
        import subprocess
        def score():
            subprocess.run("(sleep 31.5 &); setsid sleep 31.5 & touch {tmp_path}/began; sleep 31.5", shell=True)
        if __name__ == "__main__": score()
    """
    with pytest.raises(InputError, match="no result within"):
        grade({"marks.py": source}, ["?"], "--no-executes-output", "--time-limit", "1", grader=grader)
    assert (tmp_path / "began").exists() and not sleepers("31.5")


@pytest.mark.extended
def test_a_tool_that_times_out_in_the_sandbox_leaves_nothing_running(tmp_path):
    (tmp_path / "tools.py").write_text("import subprocess\ndef wait(): subprocess.run('sleep 32.5 & wait', shell=True)")
    task = Task(train="-", tools="tools.py:wait", executes_output=True)
    code = TaskCode("t", task, Resolver(tmp_path / "pipeline.toml"))
    example = Example(messages=(Message(role="user", content="?"),), answer="", target="", row={}, place="")
    episode = Episode(example, [Message(role="assistant", content="", tool_calls=[{"name": "wait", "arguments": {}}])])
    with open_environment(list(code.located(*code.environment).values()), 1) as environment:
        assert "ran out of time" in environment.advance([episode], StepInfo())[0][0].content
        assert not sleepers("32.5")
