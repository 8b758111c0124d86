"""Reads the items and replies behind a run's score, for `show` and `compare`."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tuneproof.data.example import EXAMPLES, Example
from tuneproof.data.references import read_prompts
from tuneproof.errors import InputError
from tuneproof.leaderboard.gathering import PipelineRuns, gather_runs
from tuneproof.leaderboard.run_scores import RunScores
from tuneproof.records.concealing import as_published, published_ids
from tuneproof.records.files import Record
from tuneproof.records.finding import Listed, Wanted, find_by_name
from tuneproof.records.runs import RunResult
from tuneproof.records.scored_stages import result_of_stage, stage_named
from tuneproof.stages.receipts import altered
from tuneproof.stages.scores import COMPLETIONS, SCORES, Scores
from tuneproof.stages.store import Store
from tuneproof.tasks.judge import PASS_MARK

RECORDS_ONLY = (
    "Only its record is here, and records hold no text. The replies are under stages/ on the machine that scored it. "
    "Copy that folder, or run the pipeline here."
)
NO_IDS = "Its replies have no ids, and the data stage that would give them is gone. Run the pipeline."


class NothingToCompare(InputError):
    """The runs were named rightly, but one has no score, or the two have no item in common."""


class ScoredRun(NamedTuple):
    """A run with its scores, beside the other runs of its pipeline."""

    pipeline: PipelineRuns
    run: RunScores
    is_by_folder: bool = False
    """A stage's folder names it. Then it is one seed, which may be superseded."""

    @property
    def listed(self) -> Listed:
        entry = self.run.entry
        return Listed(self.pipeline.folder, entry, self.pipeline.manifest.weights.get(entry.label.task, 0))

    @property
    def title(self) -> str:
        return self.listed.title + " (superseded)" * self.is_superseded

    @property
    def is_superseded(self) -> bool:
        return self.is_by_folder and all(entry.eval != self.run.entry.eval for entry in self.pipeline.manifest.entries)

    @property
    def is_imported(self) -> bool:
        """It was trained elsewhere."""
        recipe = self.record.recipes["eval"]
        return self.run.entry.role == "imported" or bool(self.run.seen or recipe.get("imported"))

    @property
    def record(self) -> Record:
        """The first seed's record. All seeds have one test set and one grader."""
        return next(iter(self.run.records.values()))

    @property
    def is_judged(self) -> bool:
        return any(record.recipes["eval"]["grader"].get("judge") for record in self.run.records.values())

    def is_right(self, reply: dict[str, Any]) -> bool:
        """A right reply has full marks. A judge's score is a probability, which is never quite 1."""
        return reply["score"] > PASS_MARK if self.is_judged else reply["score"] == 1

    def is_wrong(self, item: "Item") -> bool:
        """An item is wrong if some reply is. Without the replies, its mean grade stands for them."""
        return not all(map(self.is_right, item.replies or [{"score": item.score}]))


def scored_runs(results: Path, wanted: Wanted) -> dict[Listed, ScoredRun]:
    """Return the runs that fit and have a score, with only the wanted seed. If there are none, say why."""
    if stage := stage_named(wanted.name):
        in_folder = _in_folder(stage, wanted)
        return {in_folder.listed: in_folder}
    matches = find_by_name(results, wanted)
    seeds = [] if wanted.seed is None else [wanted.seed]
    found = []
    for pipeline in map(gather_runs, dict.fromkeys(match.folder for match in matches)):
        entries = [match.entry for match in matches if match.folder == pipeline.folder]
        for run in pipeline.scored:
            if any(map(run.has_score_of, entries)):
                found.append(ScoredRun(pipeline, run.with_seeds(seeds)))
    if not found:
        raise without_score(min(matches, key=lambda match: match.entry.role == "transfer").result())
    return {run.listed: run for run in found}


def _in_folder(stage: Path, wanted: Wanted) -> ScoredRun:
    result = result_of_stage(stage)
    if not wanted.fits(result.entry.label):
        raise InputError(f"{wanted.name}: it holds {result.entry.label}. Leave out --task, --model and --seed.")
    if not (result.scores and result.record_path):
        raise without_score(result)
    run = RunScores(result.entry)
    run.add(result)
    return ScoredRun(gather_runs(result.record_path.parents[1]), run, is_by_folder=True)


def without_score(result: RunResult) -> NothingToCompare:
    why = f"It was rejected. {result.reasons[0]}" if result.reasons else "See `tuneproof status`."
    return NothingToCompare(f"{result.entry.label}: it has no score, and so no items. {why}")


class Item(NamedTuple):
    id: str
    score: float
    """The mean grade over the seeds, and over the rows that repeat the prompt."""
    prompt: str | None
    answer: str | None
    replies: list[dict[str, Any]]
    """The lines of completions.jsonl, each with its `seed` and without the prompt."""

    def plain(self, rows: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """Return the item itself, for JSON. `rows` come from `rows_by_item`."""
        return {"id": self.id, "prompt": self.prompt, "answer": self.answer, "row": rows.get(self.id)}

    @property
    def outcome(self) -> dict[str, Any]:
        """Return what the run made of the item, for JSON. Of several replies, the worst stands for all."""
        worst = min(self.replies, key=lambda reply: reply["score"], default={})
        shown = {key: worst.get(key) for key in ("completion", "given")}
        return {**shown, "score": self.score, "replies": self.replies}


def read_items(found: ScoredRun) -> tuple[list[Item], str]:
    """Return a run's items in the order of its test set, and a remark if their text or the replies are missing."""
    run, store = found.run, found.listed.store
    scores = dict(zip(run.item_ids.split(), np.mean(list(run.grades.values()), axis=0).tolist(), strict=True))
    items: dict[str, Item] = {}
    remarks = []
    for (seed, seed_scores), record in zip(run.grades.items(), run.records.values(), strict=True):
        lines, remark = _lines(record, dict(zip(scores, seed_scores.tolist(), strict=True)), store)
        remarks.append(f"Seed {seed}: {remark}" if remark and len(run.scores) > 1 else remark)
        for line in lines:
            key, prompt = line.pop("id"), line.pop("prompt")
            item = items.setdefault(key, Item(key, scores[key], prompt, line["answer"], []))
            if "completion" in line:
                item.replies.append({"seed": seed, **line, "score": line["score"] or 0.0})
    without_text = [Item(key, score, None, None, []) for key, score in scores.items() if key not in items]
    return [*items.values(), *without_text], next(filter(None, remarks), "")


def _lines(record: Record, scores: dict[str, float], store: Store) -> tuple[list[dict[str, Any]], str]:
    """Return a line for each row of the test set, with the reply if the stage that was recorded is here."""
    stage = store.find(record.fingerprint("eval"))
    if stage is None or not (stage / SCORES).exists():
        return _examples(record, scores, store), RECORDS_ONLY
    if changed := altered(stage):
        raise InputError(
            f"{stage}: {', '.join(changed)} changed after the stage finished. Restore it, or run it again."
        )
    measured = as_published(Scores.read(stage / SCORES), record, store).items
    if measured.keys() != scores.keys():  # Version 0.1 kept the key to the ids in the data stage alone.
        return [], NO_IDS
    if measured != scores:
        return _examples(record, scores, store), f"The replies in {stage} are a reproduction's, with other scores."
    if not (stage / COMPLETIONS).exists():
        return _examples(record, scores, store), "This baseline keeps no replies."
    lines = list(map(json.loads, (stage / COMPLETIONS).read_bytes().splitlines()))
    if "id" in lines[0]:
        return _with_published_ids(lines, record, store), ""
    # Version 0.1 wrote no ids, but it wrote the lines in the order of the examples.
    if examples := _examples(record, scores, store):
        return [example | line for example, line in zip(examples, lines, strict=True)], ""
    return [], NO_IDS


def _examples(record: Record, scores: dict[str, float], store: Store) -> list[dict[str, Any]]:
    lines = [
        {"id": key, "prompt": example.prompt, "answer": example.answer}
        for key, example in _test_set(record, store)
        if key in scores
    ]
    return lines if {line["id"] for line in lines} == scores.keys() else []


def examples_by_item(found: ScoredRun, pools_references: bool = False) -> dict[str, list[Example]]:
    """Return the rows of each item of a run's test set, or nothing if their data stage is not here."""
    examples: dict[str, list[Example]] = {}
    for key, example in _test_set(found.record, found.listed.store, pools_references):
        examples.setdefault(key, []).append(example)
    return examples if examples.keys() >= set(found.run.item_ids.split()) else {}


def _test_set(record: Record, store: Store, pools_references: bool = False) -> list[tuple[str, Example]]:
    data = store.find(record.fingerprint("eval_data"))
    if not (data and (data / EXAMPLES).exists()) or altered(data):
        return []
    examples = list(read_prompts(data, pools_references))
    local_ids = [example.id for example in examples]
    ids = published_ids(record, store, local_ids)
    return [(ids[local_id], example) for local_id, example in zip(local_ids, examples, strict=True)]


def rows_by_item(found: ScoredRun) -> dict[str, dict[str, Any]]:
    """Return the columns of each item's first row, for JSON."""
    return {key: examples[0].plain()["row"] for key, examples in examples_by_item(found).items()}


def _with_published_ids(lines: list[dict[str, Any]], record: Record, store: Store) -> list[dict[str, Any]]:
    ids = published_ids(record, store, (line["id"] for line in lines))
    return [line | {"id": ids[line["id"]]} for line in lines]
