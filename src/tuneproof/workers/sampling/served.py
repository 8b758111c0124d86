"""A teacher or target behind a completions server, as a scorer and as a sampler. It is sent token ids, not text."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from tuneproof.runtime.models import text_config
from tuneproof.stages.payments import Paid
from tuneproof.stages.placement import Server
from tuneproof.storage import digest
from tuneproof.tasks.log_probs import ROUNDING
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.models.token_bytes import TokenBytes
from tuneproof.workers.sampling.client import CUT_OFF, BrokenReply, Client, Request, RequestRefused, finish_reason
from tuneproof.workers.sampling.completions import Completion

FORMS: list[dict[str, Any]] = [{"echo": True, "logprobs": 1}, {"prompt_logprobs": 0}]
"""OpenAI's way to ask for a prompt's log-probs, and vLLM's."""
ONE_TOKEN = {"max_tokens": 1, "temperature": 1.0}
PLAIN_SAMPLING = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "skip_special_tokens": False}
"""Without these, vLLM applies the model's own settings and drops tags like </think>. Other servers may refuse them."""
SENTENCE = "The quick brown fox jumps over 13 lazy dogs."
CHECKED_WORDS = 64
SPACES = " \t\r\nĠ▁Ċĉč"


def served_context(server: Server, tokenizer: Path) -> float:
    config = text_config(tokenizer)
    return server.context or config.get("max_position_embeddings") or config.get("n_positions") or math.inf


def _sentence_ids(renderer: Renderer) -> list[int]:
    """Return the ids of a sentence, and some from all over the vocabulary."""
    return renderer.continuation(SENTENCE) + list(range(renderer.tokenizer.vocab_size)[::-997][:8])


class _TokenCheck:
    """Refuses a server that reads the tokenizer's ids as other text."""

    def __init__(self, client: Client, renderer: Renderer) -> None:
        self._client = client
        self._token_bytes = TokenBytes(renderer.tokenizer)
        self._special = renderer.tokenizer.added_tokens_decoder

    def __call__(self, ids: list[int], names: list[str | None]) -> None:
        """Compare only words and numbers: servers differ in how they write special tokens and parts of characters."""
        for token, name in zip(ids, names, strict=False):
            piece = self._token_bytes.of(token).strip()
            is_plain = piece.isalnum() and token not in self._special
            if is_plain and name is not None and name.strip(SPACES) not in (piece.decode(), f"token_id:{token}"):
                raise self._client.refusal(f"it reads the token {piece.decode()!r} as {name!r}")


class ServedScorer:
    def __init__(self, client: Client, renderer: Renderer) -> None:
        """Find out which form of request the server honours, and check that its tokens are the tokenizer's."""
        self._client, self._require_the_same_text = client, _TokenCheck(client, renderer)
        ids, refusals = _sentence_ids(renderer), []
        for self._form in FORMS:
            try:
                client.try_out(Request(ids, ONE_TOKEN | self._form), self._read)
                return
            except RequestRefused as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def __call__(self, rows: Sequence[TokenRow]) -> list[list[float]]:
        requests = [Request(row.ids, ONE_TOKEN | self._form, list(row.scored)) for row in rows]
        return self._client.complete(requests, self._read)

    def _read(self, request: Request, choice: dict[str, Any]) -> list[float]:
        ids = request.prompt
        first, *values = self._echoed(ids, choice) if "echo" in self._form else self._listed(ids, choice)
        if first is not None:
            raise self._client.refusal("it scores the first token, so its log-probs are shifted against the prompt")
        for value in values:
            if not (isinstance(value, int | float) and math.isfinite(value) and value <= ROUNDING):
                raise BrokenReply(f"a log-prob is {value!r:.20}, not a finite number of at most 0")
        return [values[position - 1] if position else 0.0 for position in request.scored]

    def _echoed(self, ids: list[int], choice: dict[str, Any]) -> list[Any]:
        echo = choice.get("logprobs") or {}
        values, tokens = echo.get("token_logprobs") or [], echo.get("tokens") or []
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
        scores = [entry and entry[str(token)] for token, entry in zip(ids, entries, strict=True)]
        self._require_the_same_text(ids, [score and score.get("decoded_token") for score in scores])
        return [score and score["logprob"] for score in scores]


class ServedSampler:
    """The server returns text, so the ids are the tokenizer's for that text, and there are no log-probs."""

    def __init__(self, client: Client, renderer: Renderer, context: float) -> None:
        self._client, self._renderer, self.context = client, renderer, context
        self._fields: dict[str, Any] = {"top_p": 1.0}
        ids = _sentence_ids(renderer)
        for plain, echo in product([PLAIN_SAMPLING, {}], [FORMS[0], {}]):
            with suppress(RequestRefused):
                choice = client.try_out(Request(ids, ONE_TOKEN | self._fields | plain | echo), _as_it_is)
                self._fields |= plain
                break
        else:
            return  # The first real request will say why the server refuses.
        echoed = (choice.get("logprobs") or {}).get("tokens") or []
        if len(echoed) >= len(ids):
            _TokenCheck(client, renderer)(ids, echoed)
        elif _tokens_read(choice):
            _require_the_same_count(client, renderer)
        else:
            print(f"warning: {client.role}: the server gives nothing by which to check its tokenizer.", flush=True)

    @cached_property
    def score(self) -> ServedScorer:
        """Made on demand, because a server that samples may give no log-probs of a prompt."""
        return ServedScorer(self._client, self._renderer)

    def complete(
        self, prompts: Sequence[TokenRow], completions: Sequence[Completion], on_done: Callable[[], None]
    ) -> None:
        replies = self._client.complete(list(map(self._request, prompts, completions)), _text_of)
        for completion, (text, has_stopped) in zip(completions, replies, strict=True):
            ids = self._renderer.continuation(text.removeprefix(self._renderer.lead)) if text else []
            if has_stopped or not ids:
                ids.append(self._renderer.stop_ids[0])
            for token in ids:
                if not completion.has_stopped:
                    completion.take(token, 0.0, is_free=True)
            on_done()

    def _request(self, prompt: TokenRow, completion: Completion) -> Request:
        fields = {"max_tokens": completion.rules.max_new_tokens, "temperature": completion.temperature}
        # A greedy request does not depend on its place in a batch, so that another stage finds its reply.
        seed = completion.seed if completion.temperature else int(digest(prompt.ids)[:8], 16)
        return Request(prompt.ids, fields | {"seed": seed % 2**31} | self._fields)


def _as_it_is(request: Request, choice: dict[str, Any]) -> dict[str, Any]:
    return choice


def _tokens_read(choice: dict[str, Any]) -> int:
    return Paid.of_request("", choice.get("usage")).prompt_tokens


def _require_the_same_count(client: Client, renderer: Renderer) -> None:
    """Check a server that echoes nothing. A word that is one token here is seldom one in another vocabulary."""
    tokenizer = renderer.tokenizer
    pieces = (tokenizer.decode([token]).strip() for token in range(0, tokenizer.vocab_size, 97))
    words = [piece for piece in pieces if piece.isascii() and piece.isalpha()][-CHECKED_WORDS:]
    text = " ".join([SENTENCE, *words])
    try:
        theirs = _tokens_read(client.try_out(Request(text, ONE_TOKEN), _as_it_is))
    except RequestRefused:
        return
    ours = len(tokenizer.encode(text, add_special_tokens=False))
    if theirs and theirs - ours not in (0, 1):  # It may put a token first.
        raise client.refusal(f"it reads {theirs} tokens in a text of which the tokenizer makes {ours}")


def _text_of(request: Request, choice: dict[str, Any]) -> tuple[str, bool]:
    """Return a reply's text, and whether it stopped by itself. Only a model that stops at once may say nothing."""
    text, reason = choice.get("text"), finish_reason(choice)
    if not (isinstance(text, str) and reason):
        raise BrokenReply("its reply has no text, or no `finish_reason`")
    if not text and reason in CUT_OFF:
        raise BrokenReply("it ran out of tokens and gave no text", "Mend the server, or raise `max_new_tokens`")
    return text, reason not in CUT_OFF
