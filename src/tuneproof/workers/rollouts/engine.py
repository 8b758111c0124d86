"""The evaluation engine: a model loaded from its saved files, for every stage that samples but does not train."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from tuneproof.proof.claims import scored_model_is_the_trained_one
from tuneproof.proof.evidence import ADAPTER, EVIDENCE, START, Evidence, Probe, Reload
from tuneproof.proof.thresholds import Thresholds
from tuneproof.proof.verdict import Claim
from tuneproof.proof.weights import adapter_digest, read_adapter
from tuneproof.stages.placement import VllmNeeds
from tuneproof.stages.recipes import Runtime
from tuneproof.stages.stage import InferenceStage, ProveStage, SamplingStage
from tuneproof.tasks.contract import Environment
from tuneproof.workers.models.budget import release_memory
from tuneproof.workers.models.loading import load_adapter, load_base
from tuneproof.workers.models.log_probs import probe_rows, take_probe
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.reproduction import record_reproduction
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.collector import RolloutCollector
from tuneproof.workers.rollouts.prompts import PromptBuilder
from tuneproof.workers.sampling.client import Client
from tuneproof.workers.sampling.frozen_model import FrozenModel
from tuneproof.workers.sampling.reply_cache import shared_replies
from tuneproof.workers.sampling.served import ServedSampler, served_context
from tuneproof.workers.sampling.vllm_sampler import VllmSampler

MISFITS = ("size mismatch", "not found in the base model", "adapter keys")


@dataclass
class Engine:
    """A model as an evaluation needs it, wherever it runs."""

    renderer: Renderer
    config: Any
    sampler: Any
    """A `Sampler`. For the `likelihood` grader, it also has a `RowScorer` as `score`."""
    reload: Reload | None = None
    """The probe of its adapter, if it has one."""


class LocalEngine(Engine):
    """Samples with transformers. Given `training`, a run's folder, it loads and probes that run's adapter."""

    sampler: FrozenModel

    def __init__(self, model: Path, runtime: Runtime, training: Path | None) -> None:
        renderer = Renderer.load(model, runtime.vision)
        base = load_base(model, runtime, renderer)
        super().__init__(renderer, base.config, FrozenModel(base, runtime))
        # A merged model is faster to decode from, but narrower weights would round much of the adapter away.
        merge = runtime.precision == "fp32" and not runtime.quantization
        self.reload = self._reload(training, merge) if training else None

    def _reload(self, training: Path, merge: bool) -> Reload:
        probe = Evidence.read(training / EVIDENCE).probe
        adapter = adapter_digest(training / ADAPTER)
        rows = probe_rows(probe.sequences, probe.scored)
        try:
            start, base = probe_start(self.sampler.model, training, rows, probe.on_tree)
            model = load_adapter(base, training / ADAPTER)
        except (ValueError, RuntimeError) as error:
            # Only what says that the adapter does not fit the model is a result. A busy device may pass.
            if not any(words in str(error) for words in MISFITS):
                raise
            return Reload(adapter=adapter, error=type(error).__name__)
        self.sampler.model = model.merge_and_unload() if merge else model
        trained = take_probe(self.sampler.model, rows, probe.on_tree)
        return Reload(adapter=adapter, start=start, trained=trained, prompt_ids=rendered_again(self.renderer, probe))


class VllmEngine(Engine):
    """Samples with vLLM. One running vLLM serves the base model and each adapter in turn, so this is cheap to make."""

    sampler: VllmSampler

    def __init__(self, model: Path, runtime: Runtime, training: Path | None, needs: VllmNeeds) -> None:
        renderer, config = Renderer.load(model), AutoConfig.from_pretrained(model, trust_remote_code=False)
        sampler = VllmSampler.for_evaluation(model, runtime, training and training / ADAPTER, needs)
        super().__init__(renderer, config, sampler)
        if training:
            self.reload = self._reload(training)
        else:
            sampler.use(None)

    def _reload(self, training: Path) -> Reload:
        probe = Evidence.read(training / EVIDENCE).probe
        adapter = adapter_digest(training / ADAPTER)
        rows = probe_rows(probe.sequences, probe.scored)
        self.sampler.use(training / START)
        start = self.sampler.probe(rows)
        self.sampler.use(training / ADAPTER)
        trained = self.sampler.probe(rows)
        return Reload(adapter=adapter, start=start, trained=trained, prompt_ids=rendered_again(self.renderer, probe))


def engine_for(stage: InferenceStage) -> Engine:
    """Return the stage's model, with its subject's adapter if it has one, once that has reproduced its probe."""
    if stage.server:
        client, tokenizer = Client(stage.server, served_role(stage), shared_replies(stage.server)), stage.files["model"]
        renderer = Renderer.load(tokenizer)
        sampler = ServedSampler(client, renderer, served_context(stage.server, tokenizer))
        return Engine(renderer, PreTrainedConfig(vocab_size=len(renderer.tokenizer)), sampler)
    engine, training = open_engine(stage), stage.inputs.get("subject")
    if training and engine.reload:
        record_reproduction(stage, "subject", reload_claim(training, engine.reload))
    return engine


def served_role(stage: InferenceStage) -> str:
    return "teacher" if stage.runs_a_teacher else "model"


def reload_claim(training: Path, reload: Reload) -> Claim:
    """Judge an evaluation engine, which has probed the starting adapter too, just as the proof does."""
    return scored_model_is_the_trained_one(Evidence.read(training / EVIDENCE), reload, Thresholds())


_kept: dict[tuple[object, ...], Engine] = {}
"""The last engine, under all that it was made for."""


def open_engine(stage: InferenceStage | ProveStage) -> Engine:
    """Reuse the last engine if it has the same model and adapter, as it does for a proof's evaluation."""
    model, runtime, training = stage.files["model"], stage.recipe.runtime, stage.inputs.get("subject")
    needs, subject = stage.placement.vllm_needs, training and (training, adapter_digest(training / ADAPTER))
    # The lists of software differ by what only an evaluation uses.
    key = (model, json.dumps(runtime.plain() | {"software": {}}), needs, subject)
    engine = _kept.get(key)
    # vLLM is closed if it has failed, or if a training has run since.
    if engine is None or (isinstance(engine, VllmEngine) and not engine.sampler.is_open):
        on_vllm = runtime.sampler == "vllm"
        close_engine(keeps_vllm=on_vllm)
        engine = VllmEngine(model, runtime, training, needs) if on_vllm else LocalEngine(model, runtime, training)
        _kept[key] = engine
    return engine


def close_engine(keeps_vllm: bool = False) -> None:
    """Make the last engine give its memory back, before another takes any."""
    _kept.clear()
    if not keeps_vllm:
        VllmSampler.close()
    if torch.cuda.is_initialized():
        release_memory()


def collector_for(stage: SamplingStage, engine: Engine, environment: Environment) -> RolloutCollector:
    recipe = stage.recipe
    assert recipe.decoding and recipe.max_new_tokens
    builder = PromptBuilder(
        engine.renderer, recipe.prompting, environment, stage.inputs["data"], not stage.has_other_model
    )
    if stage.prompt and stage.prompt.prefill:
        builder.reader = builder.renderer.after_prefill()
    return RolloutCollector(engine.sampler, engine.config, builder, recipe.decoding, recipe.max_new_tokens)


def rendered_again(renderer: Renderer, probe: Probe) -> list[int]:
    """Return the ids of the probe's prompt as `renderer` makes them, which the proof compares with the trainer's."""
    return renderer.with_thinking(probe.thinking).prompt(probe.messages, probe.tools) if probe.messages else []


def probe_start(base: Any, training: Path, rows: list[TokenRow], on_tree: bool) -> tuple[list[float], Any]:
    """Return the probe of the model that a training started from, and `base` without an adapter again."""
    if not any(module.b.any() for module in read_adapter(training / START).values()):
        return take_probe(base, rows, on_tree), base
    warm = load_adapter(base, training / START)
    return take_probe(warm, rows, on_tree), warm.unload()
