"""The manual's examples, commands and links agree with the product."""

import importlib
import re
import shlex
import subprocess
import tomllib

import pytest
import typer
from snakemake.cli import get_argument_parser

from harness import ROOT
from tuneproof.cli.main import app
from tuneproof.config.loading import load_pipeline
from tuneproof.runtime.containers import INSTALL_APPTAINER

PATTERNS = ["README.md", "CONTRIBUTING.md", "docs/**/*.md", "pipelines/*/README.md", "benchmarks/**/*.md"]
PAGES = [page for pattern in PATTERNS for page in sorted(ROOT.glob(pattern))]
EXAMPLES = [text for page in PAGES for text in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)]
SHIPPED = [path.read_text() for path in sorted(ROOT.glob("pipelines/*/*.toml"))]
BLOCKS = [text for page in PAGES for text in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)]
COMMANDS = sorted({line.strip() for text in BLOCKS for line in text.splitlines()})


@pytest.mark.parametrize("text", EXAMPLES + SHIPPED, ids=lambda text: "")
def test_every_pipeline_file_is_valid(tmp_path, text):
    (tmp_path / "pipeline.toml").write_text(text)
    assert load_pipeline(tmp_path / "pipeline.toml")[0].tasks.keys() == tomllib.loads(text)["tasks"].keys()


def validate(words):
    """By the real parser of each program. Nothing is run."""
    match [words[0].removeprefix(".venv/bin/"), *words[1:]]:
        case ["tuneproof", name, *rest]:
            with typer.main.get_command(app).commands[name].make_context(name, rest) as context:
                get_argument_parser().parse_args(context.args)
        case ["make", *rest]:
            subprocess.run(["make", "--dry-run", *rest], cwd=ROOT, check=True, capture_output=True)
        case ["python3", "-m", "venv", _]:
            pass
        case ["pip", "install", "--constraint", lock, wanted]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert (ROOT / lock).exists() and set(re.findall(r"\w+", wanted)) <= extras.keys()
        case ["python" | "python3", script, *_]:
            assert (ROOT / script).exists()
        case ["unshare", *_, "-c", script]:
            validate(shlex.split(script.rpartition("&&")[2]))
        case ["conda", *_]:
            assert f"`{' '.join(words)}`" in INSTALL_APPTAINER
        case _:
            pytest.fail("no check knows this command")
    for word in words:
        if (path := word.rpartition("=")[2]).startswith("pipelines/") and path.endswith((".toml", ".py")):
            assert (ROOT / path).exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_in_a_block_is_valid(command):
    validate(shlex.split(command, comments=True))


def test_the_table_of_commands_has_each_one_and_only_real_flags():
    rows = re.findall(r"^\| `tuneproof (\w+)([^`]*)`", (ROOT / "docs" / "commands.md").read_text(), re.MULTILINE)
    commands = typer.main.get_command(app).commands
    assert {name for name, _ in rows} == commands.keys()
    for name, usage in rows:
        assert set(re.findall(r"--[\w-]+", usage)) <= {flag for option in commands[name].params for flag in option.opts}


def test_the_names_in_the_guide_to_extending_exist():
    guide = (ROOT / "docs" / "architecture.md").read_text()
    pairs = re.findall(r"`(\w+)` in `(\w+/[\w/]+)\.py`", guide)
    assert len(pairs) >= 12
    for name, module in pairs:
        assert hasattr(
            importlib.import_module(f"tuneproof/{module}".removeprefix("tuneproof/tests/").replace("/", ".")), name
        )


def test_the_files_in_the_guide_to_extending_exist():
    paths = re.findall(r"`([a-z_]+/[a-z_/.-]*)`", (ROOT / "docs" / "architecture.md").read_text())
    roots = [ROOT, ROOT / "tests", ROOT / "src" / "tuneproof", ROOT / "src" / "tuneproof" / "workers"]
    assert paths and [path for path in paths if not any((root / path).exists() for root in roots)] == []


def anchors_in(page):
    """These are the anchors that GitHub gives the page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / link if link else page
        if not target.exists() or (anchor and anchor not in anchors_in(target)):
            broken.append(f"{link}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(([^)#]*)", (ROOT / "README.md").read_text()))
    assert {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")} - linked == set()
