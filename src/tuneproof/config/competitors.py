"""The tables of the runs that train nothing: a prompted model, and one that was trained elsewhere."""

from typing import Annotated, Literal

from pydantic import Field

from tuneproof.config.task_data import Template
from tuneproof.settings import Name, Names, Seeds, Settings, Tokens
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.other_models import NameOrServer

MOST_SHOTS = 1000


class Competitor(Settings):
    method: str
    tasks: Names | None = None


class PromptRun(Competitor):
    """A key that is None stays as the task or the pipeline has it."""

    method: Literal["prompt"] = "prompt"
    seeds: Seeds | None = None
    shots: Annotated[int, Field(ge=0, le=MOST_SHOTS)] = 0
    shots_by: Literal["seed", "similarity"] = "seed"
    system: str | None = None
    template: Template | None = None
    prefill: Template | None = None
    constraint: Constraint | None = None
    stop: Names | None = None
    thinking: bool | None = None
    max_new_tokens: Tokens | None = None
    model: NameOrServer | None = None


class ImportRun(Competitor):
    """A key that is None stays as the folder has it, or failing that, as the task or the pipeline does."""

    method: Literal["import"] = "import"
    adapter: Name
    model: Name | None = None
    system: str | None = None
    template: Template | None = None
    max_new_tokens: Tokens | None = None


COMPETITORS: dict[str, type[Competitor]] = {"prompt": PromptRun, "import": ImportRun}
