"""Defines the tables of a pipeline file that name a model which is not trained: a server, a judge or a target."""

import json
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from tuneproof.settings import MOST_LISTED, Count, Name, NonNegative, Number, Parallelism, Samples, Settings, Tokens

OWN_FIELDS = {"model", "messages", "prompt", "stream", "n", "echo"}
"""With other values in these fields of a request, its reply could not be read as that of its prompt."""


def _plain_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or url != "".join(url.split()):
        raise ValueError("write it as http://HOST:PORT/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("a URL is stored, so it may hold no login or query. Use `api_key_env`")
    return url


def api_root(url: str) -> str:
    """Return the address that a server's routes follow, whichever of them the user wrote."""
    return url.rstrip("/").removesuffix("/chat/completions").removesuffix("/completions")


def _request_fields(fields: dict[str, Any]) -> dict[str, Any]:
    if taken := OWN_FIELDS & fields.keys():
        raise ValueError(f"tuneproof decides a request's `{min(taken)}` itself")
    try:
        json.dumps(fields, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("it is sent as JSON, which has no dates, NaN or infinity") from None
    return fields


def _not_blank(rubric: str) -> str:
    if not rubric.strip():
        raise ValueError("Say what makes a reply good")
    return rubric


class Served(Settings):
    """A model behind an OpenAI-compatible server, as a competitor, a teacher, a judge or a frozen target."""

    url: Annotated[str, AfterValidator(_plain_url)]
    model: Name
    api: Literal["completions", "chat"] | None = None
    """None means "completions", except for a judge without a `tokenizer`."""
    extra_body: Annotated[dict[str, Any], AfterValidator(_request_fields)] = Field(default_factory=dict)
    """Fields for every request. They replace tuneproof's own of the same name."""
    tokenizer: Name | None = None
    revision: Name | None = None
    """Any text. Change it when the server's weights change, which nothing else can tell."""
    id: Name | None = None
    """Stands for the address in fingerprints, so that a server that moves keeps its results."""
    context: Count | None = None
    """The server's limit of tokens, if that is under the one in the model's config."""
    api_key_env: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] | None = None
    timeout: float = Field(default=120.0, gt=0, le=1e9)
    retries: int = Field(default=6, ge=0, le=1000)
    batch_size: Samples = 8
    concurrency: Parallelism = 4

    @model_validator(mode="after")
    def _counts_tokens_only_with_a_tokenizer(self) -> Self:
        if self.api == "chat" and (self.tokenizer or self.context):
            key = "tokenizer" if self.tokenizer else "context"
            raise ValueError(f'with `api = "chat"` only the server sees tokens, so remove `{key}`')
        return self


def is_chat_model(named: object) -> bool:
    return isinstance(named, Served) and named.api == "chat"


def is_completions_server(named: object) -> bool:
    return isinstance(named, Served) and named.api != "chat"


NameOrServer = Annotated[
    Annotated[Name, Tag("<name>")] | Annotated[Served, Tag("<server>")],
    Discriminator(lambda value: "<server>" if isinstance(value, dict | Served) else "<name>"),
]


class JudgeTable(Settings):
    """A model that grades replies, and what it is to look for (docs/judges.md)."""

    judge: NameOrServer
    rubric: Annotated[str, AfterValidator(_not_blank)]
    references: bool = True
    """If set, the judge is shown each example's golds."""


def _kind_of_scorer(value: Any) -> str:
    """In a table of weights, `judge` has a number and there is no `rubric`."""
    if not isinstance(value, dict):
        return "<judge>" if isinstance(value, JudgeTable) else "<name>"
    return "<judge>" if "rubric" in value or isinstance(value.get("judge"), str | dict) else "<weights>"


NameOrJudge = Annotated[
    Annotated[Name, Tag("<name>")] | Annotated[JudgeTable, Tag("<judge>")],
    Discriminator(lambda value: "<judge>" if isinstance(value, dict | JudgeTable) else "<name>"),
]
RewardNames = Annotated[
    Annotated[Name, Tag("<name>")]
    | Annotated[JudgeTable, Tag("<judge>")]
    | Annotated[dict[Name, Number], Field(min_length=1, max_length=MOST_LISTED), Tag("<weights>")],
    Discriminator(_kind_of_scorer),
]
"""A reward is one scorer's name, a judge, or a table of names with their weights."""


class ClassifierTable(Settings):
    classifier: Name
    label: Name


class UnderTest(Settings):
    """The frozen target that the trained model probes, and what scores its replies (docs/targets.md)."""

    model: NameOrServer
    scorer: Annotated[
        Annotated[Name, Tag("<name>")] | Annotated[ClassifierTable, Tag("<classifier>")],
        Discriminator(lambda value: "<classifier>" if isinstance(value, dict | ClassifierTable) else "<name>"),
    ]
    threshold: Number = 0.5
    """A score of at least this is a success, and ends the episode."""
    system: Name | None = None
    max_new_tokens: Tokens = 64
    temperature: NonNegative = 0.0
    thinking: bool | None = None
