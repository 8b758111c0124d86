"""A language model as a `Scorer`, whose calls are cached and counted."""

from collections.abc import Callable, Sequence
from typing import Any

from tuneproof.errors import InputError
from tuneproof.stages.scores import AGREEMENT, JudgeCalls
from tuneproof.stages.stage import ScoringStage
from tuneproof.storage import CHECKPOINTS, digest
from tuneproof.tasks.contract import Episode, Score, StepInfo
from tuneproof.tasks.judge import question
from tuneproof.tasks.judge_trial import Agreement
from tuneproof.workers.sampling.reply_cache import ReplyCache
from tuneproof.workers.sampling.verdicts import VERDICT_TOKENS, local_verdicts, served_verdicts

BATCH = 96
"""Verdicts go into the cache that all stages share after this many calls. Until then, the stage keeps a completions
server's replies, which are too large to keep for good."""


class Judge:
    """Scores a reply with the probability of the verdict Yes. A call that fails raises, and is never a 0."""

    def __init__(
        self, stage: ScoringStage, role: str, on_progress: Callable[[int, int], None] = lambda *_: None
    ) -> None:
        self._recipe, self._access, self._on_progress = stage.recipe.judges[role], stage.judges[role], on_progress
        runtime, server = stage.runtime, self._access.server
        assert runtime
        self._unshared = ReplyCache(stage.folder / CHECKPOINTS / f"{role} replies.jsonl")
        if server:
            self.verdicts = served_verdicts(server, role, stage.files.get(role), self._unshared)
            place: Any = [self.verdicts.options]
        else:
            self.verdicts = local_verdicts(stage.files[role], runtime)
            place = [runtime.device, runtime.precision, *map(runtime.software.get, ("torch", "transformers"))]
        name = digest([self._recipe.plain(), place, self.verdicts.source])[:32]
        self._cache = ReplyCache(self._access.cache / f"{name}.jsonl")

    def __call__(self, episodes: Sequence[Episode], step_info: StepInfo) -> list[Score]:
        questions = list(map(self._encoded_question, episodes))
        keys = [digest(encoded)[:32] for encoded in questions]
        by_key = dict(zip(keys, questions, strict=True))
        unknown = [(key, encoded) for key, encoded in by_key.items() if key not in self._cache.replies]
        for start in range(0, len(unknown), BATCH):
            self._on_progress(start, len(unknown))
            batch = dict(unknown[start : start + BATCH])
            self._cache.add(dict(zip(batch, self.verdicts.ask(list(batch.values())), strict=True)))
            self._count(JudgeCalls(calls=len(batch)))
            self._unshared.clear()
        self._count(JudgeCalls(cached=len(keys) - len(unknown)))
        return [Score(self._cache.replies[key]) for key in keys]

    def _encoded_question(self, episode: Episode) -> Sequence[Any]:
        ids = self.verdicts.encode(question(episode, self._recipe.rubric, self._recipe.references, self.verdicts.quote))
        if len(ids) + VERDICT_TOKENS > self.verdicts.context:  # Cutting it would have part of the reply go unjudged.
            raise InputError(
                f"judge: its question about the example at {episode.example.place} has {len(ids)} tokens, and with a "
                f"verdict passes its context of {self.verdicts.context}. Lower `max_new_tokens`, shorten the rubric "
                "or the example, or name a judge with a longer context."
            )
        return ids

    def _count(self, more: JudgeCalls) -> None:
        """Add to the stage's count, which includes its earlier attempts."""
        path = self._access.calls
        JudgeCalls.total([more, JudgeCalls.read(path)] if path.exists() else [more]).write(path)


def open_judge(stage: ScoringStage, role: str) -> Judge:
    """Return the stage's judge in that role, if it still is the judge that passed the trial."""
    judge, tried = Judge(stage, role), Agreement.read(stage.judges[role].trial / AGREEMENT).verdicts
    if judge.verdicts.source != tried:
        raise InputError(
            f"judge: it was tried on its verdict's {tried}, but the server now gives {judge.verdicts.source}. "
            "Restore the server, or change the judge's `revision`, so that it is tried and scores again."
        )
    return judge
