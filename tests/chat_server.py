"""A chat server on loopback that follows a rule, and can have the habits and faults of hosted APIs."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import tiny
from judges import quoted

USAGE = {"prompt_tokens": 10, "completion_tokens": 7, "completion_tokens_details": {"reasoning_tokens": 5}}


def colour_in(body):
    question = [turn["content"] for turn in body["messages"] if turn["role"] == "user"][-1]
    return next(word for word in str(question).replace("'", " ").split() if word in tiny.COLOURS)


def saying(content, finish_reason="stop", usage=USAGE, **message):
    choice = {"finish_reason": finish_reason, "message": {"role": "assistant", "content": content, **message}}
    return {"choices": [choice], "usage": usage}


def rightly(body):
    """Names the prompt's colour, or as a judge passes the gold alone."""
    text = str(body["messages"][-1]["content"])
    if replies := quoted("Reply to grade", text):
        return saying("Yes" if replies[0] in quoted("A correct reply", text) else "No")
    return saying(colour_in(body))


class ChatServer:
    def __init__(self):
        self.rule = rightly
        """Given a request, this returns the response's body, or its status, body and headers."""
        self.refused, self.paid = set(), []
        """The fields that it refuses, and the requests that it has answered with status 200."""

    def table(self, **keys):
        return {"url": self.url, "model": "large", "api": "chat", "retries": 0, **keys}

    def answer(self, body):
        if self.refused & body.keys():
            return 400, {"error": {"message": "Unsupported parameter"}}, {}
        if isinstance(response := self.rule(body), tuple):
            return response
        self.paid.append(body)
        return 200, response, {}


@contextmanager
def serve_chat():
    served = ChatServer()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            status, reply, headers = served.answer(body) if self.path == "/v1/chat/completions" else (404, {}, {})
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"\n   \n" + json.dumps(reply).encode())  # Keep-alive spaces come first.

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        served.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield served
        server.shutdown()
