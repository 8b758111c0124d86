"""Gets a judge's verdicts from a model in this process or behind a server, for `Judge` in rollouts/judge.py."""

import math
import re
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tuneproof.data.example import Example, Message
from tuneproof.errors import InputError
from tuneproof.stages.placement import Server
from tuneproof.stages.recipes import Runtime
from tuneproof.tasks.contract import Episode
from tuneproof.tasks.judge import ANY_TAG, NO, VERDICTS, YES, Quoter, question
from tuneproof.tasks.judge_trial import VerdictSource
from tuneproof.tasks.judge_wording import after_thought, opening_verdict, read_verdict
from tuneproof.workers.models.chat_template import QUESTION, TAG
from tuneproof.workers.models.loading import load_base
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import RowScorer, TokenRow, common_length
from tuneproof.workers.sampling.chat import ChatClient, ChatReply
from tuneproof.workers.sampling.client import CUT_OFF, BrokenReply, Client, Request, RequestRefused, finish_reason
from tuneproof.workers.sampling.frozen_model import FrozenModel
from tuneproof.workers.sampling.reply_cache import ReplyCache
from tuneproof.workers.sampling.served import SENTENCE, ServedScorer, served_context

VERDICT_TOKENS = 8
"""A judge's context must leave this much room after a question."""
MOST_WRITTEN = 256
"""The completions route needs a limit. A judge that explains itself may give its verdict last."""
LISTED_TOKENS = 5
"""OpenAI's completions route lists the log-probs of no more."""
CHAT_OPTIONS: list[dict[str, Any]] = [
    {"logprobs": True, "top_logprobs": LISTED_TOKENS},
    {"temperature": 0.0},
    {"chat_template_kwargs": {"enable_thinking": False}},
]
"""Each is refused by some chat server. The most wanted is first."""
MARKUP = " \n*.,"
UNCLEAR = "Ask in the `rubric` for one word, or name another judge"
MORE_ROOM = "Raise its limit of tokens or lower its `reasoning_effort`, in `extra_body`"


class Verdicts(NamedTuple):
    ask: Callable[[Sequence[Any]], list[float]]
    """Given some encoded questions, this returns for each the probability of Yes, among Yes and No."""
    source: VerdictSource
    quote: Quoter
    encode: Callable[[str], Sequence[Any]]
    """Gives a question's token ids. A chat route takes the text as it is, and minds its own context."""
    context: float
    options: list[dict[str, Any]] | None = None
    """A chat route is asked with these."""


class _Said(NamedTuple):
    text: str
    """All that the judge wrote, with any thought that stands in the text."""
    first_tokens: list[tuple[str, float]]
    """The likeliest, with their log-probs, if the server lists them."""
    is_cut_off: bool


def local_verdicts(folder: Path, runtime: Runtime) -> Verdicts:
    # The pipeline's `quantization` is about the model under training.
    runtime, renderer = runtime.of_a_helper(), _renderer(folder)
    model = FrozenModel(load_base(folder, runtime, renderer), runtime)
    return _on_tokens(partial(_weigh_both, model.score, renderer), "log-probs", renderer, model.context)


def served_verdicts(server: Server, role: str, tokenizer: Path | None, kept: ReplyCache) -> Verdicts:
    """Take the most exact form that the server offers: the log-probs of any token, those of its likeliest, or text."""
    if tokenizer:
        with suppress(RequestRefused):
            client = Client(server, role, kept)
            return _completed_verdicts(client, _renderer(tokenizer), served_context(server, tokenizer))
    return _chat_verdicts(ChatClient(server, role))


def _renderer(folder: Path) -> Renderer:
    return Renderer.load(folder).with_thinking(False)


def _on_tokens(ask: Callable[..., list[float]], source: VerdictSource, renderer: Renderer, context: float) -> Verdicts:
    # Some templates mark turns with tags that are no tokens of their own, such as [INST].
    markers = [*renderer.tokenizer.get_added_vocab(), *re.findall(TAG, renderer.prompt_text([QUESTION]))]
    quote = Quoter(marker for marker in markers if marker.strip())
    return Verdicts(ask, source, quote, lambda text: renderer.prompt([Message(role="user", content=text)]), context)


def _completed_verdicts(client: Client, renderer: Renderer, context: float) -> Verdicts:
    with suppress(RequestRefused):
        weigh = partial(_weigh_both, ServedScorer(client, renderer), renderer)
        return _on_tokens(weigh, "log-probs", renderer, context)
    prompt = renderer.continuation(SENTENCE)
    fields = {"max_tokens": VERDICT_TOKENS, "temperature": 0.0, "logprobs": LISTED_TOKENS}
    try:
        said = client.try_out(Request(prompt, fields), _completion)
    except RequestRefused:
        del fields["logprobs"]
        said = client.try_out(Request(prompt, fields), _completion)
    yes, no = map(renderer.prefilled, VERDICTS)
    opening = yes[: common_length(yes, no)]  # Some families must first close a thought, or name a channel.

    def ask(questions: Sequence[list[int]]) -> list[float]:
        prompts = [ids + opening for ids in questions]
        requests = [
            Request(ids, fields | {"max_tokens": int(min(MOST_WRITTEN, context - len(ids)))}) for ids in prompts
        ]
        return client.complete(requests, lambda *reply: _score(_completion(*reply), _source(said)))

    return _on_tokens(ask, _source(said), renderer, context)


def _chat_verdicts(client: ChatClient) -> Verdicts:
    """Ask an easy question, with fewer options if those lose the verdict. Its replies are kept like any other."""
    quote, turn = Quoter(pattern=ANY_TAG), Message(role="user", content="What is 1 + 1?")
    easy = Episode.replying(Example(messages=(turn,), answer="2", target="2", row={}, place=""), "2")
    prompt = question(easy, "The reply is correct.", True, quote)
    for size in range(len(CHAT_OPTIONS), -1, -1):
        options = CHAT_OPTIONS[:size]
        (said,) = client.complete([_chat_request(prompt, options)], _chat_reply)
        if read_verdict(said.text):
            break
    source, has_listed = _source(said), False

    def read(request: Request, choice: dict[str, Any]) -> float:
        nonlocal has_listed
        said = _chat_reply(request, choice)
        # A thought that is cut off may begin with "No", in a template that opens it without a tag in the reply.
        if said.is_cut_off and after_thought(said.text).strip(MARKUP).capitalize() not in VERDICTS:
            raise BrokenReply("it ran out of tokens before its verdict was complete", MORE_ROOM)
        score = _score(said, source)
        # Behind one address, some providers may ignore `logprobs`. If all do now, this is not the judge that was tried.
        has_listed = has_listed or bool(choice.get("logprobs"))
        if source == "top log-probs" and not has_listed:
            raise BrokenReply("it no longer lists log-probs", "Restore that, or change the judge's `revision`")
        return score

    def ask(questions: Sequence[str]) -> list[float]:
        return client.complete([_chat_request(text, options) for text in questions], read)

    return Verdicts(ask, source, quote, str, math.inf, options)


def _chat_request(text: str, options: list[dict[str, Any]]) -> Request:
    return Request([{"role": "user", "content": text}], {}, optional=options)


def _weigh_both(score: RowScorer, renderer: Renderer, questions: Sequence[list[int]]) -> list[float]:
    verdicts = list(map(renderer.prefilled, VERDICTS))
    rows = [TokenRow.ending(ids + verdict, len(verdict)) for ids in questions for verdict in verdicts]
    log_probs = torch.tensor(list(map(sum, score(rows))), dtype=torch.float64).view(-1, len(VERDICTS))
    if not log_probs.isfinite().all():
        raise InputError('judge: its log-probs are not finite. Set `precision = "fp32"`, or name another model.')
    return log_probs.softmax(-1)[:, VERDICTS.index(YES)].tolist()


def _completion(request: Request, choice: dict[str, Any]) -> _Said:
    listed = next(iter((choice.get("logprobs") or {}).get("top_logprobs") or ()), None) or {}
    return _Said(choice["text"] or "", list(listed.items()), finish_reason(choice) in CUT_OFF)


def _chat_reply(request: Request, choice: dict[str, Any]) -> _Said:
    reply = ChatReply.of(choice)
    text = reply.text or ""
    has_reasoned = reply.has_reasoned or after_thought(text) != text  # A thought's first token is no verdict.
    return _Said(text, [] if has_reasoned else reply.first_tokens, reply.is_cut_off)


def _source(said: _Said) -> VerdictSource:
    return "top log-probs" if said.first_tokens else "text"


def _score(said: _Said, source: VerdictSource) -> float:
    """Score by the text's verdict, and more finely by the first token's odds if that token is the verdict."""
    verdict = read_verdict(said.text)
    if not verdict or (said.is_cut_off and not opening_verdict(after_thought(said.text))):
        rule = f"it must begin with {YES} or {NO} as a clause of its own, or end so, and not say both"
        raise BrokenReply(f"its verdict is unclear, for {rule}: {textwrap.shorten(said.text, 200)!r}", UNCLEAR)
    tokens = said.first_tokens if source == "top log-probs" and opening_verdict(said.text) else []
    listed = [(math.exp(min(log_prob, 0.0)), opening_verdict(token.lstrip("Ġ▁"))) for token, log_prob in tokens]
    if any(math.isnan(probability) for probability, _ in listed):
        raise BrokenReply("a log-prob is no number")
    odds = {wanted: sum(probability for probability, word in listed if word == wanted) for wanted in VERDICTS}
    # The first token may be markup instead, such as "**".
    if sum(odds.values()) > max((probability for probability, word in listed if not word), default=0.0):
        return odds[YES] / sum(odds.values())
    return float(verdict == YES)
