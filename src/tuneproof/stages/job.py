"""A stage is a recipe in a folder. Its receipt, written last, says that it is finished."""

from pathlib import Path
from typing import Generic, Literal, TypeVar

from pydantic import Field

from tuneproof.errors import Exit
from tuneproof.stages.receipts import (
    GATE_OPEN,
    Label,
    Receipt,
    current_receipt,
    read_receipt,
)
from tuneproof.stages.recipes import AnyModel, AnyRecipe, CodeRecipe, HubModel, ServedModel
from tuneproof.storage import Frozen
from tuneproof.tasks.user.code import UserCode

State = Literal["todo", "done", "rejected", "blocked"]
R = TypeVar("R")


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


class Conditions(Frozen):
    """What must turn out well for a stage to run."""

    proofs: tuple[tuple[Path, Path], ...] = ()
    """Each training that it builds on, and the proof that must accept it."""
    choices: tuple[tuple[Path, int], ...] = ()
    """Each sweep that it follows, and the candidate that must win it."""
    gates: tuple[Path, ...] = ()

    def is_skipped(self) -> bool:
        return any((receipt := read_receipt(gate)) and receipt.chosen != GATE_OPEN for gate in self.gates)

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
    shown_model: str | None = None
    """Progress lines give this name for the model, in a pipeline that has several."""

    def locate(self, recipe: CodeRecipe) -> str | UserCode:
        return self.code[recipe.key] if recipe.content else recipe.name

    def environment_code(self) -> list[UserCode]:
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


FAILURE = "failure.json"


class Failure(Frozen):
    exit: Exit
    message: str


def failure_path(job_file: Path) -> Path:
    return job_file.with_name(FAILURE)
