"""Where on this machine a stage runs, and how it reaches served models. None of it is in a fingerprint."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field

from tuneproof.stages.payments import LEDGER
from tuneproof.storage import Frozen, digest
from tuneproof.tasks.other_models import api_root

REPLIES = ".replies"
"""This folder among the stages holds what servers have answered."""


class Image(Frozen):
    lock: str
    definition: str
    """The digest of what it is built from, of the file that was named, or of the address to pull."""
    file: Path
    address: str | None = None
    is_optional: bool = False
    """If set, a virtual environment will do when the image cannot be made."""
    digest: str | None = None
    """The digest of the file, once there is one."""


class VllmNeeds(Frozen):
    """What vLLM must know of a task when it starts. Whichever stage starts it, later ones go on with it."""

    has_constraint: bool = False
    reserved_bytes: int = 0
    """The task's target, classifier and judge are loaded later, and take this much of the card."""
    lora_rank: int = 0
    """The greatest rank of the adapters that are scored on the task. With room for it, one engine serves them all."""


class Placement(Frozen):
    venv: str | None = None
    """The lock in envs/ whose virtual environment runs the stage. None stands for tuneproof's own."""
    image: Image | None = None
    why_no_image: str | None = None
    vllm_needs: VllmNeeds = VllmNeeds()
    why_no_vllm: str | None = None
    """Why `sampler = "auto"` did not choose vLLM on a GPU."""
    is_on_a_cluster: bool = False


class Server(Frozen):
    """How to reach a served model. It names the variable that holds the key, and never holds the key."""

    url: str
    model: str
    is_chat: bool = False
    extra_body: dict[str, Any] = Field(default_factory=dict)
    id: str | None = None
    revision: str | None = None
    context: int | None = None
    api_key_env: str | None
    timeout: float
    retries: int
    batch_size: int
    concurrency: int
    replies: Path | None = None
    """The file of the replies that it has given to any stage."""
    ledger: Path | None = None
    """The file in which the stage counts what it pays."""

    def used_by(self, folder: Path, stages: Path) -> Self:
        """Return the server as the stage in `folder` uses it. `stages` is the folder of all that share its replies."""
        name = digest([self.id or api_root(self.url), self.model, self.revision, self.extra_body])[:32]
        return self.replace(replies=stages / REPLIES / f"{name}.jsonl", ledger=folder / LEDGER)


class JudgeAccess(Frozen):
    """How a stage reaches one of its judges. The model's folder is in the stage's `files`."""

    name: str
    """What published files call the judge."""
    key: str
    """The key of the pipeline file that names it."""
    server: Server | None
    trial: Path
    """The folder of its trial."""
    cache: Path
    """The folder of the cached verdicts."""
    calls: Path
    """The file in which the stage counts its calls."""
