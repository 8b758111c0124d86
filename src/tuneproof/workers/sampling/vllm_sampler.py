"""vLLM as a sampler in this process, for training on trl and for evaluation. It needs CUDA."""

import os
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from tuneproof.workers.models.log_probs import probe_rows
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.sampling.completions import Completion
from tuneproof.workers.sampling.samplers import follow, vllm_request

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
BESIDE_A_TRAINER, ALONE = 0.35, 0.85
"""vLLM takes these shares of the card's memory."""


class VllmSampler:
    def __init__(self, model: Path, rank: int | None, seed: int, share: float) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        from vllm import LLM

        lora = {"enable_lora": True, "max_lora_rank": min(size for size in LORA_RANKS if size >= rank)} if rank else {}
        self._llm = LLM(
            model=str(model),
            dtype="bfloat16",
            seed=seed,
            gpu_memory_utilization=share,
            max_model_len=-1,  # As long as fits.
            generation_config="vllm",  # Not the model's own top-k or penalties.
            logprobs_mode="processed_logprobs",  # After the temperature, as the trainer's are.
            **lora,
        )
        self._adapter_numbers = count(1)
        self.context: float = self._llm.llm_engine.model_config.max_model_len
        self._adapter: Any = None

    def use(self, adapter: Path | None) -> None:
        """Switch to this adapter, under a new name and number, because vLLM caches adapters and prefixes by them."""
        from vllm.lora.request import LoRARequest

        number = next(self._adapter_numbers)
        self._adapter = adapter and LoRARequest(f"adapter-{number}", number, str(adapter))

    def complete(
        self, prompts: Sequence[TokenRow], completions: Sequence[Completion], on_done: Callable[[], None]
    ) -> None:
        outputs = self._generate(prompts, [vllm_request(completion) | {"logprobs": 0} for completion in completions])
        for completion, sample in zip(completions, (output.outputs[0] for output in outputs), strict=True):
            pairs = zip(sample.token_ids, sample.logprobs, strict=True)
            follow(completion, sample.token_ids, [options[token].logprob for token, options in pairs])
            on_done()

    def probe(self, sequences: Sequence[Sequence[int]]) -> list[float]:
        """Probe through the call that samples, so that an adapter which that call loses is noticed."""
        rows = probe_rows(sequences)
        outputs = self._generate(rows, [{"max_tokens": 1, "temperature": 1.0, "prompt_logprobs": 0}] * len(rows))
        pairs = zip(rows, outputs, strict=True)
        return [output.prompt_logprobs[index][row.ids[index]].logprob for row, output in pairs for index in row.scored]

    def _generate(self, prompts: Sequence[TokenRow], requests: Sequence[dict[str, Any]]) -> Any:
        from vllm import SamplingParams

        return self._llm.generate(
            [{"prompt_token_ids": row.ids} for row in prompts],
            [SamplingParams(**request, detokenize=False) for request in requests],
            lora_request=self._adapter,
            use_tqdm=False,
        )
