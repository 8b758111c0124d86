"""Defines the tables of a pipeline file that name a model which is not trained: a server, a judge or a target."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Discriminator, Field, Tag

from tuneproof.settings import MOST_LISTED, Count, Name, NonNegative, Number, Parallelism, Samples, Settings, Tokens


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


def _not_blank(rubric: str) -> str:
    if not rubric.strip():
        raise ValueError("Say what makes a reply good")
    return rubric


class Served(Settings):
    """A model behind an OpenAI-compatible server, as a teacher, a judge or a frozen target."""

    url: Annotated[str, AfterValidator(_plain_url)]
    model: Name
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
