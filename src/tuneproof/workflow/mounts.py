"""Says what a job in an image must see of the host. The wiring hands that to Apptainer."""

import csv
import io
import shlex
from collections.abc import Sequence
from pathlib import Path

from tuneproof.shipped import PACKAGE
from tuneproof.stages.stage import ScoringStage, Stage

SOURCE = "/opt/tuneproof"


def apptainer_arguments(stages: Sequence[Stage]) -> str:
    """Return the flags that mount tuneproof's source, the results, the models and the user's code, and any cards."""
    from huggingface_hub.constants import HF_HUB_CACHE

    results = {stage.folder.parent for stage in stages}
    user_code = [code for stage in stages if isinstance(stage, ScoringStage) for code in stage.code.values()]
    files = {path.absolute() for code in user_code for path in (code.main, *code.files.values()) if path}
    readable = {path if Path.cwd().is_relative_to(path.parent) else path.parent for path in files}
    models = {folder for stage in stages for folder in stage.files.values()}
    readable |= models | {path.resolve().parent for folder in models for path in folder.iterdir() if path.is_symlink()}
    if any(stage.hub_models() for stage in stages):
        readable.add(Path(HF_HUB_CACHE).absolute())
    words = ["--env", f"PYTHONPATH={SOURCE}", *_mount(PACKAGE, f"{SOURCE}/{PACKAGE.name}", is_writable=False)]
    # Parents first. The working folder is Snakemake's to mount, and must stay writable.
    for path in sorted(readable | results):
        if not (Path.cwd().is_relative_to(path) or (path in files and path.parent == Path.cwd())):
            words += _mount(path, str(path), is_writable=path in results)
    if any(stage.gpus for stage in stages):
        words.append("--nv")
    return shlex.join(words)


def _mount(source: Path, target: str, is_writable: bool) -> list[str]:
    """Return a `--mount` flag. It is CSV, which unlike `--bind` can hold commas and colons."""
    fields = ["type=bind", f"src={source}", f"dst={target}"]
    csv.writer(text := io.StringIO(), lineterminator="").writerow(fields if is_writable else [*fields, "ro"])
    return ["--mount", text.getvalue()]
