"""The first job: fetches models and environments, so that workers can run offline, and writes each job file."""

import os
import sys
from functools import cache
from pathlib import Path

from tuneproof.errors import Exit, InputError
from tuneproof.leaderboard.publishing import publish
from tuneproof.recipe import locked
from tuneproof.recipe.failure import FAILURE, Failure
from tuneproof.recipe.models import fetch
from tuneproof.recipe.preflight import check_models
from tuneproof.recipe.recipes import HubModel
from tuneproof.recipe.stage import Stage
from tuneproof.workflow.launch import Launch


def with_models(stage: Stage) -> Stage:
    teacher = getattr(stage.recipe, "teacher", None)
    models = {"model": getattr(stage.recipe, "model", None), "teacher": teacher and teacher.model}
    fetched = {role: _fetch_once(model) for role, model in models.items() if isinstance(model, HubModel)}
    located = stage.model_copy(update={"files": stage.files | fetched})
    check_models(located)
    return located


_fetch_once = cache(fetch)


def main(scratch: Path) -> Exit:
    launch = Launch.saved(scratch)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        for name, stage in launch.pending.items():
            with_models(stage).write(Path(launch.recipe_file(name)))
        for name in sorted({stage.environment for stage in launch.pending.values() if stage.environment}):
            locked.create(name, lambda text: print(text, file=sys.stderr))
        # The manifest keeps `tuneproof clean` away from the stages that are about to be made.
        publish(launch.plan)
    except (InputError, OSError) as error:
        failure = Failure(exit=Exit.BAD_INPUT if isinstance(error, InputError) else Exit.CRASH, message=str(error))
        failure.write(scratch / FAILURE)
        return failure.exit
    return Exit.FINE


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
