"""Scores episodes with a user's function, for `open_scorer`. It runs in a child process: see child/rewards.py."""

from collections.abc import Sequence
from typing import Any

from tuneproof.tasks.contract import Episode, Score, StepInfo
from tuneproof.tasks.replies import split_reasoning
from tuneproof.tasks.user.code import UserCode
from tuneproof.tasks.user.process import Stalled, UserProcess


class UserFunction:
    def __init__(self, code: UserCode, seconds: float) -> None:
        self._code, self._seconds = code, seconds
        self._process = UserProcess("reward", [code], seconds)

    def __call__(self, episodes: Sequence[Episode], step_info: StepInfo) -> list[Score]:
        # Where the model's output is run, each episode answers for its own time.
        is_batched = self._process.description["is_batched"] and not self._code.sandboxed
        size = max(1, len(episodes)) if is_batched else 1
        batches = {start: episodes[start : start + size] for start in range(0, len(episodes), size)}
        return [score for start, batch in batches.items() for score in self._score(batch, start, step_info)]

    def close(self) -> None:
        self._process.close()

    def _score(self, batch: Sequence[Episode], start: int, step_info: StepInfo) -> list[Score]:
        request = {
            "seed": f"{step_info.seed}/{start}",
            "episodes": list(map(self._describe, batch)),
            "state": {"global_step": step_info.step, "max_steps": step_info.steps},
        }
        when = f"on the {'example at' if len(batch) == 1 else 'batch that starts with'} {batch[0].example.place}"
        try:
            return list(map(Score, self._process.ask(request, when, self._seconds * len(batch))))
        except Stalled:
            if not self._code.sandboxed:
                raise
        self.close()  # The model's output hung or crashed the process, so this is a wrong answer. Start afresh.
        self._process = UserProcess("reward", [self._code], self._seconds)
        return [Score(0.0, timed_out=True)]

    def _describe(self, episode: Episode) -> dict[str, Any]:
        example = episode.example
        turns = [turn.as_chat() for turn in episode.turns]
        if self._code.hides_reasoning == "always":
            turns = [turn | {"content": split_reasoning(turn["content"])[1]} for turn in turns]
        return {
            "completion": episode.reply if self._code.hides_reasoning == "never" else episode.final,
            "answer": example.answer,
            "prompt": example.prompt,
            "row": example.plain()["row"],
            "reasoning": split_reasoning(episode.reply)[0],
            "opening": [turn.as_chat() for turn in example.messages],
            "turns": turns,
            "ids": episode.ids,
            "is_chat": example.is_chat or self._code.is_interactive,
        }
