"""Makes a trl trainer resumable: seeded by the step, saving when it is told to stop, and sealing what it saves."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback, set_seed

from tuneproof.errors import Interrupted
from tuneproof.workers import interruption
from tuneproof.workers.training.checkpoints import CHECKPOINTS, seal, step_seed


class Resumable(TrainerCallback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The random state is a function of the step, so a resumed run draws what an uninterrupted one would.
        set_seed(step_seed(args.seed, state.global_step))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save = (control.should_save or interruption.is_requested()) and not control.should_training_stop

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        seal(self.folder, self.folder / CHECKPOINTS / f"checkpoint-{state.global_step}", state.global_step)
        if interruption.is_requested():
            raise Interrupted
