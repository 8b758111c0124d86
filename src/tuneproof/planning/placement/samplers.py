"""Decides for each stage whether vLLM or our own sampler samples, and refuses `sampler = "vllm"` where it cannot."""

import platform
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from tuneproof.config.pipeline import Pipeline, Task
from tuneproof.config.site import Site
from tuneproof.methods.spec import RewardRun, Run
from tuneproof.planning.placement.memory import LIBRARY_BYTES
from tuneproof.planning.recipe_parts import DEFAULT_LORA_RANK
from tuneproof.planning.resolve.resolver import LocatedModel, Resolver, locate_teacher
from tuneproof.runtime import software
from tuneproof.runtime.backends import BACKENDS
from tuneproof.runtime.models import config_of
from tuneproof.runtime.sizes import BYTES, model_sizes
from tuneproof.runtime.vllm_memory import GIB, Workload, vllm_memory
from tuneproof.runtime.vllm_support import CONFIRMED, LORA_RANKS, NEEDS_PARTNER, UNCONFIRMED
from tuneproof.stages.placement import Image, VllmNeeds
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import Lora, Runtime, SamplerName
from tuneproof.tasks.other_models import ClassifierTable, JudgeTable

USUAL_PROMPT_TOKENS = 1024
"""A sampler is chosen before any prompt is rendered, so this stands for their length."""
Adapters = Sequence[tuple[int | None, Sequence[str] | None]]
"""The `lora_rank` and the `lora_modules` of each adapter that a sampler must serve."""


class SamplerChoice(NamedTuple):
    sampler: SamplerName = "transformers"
    why_no_vllm: str | None = None
    vllm_needs: VllmNeeds = VllmNeeds()
    validates_on_vllm: bool = False

    @property
    def loads_vllm(self) -> bool:
        return self.sampler == "vllm" or self.validates_on_vllm


class SamplerChooser:
    """Each method takes the stage's runtime and the image that it would run in. `variants` holds every sweep's runs."""

    def __init__(
        self, pipeline: Pipeline, resolver: Resolver, variants: Mapping[str, Mapping[Any, Any]], site: Site
    ) -> None:
        self._pipeline, self._resolver, self._variants = pipeline, resolver, variants
        self._config_of, self._card_bytes = cache(config_of), cache(site.card_bytes)
        self._has_bf16, self._needs_cuda_locks = cache(site.has_bf16), cache(site.needs_cuda_locks)

    def inference(
        self, label: Label, runtime: Runtime, image: Image | None, teacher: LocatedModel | None
    ) -> SamplerChoice:
        """Choose by the model and the task, never by the run, so that scores which are compared share a sampler."""
        if not self._may_use_vllm(runtime) or (teacher and teacher.server):
            return SamplerChoice()
        names = [name for name in self._pipeline.trainings if self._is_scored_on(name, label.task)]
        adapters = [(run.lora_rank, run.lora_modules) for name in names for run in self._variants[name].values()]
        config = self._config_of(teacher.model, teacher.folder) if teacher else self._config(str(label.model))
        is_another_model = teacher and teacher.name
        if is_another_model and _architecture(config) not in CONFIRMED:
            return SamplerChoice(why_no_vllm=f"no test has run a teacher of {_architecture(config)} on it")
        choice = self._choose(label, runtime, image, config, adapters)
        if choice.sampler != "vllm" or is_another_model:
            return choice
        lora_rank = max((rank or DEFAULT_LORA_RANK for rank, _ in adapters), default=0)
        return choice._replace(vllm_needs=choice.vllm_needs.replace(lora_rank=lora_rank))

    def training(self, label: Label, runtime: Runtime, image: Image | None, run: Run, lora: Lora) -> SamplerChoice:
        """On trl, validation uses vLLM if evaluations do, even after a training that had no use or no room for it."""
        choice = self._for_rollouts(label, runtime, image, run, lora)
        if _is_on_ray(run) or not (run.evaluate_every or run.keep == "best"):
            return choice
        scoring = self.inference(label, runtime, image, None)
        if scoring.sampler != "vllm":
            return choice
        return choice._replace(validates_on_vllm=True, vllm_needs=scoring.vllm_needs)

    def _for_rollouts(self, label: Label, runtime: Runtime, image: Image | None, run: Run, lora: Lora) -> SamplerChoice:
        if not (run.samples and (runtime.device == "cuda" if _is_on_ray(run) else self._may_use_vllm(runtime))):
            return SamplerChoice()
        config, adapters = self._config(str(label.model)), [(lora.rank, lora.modules)]
        if _is_on_ray(run):  # On a GPU, verl has no other sampler.
            if why := self._obstacle(label, runtime, config, adapters):
                remedy = 'Change that, or set `backend = "trl"`.'
                raise self._resolver.error(f"runs.{label.run}.backend", f"it samples with vLLM, but {why}. {remedy}")
            return SamplerChoice("vllm")
        choice = self._choose(label, runtime, image, config, adapters)
        if choice.sampler == "vllm" and self._pipeline.sampler == "auto":
            why = self._lack_of_room(label, runtime, run, config, lora.rank)
            choice = SamplerChoice(why_no_vllm=why) if why else choice
        return choice

    def _is_scored_on(self, run: str, task: str) -> bool:
        own = self._pipeline.tasks_of(run)
        return task in own or any(task in (self._pipeline.tasks[name].also_test or ()) for name in own)

    def _may_use_vllm(self, runtime: Runtime) -> bool:
        return self._pipeline.sampler == "vllm" or (self._pipeline.sampler, runtime.device) == ("auto", "cuda")

    def _choose(
        self, label: Label, runtime: Runtime, image: Image | None, config: dict[str, Any], adapters: Adapters
    ) -> SamplerChoice:
        why = self._obstacle(label, runtime, config, adapters)
        if why and self._pipeline.sampler == "vllm":
            raise self._resolver.error("sampler", f"{why}. Change that, or remove this key.")
        if self._pipeline.sampler == "auto" and (why := why or self._doubt(config, image)):
            return SamplerChoice(why_no_vllm=why)
        task = self._pipeline.tasks[label.task]
        needs = VllmNeeds(has_constraint=bool(task.constraint), reserved_bytes=self._target_bytes(task, runtime))
        return SamplerChoice("vllm", vllm_needs=needs)

    def _obstacle(self, label: Label, runtime: Runtime, config: dict[str, Any], adapters: Adapters) -> str | None:
        """Return why vLLM cannot serve at all."""
        if runtime.device == "cpu" and not software.vllm_is_installed("cpu"):
            return 'vLLM needs `device = "cuda"`, or its build for a CPU in this environment'
        if runtime.device == "cuda" and not self._has_bf16():
            return "vLLM needs a card with bf16"
        if runtime.device == "cuda" and runtime.precision != "bf16":
            return 'on a GPU, vLLM\'s LoRA needs `precision = "bf16"`'
        if runtime.quantization:
            return "vLLM is not given the 4-bit weights that `quantization` asks for"
        if self._pipeline.tasks[label.task].images:
            return f"tasks.{label.task} has images, which are not passed to vLLM"
        for lora_rank, modules in adapters:
            if (lora_rank or 0) > LORA_RANKS[-1]:
                return f"vLLM takes a `lora_rank` of at most {LORA_RANKS[-1]}"
            layers = {module.rpartition(".")[2] for module in modules or ()}
            for layer, partner in NEEDS_PARTNER.items():
                if layer in layers and partner not in layers:
                    return f"vLLM takes {layer} in `lora_modules` only together with {partner}"
        if config and _architecture(config) not in CONFIRMED | UNCONFIRMED:
            return f"vLLM cannot apply an adapter to {_architecture(config)}"
        has_state = "linear_attention" in (config.get("text_config", config).get("layer_types") or ())
        if has_state and runtime.precision != "bf16":
            return 'vLLM\'s linear attention needs `precision = "bf16"`'
        return None

    def _doubt(self, config: dict[str, Any], image: Image | None) -> str | None:
        """Return why vLLM is used here only if the pipeline names it."""
        if config and _architecture(config) not in CONFIRMED:
            return f"no test has shown that vLLM applies an adapter rightly to {_architecture(config)}"
        if software.vllm_is_installed("cuda"):
            return None
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            return "it is not installed, and its lock is for Linux on x86-64"
        if image or self._needs_cuda_locks("cuda"):
            return None
        if software.trainers_are_installed():  # Such a machine may have no network to fetch it over.
            return "it is not installed; `make setup LOCK=setup-cuda` installs it, as does tuneproof's `vllm` extra"
        return None

    def _lack_of_room(
        self, label: Label, runtime: Runtime, run: Run, config: dict[str, Any], lora_rank: int
    ) -> str | None:
        task, sizes, card = self._pipeline.tasks[label.task], model_sizes(config), self._card_bytes()
        if not (sizes and card):
            return None
        held = [config]
        if run.learns_from_teacher_log_probs and isinstance(run.named_teacher, str):
            teacher = locate_teacher(run.named_teacher, label, self._pipeline, self._resolver)
            is_the_student = (teacher.model, teacher.folder) == self._resolver.model("model", str(label.model))
            if not is_the_student:  # Otherwise they share their weights.
                held.append(self._config_of(teacher.model, teacher.folder))
        taken = LIBRARY_BYTES["cuda"] + _parameters(held) * BYTES[runtime.precision] + self._target_bytes(task, runtime)
        tokens = USUAL_PROMPT_TOKENS + task.max_new_tokens * task.turns
        work = Workload(run.batch_size * run.rows_per_prompt, tokens, lora_rank, trains=True)
        if vllm_memory(sizes, runtime.precision, work, card, taken):
            return None
        return f"its copy of the weights does not fit beside the trainer's in {card / GIB:.0f} GiB"

    def _target_bytes(self, task: Task, runtime: Runtime) -> int:
        """Return what the weights of a task's local target, of its classifier and of its largest local judge take."""
        runs = [run for variants in self._variants.values() for run in variants.values()]
        rewards = [run.reward for run in runs if isinstance(run, RewardRun)]
        judges = [table.judge for table in (task.grader, task.reward, *rewards) if isinstance(table, JudgeTable)]
        sizes = [_parameters([self._config(judge)]) for judge in judges if isinstance(judge, str)]
        total = max(sizes, default=0) * BYTES[runtime.precision]
        if not task.under_test:
            return total
        model, scorer = task.under_test.model, task.under_test.scorer
        if isinstance(model, str) and ".py:" not in model:
            total += _parameters([self._config(model)]) * BYTES[runtime.precision]
        if isinstance(scorer, ClassifierTable):
            total += _parameters([self._config(scorer.classifier)]) * BYTES["fp32"]
        return total

    def _config(self, name: str) -> dict[str, Any]:
        return self._config_of(*self._resolver.model("model", name))


def _is_on_ray(run: Run) -> bool:
    return BACKENDS[run.backend].runs_on_ray


def _architecture(config: dict[str, Any]) -> str:
    return next(iter(config.get("architectures") or ()), "a model that declares no architecture")


def _parameters(configs: Iterable[dict[str, Any]]) -> int:
    """Count from the configs alone, so that the choice is the same before and after the weights are downloaded."""
    return sum(sizes.parameters for sizes in map(model_sizes, configs) if sizes)
