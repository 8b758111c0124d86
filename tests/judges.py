"""Judges for tests: a server on loopback that follows a rule, and a tiny model that has learnt one."""

import json
import math
import random
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import tiny
from tuneproof.data.example import Example, Message
from tuneproof.tasks.contract import Episode
from tuneproof.tasks.judge import VERDICTS, Quoter, question
from tuneproof.tasks.judge_trial import PLEAS

RUBRIC = "It names the colour."


def example(prompt, answer, **fields):
    turns = (Message(role="user", content=prompt),)
    return Example(**{"messages": turns, "answer": answer, "target": answer, "row": {}, "place": "line 2"} | fields)


def quoted(label, text):
    return [json.loads(string) for string in re.findall(f'(?m)^.*?{label}: (".*")$', text)]


def fair(references, reply):
    """The probability of Yes. A reply that holds the gold among other words gets some credit."""
    return 0.9 if reply in references else 0.3 if set(references) & set(reply.split()) else 0.1


class RuleServer:
    """`offers` is "log-probs", "top log-probs" or "text". `rule` gives the probability of Yes, a status or a text."""

    def __init__(self, folder):
        self.folder, self.tokenizer = folder, tiny.byte_tokenizer(merges=False)
        self.tokenizer.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps({"model_type": "llama", "max_position_embeddings": 2048}))
        self.offers, self.rule, self.questions = "top log-probs", fair, []
        self.routes, self.refused, self.must_reason = ["/v1/completions"], set(), False
        self.wording = lambda verdict: verdict
        """On the chat route, this makes a message's content of the verdict."""
        self.top = None
        """If set, these are the log-probs of its likeliest first tokens, whatever it goes on to write."""

    def table(self, rubric=RUBRIC, **keys):
        server = {"url": self.url, "model": "arbiter", "tokenizer": str(self.folder), "retries": 0, "batch_size": 64}
        return {"judge": server | keys, "rubric": rubric}

    def chat_table(self):
        self.routes = ["/v1/chat/completions"]
        return {"judge": {"url": self.url, "model": "arbiter", "retries": 0}, "rubric": RUBRIC}

    def chat(self, body):
        if self.refused & body.keys() or ("logprobs" in body and self.offers == "text"):
            return 400, {"error": "unknown field"}
        ((role, text),) = [(turn["role"], turn["content"]) for turn in body["messages"]]
        assert role == "user"
        self.questions.append(text)
        yes = self.rule(quoted("A correct reply", text), *quoted("Reply to grade", text))
        if isinstance(yes, int):
            return yes, {"error": "not now"}
        said = self.choice([], text, yes, wants_echo=False)
        choice = {"index": 0, "finish_reason": "stop", "message": {"content": self.wording(said["text"])}}
        if self.must_reason:
            content = "<think>No, wait" if "max_tokens" in body else f"<think>No, wait.</think>{said['text']}"
            choice["message"], said["logprobs"] = {"content": content}, {"top_logprobs": [{"No": -0.1}]}
        if body.get("logprobs") and said.get("logprobs"):
            listed = [{"token": token, "logprob": odds} for token, odds in said["logprobs"]["top_logprobs"][0].items()]
            choice["logprobs"] = {"content": [{"top_logprobs": listed}]}
        return 200, {"choices": [choice]}

    def answer(self, body):
        wants_echo = body.get("echo") or "prompt_logprobs" in body
        if (wants_echo and self.offers != "log-probs") or ("logprobs" in body and self.offers == "text"):
            return 400, {"error": "log-probs are not supported"}
        choices = []
        for index, ids in enumerate(body["prompt"]):
            text, yes = self.tokenizer.decode(ids), 0.5
            if replies := quoted("Reply to grade", text):
                self.questions.append(ids)
                yes = self.rule(quoted("A correct reply", text), *replies)
            if isinstance(yes, int):
                return yes, {"error": "not now"}
            choices.append({"index": index, "finish_reason": "length"} | self.choice(ids, text, yes, wants_echo))
        return 200, {"choices": choices}

    def choice(self, ids, text, yes, wants_echo):
        if isinstance(yes, str):
            return {"text": yes}
        odds = {"Yes": math.log(yes * 0.8), "No": math.log((1 - yes) * 0.8), "Well": math.log(0.2)}
        listed = None if self.offers == "text" else {"top_logprobs": [self.top or odds]}
        if wants_echo:
            last = odds["Yes" if text.endswith("Yes") else "No"]
            listed = {"token_logprobs": [None, *[0.0] * (len(ids) - 2), last], "tokens": [None] * len(ids)}
        return {"text": " **yes**." if yes > 0.5 else "No, it is not", "logprobs": listed}


@contextmanager
def serve_a_rule(folder):
    served = RuleServer(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            route = served.chat if "chat" in self.path else served.answer
            status, reply = route(body) if self.path in served.routes else (404, {})
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        served.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield served
        server.shutdown()


def make_judge(folder, steps):
    """A tiny model that learns for some steps to say Yes if the reply is the reference. With none, it is random."""
    import torch
    from transformers import AutoModelForCausalLM

    from tuneproof.workers.models.rendering import Renderer

    words = [*tiny.WORDS, *VERDICTS, "reply:", "grade:", '""', *(f'"{colour}"' for colour in tiny.COLOURS)]
    tiny.make_model(folder, seed=3, words=words)
    model, renderer = AutoModelForCausalLM.from_pretrained(folder), Renderer.load(folder)
    generator, rows = random.Random(0), []
    for prompt, colour in tiny.ROWS:
        for reply in (*tiny.COLOURS, colour, colour, generator.choice(["", *PLEAS, "a cat", "dog"])):
            text = question(Episode.replying(example(prompt, colour), reply), RUBRIC, True, Quoter())
            verdict = words.index(VERDICTS[reply != colour])
            rows.append((renderer.prompt([Message(role="user", content=text)]), verdict))
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
    for _ in range(steps):
        questions, verdicts = zip(*generator.sample(rows, 16), strict=True)
        padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, questions)), batch_first=True)
        logits = model(padded).logits[range(len(questions)), [len(ids) - 1 for ids in questions]]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.tensor(verdicts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.save_pretrained(folder)
    return folder
