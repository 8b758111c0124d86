"""This is a start's first job. It fetches models and environments, so workers can run offline, and writes job files."""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from tuneproof.errors import Exit, InputError, is_out_of_room
from tuneproof.planning.checks.models import check_models
from tuneproof.records.publishing import publish
from tuneproof.runtime import images, locks
from tuneproof.runtime.models import fetch
from tuneproof.stages.attempts import failure_note
from tuneproof.stages.failure import FAILURE, Failure, full_disk
from tuneproof.stages.freezing import renumber
from tuneproof.stages.placement import Image
from tuneproof.stages.stage import PlacedStage, Stage
from tuneproof.storage import file_digest
from tuneproof.workflow.launch import AGAIN, Launch, shown_model
from tuneproof.workflow.named_stages import note_borrower


def with_models(stage: Stage) -> Stage:
    fetched = {role: _fetch_once(*wanted) for role, wanted in stage.hub_models().items()}
    located = stage.model_copy(update={"files": stage.files | fetched})
    check_models(located)
    return located


_fetch_once = cache(fetch)


def with_environment(stage: Stage, link: str | None) -> Stage:
    """Make the image or the environment that the stage runs in. `link` is where Snakemake looks for the image."""
    if not isinstance(stage, PlacedStage):
        return stage
    if stage.placement.why_no_vllm:
        _say_once(f"Sampling without vLLM: {stage.placement.why_no_vllm}.")
    if stage.image and link:
        return stage.replace(placement=stage.placement.replace(image=_linked(stage.image, Path(link))))
    if stage.placement.why_no_image:
        _say_once(f"Using a virtual environment, and no image: {stage.placement.why_no_image}.")
    if stage.venv:
        locks.create(stage.venv, _say_once)
    return stage


@cache
def _linked(image: Image, link: Path) -> Image:
    images.create(image, _say_once)
    link.unlink(missing_ok=True)
    link.symlink_to(image.file)
    return image.model_copy(update={"digest": f"sha256:{file_digest(image.file)}"})


@cache
def _say_once(text: str) -> None:
    print(text, file=sys.stderr)


def main(scratch: Path) -> Exit:
    launch = Launch.saved(scratch)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    (scratch / FAILURE).unlink(missing_ok=True)  # An earlier attempt may have left it.
    stage: Stage | None = None
    try:
        located = {}
        for name, stage in launch.pending.items():  # A model that is amiss is found before minutes go into an image.
            located[name] = with_models(stage).model_copy(update={"shown_model": shown_model(launch.plan, stage)})
        for name, stage in located.items():
            with_environment(stage, launch.image(name)).write(Path(launch.recipe_file(name)))
            stage.folder.parent.mkdir(parents=True, exist_ok=True)  # An image can mount only what is there.
        data = launch.plan.data
        for folder in {job.inputs["data"] for job in located.values() if "data" in job.inputs}:
            renumber(data[folder])
        # The manifest keeps `tuneproof clean` away from the stages that are about to be made.
        publish(launch.plan)
        note_borrower(launch.plan.file)
    except (InputError, OSError) as error:
        failure = Failure(exit=Exit.BAD_INPUT if isinstance(error, InputError) else Exit.CRASH, message=str(error))
        if is_out_of_room(error):
            failure = full_disk(Path(getattr(error, "filename", None) or launch.plan.results))
        with suppress(OSError):  # The workflow's end notices a full disk by itself.
            failure.write(scratch / FAILURE)
        if isinstance(error, images.NotMade) and stage and stage.image and stage.image.is_optional:
            _say_once(f"warning: {error}")
            (scratch / AGAIN).touch()
        elif stage:
            with suppress(OSError):
                failure.write(failure_note(stage.folder))
        return failure.exit
    return Exit.FINE


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
