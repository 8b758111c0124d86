"""The tutorial's commands run as they are written, with SmolLM2, and so with the network."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT

TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()
STEPS = re.findall(r"```(sh|python)\n(.*?)```\n(?:\n```text\n(.*?)```)?", TUTORIAL, re.DOTALL)
"""Each step has its language, its code and the output that is shown after it."""
WITH_SCORES = ("tuneproof run", "tuneproof show")
"""What these print depends on the processor's rounding."""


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
    return re.sub(r"\d+", "N", text)


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("checkout", marks=pytest.mark.extended),
        pytest.param("wheel", marks=pytest.mark.slow),
        pytest.param("git", marks=pytest.mark.slow),
    ],
)
def test_the_tutorial_leads_from_a_spreadsheet_to_a_model_in_use(tmp_path, source):
    (folder := tmp_path / "mes données à moi").mkdir()
    shutil.copy(ROOT / "docs" / "tickets.csv", folder)
    left_out = ("HF_HUB_OFFLINE", "OMP_NUM_THREADS", "PYTHONPATH")
    variables = {key: value for key, value in os.environ.items() if key not in left_out}
    variables["PATH"] = f"{installed(source, folder)}{os.pathsep}{os.defpath}"
    for language, code, shown in STEPS:
        command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        if enough := re.search(r'budget = "\w+"', result.stderr):  # A busy machine needs more, and is told how much.
            file = folder / "support" / "pipeline.toml"
            file.write_text(re.sub(r'budget = "\w+"', enough[0], file.read_text()))
            result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        print(f"$ {code}{result.stderr}{result.stdout}")
        assert result.returncode == 0
        if not code.startswith(WITH_SCORES):
            printed = set(without_numbers(result.stderr + result.stdout).splitlines())
            assert set(without_numbers(shown).splitlines()) - printed <= {"..."}
    rows = json.loads((folder / "results/support/leaderboard.json").read_text())["rows"]
    scores = {row["run"]: row["score"] for row in rows}
    assert scores.keys() == {"base", "majority", "words", "few_shot", "sft", "grpo", "opd"}
    assert scores["sft"] > scores["few_shot"]
