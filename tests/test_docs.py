"""The manual and the committed results agree with the product."""

import re
import subprocess
import sys
import tomllib

import pytest

from harness import ROOT, invoke, verify
from tuneproof.proof.reasons import REMEDIES
from tuneproof.recipe.loading import RUN_TABLES, load_pipeline
from tuneproof.recipe.pipeline import Pipeline, Task
from tuneproof.recipe.settings import Thresholds
from tuneproof.tasks.data.hub import Dataset
from tuneproof.tasks.generators import Generator

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("pipelines/*/README.md"))]
EXAMPLES = [text for page in PAGES for text in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)]
SHIPPED = [path.read_text() for path in sorted(ROOT.glob("pipelines/*/pipeline.toml"))]


@pytest.mark.parametrize("text", EXAMPLES + SHIPPED, ids=lambda text: "")
def test_every_pipeline_file_is_valid(tmp_path, text):
    (tmp_path / "pipeline.toml").write_text(text)
    assert load_pipeline(tmp_path / "pipeline.toml")[0].tasks.keys() == tomllib.loads(text)["tasks"].keys()


def test_every_key_and_reason_code_is_documented():
    keys = {key for table in (Pipeline, Task, Generator, Dataset, *RUN_TABLES.values()) for key in table.model_fields}
    pipeline = "".join((ROOT / "docs" / f"{name}.md").read_text() for name in ("pipeline", "data", "tasks"))
    proof = (ROOT / "docs" / "proof.md").read_text()
    assert {key for key in keys - {"runs", "generator"} if f"`{key}`" not in pipeline} == set()
    assert {key for key in [*Thresholds.model_fields, *REMEDIES] if f"| `{key}` |" not in proof} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)(?:#[^)]*)?\)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_committed_results_open_whole():
    assert invoke("leaderboard", "--results", ROOT / "results", "--check").exit_code == 0
    code, runs = verify(ROOT / "results")
    assert (code, {run["task"] for run in runs}) == (0, {"sums", "backwards", "intents"})


def test_the_banking77_script_splits_by_intent(tmp_path):
    rows = "".join(f'"message\n{n}",{name}\n' for n in range(30) for name in ("change_pin", "card_arrival", "other"))
    for name in ("train.csv", "test.csv"):
        (tmp_path / name).write_text(f"text,category\n{rows}")
    script = ROOT / "pipelines" / "banking77" / "prepare.py"
    output = subprocess.check_output([sys.executable, script, tmp_path, "--to", tmp_path / "out"], text=True)
    assert re.findall(r"(\w+)\.csv: (\d+) rows", output) == [("train", "10"), ("validation", "50"), ("test", "60")]
    assert (tmp_path / "out" / "test.csv").read_text().count(",delivery") == 30
