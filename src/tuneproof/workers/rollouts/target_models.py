"""A frozen language model as the target, here or behind a server."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tuneproof.data.example import Message
from tuneproof.stages.job import Job
from tuneproof.stages.recipes import TargetRecipe
from tuneproof.storage import digest
from tuneproof.tasks.contract import Episode, Score, StepInfo
from tuneproof.tasks.replies import split_reasoning
from tuneproof.workers.models.loading import context_length, load_base
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import RowScorer, TokenRow, common_length
from tuneproof.workers.sampling.client import Client
from tuneproof.workers.sampling.completions import Completion, DecodingRules
from tuneproof.workers.sampling.frozen_model import FrozenModel
from tuneproof.workers.sampling.samplers import Sampler
from tuneproof.workers.sampling.served import ServedSampler, ServedScorer, served_context

Conversation = tuple[Message, ...]


class ModelTarget:
    def __init__(self, job: Job[Any], recipe: TargetRecipe, wants_log_probs: bool) -> None:
        folder, runtime = job.files["target"], job.recipe.runtime.model_copy(update={"vision": False})
        self._recipe, self._renderer = recipe, Renderer.load(folder).with_thinking(recipe.thinking)
        self._sampler: Sampler
        self._score: RowScorer | None
        if job.target_server:
            client = Client(job.target_server, "under_test.model")
            self._sampler = ServedSampler(client, self._renderer, served_context(job.target_server, folder))
            self._score = ServedScorer(client, self._renderer) if wants_log_probs else None
        else:
            self.passes = FrozenModel(load_base(folder, runtime, self._renderer), runtime)
            self._sampler, self._score = self.passes.sampler, self.passes.score if wants_log_probs else None

    def __call__(self, conversations: Sequence[Conversation], step_info: StepInfo) -> list[tuple[str, float | None]]:
        recipe, renderer = self._recipe, self._renderer
        rules = DecodingRules(recipe.max_new_tokens, renderer.stop_ids)
        # A target with a shorter context than the tester's forgets the start.
        room = int(min(self._sampler.context - recipe.max_new_tokens, 2**31))
        prompts = [TokenRow(renderer.prompt(conversation)[-room:]) for conversation in conversations]
        seeds = (int(digest([step_info.seed, prompt.ids])[:15], 16) for prompt in prompts)
        completions = [Completion(rules, recipe.temperature, seed) for seed in seeds]
        self._sampler.complete(prompts, completions, lambda: None)
        replies = [split_reasoning(renderer.text(completion.ids))[1] for completion in completions]
        if not self._score:
            return [(reply, None) for reply in replies]
        values = self._score([self._probe_row(conversation, room) for conversation in conversations])
        return [(reply, fmean(own)) for reply, own in zip(replies, values, strict=True)]

    def _probe_row(self, conversation: Conversation, room: int) -> TokenRow:
        """Scores the probe and the token after it, or an empty probe would be the most natural of all."""
        ids = self._renderer.prompt(conversation)
        blanks = [self._renderer.prompt([*conversation[:-1], Message(role="user", content=text)]) for text in "a?"]
        start = min(common_length(ids, blank) for blank in blanks)
        after = min(common_length(ids[::-1], blank[::-1]) for blank in blanks)
        end = max(start, len(ids) - after) + 1
        kept = ids[:end][-room:]
        return TokenRow.ending(kept, min(end - start, len(kept) - 1))


BATCH = 32


class Classifier:
    def __init__(self, folder: Path, label: str, device: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model = AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False, use_safetensors=True
        )
        self._model, config = model.to(device).eval(), model.config
        self._label = next(index for index, name in config.id2label.items() if name == label)
        self._is_exclusive = config.num_labels > 1 and config.problem_type != "multi_label_classification"
        self._blank = "" if self._tokenizer("")["input_ids"] else self._tokenizer.eos_token
        self._longest = int(min(self._tokenizer.model_max_length, context_length(config) - 2))  # RoBERTa keeps two.

    @torch.no_grad()
    def __call__(self, episodes: Sequence[Episode], step_info: StepInfo) -> list[Score]:
        """The probability of the label."""
        scores, size = [], BATCH if self._tokenizer.pad_token and self._model.config.pad_token_id is not None else 1
        for start in range(0, len(episodes), size):
            texts = [episode.reply or self._blank for episode in episodes[start : start + size]]
            inputs = self._tokenizer(
                texts, padding=size > 1, truncation=True, max_length=self._longest, return_tensors="pt"
            )
            logits = self._model(**inputs.to(self._model.device)).logits
            scores += (logits.softmax(-1) if self._is_exclusive else logits.sigmoid())[:, self._label].tolist()
        return list(map(Score, scores))
