"""Calls an OpenAI-compatible completions route for `served`: in batches, several at once, with bounded retries."""

import json
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import httpx

from tuneproof.errors import InputError
from tuneproof.stages.job import Server

T = TypeVar("T")
FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0


class BrokenReply(Exception):
    """The server's reply is faulty in a way that a retry may mend."""


class ServerFailed(InputError):
    """The server cannot be used, and the run must stop."""


class RequestRefused(ServerFailed):
    """The server's reply would be the same next time, so there is no retry."""


class Client:
    def __init__(self, server: Server, role: str = "teacher") -> None:
        self.server, self._role = server, role
        self._key = os.environ.get(server.api_key_env or "", "").strip()
        self._url = server.url.rstrip("/").removesuffix("/completions") + "/completions"
        if server.api_key_env and not (self._key.isascii() and self._key.isprintable() and self._key):
            raise InputError(f"{role}.api_key_env: the variable {server.api_key_env} holds no key here. Export it.")

    def complete(
        self, prompts: Sequence[list[int]], fields: dict[str, Any], read: Callable[[list[int], Any], T]
    ) -> list[T]:
        """Return `read(prompt, choice)` for each prompt. `read` may raise BrokenReply or RequestRefused."""
        size = self.server.batch_size
        batches = [list(prompts[start : start + size]) for start in range(0, len(prompts), size)]
        by_batch = self.map_concurrently(lambda batch: self.ask(batch, fields, read), batches)
        return [result for results in by_batch for result in results]

    def map_concurrently(self, call: Callable[..., T], *arguments: Sequence[Any]) -> list[T]:
        pool = ThreadPoolExecutor(self.server.concurrency)
        try:
            return list(pool.map(call, *arguments))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def ask(self, prompts: list[list[int]], fields: dict[str, Any], read: Callable[[list[int], Any], T]) -> list[T]:
        for attempt in range(self.server.retries + 1):
            wait = FIRST_WAIT * 2**attempt
            try:
                response = self._post({"model": self.server.model, "prompt": prompts, **fields})
                if response.status_code in (408, 429) or response.status_code >= 500:
                    retry_after = response.headers.get("retry-after", "")
                    wait = float(retry_after) if retry_after.isdecimal() else wait
                    raise BrokenReply(f"it answers {response.status_code}")
                if not response.is_success:
                    raise self.refusal(f"it answers {response.status_code}: {self._redacted(response.text)[:200]!r}")
                return [read(*pair) for pair in zip(prompts, _in_order(response.content, len(prompts)), strict=True)]
            except httpx.TimeoutException:
                cause = f"no answer within {self.server.timeout:g} s"
            except httpx.RequestError as error:
                cause = f"the connection failed ({type(error).__name__})"
            except BrokenReply as error:
                cause = str(error)
            except (LookupError, TypeError, ValueError, AttributeError):
                cause = "its reply is not a completion"
            if attempt < self.server.retries:
                print(self._redacted(f"{self._role}: {cause}. Trying again."), flush=True)
                time.sleep(min(wait, LONGEST_WAIT))
        raise ServerFailed(
            self._redacted(f"{self._role}: {self._url} failed {self.server.retries + 1} times: {cause}. ")
            + "Mend the server, or raise `timeout` or `retries`, and run again: finished steps are kept."
        )

    def refusal(self, why: str) -> RequestRefused:
        message = f"{self._role}: {self._url}: {why}. Check its `url`, `model`, `tokenizer` and key."
        return RequestRefused(self._redacted(message))

    def _post(self, body: dict[str, Any]) -> httpx.Response:
        headers = {"authorization": f"Bearer {self._key}"} if self._key else {}
        return httpx.post(self._url, json=body, headers=headers, timeout=self.server.timeout)

    def _redacted(self, text: str) -> str:
        """Remove the API key from a message, because some servers repeat the key that they refuse."""
        return text.replace(self._key, "(the key)") if self._key else text


def _in_order(body: bytes, count: int) -> list[Any]:
    choices = sorted(json.loads(body)["choices"], key=lambda choice: choice["index"])
    if [choice["index"] for choice in choices] != list(range(count)):
        raise BrokenReply(f"its choices are not one for each of {count} prompts")
    return choices
