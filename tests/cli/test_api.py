"""`tuneproof.run`, `plan` and `scores`."""

import json
import subprocess
import sys

import pytest

import tuneproof
from harness import SFT, invoke
from tuneproof.errors import InputError
from tuneproof.stages.code_lock import source_files


def test_importing_the_package_loads_no_command_and_no_worker_counts_one_as_its_code():
    program = (
        "import sys, tuneproof; print([name for name in sys.modules if name.startswith(('tuneproof.', 'pandas'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
    files = source_files("tuneproof.workers.stages.choose")
    assert "__init__.py" in files
    assert [file for file in files if file.startswith(("api.py", "cli/", "workers/commands/"))] == []
    assert {"run", "plan", "scores"} <= set(dir(tuneproof)) and not hasattr(tuneproof, "chat")


def test_plan_and_scores_are_the_commands_tables(warm):
    warm.runs["longer"] = SFT | {"steps": 9}
    stages = json.loads(invoke("plan", warm.file, "--results", warm.results, "--json").stdout)["stages"]
    plan = tuneproof.plan(str(warm.file), warm.results)
    assert list(plan.fingerprint) == [stage["fingerprint"] for stage in stages]
    assert set(plan[plan.state == "todo"].run) == {"longer"}
    assert plan.tokens.sum() == sum(stage["estimate"]["tokens"] for stage in stages if stage["estimate"])

    rows = json.loads((warm.published / "leaderboard.json").read_bytes())["rows"]
    for results in (warm.results, str(warm.published)):
        table = tuneproof.scores(results)[["pipeline", "run", "score"]]
        assert table.to_numpy().tolist() == [["demo", row["run"], row["score"]] for row in rows]
    with pytest.raises(InputError, match="no pipeline has left"):
        tuneproof.scores(warm.folder)


@pytest.mark.extended
def test_run_runs_the_workflow_and_raises_on_bad_input(warm, monkeypatch, capsys):
    monkeypatch.chdir(warm.folder)
    assert tuneproof.run(warm.file, only="colours/sft") == 0
    assert "Leaderboard" in capsys.readouterr().out
    assert set(tuneproof.scores().run) == {"base", "sft"}
    with pytest.raises(InputError, match=r"missing\.toml"):
        tuneproof.run("missing.toml")
