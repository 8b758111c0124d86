"""Calls an OpenAI-compatible server for `served` and judges: in batches, several at once, with bounded retries."""

import asyncio
import json
import os
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple, TypeVar, cast

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from tuneproof.errors import InputError
from tuneproof.stages.placement import Server
from tuneproof.storage import digest
from tuneproof.tasks.other_models import api_root
from tuneproof.workers.sampling.reply_cache import ReplyCache

T = TypeVar("T")
FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0
STOPPED = ("stop", "eos", "eos_token", "end_turn", "stop_sequence")
CUT_OFF = ("length", "max_tokens", "model_length")
"""With these and `STOPPED`, the model ended its reply. Any other `finish_reason` means that the server did."""
MEND = "Mend the server, or raise `timeout` or `retries`"


class Request(NamedTuple):
    """One prompt, such as `Request([5, 6], {"max_tokens": 1})`. Neighbours with equal fields share a batch."""

    prompt: Any
    """Token ids, or for the chat route a text."""
    fields: dict[str, Any]
    scored: Sequence[int] = ()
    """The positions whose log-probs are wanted, for whoever reads the reply."""


class BrokenReply(Exception):
    """The server's reply is faulty in a way that a retry may mend."""

    def __init__(self, cause: str, remedy: str = MEND, retry_after: str = "") -> None:
        super().__init__(cause)
        self.remedy, self.retry_after = remedy, retry_after


class ServerFailed(InputError):
    """The server cannot be used, and the run must stop."""


class RequestRefused(ServerFailed):
    """The server's reply would be the same next time, so there is no retry."""


Read = Callable[[Request, dict[str, Any]], T]
"""Turns a request's choice into a JSON value, or raises BrokenReply or RequestRefused."""
Keep = Callable[[dict[str, Any]], None]


class Client:
    """Sends token ids to the completions route."""

    route = "/completions"

    def __init__(self, server: Server, role: str = "teacher", kept: ReplyCache | None = None) -> None:
        self.server, self._role, self._kept = server, role, kept
        self._key = os.environ.get(server.api_key_env or "", "").strip()
        self._url = api_root(server.url) + self.route
        if server.api_key_env and not (self._key.isascii() and self._key.isprintable() and self._key):
            raise InputError(f"{role}.api_key_env: the variable {server.api_key_env} holds no key here. Export it.")

    def _prompt_fields(self, prompts: list[Any]) -> dict[str, Any]:
        return {"prompt": prompts}

    def complete(self, requests: Sequence[Request], read: Read[T]) -> list[T]:
        """Return what `read` makes of each request's choice. Each is kept as it comes, and is never asked for again."""
        keys = [digest(request)[:32] for request in requests]
        replies = self._kept.replies if self._kept else {}
        missing = {key: request for key, request in zip(keys, requests, strict=True) if key not in replies}
        self._ask_all(missing, read, self._kept.add if self._kept else replies.update)
        return [replies[key] for key in keys]

    def try_out(self, request: Request, read: Read[T]) -> T:
        """Ask past the kept replies, to learn what the server does today."""
        replies: dict[str, T] = {}
        self._ask_all({"only": request}, read, replies.update)
        return replies["only"]

    def refusal(self, why: str) -> RequestRefused:
        message = f"{self._role}: {self._url}: {why}. Check its `url`, `model`, `tokenizer` and key."
        return RequestRefused(self._redacted(message))

    def _ask_all(self, requests: dict[str, Request], read: Read[Any], keep: Keep) -> None:
        """After a failure, send nothing more, but wait for the requests under way: they are paid for."""
        pool, is_over = ThreadPoolExecutor(self.server.concurrency), threading.Event()

        def ask(batch: dict[str, Request]) -> None:
            try:
                self._ask(batch, read, keep, is_over)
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

    def _ask(self, batch: dict[str, Request], read: Read[Any], keep: Keep, is_over: threading.Event) -> None:
        attempts = Retrying(
            retry=retry_if_exception_type(BrokenReply),
            stop=stop_after_attempt(self.server.retries + 1),
            wait=_seconds_to_wait,
            sleep=cast(Callable[[float], None], is_over.wait),
            before_sleep=self._announce_retry,
            reraise=True,
        )
        try:
            for attempt in attempts:
                with attempt:
                    if not is_over.is_set():
                        self._ask_once(batch, read, keep)
        except BrokenReply as cause:
            raise ServerFailed(
                self._redacted(f"{self._role}: {self._url} failed {self.server.retries + 1} times: {cause}. ")
                + f"{cause.remedy}, and run again: replies and finished steps are kept."
            ) from None

    def _ask_once(self, batch: dict[str, Request], read: Read[Any], keep: Keep) -> None:
        """Keep each sound reply, and take its request out of `batch`. Raise BrokenReply if any is left."""
        faults = []
        for key, choice in zip(list(batch), self._choices(list(batch.values())), strict=True):
            try:
                self._require_the_models_own(choice)
                reply = read(batch[key], choice)
            except BrokenReply as fault:
                faults.append(fault)
            except (LookupError, TypeError, ValueError, AttributeError):
                faults.append(BrokenReply("its reply is not a completion"))
            else:
                keep({key: reply})
                del batch[key]
        if faults:
            raise faults[0]

    def _choices(self, requests: list[Request]) -> list[dict[str, Any]]:
        prompts = self._prompt_fields([request.prompt for request in requests])
        try:
            response = asyncio.run(self._post({"model": self.server.model, **prompts, **requests[0].fields}))
        except TimeoutError:
            raise BrokenReply(f"no answer within {self.server.timeout:g} s") from None
        except (httpx.RequestError, OSError) as error:
            raise BrokenReply(f"the connection failed ({type(error).__name__})") from None
        if not response.is_success:
            answer = f"it answers {response.status_code}: {self._quoted(response.text)}"
            if response.status_code in (408, 429) or response.status_code >= 500:
                raise BrokenReply(answer, retry_after=response.headers.get("retry-after", ""))
            raise self.refusal(answer)
        try:
            body = json.loads(response.content)
            if body.get("error"):
                raise BrokenReply(f"it reports an error: {self._quoted(body['error'])}")
            choices = sorted(body["choices"], key=lambda choice: choice["index"])
        except (LookupError, TypeError, ValueError, AttributeError):
            raise BrokenReply("its reply is not a completion") from None
        if [choice["index"] for choice in choices] != list(range(len(requests))):
            raise BrokenReply(f"its choices are not one for each of {len(requests)} prompts")
        return choices

    async def _post(self, body: dict[str, Any]) -> httpx.Response:
        """httpx's own timeout starts again with each byte, so a server that trickles would outlast it."""
        headers = {"authorization": f"Bearer {self._key}"} if self._key else {}
        client = httpx.AsyncClient(timeout=None, verify=_certificates())
        async with client, asyncio.timeout(self.server.timeout):
            return await client.post(self._url, json=body, headers=headers)

    def _require_the_models_own(self, choice: dict[str, Any]) -> None:
        """Refuse a choice that the server filtered, refused or gave up on, whatever text it holds."""
        if objection := _objection(choice):
            raise BrokenReply(f"it withheld a reply: {self._quoted(objection)}", "Mend the server or its filter")

    def _announce_retry(self, state: RetryCallState) -> None:
        print(self._redacted(f"{self._role}: {_fault(state)}. Trying again."), flush=True)

    def _quoted(self, said: Any) -> str:
        return repr(self._redacted(str(said))[:200])

    def _redacted(self, text: str) -> str:
        """Remove the API key from a message, because some servers repeat the key that they refuse."""
        return text.replace(self._key, "(the key)") if self._key else text


class ChatClient(Client):
    """Sends each text to the chat route, as the one turn of a request of its own."""

    route = "/chat/completions"

    def __init__(self, server: Server, role: str, kept: ReplyCache | None = None) -> None:
        super().__init__(server.replace(batch_size=1), role, kept)

    def _prompt_fields(self, prompts: list[str]) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": content} for content in prompts]}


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
    if (retry_after := _fault(state).retry_after).isdecimal():
        return min(float(retry_after), LONGEST_WAIT)
    return wait_exponential(multiplier=FIRST_WAIT, max=LONGEST_WAIT)(state)
