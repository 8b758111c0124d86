"""The commands of the tutorial and of its sequel run as written, with SmolLM2, and so with the network."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT

BLOCK = re.compile(r"```(sh|python|toml|csv|diff)\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
"""Its language, its code and the output that is shown after it."""
TUTORIAL, GUIDE = (
    BLOCK.findall((ROOT / "docs" / page).read_text()) for page in ("tutorial.md", "guides/retraining.md")
)
WITH_SCORES = ("tuneproof run", "tuneproof show", "tuneproof compare")
"""What these print depends on the processor's pace and rounding."""


def installed(source, folder):
    """Returns the folder of tuneproof's commands. The git URL gives the last commit."""
    if source == "checkout":
        return Path(sys.executable).parent
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    pip, wanted = [folder / "env/bin/python", "-m", "pip", "--quiet"], f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
        wanted = next(folder.glob("*.whl"))
    subprocess.run([*pip, "install", "--compile", wanted], check=True)
    return folder / "env" / "bin"


def without_numbers(text):
    return re.sub(r"\d[\d.e-]*", "N", text)


class User:
    def __init__(self, folder, commands):
        left_out = ("HF_HUB_OFFLINE", "OMP_NUM_THREADS", "PYTHONPATH")
        self.variables = {key: value for key, value in os.environ.items() if key not in left_out}
        self.variables["PATH"] = f"{commands}{os.pathsep}{os.defpath}"
        self.folder, self.file = folder, folder / "support" / "pipeline.toml"

    def enter(self, language, code, shown):
        """Returns the output, once it is known to have the lines that are shown."""
        command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        result = subprocess.run(command, cwd=self.folder, env=self.variables, capture_output=True, text=True)
        print(f"$ {code}{(output := result.stderr + result.stdout)}")
        if enough := re.search(r'budget = "\w+"', result.stderr):  # A busy machine needs more, and is told how much.
            self.file.write_text(re.sub(r'budget = "\w+"', enough[0], self.file.read_text()))
            return self.enter(language, code, shown)
        assert result.returncode == (3 if "--require" in code and "\nPassed: " not in output else 0)
        if not code.startswith(WITH_SCORES):
            assert set(without_numbers(shown).splitlines()) - set(without_numbers(output).splitlines()) <= {"..."}
        return output

    def rows(self):
        board = json.loads((self.folder / "results/support/leaderboard.json").read_text())
        return {row["run"]: row for row in [*board["rejected"], *board["rows"]]}


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("checkout", marks=pytest.mark.extended),
        pytest.param("wheel", marks=pytest.mark.slow),
        pytest.param("git", marks=pytest.mark.slow),
    ],
)
def test_the_tutorial_leads_from_a_spreadsheet_to_a_model_in_use_and_the_guide_on_to_its_successor(tmp_path, source):
    (folder := tmp_path / "mes données à moi").mkdir()
    shutil.copy(ROOT / "docs" / "tickets.csv", folder)
    user = User(folder, installed(source, folder))
    for step in TUTORIAL:
        user.enter(*step)
    rows = user.rows()
    assert rows.keys() == {"base", "majority", "words", "few_shot", "sft", "grpo", "opd"}
    assert rows["sft"]["score"] > rows["majority"]["score"]
    if source == "checkout":
        follow_the_guide(user)


def follow_the_guide(user):
    pipeline, plan, run, show, compare, gate, inbox, predict, addition, run_of_a_colleague = GUIDE
    user.file.write_text(pipeline[1])
    old, new = (path.read_text() for path in (user.folder / "tickets.csv", ROOT / "docs/guides/new-tickets.csv"))
    corrected, count = re.subn(r'(the coat I sent back\?|was refused, why\?"),returns', r"\1,billing", old)
    (user.folder / "tickets.csv").write_text(corrected + new.partition("\n")[2])
    assert count == 2 and " came and 0 went" in user.enter(*plan)
    user.enter(*run)
    assert user.rows()["production"]["training_data"] == "known"

    last_week = re.search(r"^Earlier: .* on 39 items, .*(results/stages/\S+)", user.enter(*show), re.MULTILINE)[1]
    compared = user.enter("sh", re.sub(r"results/stages/\S+", last_week, compare[1]), "")
    assert "They share 39 items" in compared and "graded again" in compared
    assert re.search(r"^(Passed|Failed): ", user.enter(*gate), re.MULTILINE)

    (user.folder / "inbox.csv").write_text(inbox[1])
    user.enter(*predict)
    with (user.folder / "routed.csv").open(newline="") as file:
        first, second = csv.DictReader(file)
    assert "\n" in first["Message"] and {first["reply"], second["reply"]} <= user.rows()["sft"]["classes"].keys()

    shutil.rmtree(user.folder / "results" / "stages")
    (other := user.folder / "site" / "jinja2-3.1.4.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Name: jinja2\nVersion: 3.1.4\n")
    user.variables["PYTHONPATH"] = str(other.parent)
    user.file.write_text(pipeline[1] + re.sub(r"(?m)^\+", "", addition[1]))
    user.enter(*run_of_a_colleague)
    rows = user.rows()
    assert rows["sft"]["rank"] and rows["similar"]["rank"]
    assert all("other_software" in str(rows[run]["warnings"]) for run in ("sft", "production"))
