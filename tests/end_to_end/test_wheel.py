"""The wheel carries all that a run needs from outside the source."""

import subprocess
import sys
import zipfile

import pytest

from harness import ROOT


@pytest.mark.extended
def test_the_wheel_carries_the_workflow_profiles_locks_and_quickstart(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT], check=True)
    carried = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    patterns = ["envs/*", "containers/*", "profiles/*/*", "pipelines/quickstart/pipeline.toml"]
    wanted = {str(path.relative_to(ROOT)) for pattern in patterns for path in ROOT.glob(pattern)}
    assert {f"tuneproof/{name}" for name in [*wanted, "workflow/Snakefile"]} - carried == set()
