"""This module finds the run that `show` or `compare` is asked for, and reads its items and replies."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tuneproof.data.example import EXAMPLES, read_examples
from tuneproof.errors import InputError, suggest
from tuneproof.leaderboard.gathering import PipelineRuns, gather_runs
from tuneproof.leaderboard.run_scores import RunScores
from tuneproof.records.concealing import as_published, published_ids
from tuneproof.records.files import MANIFEST, Record, pipeline_folders
from tuneproof.stages.receipts import Label, altered
from tuneproof.stages.scores import COMPLETIONS, SCORES, Scores
from tuneproof.stages.store import Store
from tuneproof.streams import harmless
from tuneproof.tasks.judge import PASS_MARK

LISTED = 6
INDENT = " " * 4
RECORDS_ONLY = (
    "Only its record is here, and records hold no text. The replies are under stages/ on the machine that scored it. "
    "Copy that folder, or run the pipeline here."
)
NO_IDS = "Its replies have no ids, and the data stage that would give them is gone. Run the pipeline."


class Wanted(NamedTuple):
    """This is a run as the command line names it. None stands for any."""

    name: str
    task: str | None
    model: str | None
    seed: int | None
    trained_on: str | None

    def has_name(self, label: Label, role: str) -> bool:
        return self.name == (f"{label.run} ({label.variant})" if role == "candidate" else label.run)

    def fits(self, label: Label, seeds: Sequence[int | None]) -> bool:
        """A baseline serves every model, and a run without seeds every seed. The base model was trained on no task."""
        return (
            self.task in (None, label.task)
            and (self.model in (None, label.model) or label.model is None)
            and (self.seed in (None, *seeds) or None in seeds)
            and (self.trained_on in (None, label.trained_on or label.task) or (None in seeds and not label.trained_on))
        )


class Found(NamedTuple):
    pipeline: PipelineRuns
    run: RunScores

    @property
    def title(self) -> str:
        label = self.run.entry.label
        model = f" of {label.model}" if label.model else ""
        return f"{self.pipeline.folder.resolve().name}: {label.replace(seed=None)}{model}"

    @property
    def store(self) -> Store:
        return Store(self.pipeline.folder.resolve().parent)

    @property
    def is_judged(self) -> bool:
        return any(record.recipes["eval"]["grader"].get("judge") for record in self.run.records.values())

    def is_wrong(self, item: "Item") -> bool:
        """A judge's score is a probability, which is never quite 1. So there, an item is wrong if some reply fails."""
        if not self.is_judged:
            return item.score < 1
        return min((reply["score"] for reply in item.replies), default=item.score) <= PASS_MARK


def read_pipelines(results: Path) -> list[PipelineRuns]:
    if not (folders := pipeline_folders(results)):
        raise InputError(f"{results}: no pipeline has left a {MANIFEST} here. Run one, or name another --results.")
    return list(map(gather_runs, folders))


def matching_runs(pipelines: list[PipelineRuns], wanted: Wanted) -> list[Found]:
    """Return the scored runs that fit, with only the wanted seed. If there are none, say why."""
    scored = [Found(runs, run) for runs in pipelines for run in (*runs.own_runs, *runs.transfers, *runs.candidates)]
    named = [found for found in scored if wanted.has_name(found.run.entry.label, found.run.entry.role)]
    seeds = [] if wanted.seed is None else [wanted.seed]
    if matches := [found for found in named if wanted.fits(found.run.entry.label, list(found.run.scores))]:
        return [found._replace(run=found.run.with_seeds(seeds)) for found in matches]
    for result in (result for runs in pipelines for result in runs.unscored):
        label = result.entry.label
        if wanted.has_name(label, result.entry.role) and wanted.fits(label, [label.seed]):
            why = f"It was rejected. {result.reasons[0]}" if result.reasons else "See `tuneproof status`."
            raise InputError(f"{label}: it has no score, and so no items. {why}")
    if named:
        there = "; ".join(f"{found.title}{_seeds(found.run)}" for found in named[:LISTED])
        raise InputError(f"{wanted.name!r} has no such score. Check --task, --model and --seed against these: {there}.")
    runs = [(found.run.entry.label, found.run.entry.role) for found in scored]
    names = {f"{label.run} ({label.variant})" if role == "candidate" else str(label.run) for label, role in runs}
    remedy = suggest(wanted.name, names) if names else "Run a pipeline first."
    raise InputError(f"no scored run is called {wanted.name!r}. {remedy}")


def _seeds(run: RunScores) -> str:
    return f", seeds {' '.join(map(str, run.seeds))}" if run.seeds else ""


def only_choice(choices: Sequence[tuple[Found, ...]]) -> tuple[Found, ...]:
    """Pick what the user must have meant: a pipeline that ran here, and in it the task that the run is about."""

    def distance(runs: tuple[Found, ...]) -> tuple[bool, int, bool]:
        is_here = any(found.store.find(found.run.entry.eval) for found in runs)
        has_weight = runs[0].pipeline.manifest.weights[runs[0].run.entry.label.task] > 0
        return not is_here, sum(found.run.entry.role == "transfer" for found in runs), not has_weight

    nearest = min(choices, key=distance)
    # Within one pipeline, it is no clue to the user's meaning that only some replies are here.
    rivals = [
        runs
        for runs in choices
        if distance(runs) == distance(nearest)
        or (runs[0].pipeline is nearest[0].pipeline and distance(runs)[1:] == distance(nearest)[1:])
    ]
    if len({tuple(found.run.entry.eval for found in runs) for runs in rivals}) > 1:
        listed = "; ".join(" and ".join(found.title for found in runs) for runs in rivals[:LISTED])
        raise InputError(
            f"that matches several scores ({listed}). Add --task, --model or --trained-on, "
            "or name one pipeline's folder with --results."
        )
    return nearest


class Item(NamedTuple):
    id: str
    score: float
    """This is the mean over the seeds, and over the rows that repeat the prompt."""
    prompt: str | None
    answer: str | None
    replies: list[dict[str, Any]]
    """These are the lines of completions.jsonl, each with its `seed` and without the prompt."""

    @property
    def outcome(self) -> dict[str, Any]:
        """Return what the run made of the item, for JSON. Of several replies, the worst stands for all."""
        worst = min(self.replies, key=lambda reply: reply["score"], default={})
        shown = {key: worst.get(key) for key in ("completion", "given")}
        return {**shown, "score": self.score, "replies": self.replies}


def read_items(found: Found) -> tuple[list[Item], str]:
    """Return a run's items in the order of its test set, and a remark if their text or the replies are missing."""
    run, store = found.run, found.store
    scores = dict(zip(run.item_ids.split(), np.mean(list(run.scores.values()), axis=0).tolist(), strict=True))
    items: dict[str, Item] = {}
    remarks = []
    for (seed, seed_scores), record in zip(run.scores.items(), run.records.values(), strict=True):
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
    data = store.find(record.fingerprint("eval_data"))
    if not (data and (data / EXAMPLES).exists()) or altered(data):
        return []
    lines = [{"id": example.id, "prompt": example.prompt, "answer": example.answer} for example in read_examples(data)]
    lines = _with_published_ids(lines, record, store)
    return lines if {line["id"] for line in lines} == scores.keys() else []


def _with_published_ids(lines: list[dict[str, Any]], record: Record, store: Store) -> list[dict[str, Any]]:
    ids = published_ids(record, store, (line["id"] for line in lines))
    return [line | {"id": ids[line["id"]]} for line in lines]


def reply_text(reply: dict[str, Any]) -> str:
    """Return a reply as people read it: with its turns if it has several, and how the grader read it."""
    text = str(reply["completion"])
    if turns := reply.get("turns"):
        text = "\n".join(map(_turn_text, turns))
    if "given" in reply and reply["given"] != text.strip():
        text += "\n(unparsed)" if reply["given"] is None else f"\n(read as {reply['given']})"
    return text


def _turn_text(turn: dict[str, Any]) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", [])]
    return " ".join(filter(None, [f"{turn['role']}:", turn["content"], *calls]))


def reply_fields(item: Item, name: str) -> list[tuple[str, str]]:
    """Return a heading and a text for each of an item's replies."""
    if len(item.replies) == 1:
        return [(name, reply_text(item.replies[0]))]
    fields = []
    for reply in item.replies:
        seed = "" if reply["seed"] is None else f", seed {reply['seed']}"
        fields.append((f"{name}{seed} ({reply['score']:.3g})", reply_text(reply)))
    return fields


def answer_text(item: Item) -> str:
    """Return the item's gold, with each further reference on a line of its own."""
    alternatives = item.replies[0].get("alternatives", []) if item.replies else []
    return "\nor: ".join([item.answer or "", *alternatives])


def item_block(heading: str, item: Item, replies: list[tuple[str, str]]) -> str:
    """Return an item as lines for the terminal. All its text is indented, so that none can pass for a heading."""
    fields = [(name, text) for name, text in (("prompt", item.prompt), ("answer", answer_text(item))) if text] + replies
    width = max((len(name) for name, _ in fields), default=0)
    lines = [f"{item.id}  {heading}"]
    for name, text in fields:
        first, *others = harmless(text).splitlines() or [""]
        lines += [f"  {name:<{width}}  {first}", *(f"{'':<{width}}{INDENT}{line}" for line in others)]
    return harmless("\n".join(lines)) + "\n"
