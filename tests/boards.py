"""Results folders with chosen item scores, made from the committed records of a real run, so that nothing trains."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness import ROOT
from tuneproof.leaderboard.board import Leaderboard, build_leaderboard
from tuneproof.proof.verdict import Verdict, judged, reason
from tuneproof.records.files import MANIFEST, CurvePoint, Manifest
from tuneproof.records.runs import current_runs
from tuneproof.stages.scores import Scores, TokensPerAnswer
from tuneproof.storage import digest

RELEASED = ROOT / "tests" / "records" / "released"
"""These are the results of one pipeline, as the first release wrote them."""


class Scored(NamedTuple):
    task: str
    run: str
    scores: np.ndarray
    """These are [seeds, items], or [items] for the base model."""
    prompts: list[str] | None = None
    """These stand for the items' hashes. By default, no two tasks share one."""
    role: str = "ranked"
    parent: str | None = None
    variant: str | None = None
    system: str | None = None
    method: str | None = None
    """The default is "base" for the base model, a baseline's name for it, and otherwise "sft"."""
    model: str | None = None
    trained_on: str | None = None
    teacher: str | None = None
    curve: tuple[tuple[float, float], ...] = ()
    """Each point is the training's own work so far, and its validation score."""
    kept_step: int | None = None
    unparsed: float | None = None
    tokens: tuple[float, float] | None = None
    rejected: str | None = None
    """The proof rejects every seed with this code."""
    measured: dict | None = None
    """Further fields of its `Scores`."""


@cache
def _real():
    return {result.entry.label.run: result for result in current_runs(RELEASED)}


def leaderboard_of(folder: Path, *runs: Scored, split: str = "test", weights=None) -> Leaderboard:
    entries, trainings = [], {}
    for run in runs:
        method = run.method or (run.run if run.run == "base" or run.role == "level" else "sft")
        is_trained = method not in ("base", "prompt", "import", "teacher") and run.role != "level"
        template = _real()["sft" if is_trained else "base"]
        model = None if run.role == "level" else run.model or template.entry.label.model
        for seed, scores in enumerate(seeds := np.atleast_2d(run.scores).astype(float)):
            names = {"task": run.task, "run": run.run, "variant": run.variant, "trained_on": run.trained_on}
            names |= {"model": model, "seed": seed if is_trained or len(seeds) > 1 else None}
            label = template.entry.label.model_copy(update=names)
            recipes = dict(template.record.recipes)
            data = f"{run.task} {'validation' if run.role == 'candidate' else split}"
            recipes["eval"] = recipes["eval"] | {"data": f"{data} {run.system}", "train": f"{label} {model} {run.role}"}
            if run.model:
                recipes["eval"]["model"] = {"id": run.model, "commit": "0"}
            recipes["eval_data"] = recipes["eval_data"] | {"columns": {"system": run.system}}
            changes = {"label": label, "recipes": recipes, "scores": _scores(run, data, scores)}
            if is_trained:
                parent, teacher = (trainings.get((run.task, model, name, seed)) for name in (run.parent, run.teacher))
                sources = {"parent": parent, "teacher": teacher and {"train": teacher}}
                recipes["train"] = recipes["train"] | sources | {"data": f"{label} {model}"}
                trainings[run.task, model, run.run, seed] = digest(recipes["train"])
                changes["training"] = _training(run, template.record.training)
            if run.rejected:
                recipes["prove"] = recipes["prove"] | {"train": digest(recipes["train"])}
                claim = judged(
                    "signal", "0 of 16 groups informative", [reason(run.rejected, "all 16 groups were tied")]
                )
                changes |= {"scores": None, "verdict": Verdict(claims=[claim])}
            record = template.record.model_copy(update=changes)
            fields = {"label": label, "role": run.role, "method": method, "parent": run.parent}
            fields |= {kind: record.fingerprint(kind) for kind in ("train", "prove", "eval")}
            entries.append(template.entry.model_copy(update=fields | {"record": record.publish(folder)}))
    weights, stages = weights or {run.task: 1 for run in runs}, [entry.eval for entry in entries]
    Manifest(split=split, weights=weights, entries=entries, stages=stages).write(folder / MANIFEST)
    return build_leaderboard(folder)


def _scores(run, data, scores):
    prompts = run.prompts or [digest([data, run.system])[:6] + f"{index:05}" for index in range(len(scores))]
    tokens = run.tokens and TokensPerAnswer(prompt=run.tokens[0], reply=run.tokens[1])
    items = dict(zip(prompts, scores.tolist(), strict=True))
    return Scores(items=items, unparsed=run.unparsed, tokens=tokens, **run.measured or {})


def _training(run, template):
    curve = [
        CurvePoint(step=10 * index, work_seconds=work, score=score) for index, (work, score) in enumerate(run.curve)
    ]
    work = curve[-1].work_seconds if curve else None
    return template.model_copy(update={"curve": curve, "work_seconds": work, "kept_step": run.kept_step})


def right(*counts: int, of: int = 100) -> np.ndarray:
    """Return a seed for each count, which has that many of the first items right."""
    return (np.arange(of) < np.array(counts)[:, None]).astype(float)


def crowded_board(folder: Path) -> Leaderboard:
    """Return two models with long names, whose fifteen runs cost the same and score nearly so."""
    runs = [Scored("t", "majority", right(20), role="level")]
    for model, score in (("HuggingFaceTB/SmolLM2-135M-Instruct", 88), ("HuggingFaceTB/SmolLM2-360M-Instruct", 91)):
        runs.append(Scored("t", "base", right(20), model=model))
        runs += [Scored("t", f"sft-{n}", right(score + n % 3), model=model) for n in (1, 2, 3, 10, 20, 100)]
    return leaderboard_of(folder, *runs)


def full_board(folder: Path) -> Leaderboard:
    """Return a board with every kind of result that the page draws."""
    sweep = {"limit = 50": 41, "limit = 200": 66, "limit = 1000": 78}
    return leaderboard_of(
        folder,
        Scored("intents", "base", right(12), tokens=(40, 3)),
        Scored("intents", "few-shot", right(45, 48, 41), method="prompt", tokens=(410, 3)),
        Scored("intents", "teacher big", right(93), method="teacher", role="reference"),
        *(Scored("intents", "sft", right(n), role="candidate", variant=values) for values, n in sweep.items()),
        Scored("intents", "sft", right(78, 80, 77), variant="limit = 1000", curve=((0, 0.1), (20, 0.6), (60, 0.8))),
        Scored("intents", "grpo", right(90, 88, 91), method="grpo", parent="sft", curve=((0, 0.8), (90, 0.9))),
        Scored("intents", "opd", right(85, 9, 80), method="opd", curve=((0, 0.1), (50, 0.4), (120, 0.6))),
        Scored("intents", "flat", right(0, 0, 0), method="grpo", rejected="no_reward_variance"),
        Scored("arc", "base", right(60)),
        Scored("arc", "sft", right(58, 59, 57), role="transfer", trained_on="intents"),
        Scored("arc", "grpo", right(40, 42, 38), role="transfer", trained_on="intents"),
        weights={"intents": 1, "arc": 0},
    )
