"""Says what a job in an image must see of the host. The wiring hands that to Apptainer."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from tuneproof.runtime.containers import mount
from tuneproof.shipped import PACKAGE
from tuneproof.stages.stage import ScoringStage, Stage

SOURCE = "/opt/tuneproof"
CERTIFICATES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")
"""A server that the host trusts through one of these must be trusted in the image too."""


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
    words = ["--env", f"PYTHONPATH={SOURCE}", *mount(PACKAGE, f"{SOURCE}/{PACKAGE.name}")]
    for name in CERTIFICATES:
        if (bundle := Path(os.environ.get(name, ""))).is_file():
            words += ["--env", f"{name}=/opt/{name}.pem", *mount(bundle.resolve(), f"/opt/{name}.pem")]
    # Parents first. The working folder is Snakemake's to mount, and must stay writable.
    for path in sorted(readable | results):
        if not (Path.cwd().is_relative_to(path) or (path in files and path.parent == Path.cwd())):
            words += mount(path, path, is_writable=path in results)
    if any(stage.gpus for stage in stages):
        words.append("--nv")
    return shlex.join(words)
