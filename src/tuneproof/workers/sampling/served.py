"""A model behind a completions server, as a scorer and as a sampler. It is sent token ids, not text."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tuneproof.runtime.models import text_config
from tuneproof.stages.job import Server
from tuneproof.tasks.log_probs import ROUNDING
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.models.token_bytes import TokenBytes
from tuneproof.workers.sampling.client import Broken, Client, Refused
from tuneproof.workers.sampling.completions import Completion

FORMS: list[dict[str, Any]] = [{"echo": True, "logprobs": 1}, {"prompt_logprobs": 0}]
"""OpenAI's way to ask for a prompt's log-probs, and vLLM's."""
NEUTRAL = {"max_tokens": 1, "temperature": 1.0}
PLAIN = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "skip_special_tokens": False}
"""Or vLLM would apply the model's own settings, and drop tags such as </think>. Other servers may refuse these."""
TRIAL = "The quick brown fox jumps over 13 lazy dogs."
SPACES = " \t\r\nĠ▁Ċĉč"


def served_context(server: Server, tokenizer: Path) -> float:
    own = text_config(tokenizer)
    return server.context or own.get("max_position_embeddings") or own.get("n_positions") or math.inf


class ServedScorer:
    def __init__(self, client: Client, renderer: Renderer) -> None:
        """Finds out which form the server honours, and that its tokens are those of the tokenizer."""
        self._client, self._pieces = client, TokenBytes(renderer.tokenizer)
        self._special, refusals = renderer.tokenizer.added_tokens_decoder, []
        ids = renderer.continuation(TRIAL) + list(range(renderer.tokenizer.vocab_size)[::-997][:8])
        for self._form in FORMS:
            try:
                self([TokenRow.ending(ids, len(ids) - 1)])
                return
            except Refused as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def __call__(self, rows: Sequence[TokenRow]) -> list[list[float]]:
        scores = self._client.complete([row.ids for row in rows], NEUTRAL | self._form, self._read)
        return [[own[position] for position in row.scored] for row, own in zip(rows, scores, strict=True)]

    def _read(self, ids: list[int], choice: dict[str, Any]) -> list[float]:
        first, *values = self._echoed(ids, choice) if "echo" in self._form else self._listed(ids, choice)
        if first is not None:
            raise self._client.refusal("it scores the first token, so its log-probs are shifted against the prompt")
        for value in values:
            if not (isinstance(value, int | float) and math.isfinite(value) and value <= ROUNDING):
                raise Broken(f"a log-prob is {value!r:.20}, not a finite number of at most 0")
        return [0.0, *values]

    def _echoed(self, ids: list[int], choice: dict[str, Any]) -> list[Any]:
        given = choice.get("logprobs") or {}
        values, tokens = given.get("token_logprobs") or [], given.get("tokens") or []
        if len(values) != len(tokens) or len(values) - len(ids) not in (0, 1):  # The one new token may follow.
            raise self._client.refusal(
                f"it gives {len(values)} log-probs for {len(ids)} tokens, so it honours neither `echo` nor "
                "`prompt_logprobs`"
            )
        self._require_the_same_text(ids, tokens)
        return values[: len(ids)]

    def _listed(self, ids: list[int], choice: dict[str, Any]) -> list[Any]:
        if len(entries := choice.get("prompt_logprobs") or []) != len(ids):
            raise self._client.refusal(f"it gives {len(entries)} `prompt_logprobs` for {len(ids)} tokens")
        own = [entry and entry[str(token)] for token, entry in zip(ids, entries, strict=True)]
        self._require_the_same_text(ids, [one and one.get("decoded_token") for one in own])
        return [one and one["logprob"] for one in own]

    def _require_the_same_text(self, ids: list[int], names: list[str | None]) -> None:
        """Of words and numbers only: servers differ in how they write special tokens and parts of characters."""
        for token, name in zip(ids, names, strict=False):
            piece = self._pieces.of(token).strip()
            is_plain = piece.isalnum() and token not in self._special
            if is_plain and name is not None and name.strip(SPACES) not in (piece.decode(), f"token_id:{token}"):
                raise self._client.refusal(f"it reads the token {piece.decode()!r} as {name!r}")


class ServedSampler:
    """It gives text, so the ids are the tokenizer's for that text, and there are no log-probs."""

    def __init__(self, client: Client, renderer: Renderer, context: float) -> None:
        self._client, self._renderer, self.context = client, renderer, context
        self._fields: dict[str, Any] = {"top_p": 1.0, **PLAIN}
        try:
            client.ask([renderer.continuation(TRIAL)], NEUTRAL | self._fields, _text_of)
        except Refused:
            self._fields = {"top_p": 1.0}

    def complete(
        self, prompts: Sequence[TokenRow], completions: Sequence[Completion], on_done: Callable[[], None]
    ) -> None:
        def sample(pair: tuple[TokenRow, Completion]) -> tuple[str, bool]:
            row, one = pair
            fields = {"max_tokens": one.rules.max_new_tokens, "temperature": one.temperature, "seed": one.seed % 2**31}
            return self._client.ask([row.ids], fields | self._fields, _text_of)[0]

        replies = self._client.together(list(zip(prompts, completions, strict=True)), sample)
        for completion, (text, has_stopped) in zip(completions, replies, strict=True):
            ids = self._renderer.continuation(text.removeprefix(self._renderer.lead)) if text else []
            for token in ids + self._renderer.stop_ids[:1] * (has_stopped or not ids):
                if not completion.has_stopped:
                    completion.take(token, 0.0, is_free=True)
            on_done()


def _text_of(ids: list[int], choice: dict[str, Any]) -> tuple[str, bool]:
    if (reason := choice["finish_reason"]) in (None, "abort", "error") or not isinstance(choice["text"], str):
        raise Broken(f"it gave up on a reply ({reason})")
    return choice["text"], reason != "length"
