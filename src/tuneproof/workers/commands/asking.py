"""What the workers of `chat` and `predict` share: loading a stored run as it was scored, and saying why that failed."""

import sys
from collections.abc import Callable

import torch
from transformers.utils import logging

from tuneproof.errors import Exit, InputError
from tuneproof.proof.audit import find_adapter
from tuneproof.proof.evidence import EVIDENCE, Evidence
from tuneproof.proof.loading import loaded_model_is_the_trained_one
from tuneproof.stages.stage import EvalStage
from tuneproof.streams import harmless, tolerate_any_locale
from tuneproof.workers.models.reproduction import NotReproduced, require_reproduced
from tuneproof.workers.rollouts.answering import AnyEngine, any_engine_for
from tuneproof.workers.rollouts.engine import LocalEngine
from tuneproof.workers.stages.imported import put_on


def engine_here(stage: EvalStage) -> AnyEngine:
    """Load the model on the kind of device that scored it if there is one here, and hold its adapter to the probe."""
    if stage.server:
        return any_engine_for(stage)
    runtime, training = stage.recipe.runtime, stage.inputs.get("subject")
    device = runtime.device if torch.cuda.is_available() else "cpu"
    engine = LocalEngine(stage.files["model"], runtime.replace(device=device), training)
    if training and engine.reload:
        evidence = Evidence.read(training / EVIDENCE)
        require_reproduced(training, loaded_model_is_the_trained_one(evidence, engine.reload.trained))
    if (folder := stage.files.get("adapter")) and (adapter := find_adapter(folder)):
        put_on(engine, adapter, folder)
    return engine


def note(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def exit_code_of(work: Callable[[], None]) -> Exit:
    tolerate_any_locale()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        work()
    except (InputError, NotReproduced) as error:
        note(f"error: {error}")
        return Exit.BAD_INPUT if isinstance(error, InputError) else Exit.REJECTED
    except KeyboardInterrupt:
        return Exit.CRASH
    return Exit.FINE
