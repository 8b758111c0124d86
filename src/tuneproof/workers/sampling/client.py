"""Calls an OpenAI-compatible server: several requests at once, with bounded retries, and each paid for only once."""

import asyncio
import json
import os
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from itertools import combinations, groupby
from typing import Any, NamedTuple, TypeVar, cast

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential

from tuneproof.errors import InputError
from tuneproof.stages.payments import Paid
from tuneproof.stages.placement import Server
from tuneproof.stages.receipts import RECEIPT
from tuneproof.storage import digest
from tuneproof.tasks.other_models import api_root
from tuneproof.workers.sampling.reply_cache import ReplyCache

T = TypeVar("T")
FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0
RATE_LIMIT, RATE_LIMIT_PATIENCE = 429, 4
"""After that status the waits are this many times as long, so that the default retries outlast a per-minute limit."""
BAD_REQUEST = (400, 422)
STOPPED = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls")
CUT_OFF = ("length", "max_tokens", "model_length")
"""With these and `STOPPED`, the model ended its reply. Any other `finish_reason` means that the server did."""
MEND = "Mend the server, or raise `timeout` or `retries`"


class Request(NamedTuple):
    """One prompt, such as `Request([5, 6], {"max_tokens": 1})`. Neighbours with equal fields share a batch."""

    prompt: Any
    """Token ids, or for the chat route messages."""
    fields: dict[str, Any]
    scored: Sequence[int] = ()
    """The positions whose log-probs are wanted, for whoever reads the reply."""
    optional: Sequence[dict[str, Any]] = ()
    """Groups of fields to do without if the server refuses them, the most wanted first."""


class BrokenReply(Exception):
    """The server's reply is faulty in a way that a retry may mend."""

    def __init__(self, cause: str, remedy: str = MEND, retry_after: str = "", status: int | None = None) -> None:
        super().__init__(cause)
        self.remedy, self.retry_after, self.status = remedy, retry_after, status


class ServerFailed(InputError):
    """The server cannot be used, and the run must stop."""


class RequestRefused(ServerFailed):
    """The server's reply would be the same next time, so there is no retry."""


class _FieldsRefused(Exception):
    """The server finds fault with a request, and may take it with fewer fields."""


Read = Callable[[Request, dict[str, Any]], T]
"""Turns a request's choice into what the caller wants of it, or raises BrokenReply or RequestRefused."""
Take = Callable[[str, dict[str, Any]], None]
"""Takes a choice with the key of its request, or raises as `Read` does."""


class Client:
    """Sends token ids to the completions route. It asks for no reply that is in `kept`, and adds the new ones."""

    route = "/completions"
    keys_to_check = "`url`, `model`, `api`, `tokenizer` and key"

    def __init__(self, server: Server, role: str = "teacher", kept: ReplyCache | None = None) -> None:
        self.server, self.role, self._kept = server, role, kept
        self._key = os.environ.get(server.api_key_env or "", "").strip()
        self._url = api_root(server.url) + self.route
        self._accepted_forms: dict[str, int] = {}
        """For each kind of request, the place among its `_forms` of the one that the server took."""
        self._successes = 0
        if server.api_key_env and not (self._key.isascii() and self._key.isprintable() and self._key):
            raise InputError(f"{role}.api_key_env: the variable {server.api_key_env} holds no key here. Export it.")

    def complete(
        self, requests: Sequence[Request], read: Read[T], on_reply: Callable[[T], None] = lambda reply: None
    ) -> list[T]:
        """Return what `read` makes of each request's choice. `on_reply` gets each once it is kept, one at a time."""
        keys = [digest(request)[:32] for request in requests]
        by_key, replies, taking = dict(zip(keys, requests, strict=True)), dict[str, T](), threading.Lock()

        def take(key: str, choice: dict[str, Any]) -> None:
            replies[key] = self._read(read, by_key[key], choice)
            if self._kept and self._kept.replies.get(key) is not choice:
                self._kept.add({key: choice})
            with taking:
                on_reply(replies[key])

        missing = dict(by_key)
        self._take_kept(missing, take)
        self._ask_all(missing, take)
        return [replies[key] for key in keys]

    def try_out(self, request: Request, read: Read[T]) -> T:
        """Ask past the kept replies, to learn what the server does today."""
        replies = []
        self._ask({"": request}, lambda _, choice: replies.append(self._read(read, request, choice)), threading.Event())
        return replies[0]

    def refusal(self, why: str) -> RequestRefused:
        return RequestRefused(self._redacted(f"{self.role}: {self._url}: {why}. Check its {self.keys_to_check}."))

    def _prompt_fields(self, prompts: list[Any]) -> dict[str, Any]:
        return {"prompt": prompts}

    def _spellings(self, fields: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the ways to write a request's fields, in the order in which to try them."""
        return [fields]

    def _in_order(self, choices: Any, prompts: int) -> list[dict[str, Any]]:
        if sorted(choice["index"] for choice in choices) != list(range(prompts)):
            raise BrokenReply(f"its choices are not one for each of {prompts} prompts")
        return sorted(choices, key=lambda choice: choice["index"])

    def _take_kept(self, requests: dict[str, Request], take: Take) -> None:
        """Take the replies that have been paid for, and remove their requests."""
        if not self._kept:
            return
        self._kept.refresh()
        before = len(requests)
        for key in [key for key in requests if key in self._kept.replies]:
            with suppress(BrokenReply):  # Another version of tuneproof accepted it.
                take(key, self._kept.replies[key])
                del requests[key]
        if len(requests) < before:
            self._count(Paid(role=self.role, reused=before - len(requests)))

    def _ask_all(self, requests: dict[str, Request], take: Take) -> None:
        """After a failure, send nothing more, but wait for the requests under way: they are paid for."""
        pool, is_over = ThreadPoolExecutor(self.server.concurrency), threading.Event()

        def ask(batch: dict[str, Request]) -> None:
            if is_over.is_set():
                return
            try:
                with self._kept.asking(min(batch)) if self._kept else nullcontext():
                    self._take_kept(batch, take)
                    self._ask(batch, take, is_over)
            except Exception:
                is_over.set()
                raise

        try:
            calls = [pool.submit(ask, batch) for batch in _batches(requests, self.server.batch_size)]
            wait(calls)
        finally:  # An interrupted worker does not wait.
            is_over.set()
            pool.shutdown(wait=False, cancel_futures=True)
        for call in calls:
            call.result()

    def _ask(self, batch: dict[str, Request], take: Take, is_over: threading.Event) -> None:
        successes = self._successes

        def gives_up(state: RetryCallState) -> bool:
            """Under a rate limit, a request can lose every turn to its neighbours. It goes on while they succeed."""
            nonlocal successes
            is_queueing = _fault(state).status == RATE_LIMIT and self._successes > successes
            successes = self._successes
            return state.attempt_number > self.server.retries and not is_queueing

        attempts = Retrying(
            retry=retry_if_exception_type(BrokenReply),
            stop=gives_up,
            wait=_seconds_to_wait,
            sleep=cast(Callable[[float], None], is_over.wait),
            before_sleep=self._announce_retry,
            reraise=True,
        )
        try:
            for attempt in attempts:
                with attempt:
                    if batch and not is_over.is_set():
                        self._ask_once(batch, take)
        except BrokenReply as cause:
            times = attempt.retry_state.attempt_number
            raise ServerFailed(
                self._redacted(f"{self.role}: {self._url} failed {times} times: {cause}. ")
                + f"{cause.remedy}, and run again: replies and finished steps are kept."
            ) from None

    def _ask_once(self, batch: dict[str, Request], take: Take) -> None:
        """Take each sound reply, and remove its request from `batch`. Raise BrokenReply if any is left."""
        faults = []
        for key, choice in zip(list(batch), self._choices(list(batch.values())), strict=True):
            try:
                take(key, choice)
            except BrokenReply as fault:
                faults.append(fault)
            else:
                del batch[key]
        if faults:
            raise faults[0]

    def _read(self, read: Read[T], request: Request, choice: dict[str, Any]) -> T:
        """Refuse a choice that the server filtered, refused or gave up on, whatever text it holds."""
        try:
            if objection := _objection(choice):
                raise BrokenReply(f"it withheld a reply: {self._quoted(objection)}", "Mend the server or its filter")
            return read(request, choice)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise BrokenReply("its reply is not a completion") from None

    def _choices(self, requests: list[Request]) -> list[dict[str, Any]]:
        """Send the fullest form of the requests that the server takes. A refusal costs nothing, so none is parsed."""
        first, prompts = requests[0], self._prompt_fields([request.prompt for request in requests])
        forms = self._forms(first)
        # A server may take one temperature and refuse another, but all seeds are alike.
        kind = digest([sorted(first.fields), [group | {"seed": "seed" in group} for group in first.optional]])
        places = [self._accepted_forms[kind]] if kind in self._accepted_forms else range(len(forms))
        refusals = []
        for place in places:
            fields, left_out = forms[place]
            try:
                body = self._body({"model": self.server.model, **prompts, **fields, **self.server.extra_body})
            except _FieldsRefused as refusal:
                refusals.append(str(refusal))
                continue
            self._accepted_forms[kind] = place
            self._count(Paid.of_request(self.role, body.get("usage")).replace(refused=left_out))
            return self._choices_in(body, len(requests))
        raise self.refusal(", and with other fields ".join(dict.fromkeys([refusals[0], refusals[-1]])))

    def _forms(self, request: Request) -> list[tuple[dict[str, Any], list[str]]]:
        """Return each set of fields that would do, the fullest first, with the names of those that it leaves out."""
        groups = [group for group in request.optional if not group.keys() & self.server.extra_body.keys()]
        forms = []
        for size in range(len(groups), -1, -1):
            for chosen in combinations(groups, size):
                options = {name: value for group in chosen for name, value in group.items()}
                left_out = [name for group in groups for name in group if name not in options]
                forms += [(fields | options, left_out) for fields in self._spellings(request.fields)]
        return forms

    def _body(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            response = asyncio.run(self._post(request))
        except TimeoutError:
            raise BrokenReply(f"no answer within {self.server.timeout:g} s") from None
        except (httpx.RequestError, OSError) as error:
            raise BrokenReply(f"the connection failed ({type(error).__name__})") from None
        if not response.is_success:
            raise self._error_for(response)
        with suppress(ValueError):
            if isinstance(body := json.loads(response.content), dict):
                return body
        raise BrokenReply("its reply is not a completion")

    def _error_for(self, response: httpx.Response) -> Exception:
        status = response.status_code
        answer = f"it answers {status}: {self._quoted(response.text)}"
        if status in BAD_REQUEST:
            return _FieldsRefused(answer)
        if status == RATE_LIMIT and "insufficient_quota" in response.text:  # No wait would mend that.
            return ServerFailed(f"{self.role}: {self._url}: {answer}. Add credit, and run again: replies are kept.")
        if status in (408, RATE_LIMIT) or status >= 500:
            remedy = "Lower `concurrency`, raise `retries` or your quota" if status == RATE_LIMIT else MEND
            return BrokenReply(answer, remedy, response.headers.get("retry-after", ""), status)
        return self.refusal(answer)

    def _choices_in(self, body: dict[str, Any], prompts: int) -> list[dict[str, Any]]:
        """Return a response's choices. One that is alone gets the response's `usage`."""
        if error := body.get("error"):  # A server that has sent keep-alive spaces can no longer change its status.
            status = error.get("code") if isinstance(error, dict) else None
            raise BrokenReply(f"it reports an error: {self._quoted(error)}", status=status)
        try:
            choices = self._in_order(body["choices"], prompts)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise BrokenReply("its reply is not a completion") from None
        self._successes += 1
        return [choices[0] | {"usage": body.get("usage")}] if prompts == 1 else choices

    def _count(self, paid: Paid) -> None:
        """Enter a payment in the stage's ledger, unless `chat` or `export` has opened a stage that is finished."""
        if self.server.ledger and not self.server.ledger.with_name(RECEIPT).exists():
            paid.enter(self.server.ledger)

    async def _post(self, body: dict[str, Any]) -> httpx.Response:
        """httpx's own timeout starts again with each byte, so a server that trickles would outlast it."""
        headers = {"authorization": f"Bearer {self._key}"} if self._key else {}
        client = httpx.AsyncClient(timeout=None, verify=_certificates())
        async with client, asyncio.timeout(self.server.timeout):
            return await client.post(self._url, json=body, headers=headers)

    def _announce_retry(self, state: RetryCallState) -> None:
        print(self._redacted(f"{self.role}: {_fault(state)}. Trying again."), flush=True)

    def _quoted(self, said: Any) -> str:
        return repr(self._redacted(" ".join(str(said).split()))[:300])

    def _redacted(self, text: str) -> str:
        """Remove the API key from a message, because some servers repeat the key that they refuse."""
        return text.replace(self._key, "(the key)") if self._key else text


def finish_reason(choice: dict[str, Any]) -> str:
    return str(choice.get("finish_reason") or "").lower()


def _objection(choice: dict[str, Any]) -> Any:
    """Return what a choice says against its own text, in any of the places where servers say it."""
    message = choice.get("message") or {}
    parts = message["content"] if isinstance(message.get("content"), list) else []
    filters = choice.get("content_filter_results") or {}
    objections = [holder.get(key) for holder in (choice, message, *parts) for key in ("error", "refusal")]
    objections += [name for name, result in filters.items() if isinstance(result, dict) and result.get("filtered")]
    if finish_reason(choice) not in (*STOPPED, *CUT_OFF):
        objections.append(finish_reason(choice))
    return next(filter(None, objections), None)


def _batches(requests: dict[str, Request], size: int) -> Iterator[dict[str, Request]]:
    for _, neighbours in groupby(requests.items(), lambda item: item[1].fields):
        alike = list(neighbours)
        yield from (dict(alike[start : start + size]) for start in range(0, len(alike), size))


@cache
def _certificates() -> ssl.SSLContext:
    """Loading them for each request would take longer than a judge's verdict does."""
    return httpx.create_ssl_context()


def _fault(state: RetryCallState) -> BrokenReply:
    return cast(BrokenReply, state.outcome and state.outcome.exception())


def _seconds_to_wait(state: RetryCallState) -> float:
    """Wait as long as the server's Retry-After header asks, or else twice as long as the last time."""
    fault = _fault(state)
    with suppress(ValueError):
        return min(LONGEST_WAIT, max(0.0, float(fault.retry_after)))
    with suppress(ValueError):
        return min(LONGEST_WAIT, max(0.0, parsedate_to_datetime(fault.retry_after).timestamp() - time.time()))
    patience = RATE_LIMIT_PATIENCE if fault.status == RATE_LIMIT else 1
    return wait_exponential(multiplier=FIRST_WAIT * patience, max=LONGEST_WAIT)(state)
