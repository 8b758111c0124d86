"""A completions server on loopback around a real model. Its fields are those of vLLM 0.30's protocol."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

KEY = "sk-test-7f3a9c1e5b"
FIELDS = {"model", "prompt", "echo", "logprobs", "prompt_logprobs", "max_tokens", "temperature", "top_p", "seed"}
FIELDS |= {"top_k", "min_p", "repetition_penalty", "skip_special_tokens"}
"""Those of vllm.entrypoints.openai.completion.protocol.CompletionRequest that a client may send here."""


class Served:
    def __init__(self, folder):
        self.model, self.tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        self.folder, self.forms, self.requests = folder, {"echo", "prompt_logprobs"}, []
        self.fault = lambda number: None
        """By a request's number, from 1, what goes wrong with it."""
        self.at_once = self.most_at_once = 0

    def table(self, **keys):
        return {"url": self.url, "model": "tiny", "tokenizer": str(self.folder), "api_key_env": "TEACHER_KEY", **keys}

    @torch.no_grad()
    def choice(self, index, ids, body):
        generator, new = torch.Generator().manual_seed(body.get("seed", 0)), []
        while len(new) < body["max_tokens"] and new[-1:] != [self.tokenizer.eos_token_id]:
            every = self.model(torch.tensor([ids + new])).logits[0].log_softmax(-1)
            odds = (every[-1] / (body["temperature"] or 1e-6)).softmax(-1)
            new.append(torch.multinomial(odds, 1, generator=generator).item())
        values = [None, *every[range(len(every)), (ids + new)[1:]].tolist()]
        said = [token for token in new if token != self.tokenizer.eos_token_id]
        names, text = (
            [self.tokenizer.decode([token]) for token in ids + new],
            self.tokenizer.decode(said, body.get("skip_special_tokens", True)),
        )
        reason = "stop" if new[-1] == self.tokenizer.eos_token_id else "length"
        choice = {"index": index, "text": text, "finish_reason": reason, "logprobs": None, "prompt_logprobs": None}
        if body.get("logprobs") is not None:
            start = 0 if body.get("echo") and "echo" in self.forms else len(ids)
            choice["logprobs"] = {"token_logprobs": values[start:], "tokens": names[start:]}
        if body.get("prompt_logprobs") is not None and "prompt_logprobs" in self.forms:
            entries = zip(ids[1:], values[1:], names[1:], strict=False)
            listed = [{token: {"logprob": value, "rank": 1, "decoded_token": name}} for token, value, name in entries]
            choice["prompt_logprobs"] = [None, *listed]
        return choice

    def answer(self, body, key):
        """The status and the reply, or None to drop the connection."""
        self.requests.append(body)
        fault = self.fault(len(self.requests))
        if key != f"Bearer {KEY}" or body.keys() - FIELDS:
            return 401, {"error": f"Refused: {key}"}
        if fault == "drop" or isinstance(fault, int):
            return None if fault == "drop" else (fault, {"error": f"Not now, {key}"})
        time.sleep({"stall": 1.5, "linger": 0.2}.get(fault, 0))
        choices = [self.choice(index, ids, body) for index, ids in enumerate(body["prompt"])]
        if callable(fault):
            fault(choices)
        return 200, "{" if fault == "cut" else {"choices": choices}


@contextmanager
def serve(folder):
    served = Served(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            served.at_once += 1
            served.most_at_once = max(served.most_at_once, served.at_once)
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            answer = served.answer(body, self.headers["authorization"]) if self.path == "/v1/completions" else (404, "")
            served.at_once -= 1
            if answer:
                self.send_response(answer[0])
                self.send_header("retry-after", "0")
                self.end_headers()
                self.wfile.write((answer[1] if isinstance(answer[1], str) else json.dumps(answer[1])).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *arguments: None
        served.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield served
        server.shutdown()


if __name__ == "__main__":
    import os
    import subprocess
    import sys
    from pathlib import Path

    # `serving.py MODEL COMMAND...` serves while a command runs, for a test inside a network namespace.
    with serve(sys.argv[1]) as server:
        file = Path("pipeline.toml")
        file.write_text(file.read_text().replace("http://127.0.0.1:1/v1", server.url))
        sys.exit(subprocess.run(sys.argv[2:], env=os.environ | {"TEACHER_KEY": KEY}).returncode)
