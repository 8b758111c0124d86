"""The rule `prepare`: fetches the models and makes the environments of all rounds, so that workers can run offline.

Its argument is the scratch folder. It reads the stages from TO_PREPARE there, and writes PREPARED.
"""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from pydantic import Field

from tuneproof.errors import Exit, InputError
from tuneproof.planning.checks.models import check_models
from tuneproof.runtime import images, locks
from tuneproof.runtime.models import fetch
from tuneproof.stages.attempts import failure_note
from tuneproof.stages.failure import failure_of
from tuneproof.stages.job import Job
from tuneproof.stages.placement import Image
from tuneproof.stages.recipes import HubModel
from tuneproof.stages.scratch import Scratch
from tuneproof.stages.stage import AnyStage, PlacedStage
from tuneproof.storage import Frozen, file_digest

TO_PREPARE, PREPARED = "to-prepare.json", "prepared.json"
_fetch_once = cache(fetch)


class Prepared(Frozen):
    """What only this rule can find out."""

    model_folders: dict[str, Path] = Field(default_factory=dict)
    image_digests: dict[str, str] = Field(default_factory=dict)
    """By the image's definition. An optional one that could not be made is missing."""

    def fetch_models(self, stage: AnyStage) -> AnyStage:
        """Download and check the stage's models, and return it with their folders."""
        for model, needs_weights in stage.hub_models().values():
            self.model_folders[_key(model)] = _fetch_once(model, needs_weights)
        check_models(located := self.fill_in(stage))
        return located

    def fill_in(self, stage: AnyStage) -> AnyStage:
        """Return the stage with the folders of its hub models, and the digest of its image."""
        folders = {role: self.model_folders[_key(model)] for role, (model, _) in stage.hub_models().items()}
        stage = stage.replace(files=stage.files | folders)
        if isinstance(stage, PlacedStage) and stage.image:
            image = stage.image.replace(digest=self.image_digests.get(stage.image.definition))
            stage = stage.replace(placement=stage.placement.replace(image=image))
        return stage


def image_link(scratch: Scratch, image: Image) -> Path:
    """Return where Snakemake finds an image. It is a link, because Snakemake takes no image whose path has a space."""
    return scratch.folder / f"{image.definition[:12]}.sif"


def main(scratch: Scratch) -> Exit:
    stages = Job.read(scratch.folder / TO_PREPARE).stages
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    scratch.failure_file("prepare").unlink(missing_ok=True)  # An earlier attempt may have left it.
    prepared, stage = Prepared(), stages[0]
    try:
        for stage in stages:  # A model that is amiss is found before minutes go into an image.
            prepared.fetch_models(stage)
        for stage in stages:
            if isinstance(stage, PlacedStage):
                prepared.image_digests.update(_make_environment(stage, scratch))
        prepared.write(scratch.folder / PREPARED)
    except (InputError, OSError) as error:
        failure = failure_of(error, stage.folder.parent)
        for note in (scratch.failure_file("prepare"), failure_note(stage.folder)):
            with suppress(OSError):  # The workflow's end notices a full disk by itself.
                failure.write(note)
        return failure.exit
    return Exit.FINE


def _key(model: HubModel) -> str:
    return f"{model.id}@{model.commit}"


def _make_environment(stage: PlacedStage, scratch: Scratch) -> dict[str, str]:
    """Make the image or the virtual environment that the stage runs in. Return the digest of any image."""
    if stage.placement.why_no_vllm:
        _say_once(f"Sampling without vLLM: {stage.placement.why_no_vllm}.")
    if stage.image:
        return _make_image(stage.image, scratch)
    if stage.placement.why_no_image:
        _say_once(f"Using a virtual environment, and no image: {stage.placement.why_no_image}.")
    if stage.venv:
        locks.create(stage.venv, _say_once)
    return {}


@cache
def _make_image(image: Image, scratch: Scratch) -> dict[str, str]:
    try:
        images.create(image, _say_once)
    except images.NotMade as error:
        if not image.is_optional:
            raise
        _say_once(f"warning: {error}")
        return {}
    (link := image_link(scratch, image)).unlink(missing_ok=True)
    link.symlink_to(image.file)
    return {image.definition: f"sha256:{file_digest(image.file)}"}


@cache
def _say_once(text: str) -> None:
    print(text, file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(Scratch(Path(sys.argv[1]))))
