"""The evaluation engine: a model loaded from its saved files, for every stage that samples but does not train."""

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
from tuneproof.workers.sampling.served import ServedSampler, served_context
from tuneproof.workers.sampling.vllm_sampler import ALONE, VllmSampler


class LocalEngine:
    """This samples with transformers. Given `training`, a run's folder, it loads and probes that run's adapter."""

    def __init__(self, model: Path, runtime: Runtime, training: Path | None) -> None:
        self.renderer = Renderer.load(model, runtime.vision)
        self.model = load_base(model, runtime, self.renderer)
        self.config = self.model.config
        self.sampler = FrozenModel(self.model, runtime).sampler
        self.reload = self._reload(training, merge=runtime.precision == "fp32") if training else None
        self.sampler.model = self.model  # Reloading has replaced it.

    def _reload(self, training: Path, merge: bool) -> Reload:
        probe = Evidence.read(training / EVIDENCE).probe
        adapter = adapter_digest(training / ADAPTER)
        try:
            start, base = probe_start(self.model, training, probe.sequences, probe.on_tree)
            self.model = load_adapter(base, training / ADAPTER)
        except (ValueError, RuntimeError) as error:
            # Only what says that the adapter does not fit the model is a result. A busy device may pass.
            if not any(words in str(error) for words in ("size mismatch", "not found in the base model")):
                raise
            return Reload(adapter=adapter, error=type(error).__name__)
        if merge:  # Faster to decode from. In half precision, merging would round much of the adapter away.
            self.model = self.model.merge_and_unload()
        trained = take_probe(self.model, probe.sequences, probe.on_tree)
        return Reload(adapter=adapter, start=start, trained=trained, prompt_ids=rendered_again(self.renderer, probe))


class VllmEngine:
    def __init__(self, model: Path, runtime: Runtime, training: Path | None) -> None:
        self.renderer = Renderer.load(model)
        self.config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        rank = PeftConfig.from_pretrained(training / ADAPTER).r if training else None
        self.sampler = VllmSampler(model, rank, seed=0, share=ALONE)
        self.reload = self._reload(training) if training else None

    def _reload(self, training: Path) -> Reload:
        probe = Evidence.read(training / EVIDENCE).probe
        adapter = adapter_digest(training / ADAPTER)
        self.sampler.use(training / START)
        start = self.sampler.probe(probe.sequences)
        self.sampler.use(training / ADAPTER)
        trained = self.sampler.probe(probe.sequences)
        return Reload(adapter=adapter, start=start, trained=trained, prompt_ids=rendered_again(self.renderer, probe))


class ServedEngine:
    reload = None

    def __init__(self, tokenizer: Path, server: Server) -> None:
        self.renderer = Renderer.load(tokenizer)
        self.config = PreTrainedConfig(vocab_size=len(self.renderer.tokenizer))
        self.sampler = ServedSampler(Client(server), self.renderer, served_context(server, tokenizer))


AnyEngine = LocalEngine | VllmEngine | ServedEngine


def engine_for(job: Job[Any]) -> AnyEngine:
    """Return the job's model, with the proved adapter of the job's subject if it has one."""
    if job.server:
        return ServedEngine(job.files["model"], job.server)
    engine = open_engine(job.files["model"], job.recipe.runtime, training := job.inputs.get("subject"))
    if engine.reload and engine.reload.error:
        raise RuntimeError(f"the adapter in {training} was proved, but now fails to load: {engine.reload.error}")
    return engine


def open_engine(model: Path, runtime: Runtime, training: Path | None) -> AnyEngine:
    """Return a cached engine. A run's proof and evaluation share a process, so the very model probed is scored."""
    # Their lists of software differ by what only the evaluation uses.
    runtime_json = json.dumps(runtime.plain() | {"software": {}})
    return _open(model, runtime_json, training, training and adapter_digest(training / ADAPTER))


@lru_cache(maxsize=1)
def _open(model: Path, runtime_json: str, training: Path | None, adapter: str | None) -> AnyEngine:
    runtime = Runtime.model_validate_json(runtime_json)
    return (VllmEngine if runtime.sampler == "vllm" else LocalEngine)(model, runtime, training)


def collector_for(job: Job[Any], engine: AnyEngine, environment: Environment) -> RolloutCollector:
    recipe = job.recipe
    builder = PromptBuilder(engine.renderer, recipe.prompting, environment, job.inputs["data"], not job.runs_a_teacher)
    return RolloutCollector(engine.sampler, engine.config, builder, recipe.decoding, recipe.max_new_tokens)


def rendered_again(renderer: Renderer, probe: Probe) -> list[int]:
    """Return the ids of the probe's prompt as `renderer` makes them, which the proof compares with the trainer's."""
    return renderer.with_thinking(probe.thinking).prompt(probe.messages, probe.tools) if probe.messages else []


def probe_start(base: Any, training: Path, sequences: list[list[int]], on_tree: bool) -> tuple[list[float], Any]:
    """Return the probe of the model that a training started from, and `base` without an adapter again."""
    if not any(module.b.any() for module in read_adapter(training / START).values()):
        return take_probe(base, sequences, on_tree), base
    warm = load_adapter(base, training / START)
    return take_probe(warm, sequences, on_tree), warm.unload()
