"""All that planning tells a worker about one stage: its recipe, and where its inputs are on this machine.

Stage                   DataStage
  DecisionStage         ChooseStage, RaceStage
  PlacedStage           ProveStage
    ScoringStage        BaselineStage, TrialStage
      SamplingStage     TrainStage
        InferenceStage  EvalStage, TeachStage, GateStage
"""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from tuneproof.stages.conditions import Conditions
from tuneproof.stages.outline import Outline
from tuneproof.stages.placement import Image, JudgeAccess, Placement, Server
from tuneproof.stages.race import Rules, Work
from tuneproof.stages.receipts import Label, Receipt, current_receipt, receipt_digest
from tuneproof.stages.recipes import (
    BaselineRecipe,
    ChooseRecipe,
    CodeRecipe,
    DataRecipe,
    EvalRecipe,
    GateRecipe,
    HubModel,
    ProveRecipe,
    RaceRecipe,
    Recipe,
    Runtime,
    ServedModel,
    TeachRecipe,
    TrainRecipe,
    TrialRecipe,
)
from tuneproof.stages.scores import Seen
from tuneproof.storage import Frozen, digest
from tuneproof.tasks.prompt_recipe import PromptRecipe
from tuneproof.tasks.user.code import UserCode

EVALUATOR = "tuneproof.workers.stages.evaluate"
SNAPSHOT_SCORER = "tuneproof.workers.training.snapshot_scoring"
"""The scorer of a training's snapshots. Its identity is in the recipes of the trainings that validate."""
State = Literal["todo", "done", "rejected", "blocked"]


class Stage(Frozen):
    """What every kind has. A field that is written to a file is declared as `AnyStage`, or as one kind."""

    recipe: Recipe
    label: Label
    folder: Path
    worker: str
    """The module whose function `run` does the work."""
    inputs: dict[str, Path] = Field(default_factory=dict)
    """The folders of the stages that it reads, by role: "data", "parent", "subject" and so on."""
    files: dict[str, Path] = Field(default_factory=dict)
    """The data's source or the models' folders, by role."""
    when: Conditions = Conditions()
    shown_model: str | None = None
    """The model's name in progress lines, in a pipeline that has several."""
    round: int | None = None
    """Its round from 1, in a run that has several."""

    @property
    def title(self) -> str:
        """What progress lines, errors and `tuneproof status` call the stage."""
        parts = [f"{self.recipe.kind} {self.label}", f"round {self.round}" if self.round else None, self.shown_model]
        return ", ".join(filter(None, parts))

    @property
    def runtime(self) -> Runtime | None:
        """None for a stage that needs none of the trainers' libraries."""
        return None

    @property
    def venv(self) -> str | None:
        return None

    @property
    def image(self) -> Image | None:
        return None

    @property
    def loads_a_model(self) -> bool:
        return not all(isinstance(model, ServedModel) for model in self.recipe.models.values())

    @property
    def gpus(self) -> int:
        """The cards that it needs on the machine that runs it."""
        return self.runtime.gpus if self.runtime else 0

    def hub_models(self) -> dict[str, tuple[HubModel, bool]]:
        """Return each model to fetch, by role, and whether its weights are needed. A served one needs its tokenizer."""
        wanted = {
            role: (model.tokenizer, False) if isinstance(model, ServedModel) else (model, True)
            for role, model in self.recipe.models.items()
        }
        return {role: (model, weights) for role, (model, weights) in wanted.items() if isinstance(model, HubModel)}

    def receipt(self) -> Receipt | None:
        return current_receipt(self.folder, self.inputs.get("subject"))

    def subject_digest(self) -> str | None:
        """Return what its receipt notes of the stages that it looked at, by which to tell that they were made again."""
        return receipt_digest(subject) if (subject := self.inputs.get("subject")) else None

    def state(self) -> State:
        if self.when.have_failed():
            return "blocked"
        receipt = self.receipt()
        return "todo" if receipt is None else "rejected" if receipt.rejected else "done"

    def needs(self) -> list[Path]:
        """Return the folders of the stages that must have had their turn first."""
        return [*self.inputs.values(), *self.when.needs()]


class DataStage(Stage):
    type: Literal["data"] = "data"
    recipe: DataRecipe
    outline: Outline


class DecisionStage(Stage):
    """A stage that decides by the validation scores of candidates."""

    candidates: list[tuple[Path, Conditions]]
    """For each candidate, the evaluation's folder and its conditions."""

    def needs(self) -> list[Path]:
        return [*super().needs(), *(needed for folder, when in self.candidates for needed in (folder, *when.needs()))]

    def receipt(self) -> Receipt | None:
        """A choice stands only as long as its candidates' scores do. A rejected one may be trained again, and win."""
        receipt = super().receipt()
        return receipt if receipt and receipt.subject in (None, self.subject_digest()) else None

    def subject_digest(self) -> str:
        scores = [None if when.have_failed() else receipt_digest(folder) or "" for folder, when in self.candidates]
        return digest(scores)


class ChooseStage(DecisionStage):
    type: Literal["choose"] = "choose"
    recipe: ChooseRecipe


class RaceStage(DecisionStage):
    type: Literal["race"] = "race"
    recipe: RaceRecipe
    rules: Rules
    work: list[Work]
    """That of each candidate of its round."""
    evaluations: list[Path]
    """Those of the candidates of all earlier rounds."""


class PlacedStage(Stage):
    """A stage that may need an environment, an image or cards."""

    recipe: ProveRecipe | BaselineRecipe | TrialRecipe | TrainRecipe | EvalRecipe | TeachRecipe | GateRecipe
    placement: Placement = Placement()

    @property
    def runtime(self) -> Runtime | None:
        return self.recipe.runtime

    @property
    def venv(self) -> str | None:
        return self.placement.venv

    @property
    def image(self) -> Image | None:
        return self.placement.image


class ProveStage(PlacedStage):
    type: Literal["prove"] = "prove"
    recipe: ProveRecipe


class ScoringStage(PlacedStage):
    """A stage that may run graders, rewards and judges."""

    code: dict[str, UserCode] = Field(default_factory=dict)
    """The user's code, by the key of its recipe."""
    time_limit: float = 0.0
    judges: dict[str, JudgeAccess] = Field(default_factory=dict)
    """By the roles of the recipe's `judges`."""

    def locate(self, recipe: CodeRecipe) -> str | UserCode:
        return self.code[recipe.key] if recipe.content else recipe.name

    def servers(self) -> list[Server]:
        return [judge.server for judge in self.judges.values() if judge.server]


class BaselineStage(ScoringStage):
    type: Literal["baseline"] = "baseline"
    recipe: BaselineRecipe


class TrialStage(ScoringStage):
    type: Literal["trial"] = "trial"
    recipe: TrialRecipe


class SamplingStage(ScoringStage):
    """A stage that puts the task's prompts to a model."""

    recipe: TrainRecipe | EvalRecipe | TeachRecipe | GateRecipe
    server: Server | None = None
    """That of the model, or in a training that of the teacher."""
    target_server: Server | None = None
    has_other_model: bool = False
    """If set, its model is not the pipeline's: it is a teacher, or that of a prompted or an imported run."""

    @property
    def runs_a_teacher(self) -> bool:
        return self.has_other_model

    @property
    def prompt(self) -> PromptRecipe | None:
        """The prompt of the prompted run that it scores, or that teaches in it."""
        if isinstance(self.recipe, TrainRecipe):
            return self.recipe.teacher.prompt if self.recipe.teacher else None
        return None if isinstance(self.recipe, GateRecipe) else self.recipe.prompt

    @property
    def gpus(self) -> int:
        """Served models need no card.

        The user's own code may load a model, and so keeps it. For a cluster, planning has run that code without one.
        """
        return super().gpus if self.loads_a_model or (self.code and not self.placement.is_on_a_cluster) else 0

    def environment_code(self) -> list[UserCode]:
        return [self.code[part.key] for part in self.recipe.prompting.world]

    def servers(self) -> list[Server]:
        return [*filter(None, (self.server, self.target_server)), *super().servers()]


class InferenceStage(SamplingStage):
    """A stage that samples from a model without training it."""

    recipe: EvalRecipe | TeachRecipe | GateRecipe


class EvalStage(InferenceStage):
    type: Literal["eval"] = "eval"
    recipe: EvalRecipe
    seen: Seen | None = None
    """The items to leave out, of which the recipe has the digest."""

    @property
    def runs_a_teacher(self) -> bool:
        return self.has_other_model and not (self.recipe.prompt or self.recipe.imported)


class TeachStage(InferenceStage):
    type: Literal["teach"] = "teach"
    recipe: TeachRecipe


class GateStage(InferenceStage):
    type: Literal["gate"] = "gate"
    recipe: GateRecipe


class TrainStage(SamplingStage):
    type: Literal["train"] = "train"
    recipe: TrainRecipe
    compared: tuple[Path, ...] = ()
    """The evaluations of the run's teacher and of the policy that the run starts from."""
    shorter: tuple[Path, ...] = ()
    """The trainings whose steps are its own first ones, longest first. It goes on from any that kept a checkpoint."""
    keeps_checkpoint: bool = False
    """If set, the last step's checkpoint stays until a longer training has kept one."""
    save_every: int | None = None
    report_to: list[str] = Field(default_factory=list)
    ray_address: str | None = None

    @property
    def gpus(self) -> int:
        return 0 if self.ray_address else super().gpus  # A Ray cluster has its own.

    @property
    def validation(self) -> EvalStage | None:
        """The evaluation by which it scores its adapters, if it does. It runs in the same process."""
        if not self.recipe.validation:
            return None
        return EvalStage(
            recipe=self.recipe.validation.evaluation,
            label=self.label.replace(split="validation"),
            folder=self.folder,
            worker=EVALUATOR,
            inputs={"data": self.inputs["validation"]},
            files=self.files,
            placement=self.placement,
            code=self.code,
            time_limit=self.time_limit,
            judges=self.judges,
            target_server=self.target_server,
        )

    def needs(self) -> list[Path]:
        return [*super().needs(), *self.compared]


AnyStage = Annotated[
    DataStage
    | ChooseStage
    | RaceStage
    | ProveStage
    | BaselineStage
    | TrialStage
    | EvalStage
    | TeachStage
    | GateStage
    | TrainStage,
    Field(discriminator="type"),
]
