"""Runs a GGUF file in llama.cpp's server, on loopback, as an engine that the eval stage can score."""

import json
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from tuneproof.errors import InputError
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.sampling.completions import Completion
from tuneproof.workers.sampling.samplers import follow

LOOPBACK = "127.0.0.1"
POLL_SECONDS, STOP_SECONDS = 0.1, 10
GREEDY = {"temperature": 0, "samplers": ["temperature"], "return_tokens": True}
"""With no other sampler, no penalty applies."""
UNPARSED = {"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})}
"""A parser that reads nothing. Build 9222's own answers 500 to a reply that is not valid UTF-8."""
FAVOUR = 200.0
"""Added to the logits of the tokens that a constraint allows. It is more than any two logits differ by."""


class LlamaSampler:
    """Sends token ids to llama-server and takes token ids back. It is greedy, and gives no log-probs."""

    def __init__(self, client: httpx.Client, context: float) -> None:
        self._client, self.context = client, context
        self.longest = 0
        """The most tokens that a prompt and the longest reply allowed to it have come to."""

    def complete(
        self, prompts: Sequence[TokenRow], completions: Sequence[Completion], on_done: Callable[[], None]
    ) -> None:
        for prompt, completion in zip(prompts, completions, strict=True):
            self.longest = max(self.longest, len(prompt.ids) + completion.rules.max_new_tokens)
            while not completion.is_done:
                self._extend(prompt, completion)
            on_done()

    def _extend(self, prompt: TokenRow, completion: Completion) -> None:
        rules = completion.rules
        fields: dict[str, Any] = {"n_predict": rules.max_new_tokens - len(completion.ids)}
        if rules.matcher:  # The evaluation's own grammar decides what is allowed, a token at a time.
            fields = {"n_predict": 1, "logit_bias": _bias(completion.allowed_tokens())}
        reply = self.ask("/completion", prompt=prompt.ids + completion.ids, **GREEDY, **UNPARSED, **fields)
        ids = reply["tokens"][: fields["n_predict"]]
        if not ids:
            raise InputError("--gguf: llama-server returned no token ids. Upgrade llama.cpp.")
        if reply["stop_type"] == "eos":  # llama.cpp may know more tokens that end a turn, and its users stop there too.
            ids[-1] = ids[-1] if ids[-1] in rules.stop_ids else rules.stop_ids[0]
        follow(completion, ids, [0.0] * len(ids))

    def chat_prompt(self, turns: list[dict[str, Any]]) -> list[int]:
        """Return the tokens that the server makes of a chat request, with the file's own template and tokenizer."""
        text = self.ask("/apply-template", messages=turns)["prompt"]
        return self.ask("/tokenize", content=text, add_special=True)["tokens"]

    def build(self) -> str:
        return str(self._client.get("/props").json().get("build_info", "unknown"))

    def ask(self, route: str, **body: Any) -> Any:
        response = self._client.post(route, json=body)
        if not response.is_success:
            raise InputError(f"--gguf: llama-server answers {response.status_code} to {route}: {response.text[:300]}")
        return response.json()


def _bias(allowed: np.ndarray) -> list[tuple[int, float | bool]]:
    """Favour the allowed tokens or forbid the others, whichever makes the shorter list."""
    if allowed.mean() < 0.5:
        return [(token, FAVOUR) for token in np.flatnonzero(allowed).tolist()]
    return [(token, False) for token in np.flatnonzero(~allowed).tolist()]


@contextmanager
def llama_server(program: Path, file: Path, tokens: int, log: Path) -> Iterator[httpx.Client]:
    """Yield a client of a server that has loaded the file, with room for that many tokens, or with 0 the model's."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    # The key keeps this machine's other users out. One slot makes a reply independent of what else is asked.
    key, address = secrets.token_hex(), f"http://{LOOPBACK}:{port}"
    flags = ["--model", file, "--host", LOOPBACK, "--port", port, "--ctx-size", tokens, "--parallel", 1]
    command = list(map(str, [program, *flags, "--cache-ram", 0, "--no-webui", "--offline"]))
    with (
        log.open("w") as output,
        httpx.Client(
            base_url=address, headers={"authorization": f"Bearer {key}"}, timeout=None, trust_env=False
        ) as client,
    ):
        variables = os.environ | {"LLAMA_API_KEY": key}
        server = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            while not _is_ready(client):
                if server.poll() is not None:
                    remedy = "Its build may be older than the converter's, or than the model."
                    raise InputError(f"--gguf: llama-server could not load the file ({last_words(log)}). {remedy}")
                time.sleep(POLL_SECONDS)
            yield client
        except httpx.TransportError:
            raise InputError(f"--gguf: llama-server stopped ({last_words(log)}). It may lack memory.") from None
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(STOP_SECONDS)
            server.kill()
            server.wait()


def _is_ready(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def last_words(log: Path) -> str:
    """Return the lines of a program's output that most likely say why it failed."""
    lines = [line.strip() for line in log.read_text(errors="replace").splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower() or "failed" in line.lower()]
    return "; ".join((errors or lines)[-3:])[-600:] or "it gave no reason"
