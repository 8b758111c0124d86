"""The evaluation engine: a model as its saved files describe it."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from peft import PeftConfig
from transformers import AutoConfig, PreTrainedConfig

from tuneproof.proof.evidence import ADAPTER, EVIDENCE, START, Evidence, Probe, Reload
from tuneproof.proof.weights import adapter_digest, read_adapter
from tuneproof.stages.job import Job, Server
from tuneproof.stages.recipes import Runtime
from tuneproof.tasks.contract import Environment
from tuneproof.workers.models.loading import load_adapter, load_base
from tuneproof.workers.models.log_probs import take_probe
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.rollouts.collector import RolloutCollector
from tuneproof.workers.rollouts.prompts import PromptBuilder
from tuneproof.workers.sampling.client import Client
from tuneproof.workers.sampling.frozen_model import FrozenModel
from tuneproof.workers.sampling.samplers import LocalSampler
from tuneproof.workers.sampling.served import ServedSampler, served_context
from tuneproof.workers.sampling.vllm_sampler import ALONE, VllmSampler


class LocalEngine:
    def __init__(self, model: Path, runtime: Runtime, training: Path | None) -> None:
        """With `training`, the folder of a finished run, it loads that adapter and takes the probe on the way."""
        self.renderer = Renderer.load(model, runtime.vision)
        self.model = load_base(model, runtime, self.renderer)
        self.config, self.decode = self.model.config, FrozenModel(self.model, runtime).sampler.decode
        self.reload = self._reload(training, merge=runtime.precision == "fp32") if training else None
        self.sampler = LocalSampler(self.model, self.decode)

    def _reload(self, folder: Path, merge: bool) -> Reload:
        probe, adapter = Evidence.read(folder / EVIDENCE).probe, adapter_digest(folder / ADAPTER)
        try:
            start, base = probe_start(self.model, folder, probe.sequences, probe.on_tree)
            self.model = load_adapter(base, folder / ADAPTER)
        except (ValueError, RuntimeError) as error:
            # Only what says that the adapter does not fit the model is a result. A busy device may pass.
            if not any(words in str(error) for words in ("size mismatch", "not found in the base model")):
                raise
            return Reload(adapter=adapter, error=type(error).__name__)
        if merge:  # Faster to decode from. In half precision, merging would round much of the adapter away.
            self.model = self.model.merge_and_unload()
        return Reload(
            adapter=adapter,
            start=start,
            trained=take_probe(self.model, probe.sequences, probe.on_tree),
            prompt_ids=rendered_again(self.renderer, probe),
        )


class VllmEngine:
    def __init__(self, model: Path, runtime: Runtime, training: Path | None) -> None:
        self.renderer, self.config = Renderer.load(model), AutoConfig.from_pretrained(model, trust_remote_code=False)
        rank = PeftConfig.from_pretrained(training / ADAPTER).r if training else None
        self.sampler = VllmSampler(model, rank, seed=0, share=ALONE)
        self.reload = self._reload(training) if training else None

    def _reload(self, folder: Path) -> Reload:
        probe = Evidence.read(folder / EVIDENCE).probe
        self.sampler.use(folder / START)
        start = self.sampler.probe(probe.sequences)
        self.sampler.use(folder / ADAPTER)
        return Reload(
            adapter=adapter_digest(folder / ADAPTER),
            start=start,
            trained=self.sampler.probe(probe.sequences),
            prompt_ids=rendered_again(self.renderer, probe),
        )


class ServedEngine:
    reload = None

    def __init__(self, tokenizer: Path, server: Server) -> None:
        self.renderer, client = Renderer.load(tokenizer), Client(server)
        self.config = PreTrainedConfig(vocab_size=len(self.renderer.tokenizer))
        self.sampler = ServedSampler(client, self.renderer, served_context(server, tokenizer))


AnyEngine = LocalEngine | VllmEngine | ServedEngine


def engine_for(job: Job[Any]) -> AnyEngine:
    """With the adapter of the job's subject, which has been proved."""
    if job.server:
        return ServedEngine(job.files["model"], job.server)
    engine = open_engine(job.files["model"], job.recipe.runtime, training := job.inputs.get("subject"))
    if engine.reload and engine.reload.error:
        raise RuntimeError(f"the adapter in {training} was proved, but now fails to load: {engine.reload.error}")
    return engine


def collector_for(job: Job[Any], engine: AnyEngine, world: Environment) -> RolloutCollector:
    prompt_builder = PromptBuilder(
        engine.renderer, job.recipe.prompting, world, job.inputs["data"], not job.is_a_teachers
    )
    return RolloutCollector(
        engine.sampler, engine.config, prompt_builder, job.recipe.decoding, job.recipe.max_new_tokens
    )


def rendered_again(renderer: Renderer, probe: Probe) -> list[int]:
    return renderer.with_thinking(probe.thinking).prompt(probe.messages, probe.tools) if probe.messages else []


def probe_start(base: Any, training: Path, sequences: list[list[int]], on_tree: bool) -> tuple[list[float], Any]:
    """The probe of the model that a training started from, and `base` without an adapter again."""
    if not any(module.b.any() for module in read_adapter(training / START).values()):
        return take_probe(base, sequences, on_tree), base
    warm = load_adapter(base, training / START)
    return take_probe(warm, sequences, on_tree), warm.unload()


def open_engine(model: Path, runtime: Runtime, training: Path | None) -> AnyEngine:
    """A run's proof and its evaluation share a process, so the model that is scored is the very one that was probed."""
    # Their lists of software differ by what only the evaluation uses.
    return _open(
        model, json.dumps(runtime.plain() | {"software": {}}), training, training and adapter_digest(training / ADAPTER)
    )


@lru_cache(maxsize=1)
def _open(model: Path, runtime: str, training: Path | None, adapter: str | None) -> AnyEngine:
    settings = Runtime.model_validate_json(runtime)
    return (VllmEngine if settings.sampler == "vllm" else LocalEngine)(model, settings, training)
