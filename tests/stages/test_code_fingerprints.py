"""Users' code counts with its packages, links and variables, and only the code that was planned gives results."""

import base64
import hashlib
import json
import os
import shutil
from importlib import metadata

import pytest

from harness import GRPO, Heard, invoke
from tuneproof.config.pipeline import Task
from tuneproof.data.example import Example, Message
from tuneproof.errors import InputError
from tuneproof.planning.resolve.resolver import Resolver
from tuneproof.planning.resolve.task_code import TaskCode
from tuneproof.runtime import software
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.scoring import open_scorer
from tuneproof.workers.runner import run_stage

EPISODE = Episode.replying(
    Example(messages=(Message(role="user", content="?"),), answer="a", target="a", row={}, place="line 2"), "a"
)
SECRET = "not-a-real-secret"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def install(site, name, version, files, requires=()):
    """Leaves in `site` what pip would."""
    write(site, files)
    for old in site.glob(f"{name}-*.dist-info"):
        shutil.rmtree(old)
    hashes = {file: base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()) for file, text in files.items()}
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {needed}" for needed in requires)]
    record = "".join(f"{file},sha256={hashes[file].decode().rstrip('=')},1\n" for file in files)
    write(site / f"{name}-{version}.dist-info", {"METADATA": "\n".join(lines), "RECORD": record})


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    return tmp_path / "site"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "task").mkdir()
    return tmp_path / "task"


def task_code(folder, **keys):
    task = Task(**{"train": "-", "grader": "reward.py:score", "executes_output": False} | keys)
    return TaskCode("t", task, Resolver(folder / "pipeline.toml"))


def recipes(folder, **keys):
    code = task_code(folder, **keys)
    return [code.grader, *code.responders]


def planned_grader(folder, **keys):
    code = task_code(folder, **keys)
    return code.located(code.grader)[code.grader.key]


def score_with(code):
    with open_scorer(code, 30) as score:
        return score([EPISODE], StepInfo())[0].value


@pytest.mark.parametrize(
    ("source", "edited"),
    [
        ("import single", "single.py"),
        ("def score():\n    from kit import rules", "kit/rules.py"),
        ("import kit", "kit/table.json"),
        ("import kit.rules", "single.py"),
        ("import helper", "kit/rules.py"),
        ("import importlib\nimportlib.import_module('kit')", "kit/__init__.py"),
        ("from space.part import x", "space/other.py"),
        ("from space import part", "single.py"),
    ],
    ids=["module", "lazy", "data", "transitive", "by a helper", "by name", "namespace", "through a namespace"],
)
def test_a_package_on_the_path_counts_by_its_files(folder, site, source, edited):
    packages = {"single.py": "", "unused.py": "", "kit/__init__.py": "", "kit/table.json": "1"}
    write(site, packages | {"kit/rules.py": "from . import deep", "kit/deep.py": "import single"})
    write(site, {"space/part.py": "from .other import x", "space/other.py": "import single"})
    write(folder, {"reward.py": source, "helper.py": "import kit"})
    before = recipes(folder)
    write(site, {"unused.py": "x = 2", "kit/__pycache__/rules.pyc": ""})
    assert recipes(folder) == before
    write(site, {edited: "2"})
    assert recipes(folder) != before


@pytest.mark.parametrize(
    "keys",
    [
        {"tools": "reward.py:score", "grader": "exact"},
        {"environment": "reward.py:Game", "grader": "exact"},
        {"grader": "command:python reward.py"},
        {"grader": "command:python -m kit"},
        {"grader": "command:checker"},
    ],
    ids=["tool", "environment", "script", "module", "program"],
)
def test_packages_count_for_every_kind_of_code(folder, site, monkeypatch, keys):
    write(site, {"kit.py": "", "bin/checker": "#!/usr/bin/env python\nimport kit"})
    (site / "bin" / "checker").chmod(0o755)
    monkeypatch.setenv("PATH", str(site / "bin"), prepend=os.pathsep)
    write(folder, {"reward.py": "import kit"})
    before = recipes(folder, **keys)
    write(site, {"kit.py": "x = 2"})
    assert recipes(folder, **keys) != before


def test_an_installed_package_counts_with_what_it_needs(folder, site):
    write(folder, {"reward.py": "import kit"})
    install(site, "the_kit", "1.0", {"kit/__init__.py": "import optional"}, ["needed>=1", 'tests; extra == "dev"'])
    for name in ("needed", "optional", "tests"):
        install(site, name, "1.0", {f"{name}.py": ""})
    seen = recipes(folder)
    assert seen[0].packages.keys() == {"the-kit", "needed", "optional"}
    install(site, "needed", "1.0", {"needed.py": ""})
    assert recipes(folder) == seen
    for change in (
        lambda: install(site, "needed", "1.1", {"needed.py": ""}),
        lambda: install(site, "needed", "1.1", {"needed.py": "rebuilt = True"}),
        lambda: write(site, {"needed.py": "edited = True"}),
    ):
        change()
        seen += recipes(folder)
    assert len(set(seen)) == 4


def test_an_editable_install_counts_by_its_files_and_not_by_the_results_among_them(tmp_path, site):
    """Its finder is set up as setuptools does it, when Python starts."""
    kit = tmp_path / "checkout" / "kit"
    finder = f"""import sys, importlib.util
class Finder:
    def find_spec(name, path, target=None):
        return importlib.util.spec_from_file_location(name, {str(kit / "__init__.py")!r}) if name == "kit" else None
sys.meta_path.append(Finder)"""
    install(site, "kit", "1.0", {"sitecustomize.py": finder})
    write(kit, {"__init__.py": "", "trial/reward.py": "import kit"})
    before = recipes(kit / "trial")
    write(kit, {"trial/results/manifest.json": "{}"})
    assert recipes(kit / "trial") == before
    write(kit, {"__init__.py": "x = 2"})
    assert recipes(kit / "trial") != before


def test_a_real_library_counts_by_its_version_alone(folder):
    write(folder, {"reward.py": "import json, numpy, tuneproof, not_installed"})
    assert recipes(folder)[0].packages == {"numpy": metadata.version("numpy")}


@pytest.mark.parametrize("library", ["numpy", "jinja2"])
def test_numpy_and_jinja2_count_for_every_stage_with_a_model(trained, monkeypatch, library):
    real = software.installed_version
    monkeypatch.setattr(software, "installed_version", lambda name: "99" if name == library else real(name))
    assert {stage.recipe.kind for stage in trained.plan().stages() if stage.receipt()} == {"data"}


def test_files_count_through_links_but_not_round_a_loop(folder, tmp_path):
    write(tmp_path, {"far/words": "a", "single": "a", "task/lists/near": "a"})
    write(folder, {"reward.py": ""})
    links = {"lists/folder": "far", "lists/file": "single", "lists/up": "task", "lists/broken": "nowhere"}
    for name, target in (links | {"lists/folder/back": "task/lists", "lists/self": "task/lists/self"}).items():
        (folder / name).symlink_to(tmp_path / target)
    assert planned_grader(folder, files="lists").files.keys() == {"lists/near", "lists/file", "lists/folder/words"}
    for target in ("far/words", "single"):
        before = recipes(folder, files="lists")
        write(tmp_path, {target: "b"})
        assert recipes(folder, files="lists") != before


@pytest.mark.parametrize(
    "files",
    [
        {"kit/kit.py": "from .helpers import X", "kit/__init__.py": "from .kit import score"},
        {"kit/kit.py": "from . import helpers\nX = helpers.X"},
        {"kit/in/kit.py": "from ..helpers import X", "kit/in/__init__.py": "", "kit/__init__.py": ""},
        {"kit/in/kit.py": "from ..helpers import X"},
        {"kit/rewards.py": "from kit.helpers import X"},
        {"kit/in/rewards.py": "from kit.helpers import X", "kit/in/__init__.py": "", "kit/__init__.py": ""},
        {"kit/rewards.py": "from kit import X", "kit/__init__.py": "from .helpers import X"},
        {"kit/rewards.py": "from .rules import X", "kit/rules.py": "from kit.helpers import X"},
    ],
    ids=["package", "no __init__", "two levels", "two bare levels", "by name", "deep by name", "its __init__", "mixed"],
)
def test_a_function_may_import_its_own_package(folder, files):
    main = next(iter(files))
    write(folder, files | {main: f"{files[main]}\ndef score(): return X", "kit/helpers.py": "X = 1"})
    before = planned_grader(folder, grader=f"{main}:score")
    assert score_with(before) == 1
    write(folder, {"kit/helpers.py": "X = 0"})
    assert planned_grader(folder, grader=f"{main}:score").content() != before.content()


def test_line_ends_of_python_files_do_not_count(folder):
    write(folder, {"reward.py": "import helper\n", "helper.py": "x = 1\n"})
    before = recipes(folder)
    write(folder, {"reward.py": "import helper\r\n", "helper.py": "x = 1\r\n"})
    assert recipes(folder) == before


def test_a_variable_counts_by_its_value_and_unset_is_not_empty(folder, monkeypatch):
    write(folder, {"reward.py": ""})
    monkeypatch.delenv("STRICTNESS", raising=False)
    found = [recipes(folder, variables="STRICTNESS")[0].model_dump_json()]
    for value in ("", "unset", "1", "2", "1"):
        monkeypatch.setenv("STRICTNESS", value)
        found.append(recipes(folder, variables="STRICTNESS")[0].model_dump_json())
    assert len(set(found)) == 5 and found[-1] == found[-3]


@pytest.mark.parametrize("name", ["$STRICTNESS", "STRICTNESS=2", "A B"])
def test_variables_are_given_by_name(project, name):
    project.task["variables"] = [name]
    with pytest.raises(InputError, match=r"tasks\.colours\.variables: .*only the names"):
        project.plan()


def test_a_variable_reruns_what_uses_it_and_its_value_is_stored_nowhere(warm, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    reward = warm.function(f"return len(completion) * (len(os.environ['TOKEN']) == {len(SECRET)})")
    warm.task["variables"] = ["TOKEN"]
    warm.runs["run"] = GRPO | {"steps": 2, "batch_size": 2, "reward": reward}
    assert warm.codes("run") == set()
    (stage := warm.stage("train", "run")).write(warm.folder / "job.json")
    stored = b"".join(path.read_bytes() for path in warm.folder.rglob("*") if path.is_file())
    assert SECRET.encode() not in stored and hashlib.sha256(SECRET.encode()).hexdigest().encode() not in stored
    monkeypatch.setenv("TOKEN", "another")
    assert warm.todo() == {"train run", "prove run", "eval run"}
    assert "reward.variables.TOKEN changed" in invoke("plan", warm.file, "--results", warm.results).stdout
    shutil.rmtree(stage.folder)
    with pytest.raises(InputError, match="TOKEN is not what it was when this run was planned"):
        run_stage(stage, Heard())


@pytest.mark.parametrize("executes_output", [False, pytest.param(True, marks=pytest.mark.extended)])
@pytest.mark.parametrize("grader", ["reward.py:score", "command:python reward.py"])
def test_a_variable_reaches_the_code_and_stays_out_of_its_errors(folder, monkeypatch, grader, executes_output):
    source = "import os, sys\ndef score(): return float(os.environ['TOKEN'])\nif __name__ == '__main__':\n"
    failing = "    try: open('reward.txt', 'w').write(str(score()))\n    except Exception as e: print(e); sys.exit(127)"
    write(folder, {"reward.py": source + failing})
    keys = {"grader": grader, "variables": "TOKEN", "executes_output": executes_output}
    monkeypatch.setenv("TOKEN", "0.25")
    assert score_with(planned_grader(folder, **keys)) == 0.25
    monkeypatch.setenv("TOKEN", SECRET)
    with pytest.raises(InputError, match=r"could not convert string to float: '\.\.\.'"):
        score_with(planned_grader(folder, **keys))


@pytest.mark.parametrize("edited", ["task/reward.py", "task/helper.py", "task/words", "site/kit.py"])
def test_code_that_is_edited_after_planning_is_not_started(folder, site, tmp_path, edited):
    write(tmp_path, {"task/reward.py": "import helper, kit", "task/helper.py": "", "task/words": "", "site/kit.py": ""})
    code = planned_grader(folder, files="words")
    write(tmp_path, {edited: "x = 2"})
    with pytest.raises(InputError, match=f"{edited} changed after this run was planned"):
        score_with(code)


@pytest.mark.parametrize("grader", ["reward.py:score", "command:python reward.py"])
def test_no_result_counts_once_a_file_was_edited_even_if_it_is_restored(folder, grader):
    source = f"""import os
def score():
    path = {str(folder / "helper.py")!r}
    status = os.stat(path)
    open(path, "w").write("X = 0")
    import helper
    open(path, "w").write("X = 1")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return helper.X
if __name__ == "__main__": score()"""
    write(folder, {"reward.py": source, "helper.py": "X = 1"})
    with pytest.raises(InputError, match=r"helper\.py changed while this stage ran"):
        score_with(planned_grader(folder, grader=grader))


def test_a_training_whose_reward_is_edited_is_not_stored_and_resumes_once_it_is_restored(warm):
    reward = warm.function("return len(completion)")
    warm.runs["run"] = GRPO | {"steps": 3, "batch_size": 2, "save_every": 1, "reward": reward}
    stage, file = warm.stage("train", "run"), warm.folder / "reward.py"
    original = file.read_text()

    class Editor(Heard):
        def advance(self, unit, done, total, **values):
            if done == 2:
                file.write_text(original.replace("len", "-len"))

    with pytest.raises(InputError, match=r"reward\.py changed while this stage ran"):
        run_stage(stage, Editor())
    assert not stage.receipt()
    file.write_text(original)
    assert warm.codes("run") == set() and "resuming after step 2" in warm.heard.lines
    assert json.loads((stage.folder / "receipt.json").read_text())["fingerprint"] == stage.recipe.fingerprint
