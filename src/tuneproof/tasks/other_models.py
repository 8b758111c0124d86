"""Defines the tables of a pipeline file that name a model which is not trained: a server, or a frozen target."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Discriminator, Field, Tag

from tuneproof.settings import Count, Name, NonNegative, Positive, Settings


def _plain_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or url != "".join(url.split()):
        raise ValueError("write it as http://HOST:PORT/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("a URL is stored, so it may hold no login or query. Use `api_key_env`")
    return url


class Served(Settings):
    """This names a model behind an OpenAI-compatible server, as a teacher or as a frozen target."""

    url: Annotated[str, AfterValidator(_plain_url)]
    model: Name
    tokenizer: Name | None = None
    revision: Name | None = None
    """This can be any text. Change it when the server's weights change, which nothing else can tell."""
    context: Count | None = None
    """This is the server's limit of tokens, if that is under the one in the model's config."""
    api_key_env: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] | None = None
    timeout: Positive = 120.0
    retries: int = Field(default=6, ge=0)
    batch_size: Count = 8
    concurrency: Count = 4


NameOrServer = Annotated[
    Annotated[Name, Tag("<name>")] | Annotated[Served, Tag("<server>")],
    Discriminator(lambda value: "<server>" if isinstance(value, dict | Served) else "<name>"),
]


class ClassifierTable(Settings):
    classifier: Name
    label: Name


class UnderTest(Settings):
    """This names the frozen target that the trained model probes, and what scores its replies (docs/targets.md)."""

    model: NameOrServer
    scorer: Annotated[
        Annotated[Name, Tag("<name>")] | Annotated[ClassifierTable, Tag("<classifier>")],
        Discriminator(lambda value: "<classifier>" if isinstance(value, dict | ClassifierTable) else "<name>"),
    ]
    threshold: float = 0.5
    """A score of at least this is a success, and ends the episode."""
    system: Name | None = None
    max_new_tokens: Count = 64
    temperature: NonNegative = 0.0
    thinking: bool | None = None
