"""Run in verl's environment: replaces each stage file with the config that verl would train with."""

import json
import sys
from pathlib import Path

from omegaconf import OmegaConf

from tuneproof.stages.job import Job
from tuneproof.tasks.contract import Environment
from tuneproof.workers.verl import grpo, opd, ppo, sft
from tuneproof.workers.verl.training import VerlTraining

TRAINERS = {
    "grpo": grpo.VerlGRPOTrainer,
    "opd": opd.VerlOPDTrainer,
    "ppo": ppo.VerlPPOTrainer,
}

for file in map(Path, sys.argv[1:]):
    stage = Job.read(file).stages[0]
    training = VerlTraining(stage, None, Environment())
    if (method := stage.recipe.settings.method) == "sft":
        config = sft.VerlSFTTrainer.configure(stage.recipe, sft.write_inputs(training))
    else:
        config = TRAINERS[method].configure(stage.recipe, training.write_inputs(training.order))
    file.write_text(json.dumps(OmegaConf.to_container(config, resolve=True), default=str))
