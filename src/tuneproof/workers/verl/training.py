"""What every verl trainer shares: the files and the config that verl is given, and the evidence from its ranks."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from safetensors.torch import save_file
from transformers import AutoConfig

from tuneproof.errors import InputError
from tuneproof.methods.spec import RewardSettings
from tuneproof.proof.evidence import ADAPTER, EVIDENCE, Evidence, Probed, Request
from tuneproof.proof.weights import CONFIG, TENSORS
from tuneproof.runtime import locks
from tuneproof.settings import Precision
from tuneproof.stages.stage import TrainStage
from tuneproof.storage import CHECKPOINTS, digest
from tuneproof.tasks.contract import Environment
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.models.budget import TOKEN_BUDGET
from tuneproof.workers.models.loading import context_length, load_adapter, load_base, save_adapter
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.training.adapters import with_starting_adapter
from tuneproof.workers.training.checkpoints import last_good, seal
from tuneproof.workers.training.event_log import EventLog
from tuneproof.workers.training.plan import TrainingPlan
from tuneproof.workers.training.teacher import reads_for_itself
from tuneproof.workers.training.work_clock import WorkClock
from tuneproof.workers.verl import data, plugin  # noqa: F401  verl loads both by name. This puts them in the digest.
from tuneproof.workers.verl.cluster import call_engines, cpu_seconds
from tuneproof.workers.verl.translation import VerlInputs, VerlSettings

ROOM_FOR_AN_ANSWER = 4096
"""Each environment turn gets this many tokens. vLLM reserves for the longest sequence, so there must be a limit."""
LONGEST_FOR_A_TEACHER = 32768
"""The limit for a teacher with another tokenizer, whose rows' lengths are not known beforehand."""


def compose_config(name: str, settings: VerlSettings) -> Any:
    """Return verl's config of that name with the settings applied. A misspelt key is an error."""
    with initialize_config_module("verl.trainer.config", version_base=None):
        return update_config(compose(name), settings)


def update_config(config: Any, settings: VerlSettings) -> Any:
    for key, value in settings.items():
        OmegaConf.update(config, key.removeprefix("+"), value, force_add=key.startswith("+"))
    return config


def _safe_path(folder: Path) -> Path:
    """verl resolves its config several times over, so no escape keeps a "${" in a path from being taken for a key."""
    return locks.link_to(folder, "folder") if "${" in str(folder) else folder


class EarlyStop(Exception):
    """Ends verl's loop when the run can no longer be proved, or has shown no signal for long enough."""


class ShardedPolicy(NamedTuple):
    """The event log's `Policy` for a model that lives in verl's ranks."""

    group: Any
    starting_adapter: Path
    on_tree: bool = False

    def save(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        tensors = call_engines(self.group, "adapter")[0]
        save_file({key: value.contiguous() for key, value in tensors.items()}, folder / TENSORS, {"format": "pt"})
        shutil.copy(self.starting_adapter / CONFIG, folder)

    def checksum(self) -> str:
        return digest(call_engines(self.group, "checksum"))

    def probe(self, rows: Sequence[TokenRow], version: Probed = "current", temperature: float = 1.0) -> list[float]:
        return call_engines(self.group, "probe", rows, version, temperature)[0]

    def trainable_tensors(self) -> int:
        return call_engines(self.group, "trainable_tensors")[0]


class VerlTraining(TrainingPlan):
    """One run on verl, as the driver process sees it."""

    def __init__(self, stage: TrainStage, progress: Reporter, environment: Environment) -> None:
        super().__init__(stage, progress, environment)
        layout = self.recipe.layout
        self.notes["backend"] = f"verl, {layout.ranks} ranks, sequence parallel {layout.sequence_parallel}"
        self._scratch = stage.folder / CHECKPOINTS / "given"
        self._checkpoint, self.resumed = last_good(stage, progress)
        # verl's loggers write here, if the pipeline asks for any.
        os.environ.update(TENSORBOARD_DIR=str(stage.folder / "tensorboard"), WANDB_DIR=str(stage.folder))

    def write_inputs(self, rows: list[Any]) -> VerlInputs:
        """Write the starting adapter, the schedule's rows and a merged teacher, for verl to read."""
        stage, recipe = self.stage, self.recipe
        self._write_starting_adapter()
        (self._scratch / "rows.json").write_text(json.dumps(rows))
        teacher = stage.files.get("teacher")
        if teacher_run := stage.inputs.get("teacher"):  # verl's teachers take no adapter.
            teacher = self._scratch / "teacher"
            base = self._on_the_cpu("teacher", "fp32")  # In bf16, merging would round twice.
            load_adapter(base, teacher_run / ADAPTER).merge_and_unload().save_pretrained(teacher)
            self.renderer.tokenizer.save_pretrained(teacher)
        limit = context_length(AutoConfig.from_pretrained(teacher)) if teacher and not stage.server else float("inf")
        teacher_takes_ids = teacher and not reads_for_itself(stage)
        later_turns = recipe.decoding.max_turns - 1 if recipe.decoding else 0
        longest = self.longest + later_turns * (ROOM_FOR_AN_ANSWER + (recipe.max_new_tokens or 0))
        if teacher_run:  # verl's teacher must also have room for that run's probe.
            longest = max(longest, *map(len, Evidence.read(teacher_run / EVIDENCE).probe.sequences))
        return VerlInputs(
            name=str(stage.label).replace("$", "_"),
            model=_safe_path(stage.files["model"]),
            adapter=_safe_path(self._scratch) / ADAPTER,
            teacher=teacher and _safe_path(teacher),
            rows=_safe_path(self._scratch) / "rows.json",
            checkpoints=_safe_path(stage.folder) / CHECKPOINTS,
            resume=self._checkpoint and _safe_path(self._checkpoint.parent) / self._checkpoint.name,
            save_every=1 if stage.server else stage.save_every or -1,  # verl cannot save once a server has failed.
            loggers=list(stage.report_to),
            longest=int(min(longest, context_length(self.config) - 1, limit - 1 if teacher_takes_ids else longest)),
            teacher_context=int(min(limit, LONGEST_FOR_A_TEACHER)) if teacher and not teacher_takes_ids else None,
            most_sampled=self.most_sampled,
            token_budget=TOKEN_BUDGET[recipe.runtime.device],
            sampler="vllm" if recipe.runtime.sampler == "vllm" else plugin.CPU_SAMPLER,
        )

    def _write_starting_adapter(self) -> None:
        base = self._on_the_cpu("model", self.recipe.runtime.precision)
        if self.recipe.layout.sequence_parallel > 1 and base.config._attn_implementation != "sdpa":
            raise InputError(
                f"runs.{self.stage.label.run}.sequence_parallel: only torch's own attention can be split, "
                f"and {type(base).__name__} has another. Remove this key."
            )
        save_adapter(with_starting_adapter(self, base), self._scratch / ADAPTER)

    def _on_the_cpu(self, role: str, precision: Precision) -> Any:
        """Load the model or the teacher on the CPU, because the GPUs belong to the ranks."""
        runtime = self.recipe.runtime.replace(device="cpu", precision=precision)
        return load_base(self.stage.files[role], runtime, self.renderer)

    def train(self, group: Any, fit: Callable[[], None], servers: Sequence[Any] = ()) -> Outputs:
        """`fit` runs verl's trainer, which must call `before_update`, `after_update` and `after_saving`.

        It restarts the event log's clock when its start-up is over. `servers` are the samplers' and teacher's actors.
        """
        self.group = group
        settings = self.recipe.settings
        policy = ShardedPolicy(group, self._scratch / ADAPTER)
        clock = WorkClock(self.recipe.runtime.gpus, partial(cpu_seconds, [*group.workers, *servers]))
        self.event_log = EventLog(self.stage.folder, policy, self.renderer, self.recipe.runtime.precision, clock)
        self.event_log.rewind_to(self.resumed)
        self.progress.advance("step", self.resumed, settings.steps)
        stopped_early = False
        try:
            fit()
        except EarlyStop:
            stopped_early = True
        request = Request(
            method=settings.method,
            steps=settings.steps,
            precision=self.recipe.runtime.precision,
            group_size=settings.rows_per_prompt if isinstance(settings, RewardSettings) else None,
            prompts=self.prompt_digests(self.event_log.steps),
        )
        self.event_log.write_evidence(request, stopped_early, self.rendered_prompt(), self.notes)
        peak_memory = max(call_engines(group, "peak_memory"))
        return self.outputs(self.event_log.steps, self.resumed)._replace(peak_memory=peak_memory)

    def before_update(self, rows: Sequence[TokenRow]) -> None:
        if self.event_log.starting_state is None:
            with self.event_log.clock.paused():
                self.check_loaded("parent", lambda probed, on_tree: self.event_log.policy.probe(probed))
            self.event_log.probe_start([row.ids for row in rows])

    def after_update(self, rows: Sequence[TokenRow], **measured: Any) -> None:
        """Record a step. `rows` are what verl trained on, as it held them. `measured` goes to `EventLog.end_step`."""
        rates_by_rank = call_engines(self.group, "applied_rates")
        self.event_log.end_step(
            len(self.event_log.steps) + 1,
            self.recipe.settings.steps,
            rows,
            learning_rate=rates_by_rank[0][0] if rates_by_rank[0] else 0.0,
            applied=all(len(rates) == 1 for rates in rates_by_rank),
            tokens=sum(len(row.scored) for row in rows),
            **measured,
        )
        if self.after_step(self.event_log):
            raise EarlyStop

    def after_saving(self, step: int) -> None:
        seal(self.stage.folder, self.stage.folder / CHECKPOINTS / f"global_step_{step}", step)
