"""The job file: all that planning tells a worker about one stage, and the note that a worker leaves if it fails."""

from collections.abc import Iterable, Iterator
from itertools import chain, starmap
from pathlib import Path
from typing import Generic, Literal, TypeVar, cast

from pydantic import Field

from tuneproof.errors import Exit
from tuneproof.stages.receipts import (
    GATE_OPEN,
    Label,
    Receipt,
    current_receipt,
    read_receipt,
)
from tuneproof.stages.recipes import AnyModel, AnyRecipe, CodeRecipe, EvalRecipe, HubModel, Recipe, ServedModel
from tuneproof.stages.scores import Overlap
from tuneproof.storage import Frozen
from tuneproof.tasks.user.code import UserCode

EVALUATOR = "tuneproof.workers.stages.evaluate"
SNAPSHOT_SCORER = "tuneproof.workers.training.snapshot_scoring"
"""This scores a training's snapshots. Its identity is in the recipes of the trainings that validate, and no others."""
State = Literal["todo", "done", "rejected", "blocked"]
R = TypeVar("R", bound=Recipe)


class Image(Frozen):
    lock: str
    definition: str
    """This is the digest of what it is built from, of the file that was named, or of the address to pull."""
    file: Path
    address: str | None = None
    is_optional: bool = False
    """If set, a virtual environment will do when the image cannot be made."""
    digest: str | None = None
    """This is the digest of the file, once there is one."""


class Server(Frozen):
    """This says how to reach a served model. It names the variable that holds the key, and never holds the key."""

    url: str
    model: str
    context: int | None = None
    api_key_env: str | None
    timeout: float
    retries: int
    batch_size: int
    concurrency: int


class JudgeAccess(Frozen):
    """This says how a stage reaches one of its judges. The model's folder is in the job's `files`."""

    name: str
    """Published files call the judge by this name."""
    key: str
    """This key of the pipeline file names it."""
    server: Server | None
    trial: Path
    cache: Path
    """These are the folders of its trial and of the cached verdicts."""
    calls: Path
    """The stage counts its calls in this file."""


class VllmNeeds(Frozen):
    """vLLM must know this much of a task when it starts. A proof starts it for the evaluation that follows."""

    has_constraint: bool = False
    reserved_bytes: int = 0
    """The task's target, classifier and judge are loaded later, and take this much of the card."""


class Outline(Frozen):
    """This is what planning found when it read a split. `DataRecipe` explains the first four digests."""

    examples: str
    rows: str
    prompts: str
    removed: str
    places: str
    """This is the digest of where the examples stand in their source."""
    spans: list[tuple[int, int]]
    """The positions of the split's rows in the source, as ranges."""
    copies: dict[int, str]
    """For a held-out row whose item has several spellings, the id under which they count as one."""
    overlap: Overlap | None
    repeats: list[tuple[int, str, int]]
    """Each row that nearly repeats a held-out example, with the name of that split and the example's index there."""
    size: int
    sample: list[int]
    golds: list[int]
    """These two are the positions in the source of the rows that make the split's `Survey`."""
    distinct: int = 0
    """This counts the different prompts."""
    replies: int = 0
    """This counts the replies that SFT teaches, which is one for each reference."""
    lists_references: bool = False
    """Some answer in the source was read as a list of golds."""
    has_items_in_system_messages: bool = False
    cautions: tuple[tuple[str, ...], ...] = ()
    """For each of the split's sources, these say which rows are left out, and which unused columns may matter."""

    def positions(self) -> Iterator[int]:
        return chain.from_iterable(starmap(range, self.spans))

    def items(self, pools_references: bool) -> int:
        """Count the examples that a stage samples from."""
        return self.distinct if pools_references else self.size


def spans_of(rows: Iterable[int]) -> list[tuple[int, int]]:
    """Return rising numbers as ranges."""
    spans: list[tuple[int, int]] = []
    for row in rows:
        start = spans.pop()[0] if spans and spans[-1][1] == row else row
        spans.append((start, row + 1))
    return spans


class Conditions(Frozen):
    """A stage runs only if these earlier stages turn out well. Each is named by its folder."""

    proofs: tuple[tuple[Path, Path], ...] = ()
    """Each pair is a training that the stage builds on, and the proof that must accept it."""
    choices: tuple[tuple[Path, int], ...] = ()
    """Each pair is a sweep that the stage follows, and the candidate that must win it."""
    gates: tuple[Path, ...] = ()

    def is_skipped(self) -> bool:
        """Return whether a gate has stayed shut."""
        return any(receipt and receipt.chosen != GATE_OPEN for receipt in map(read_receipt, self.gates))

    def have_failed(self) -> bool:
        if self.is_skipped() or any(winner != candidate for candidate, winner in self._decided_sweeps()):
            return True
        proofs = (current_receipt(prove, train) for train, prove in self.proofs)
        return any(proof and proof.rejected for proof in proofs)

    def is_expected(self) -> bool:
        """Return whether this follows each sweep's winner or, until there is one, its first candidate."""
        return all((getattr(read_receipt(sweep), "chosen", None) or 0) == index for sweep, index in self.choices)

    def _decided_sweeps(self) -> list[tuple[int, int | None]]:
        """Return the needed candidate and the winner, if any, of each sweep that has finished."""
        receipts = [(candidate, read_receipt(sweep)) for sweep, candidate in self.choices]
        return [(candidate, receipt.chosen) for candidate, receipt in receipts if receipt]


class Job(Frozen, Generic[R]):
    """A job is a stage's recipe, together with where its inputs are on this machine."""

    format: Literal[1] = 1
    recipe: R
    label: Label
    folder: Path
    worker: str
    """The function `run` of this module does the work."""
    inputs: dict[str, Path] = Field(default_factory=dict)
    """These are the folders of the stages that it reads, by role: "data", "parent", "subject" and so on."""
    files: dict[str, Path] = Field(default_factory=dict)
    """These are the data's source and the models' folders, by role."""
    code: dict[str, UserCode] = Field(default_factory=dict)
    """This locates the user's code, by the key of its recipe."""
    outline: Outline | None = None
    """Only a data stage has one."""
    when: Conditions = Conditions()
    or_when: list[Conditions] = Field(default_factory=list)
    """These are the conditions of other runs that share this stage. One that holds is enough."""
    trials: list[list[tuple[Path, Conditions]]] = Field(default_factory=list)
    """A sweep's choice reads these: for each candidate and seed, the evaluation's folder and its conditions."""
    save_every: int | None = None
    report_to: list[str] = Field(default_factory=list)
    time_limit: float = 0.0
    environment: str | None = None
    """The environment of this lock in envs/ runs the job. None stands for tuneproof's own."""
    image: Image | None = None
    why_no_image: str | None = None
    vllm_needs: VllmNeeds = VllmNeeds()
    why_no_vllm: str | None = None
    """This says why `sampler = "auto"` did not choose vLLM on a GPU."""
    server: Server | None = None
    target_server: Server | None = None
    judges: dict[str, JudgeAccess] = Field(default_factory=dict)
    """The roles are those of the recipe's `judges`."""
    runs_a_teacher: bool = False
    """If set, the job's model is not the pipeline's: it is a teacher, or that of a prompted run."""
    compared: tuple[Path, ...] = ()
    """These are the evaluations of a run's teacher and of the policy that the run starts from."""
    ray_address: str | None = None
    shown_model: str | None = None
    """Progress lines give this name for the model, in a pipeline that has several."""

    @property
    def title(self) -> str:
        """Return what progress lines, errors and `tuneproof status` call the stage."""
        return f"{self.recipe.kind} {self.label}" + (f", {self.shown_model}" if self.shown_model else "")

    @property
    def validation(self) -> "Job[EvalRecipe] | None":
        """This is the evaluation by which a training scores its adapters, if it does. It runs in the same process."""
        if not (validation := getattr(self.recipe, "validation", None)):
            return None
        fields = {"recipe": validation.evaluation, "inputs": {"data": self.inputs["validation"]}, "server": None}
        label = self.label.model_copy(update={"split": "validation"})
        return cast(Job[EvalRecipe], self.model_copy(update=fields | {"label": label, "worker": EVALUATOR}))

    def locate(self, recipe: CodeRecipe) -> str | UserCode:
        return self.code[recipe.key] if recipe.content else recipe.name

    def environment_code(self) -> list[UserCode]:
        return [self.code[part.key] for part in self.recipe.prompting.world]  # type: ignore[attr-defined]

    @property
    def gpus(self) -> int:
        """The job needs this many GPUs on the machine that runs it. A Ray cluster has its own."""
        runtime = getattr(self.recipe, "runtime", None)
        return runtime.gpus if runtime and not self.ray_address else 0

    def models(self) -> dict[str, AnyModel]:
        """Return the job's models, by the roles that their folders have in `files`."""
        target = self.recipe.target
        teacher, scorer = getattr(self.recipe, "teacher", None), target.scorer if target else None
        owners = {"model": self.recipe, "teacher": teacher, "target": target, "scorer": scorer, **self.recipe.judges}
        models = {role: getattr(owner, "model", None) for role, owner in owners.items()}
        return {role: model for role, model in models.items() if isinstance(model, AnyModel)}

    def hub_models(self) -> dict[str, tuple[HubModel, bool]]:
        """Return each model to fetch, by role, and whether its weights are needed. A served one needs its tokenizer."""
        wanted = {
            role: (model.tokenizer, False) if isinstance(model, ServedModel) else (model, True)
            for role, model in self.models().items()
        }
        return {role: (model, weights) for role, (model, weights) in wanted.items() if isinstance(model, HubModel)}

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
        """Return the folders of the stages that must have had their turn first."""
        gates = [gate for when in (self.when, *self.or_when) for gate in when.gates]
        conditions = [*(proof for _, proof in self.when.proofs), *self.sweeps(), *gates, *self.compared]
        tried = [trial for seeds in self.trials for trial in seeds]
        trials = [*(folder for folder, _ in tried), *(proof for _, when in tried for _, proof in when.proofs[-1:])]
        return [*self.inputs.values(), *conditions, *trials]


Stage = Job[AnyRecipe]


FAILURE, LOG = "failure.json", "log.txt"


class Failure(Frozen):
    """A job that cannot finish leaves this note. Unlike a rejection it is no result, so the next run retries."""

    exit: Exit
    message: str


KEPT = "Finished stages and checkpoints are kept: run the same command again."
DISK_IS_FULL = "is full. Make room; `tuneproof clean` may help."


def full_disk(folder: Path) -> Failure:
    return Failure(exit=Exit.CRASH, message=f"the disk that holds {folder} {DISK_IS_FULL} {KEPT}")


def failure_path(job_file: Path) -> Path:
    return job_file.with_name(FAILURE)
