"""A Hugging Face text classifier as the scorer of a target's replies."""

from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tuneproof.tasks.contract import Episode, Moment, Score
from tuneproof.workers.models import context_length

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
    def __call__(self, episodes: Sequence[Episode], moment: Moment) -> list[Score]:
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
