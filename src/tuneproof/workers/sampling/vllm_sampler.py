"""vLLM as a sampler in this process, for training on trl and for evaluation."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import psutil
import torch
from transformers import CONFIG_MAPPING, AutoConfig

from tuneproof.errors import InputError
from tuneproof.proof.weights import read_adapter
from tuneproof.runtime.sizes import model_sizes, sizes_in
from tuneproof.runtime.verl_variables import ON_LOOPBACK
from tuneproof.runtime.vllm_memory import GIB, HEADROOM, TOKENS_PER_PASS, Workload, vllm_memory
from tuneproof.runtime.vllm_support import LORA_RANKS
from tuneproof.stages.placement import VllmNeeds
from tuneproof.stages.recipes import Runtime
from tuneproof.workers.models.loading import DTYPES, adaptable_layers, model_class
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.sampling.completions import Completion
from tuneproof.workers.sampling.samplers import vllm_request

CACHE_ON_A_CPU = GIB
"""On a CPU, vLLM's cache is at most this large, because other stages share the machine's memory."""
NO_ROOM = 'Set `sampler = "transformers"`, which needs no second copy of the weights, or lower `max_new_tokens`.'


class VllmSampler:
    """vLLM keeps global state, so a process has one engine at a time: opening a sampler closes the one before.

    It makes room for `adapter`, and for any adapter up to the rank in `needs`. It samples from the base model until
    `use` names one.
    """

    running: ClassVar["VllmSampler | None"] = None

    def __init__(self, model: Path, runtime: Runtime, work: Workload, adapter: Path | None, needs: VllmNeeds) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        from vllm import LLM

        VllmSampler.close()
        _reset_globals(is_repeatable=not work.trains)
        self.work, self._model, self._needs = work, (model, runtime.device, runtime.precision), needs
        lora_rank, self._endings = _shape_of(adapter)
        if needs.lora_rank:
            lora_rank, self._endings = max(lora_rank, needs.lora_rank), self._endings | _adaptable_endings(model)
        options = _memory_options(model, runtime, work._replace(lora_rank=lora_rank), needs.reserved_bytes)
        self._lora_rank = lora_rank and min(size for size in LORA_RANKS if size >= lora_rank)
        if lora_rank:  # Without a list, vLLM would keep room for LoRA on every layer, each expert's included.
            endings = sorted(self._endings)
            options |= {"enable_lora": True, "max_lora_rank": self._lora_rank, "lora_target_modules": endings}
        if needs.has_constraint:  # The grammar must have seen one token before the next is chosen.
            from tuneproof.workers.sampling.vllm_constraint import ConstraintProcessor

            options |= {"logits_processors": [ConstraintProcessor], "async_scheduling": False}
        with _keeping_config_classes(), _on_loopback():
            self._engine = LLM(
                model=str(model),
                dtype=DTYPES[runtime.precision],
                max_model_len=-1,  # As long as fits the cache.
                max_num_batched_tokens=TOKENS_PER_PASS,
                skip_tokenizer_init=True,
                language_model_only=True,  # No vision tower is loaded, and no memory is kept for images.
                gdn_prefill_backend="triton",  # On an H100, vLLM 0.30 takes FlashInfer, whether it is there or not.
                generation_config="vllm",  # Not the model's own top-k or penalties.
                logprobs_mode="processed_logprobs",  # After the temperature, as the trainer's are.
                **options,
            ).llm_engine
        # vLLM 0.30 hides all that exists by now from the garbage collector. It outlives the trainer, which must go.
        gc.unfreeze()
        VllmSampler.running = self
        self.context: float = self._engine.model_config.max_model_len
        self._sleeps = options["enable_sleep_mode"]
        self._numbers = count(1)
        self._adapter: Any = None
        if work.tokens and self.context < work.tokens:
            VllmSampler.close()
            raise InputError(f"sampler: vLLM has room for {self.context} tokens, not for {work.tokens}. {NO_ROOM}")

    @classmethod
    def for_evaluation(cls, model: Path, runtime: Runtime, adapter: Path | None, needs: VllmNeeds) -> "VllmSampler":
        """Return the running engine if it can serve, even if a training started it. Otherwise start one."""
        if cls.running and cls.running._can_serve(model, runtime, adapter, needs):
            return cls.running
        return cls(model, runtime, Workload(), adapter, needs)

    def _can_serve(self, model: Path, runtime: Runtime, adapter: Path | None, needs: VllmNeeds) -> bool:
        if (
            self._model != (model, runtime.device, runtime.precision)
            or needs.has_constraint > self._needs.has_constraint
        ):
            return False
        lora_rank, endings = _shape_of(adapter)
        if lora_rank > self._lora_rank or not endings <= self._endings:
            return False
        self._wake()
        free, total = device_memory(runtime.device)
        return needs.reserved_bytes <= max(self._needs.reserved_bytes, free - HEADROOM * total)

    @property
    def is_open(self) -> bool:
        return VllmSampler.running is self

    @staticmethod
    def close() -> None:
        """Give back the memory of the engine that is running, if one is."""
        if sampler := VllmSampler.running:
            VllmSampler.running = None
            # On CUDA, vLLM 0.30 would release a sleeping engine's memory a second time.
            with suppress(RuntimeError):  # There may be no room to wake it, and that must not hide an earlier error.
                sampler._wake()
            sampler._engine.engine_core.shutdown()
            del sampler._engine
            gc.collect()
            gc.collect()  # The first has run the engine's finalizer, which lets go of the compiled model.

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Sample inside this. Afterwards vLLM gives its memory to the trainer, if the card is too small for both."""
        self._wake()
        yield
        if self._sleeps:
            self._engine.sleep(level=1)

    def _wake(self) -> None:
        if self._engine.is_sleeping():
            torch.cuda.empty_cache()  # vLLM's allocator cannot use the blocks that torch keeps for later.
            self._engine.wake_up()

    def use(self, adapter: Path | None) -> None:
        """Switch to this adapter, under a new name and number, because vLLM caches adapters and prefixes by them."""
        from vllm.lora.request import LoRARequest

        number = next(self._numbers)
        self._adapter = adapter and LoRARequest(f"adapter-{number}", number, str(adapter))

    def complete(
        self, prompts: Sequence[TokenRow], completions: Sequence[Completion], on_done: Callable[[], None]
    ) -> None:
        """Stop each request as soon as its completion is done. vLLM's own `stop` would also count inside a thought."""
        from vllm.sampling_params import RequestOutputKind

        requests = [vllm_request(completion) for completion in completions]
        for request, completion in zip(requests, completions, strict=True):
            request["logprobs"] = 0
            if completion.rules.stop or completion.rules.matcher:
                request["output_kind"] = RequestOutputKind.DELTA
            if completion.rules.matcher:  # See `ConstraintProcessor`, which leaves vLLM nothing to draw.
                request |= {"extra_args": {"completion": completion}, "temperature": 0.0}
        for index, output in self._generate([prompt.ids for prompt in prompts], requests):
            completion, sample = completions[index], output.outputs[0]
            for token, options in zip(sample.token_ids, sample.logprobs, strict=True):
                if completion.rules.matcher:
                    completion.take(*requests[index]["extra_args"].pop("choice"))
                elif not completion.is_done:
                    completion.take(token, options[token].logprob, is_free=True)
            if completion.is_done:
                self._engine.abort_request([output.request_id])
                on_done()
            elif output.finished:
                raise RuntimeError(f"vLLM gave up after {len(completion.ids)} tokens ({sample.finish_reason})")

    def probe(self, rows: Sequence[TokenRow]) -> list[float]:
        return [log_prob for log_probs in self.score(rows) for log_prob in log_probs]

    def score(self, rows: Sequence[TokenRow]) -> list[list[float]]:
        """Score through the call that samples, so that an adapter which that call loses is noticed."""
        # vLLM takes no prompt that fills its context, so each row's last token is scored as the one to be sampled.
        request = {"max_tokens": 1, "temperature": 1.0, "seed": 0, "prompt_logprobs": 0}
        requests = [request | {"logprob_token_ids": [row.ids[-1]]} for row in rows]
        outputs = dict(self._generate([row.ids[:-1] for row in rows], requests))
        log_probs = []
        for index, row in enumerate(rows):
            by_position = [*outputs[index].prompt_logprobs, *outputs[index].outputs[0].logprobs]
            log_probs.append([by_position[position][row.ids[position]].logprob for position in row.scored])
        return log_probs

    def _generate(self, prompts: Sequence[list[int]], requests: Sequence[dict[str, Any]]) -> Iterator[tuple[int, Any]]:
        """Yield vLLM's outputs as they come, each with the index of its request."""
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        # With `skip_clone`, the engine gets the very objects of `extra_args`.
        usual = {"output_kind": RequestOutputKind.FINAL_ONLY, "detokenize": False, "skip_clone": True}
        indices = {str(next(self._numbers)): index for index in range(len(prompts))}
        try:
            for name, index in indices.items():
                settings = SamplingParams(**usual | requests[index])
                self._engine.add_request(name, tokens_input(prompts[index]), settings, lora_request=self._adapter)
            while self._engine.has_unfinished_requests():
                for output in self._engine.step():
                    yield indices[output.request_id], output
        except Exception:
            VllmSampler.close()  # A step that failed halfway leaves the engine unfit for more.
            raise


def _shape_of(adapter: Path | None) -> tuple[int, set[str]]:
    """Return an adapter's greatest rank, and the last parts of its layers' names."""
    layers = read_adapter(adapter) if adapter else {}
    return max((len(layer.a) for layer in layers.values()), default=0), {name.rpartition(".")[2] for name in layers}


def _adaptable_endings(model: Path) -> set[str]:
    """Return the last parts of the names of all layers that a training can adapt. No weights are made."""
    config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    with torch.device("meta"):
        skeleton = model_class(config, vision=False).from_config(config)
    return {name.rpartition(".")[2] for name in adaptable_layers(skeleton)}


def _reset_globals(is_repeatable: bool) -> None:
    """Set what vLLM 0.30 keeps for the whole process, as if this engine were its first."""
    from vllm.lora.ops.triton_ops import utils as lora_kernels
    from vllm.platforms import current_platform

    # A pool dies with the last of its CUDA graphs, and torch then refuses to capture into it.
    type(current_platform)._global_graph_pool = None
    # These hold the strides of LoRA's matrices by their addresses, which other matrices may now get.
    lora_kernels._LORA_A_PTR_DICT.clear()
    lora_kernels._LORA_B_PTR_DICT.clear()
    # LoRA's kernel otherwise splits each sum, and adds the parts in the order in which they finish. That is faster, so
    # a training keeps it. `VLLM_BATCH_INVARIANT` sets this too, but refuses Qwen3.5 and replaces torch's operations.
    lora_kernels.is_batch_invariant = is_repeatable
    lora_kernels.get_lora_op_configs.cache_clear()


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Even alone, an engine opens ports for torch.distributed. A later stage on several nodes needs the network."""
    before = {name: os.environ[name] for name in ON_LOOPBACK if name in os.environ}
    os.environ.update(ON_LOOPBACK)
    try:
        yield
    finally:
        for name in ON_LOOPBACK:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _keeping_config_classes() -> Iterator[None]:
    """vLLM 0.30 registers configs of its own, such as Qwen3.5's, from which transformers can build no model."""
    before = dict(CONFIG_MAPPING._extra_content)
    try:
        yield
    finally:
        CONFIG_MAPPING._extra_content = before


def _memory_options(model: Path, runtime: Runtime, work: Workload, reserved_bytes: int) -> dict[str, Any]:
    """Return the engine's arguments that say how much of the device it takes, beside what is there by now."""
    sizes = sizes_in(model) or model_sizes(AutoConfig.from_pretrained(model, trust_remote_code=False).to_dict())
    if not sizes:
        raise InputError('sampler: the model\'s config does not tell its size to vLLM. Set `sampler = "transformers"`.')
    torch.cuda.empty_cache()  # What torch keeps for later would not count as free.
    free, total = device_memory(runtime.device)
    if not (memory := vllm_memory(sizes, runtime.precision, work, total, total - free + reserved_bytes)):
        raise InputError(f"sampler: vLLM does not fit into the {free / GIB:.1f} GiB that are free. {NO_ROOM}")
    options: dict[str, Any] = {"max_num_seqs": memory.sequences, "enable_sleep_mode": memory.sleeps}
    if runtime.device == "cpu":
        return options | {"kv_cache_memory_bytes": min(memory.cache_bytes, CACHE_ON_A_CPU)}
    # Given only a share, vLLM measures what its weights and its passes take, and makes the rest its cache. If they take
    # more than was allowed for, nothing is left of a small cache. So that is named, and the headroom bears the excess.
    if memory.cache_bytes < HEADROOM * total:
        options["kv_cache_memory_bytes"] = memory.cache_bytes
    return options | {"gpu_memory_utilization": memory.total_bytes / total}


def device_memory(device: str) -> tuple[int, int]:
    """Return the device's free bytes, and all its bytes."""
    if device == "cuda":
        return torch.cuda.mem_get_info()
    return (available := psutil.virtual_memory().available), available
