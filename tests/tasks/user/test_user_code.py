"""Users' reward functions and commands, and the container in which model output may run."""

import json
import socket
import textwrap

import pytest

from harness import GRPO, invoke
from tuneproof.data.example import Example, Message
from tuneproof.errors import InputError
from tuneproof.records.files import RecordStore, read_record
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.scoring import open_scorer
from tuneproof.tasks.user.code import UserCode

ROWS = [
    {"completion": "<think>hm</think>4", "answer": "4", "prompt": "2 + 2", "weight": 2},
    {"completion": "five", "answer": "5", "prompt": "2 + 3", "weight": 3},
]
RUNNER = "import solution, json\nassert solution.f() == int(json.load(open('task.json'))['answer'])\n"


@pytest.fixture
def grade(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, grader="code.py:score", rows=ROWS, flags=(), key="score"):
        (tmp_path / "code.py").write_text(textwrap.dedent(source))
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        lines = invoke("grade", "rows.jsonl", "--grader", grader, *flags).stdout.splitlines()
        return [json.loads(line).get(key) for line in lines]

    return run


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def score(completion): return len(completion)", [18, 4]),
        ("def score(*, answer, prompt): return (answer, prompt) == ('4', '2 + 2')", [1, 0]),
        ("def score(row, bonus=0.5): print('noise'); return row['weight'] + bonus", [2.5, 3.5]),
        ("def score(**everything): return len(everything)", [4, 4]),
        ("def score(reasoning, messages): return len(reasoning) + 10 * len(messages)", [22, 20]),
        ("async def score(answer): return int(answer)", [4, 5]),
        # trl's forms
        ("def score(completions, **kwargs): return [len(text) for text in completions]", [18, 4]),
        ("def score(completions, weight, **kwargs): return [w * len(completions) for w in weight]", [4, 6]),
        ("def score(completions, **kwargs): return [len(c[0]['content']) for c in completions]", [18, 4]),
        ("K = 'content'\ndef score(prompts, **kwargs): return [len(p[-1][K]) for p in prompts]", [5, 5]),
        ("def score(completions, solution, **k): return [c[-1] == s for c, s in zip(completions, solution)]", [1, 0]),
        ("async def score(completions, trainer_state, **k): return [trainer_state.global_step, None]", [0, None]),
        # verl's
        ("def score(data_source, solution_str, ground_truth, extra_info=None): return extra_info['weight']", [2, 3]),
        ("def score(solution_str, ground_truth, method='strict'): return solution_str[-1] == ground_truth", [1, 0]),
        ("def score(solution_str, **kwargs): return {'score': len(solution_str), 'pred': 'x'}", [18, 4]),
        ("def score(data_sources, solution_strs, ground_truths, **k): return list(map(int, ground_truths))", [4, 5]),
    ],
)  # fmt: skip
def test_a_function_is_called_the_way_that_it_was_written_for(grade, source, expected):
    assert grade(source) == expected


def test_with_thinking_a_grader_of_any_style_sees_no_reasoning(grade):
    for source in ("completion): return len(completion)", "solution_str, **k): return len(solution_str)"):
        assert grade(f"def score({source}", flags=["--thinking", "--time-limit", "1e12"]) == [1, 4]


def test_a_tools_output_is_not_the_models_and_each_batch_has_one_form(tmp_path):
    (file := tmp_path / "code.py").write_text(
        "def verl(solution_str, **k): return '7' in solution_str\n"
        "def trl(completions, **k): return list(map(len, completions))"
    )
    turns = [
        Message(role=role, content=text) for role, text in [("assistant", "?"), ("tool", "7"), ("assistant", "no")]
    ]
    example = Example(messages=(Message(role="user", content="?"),), answer="", target="", row={}, place="")
    for name, expected in {"verl": [0, 0], "trl": [1, 3]}.items():
        with open_scorer(UserCode(name=name, main=file, files={}, is_interactive=True), 30) as score:
            scores = score([Episode(example, turns[2:]), Episode(example, turns)], StepInfo())
        assert [value for value, _ in scores] == expected


def test_function_calls_are_refused_by_the_exact_grader_and_pass_the_json_one(project):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
    (project.folder / "calls.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "?"}, call]}))
    project.task["test"] = "calls.jsonl"
    with pytest.raises(InputError, match="such as 'json' for tool calls"):
        project.plan()
    project.task["grader"] = "json"
    assert "eval base" in project.todo()


def test_trls_own_reward_functions_run_unchanged(grade):
    rows = [{"completion": text, "solution": r"\frac{1}{2}"} for text in (r"<think>a</think>\boxed{0.5}", r"\boxed{2}")]
    source = "from trl.rewards import accuracy_reward, think_format_reward"
    assert (
        grade(source, "code.py:accuracy_reward", rows) == grade(source, "code.py:think_format_reward", rows) == [1, 0]
    )


def test_verls_ground_truth_arrives_as_it_is_stored(grade):
    row = {
        "completion": "",
        "data_source": "mine",
        "reward_model": {"ground_truth": {"n": [7]}},
        "extra_info": {"k": 1},
    }
    body = "return ground_truth['n'][0] + extra_info['k'] + len(data_source)"
    assert grade(f"def score(data_source, solution_str, ground_truth, extra_info): {body}", rows=[row]) == [12]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(completions, **k): return [1]", "a list of 2 rewards"),
        ("def score(completions, level, **k): return level", "it takes 'level'"),
        ("def score(completions, **k): return completions.nothing", r"AttributeError.*\(line 1\)"),
        ("import time\ndef score(completions, **k): time.sleep(60)", "no result within 1.6 s on the batch that starts"),
        ("def score(solution_str, ground_truth): return {'acc': 1}", "line 1: the grader gave nan"),
    ],
)
def test_a_broken_function_is_never_a_wrong_answer(grade, source, message):
    with pytest.raises(InputError, match=message):
        grade(source, flags=["--time-limit", "0.2"])


def test_reward_components_are_weighted_and_logged_one_by_one(warm):
    (warm.folder / "parts.py").write_text(
        "def brevity(completion_ids, **kwargs): return [-len(ids) for ids in completion_ids]\n"
        "def never(completions, **kwargs): return [None] * len(completions)\n"
    )
    warm.runs["run"] = GRPO | {"reward": {"exact": 2.0, "parts.py:brevity": 0.1, "parts.py:never": 5}}
    assert warm.codes("run") == set()
    for step in warm.steps("run"):
        assert step.components.keys() == {"exact", "brevity"}
        assert sum(step.rewards) / 32 == pytest.approx(2 * step.components["exact"] + 0.1 * step.components["brevity"])
    records = [read_record(path) for path in RecordStore(warm.published).paths]
    (curves,) = [record.training.curves for record in records if record.label.run == "run"]
    assert {"reward: exact", "reward: brevity"} <= curves.keys()
    warm.runs["run"]["reward"]["exact"] = 1.0
    assert "train run" in warm.todo()


VERIFIER = """
    import json, sys
    sys.exit(not open("answer.txt").read() == json.load(open("task.json"))["answer"])
"""


def test_a_command_gets_the_answer_as_a_file(grade, tmp_path):
    rows = [*ROWS, {"completion": f"'; touch {tmp_path}/made; $(touch {tmp_path}/made)", "answer": "x"}]
    assert grade(VERIFIER, "command:python code.py", rows, ["--no-executes-output"]) == [1, 0, 0]
    assert not (tmp_path / "made").exists()
    assert (
        grade("open('reward.txt', 'w').write('0.25')", "command:python code.py", flags=["--no-executes-output"])
        == [0.25] * 2
    )


@pytest.mark.parametrize(
    ("source", "command", "message"),
    [
        (
            "import sys; print('no tests'); sys.exit(5)",
            "python code.py",
            r"exited with 5 on the example at line 1 \(no tests",
        ),
        ("import time; time.sleep(60)", "python code.py", "no result within 0.5 s"),
        ("", "no-such-program", "cannot be started"),
    ],
)
def test_a_broken_command_is_never_a_wrong_answer(grade, source, command, message):
    with pytest.raises(InputError, match=message):
        grade(source, f"command:{command}", flags=["--no-executes-output", "--time-limit", "0.5"])


@pytest.mark.parametrize(
    ("key", "value"), [("grader", "command:python run.py"), ("tools", "run.py:python"), ("environment", "run.py:Shell")]
)
def test_code_that_could_execute_output_must_say_whether_it_does(project, key, value):
    (project.folder / "run.py").write_text("def python(code: str):\n    return eval(code)\n\nclass Shell: pass\n")
    project.task[key] = value
    with pytest.raises(InputError, match=rf"tasks\.colours\.{key}: .* set `executes_output = true`"):
        project.plan()


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["command", "function"])
def test_output_is_executed_without_network_files_or_secrets(grade, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("SOME_TOKEN", "secret")
    (tmp_path / "private.txt").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        bodies = [
            "pass",
            f"import socket; socket.create_connection({server.getsockname()}, 1)",
            f"open('{tmp_path}/private.txt').read()",
            "import os; os.environ['SOME_TOKEN']",
            "import sys; open(sys.prefix + '/made-by-a-test', 'w')",
            "import time; time.sleep(60)",
            "pass",
        ]
        rows = [{"completion": f"def f():\n    {body}\n    return 4\n", "answer": "4"} for body in bodies]
        if kind == "command":
            rows[0]["completion"] = f"Here:\n```python\n{rows[0]['completion']}```\nDone."
            source, grader = RUNNER, "command:python code.py"
        else:
            source, grader = (
                """
                def score(completion):
                    try:
                        exec(completion, scope := {})
                        return scope["f"]() == 4
                    except Exception:
                        return 0
            """,
                "code.py:score",
            )
        flags = ["--answer-file", "solution.py", "--time-limit", "3"]
        assert grade(source, grader, rows, ["--executes-output", *flags]) == [1, 0, 0, 0, 0, 0, 1]
        assert grade(source, grader, rows[:4], ["--no-executes-output", *flags]) == [1] * 4, (
            "only the container stops them"
        )


@pytest.mark.extended
def test_a_verifiers_files_are_fingerprinted_and_its_command_is_not_published(warm):
    (warm.folder / "verify.sh").write_text("grep -qxf lists/colours answer.txt\n")
    (warm.folder / "lists").mkdir()
    (warm.folder / "lists" / "colours").write_text("red\n")
    warm.task.update(reward=f"command:sh verify.sh {warm.folder}", files=["lists"], executes_output=True)
    warm.runs["run"] = GRPO | {"steps": 2, "batch_size": 2}
    assert warm.codes("run") == set()
    assert not any(str(warm.folder) in path.read_text() for path in RecordStore(warm.published).paths)
    (warm.folder / "lists" / "colours").write_text("blue\n")
    assert warm.todo() == {"train run", "prove run", "eval run"}
    warm.task["reward"] = f"command:sh {warm.folder}/verify.sh"
    before = warm.stage("train", "run").folder
    (warm.folder / "verify.sh").write_text("exit 1")
    assert warm.stage("train", "run").folder != before
