"""A stage is a recipe in a folder. Its receipt, written last, says that it is finished."""

from pathlib import Path
from typing import Generic, Literal, TypeVar

from pydantic import Field

from tuneproof.recipe.data_recipe import Split
from tuneproof.recipe.recipes import AnyModel, AnyRecipe, CodeRecipe, HubModel, ServedModel
from tuneproof.storage import Frozen, altered_files, file_digest
from tuneproof.tasks.user.code import UserCode

State = Literal["todo", "done", "rejected", "blocked"]
R = TypeVar("R")

PREFIX = 16
"""Characters of a fingerprint in a file's name."""
RECIPE, RECEIPT = "recipe.json", "receipt.json"
OPEN = 0


class Label(Frozen):
    """What the pipeline file calls a stage. Names are no part of any fingerprint."""

    task: str
    model: str | None = None
    run: str | None = None
    seed: int | None = None
    split: Split | None = None
    variant: str | None = None
    """In a sweep, the values that it has."""

    def __str__(self) -> str:
        seed = "" if self.seed is None else f" seed {self.seed}"
        variant = f" ({self.variant})" if self.variant else ""
        split = " on validation" if self.run and self.split == "validation" else ""
        return f"{self.task}/{self.run or self.split}{variant}{seed}{split}"


class Cost(Frozen):
    seconds: float
    threads: int | None
    peak_memory_mb: int
    """On the GPU if one was used, otherwise of the process."""
    software: dict[str, str]
    """Versions in full, with local labels such as `+cpu`."""
    environment: str | None = None
    """The image's digest, or that it was a virtual environment."""


class Image(Frozen):
    lock: str
    definition: str
    """Digest of what it is built from, of the file that was named, or of the address that it is pulled from."""
    file: Path
    address: str | None = None
    is_optional: bool = False
    """If it cannot be made, a virtual environment will do."""
    digest: str | None = None
    """Of the file, once there is one."""


class Server(Frozen):
    """How to reach a served model. It names the variable that holds the key, and never holds the key."""

    url: str
    model: str
    context: int | None = None
    api_key_env: str | None
    timeout: float
    retries: int
    batch_size: int
    concurrency: int


class Receipt(Frozen):
    format: Literal[1] = 1
    fingerprint: str
    files: dict[str, str]
    """The digest of each file that the stage made."""
    subject: str | None = None
    """For a proof or an evaluation, the digest of the receipt of the training that it looked at."""
    rejected: bool = False
    subject_was_damaged: bool = False
    """The rejection stands only until the training's files are restored."""
    chosen: int | None = None
    """For a sweep, the candidate that won. For a gate, OPEN or None."""
    cost: Cost


def read_receipt(folder: Path) -> Receipt | None:
    try:
        return Receipt.read(folder / RECEIPT)
    except (OSError, ValueError):
        return None


def receipt_digest(folder: Path) -> str | None:
    return file_digest(folder / RECEIPT) if (folder / RECEIPT).exists() else None


class Conditions(Frozen):
    """What must turn out well for a stage to run."""

    proofs: tuple[tuple[Path, Path], ...] = ()
    """Each training that it builds on, and the proof that must accept it."""
    choices: tuple[tuple[Path, int], ...] = ()
    """Each sweep that it follows, and the candidate that must win it."""
    gates: tuple[Path, ...] = ()

    def is_skipped(self) -> bool:
        return any((receipt := read_receipt(gate)) and receipt.chosen != OPEN for gate in self.gates)

    def have_failed(self) -> bool:
        if self.is_skipped() or any(
            (receipt := read_receipt(choice)) and receipt.chosen != index for choice, index in self.choices
        ):
            return True
        return any((proof := current_receipt(prove, train)) and proof.rejected for train, prove in self.proofs)

    def has_lost(self) -> bool:
        """Another candidate won. Where none did, the first stands for the sweep."""
        return any(
            (receipt := read_receipt(choice)) and (receipt.chosen or 0) != index for choice, index in self.choices
        )

    def is_expected(self) -> bool:
        """Of the alternatives that follow a sweep, this is the winner's, or until there is one, the first."""
        return all((getattr(read_receipt(choice), "chosen", None) or 0) == index for choice, index in self.choices)


class Job(Frozen, Generic[R]):
    """All that a worker is told: the recipe, and where things are on this machine."""

    format: Literal[1] = 1
    recipe: R
    label: Label
    folder: Path
    worker: str
    """The module whose `run` does the work."""
    inputs: dict[str, Path] = Field(default_factory=dict)
    """Folders of the stages that it reads, by role."""
    files: dict[str, Path] = Field(default_factory=dict)
    """The data's source and the models' folders, by role."""
    code: dict[str, UserCode] = Field(default_factory=dict)
    """The user's code, by its recipe's key."""
    when: Conditions = Conditions()
    or_when: list[Conditions] = Field(default_factory=list)
    """The conditions of other runs that share this stage."""
    trials: list[list[tuple[Path, Conditions]]] = Field(default_factory=list)
    """For choosing in a sweep: by candidate and seed, the evaluation's folder and its conditions."""
    save_every: int | None = None
    report_to: list[str] = Field(default_factory=list)
    time_limit: float = 0.0
    environment: str | None = None
    """The lock in envs/ whose environment runs it. None is tuneproof's own."""
    image: Image | None = None
    why_no_image: str | None = None
    server: Server | None = None
    target_server: Server | None = None
    is_a_teachers: bool = False
    """Its model is a teacher, not the pipeline's."""
    compared: tuple[Path, ...] = ()
    """The evaluations of a run's teacher and of the policy that it starts from."""
    ray_address: str | None = None

    def locate(self, recipe: CodeRecipe) -> str | UserCode:
        return self.code[recipe.key] if recipe.content else recipe.name

    def world(self) -> list[UserCode]:
        return [self.code[part.key] for part in self.recipe.prompting.world]  # type: ignore[attr-defined]

    @property
    def gpus(self) -> int:
        """On the machine that runs the job. A Ray cluster has its own."""
        runtime = getattr(self.recipe, "runtime", None)
        return runtime.gpus if runtime and not self.ray_address else 0

    def models(self) -> dict[str, AnyModel]:
        """By the roles that their folders have in `files`."""
        target = self.recipe.target  # type: ignore[attr-defined]
        owners = {"model": self.recipe, "teacher": getattr(self.recipe, "teacher", None), "target": target}
        named = {
            role: getattr(one, "model", None) for role, one in (owners | {"scorer": target and target.scorer}).items()
        }
        return {role: model for role, model in named.items() if isinstance(model, AnyModel)}

    def hub_models(self) -> dict[str, tuple[HubModel, bool]]:
        """By role, and with whether its weights are needed."""
        found = {
            role: (getattr(one, "tokenizer", one), not isinstance(one, ServedModel))
            for role, one in self.models().items()
        }
        return {role: (model, weights) for role, (model, weights) in found.items() if isinstance(model, HubModel)}

    def receipt(self) -> Receipt | None:
        return current_receipt(self.folder, self.inputs.get("subject"))

    def state(self) -> State:
        if all(when.have_failed() for when in (self.when, *self.or_when)):
            return "blocked"
        receipt = self.receipt()
        return "todo" if receipt is None else "rejected" if receipt.rejected else "done"

    def sweeps(self) -> set[Path]:
        return {choice for when in (self.when, *self.or_when) for choice, _ in when.choices}

    def needs(self) -> list[Path]:
        """The stages that must have had their turn first."""
        gates = [gate for when in (self.when, *self.or_when) for gate in when.gates]
        conditions = [*(proof for _, proof in self.when.proofs), *self.sweeps(), *gates, *self.compared]
        trials = [path for seeds in self.trials for folder, when in seeds for path in (folder, when.proofs[-1][1])]
        return [*self.inputs.values(), *conditions, *trials]


Stage = Job[AnyRecipe]


def current_receipt(folder: Path, subject: Path | None) -> Receipt | None:
    """None also if the stage looked at a training that has since been removed, made again or restored."""
    receipt = read_receipt(folder)
    if receipt is None or subject is None:
        return receipt
    if receipt.subject != receipt_digest(subject):
        return None
    if receipt.subject_was_damaged and (own := read_receipt(subject)) and not altered_files(subject, own.files):
        return None
    return receipt
