"""Resolves the judges that a task names, for `TaskCode`, and refuses those that cannot serve, for preflight.py."""

from pathlib import Path
from typing import NamedTuple

from tuneproof.data.survey import Survey
from tuneproof.errors import InputError
from tuneproof.planning.resolve.resolver import LocatedModel, Resolver, locate_model, locate_server
from tuneproof.runtime.models import config_folder, text_config
from tuneproof.stages.code_lock import code_identity
from tuneproof.stages.placement import JudgeAccess
from tuneproof.stages.receipts import PREFIX
from tuneproof.stages.recipes import GRADING, HubModel, JudgeRecipe, ServedModel
from tuneproof.stages.scores import judge_calls_file
from tuneproof.stages.stage import SamplingStage, ScoringStage, Stage
from tuneproof.stages.store import VERDICTS
from tuneproof.tasks.judge import QUESTION_DIGEST
from tuneproof.tasks.judge_trial import FEWEST_ITEMS
from tuneproof.tasks.other_models import JudgeTable

TRIAL_WORKER = "tuneproof.workers.stages.trial"
"""It runs all the code that makes a verdict, so a version that computes them otherwise gets a cache of its own."""


class LocatedJudge(NamedTuple):
    recipe: JudgeRecipe
    model: LocatedModel
    key: str
    """The key of the pipeline file that names it."""

    def access(self, role: str, folder: Path, trial: Path) -> JudgeAccess:
        """Return how the stage in `folder` reaches this judge. `trial` is the folder of the judge's trial."""
        return JudgeAccess(
            name=str(self.model.name),
            key=self.key,
            server=self.model.server and self.model.server.used_by(folder, folder.parent),
            trial=trial,
            cache=folder.parent / VERDICTS / code_identity(TRIAL_WORKER)[:PREFIX],
            calls=folder / judge_calls_file(role),
        )


def locate_judge(table: JudgeTable, key: str, resolver: Resolver) -> LocatedJudge:
    if isinstance(table.judge, str):
        model = locate_model(table.judge, f"{key}.judge", resolver)
    else:
        is_chat = not (table.judge.tokenizer or table.judge.api == "completions")
        model = locate_server(table.judge, f"{key}.judge", resolver, is_chat)
    recipe = JudgeRecipe(model=model.model, rubric=table.rubric, references=table.references, question=QUESTION_DIGEST)
    return LocatedJudge(recipe, model, key)


def require_room(stage: SamplingStage) -> None:
    """Refuse replies that a judge surely could not read, which would otherwise stop the stage at the first long one."""
    for role, judge in stage.recipe.judges.items():
        access, model = (
            stage.judges[role],
            judge.model.tokenizer if isinstance(judge.model, ServedModel) else judge.model,
        )
        folder = config_folder(model) if isinstance(model, HubModel) else stage.files.get(role)
        config = text_config(folder) if folder else {}
        context = (access.server and access.server.context) or config.get("max_position_embeddings")
        if context and (tokens := stage.recipe.max_new_tokens or 0) >= context:
            raise InputError(
                f"tasks.{stage.label.task}.max_new_tokens: a reply of {tokens} tokens would not fit the context of the "
                f"judge {access.name}, {context} tokens. Lower it, or name a judge with a longer context."
            )


def require_references(stage: Stage, judge: JudgeRecipe, survey: Survey) -> None:
    """A judge that was tried with a gold before its eyes has proved nothing about examples without one."""
    if judge.references and (blank := next((example for example in survey.golds if not example.answer), None)):
        raise InputError(
            f"{survey.source}, {blank.place}: the answer is empty, and the judge of tasks.{stage.label.task} is shown "
            "each example's answer. Fill it in, or set `references = false` beside the `rubric`."
        )


def require_golds(trial: ScoringStage, surveys: list[Survey]) -> None:
    """Refuse data that is plainly too little. The trial counts the pairs that it can make before it loads the judge."""
    key, sources = trial.judges[GRADING].key, " and ".join(dict.fromkeys(survey.source for survey in surveys))
    golds = {example.target for survey in surveys for example in (*survey.golds, *survey.sample)} - {""}
    if len(golds) < 2:
        raise InputError(
            f"{key}: a judge is tried on golds and on shuffled golds, but {sources} has {len(golds)} different "
            f"answers. Give at least {FEWEST_ITEMS} examples a good reply, and name its column with `answer`."
        )
    if (size := sum(survey.size for survey in surveys)) < FEWEST_ITEMS:
        raise InputError(
            f"{key}: on {size} examples, a judge could pass its trial by luck. Give the task {FEWEST_ITEMS} or more."
        )
