"""Scores episodes with a user's function, for `open_scorer`. It runs in a child process: see child/rewards.py."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tuneproof.data.example import Example
from tuneproof.tasks.contract import Episode, Score, StepInfo
from tuneproof.tasks.replies import split_reasoning
from tuneproof.tasks.user.child.reward_input import RewardInput
from tuneproof.tasks.user.code import UserCode
from tuneproof.tasks.user.process import Stalled, UserProcess

TRIED_GOLDS = 4
WRONG_REPLY = "I cannot tell what the answer is."


class UserFunction:
    def __init__(self, code: UserCode, seconds: float) -> None:
        self._code, self._seconds = code, seconds
        self._process = UserProcess("reward", [code], seconds)
        self.is_for_trl: bool = self._process.description["is_for_trl"]
        self.takes_gold: bool | None = self._process.description["takes_gold"]
        """None if its parameters do not tell, because it gets the row's columns."""
        self._input = code.reward_input

    def __call__(self, episodes: Sequence[Episode], step_info: StepInfo) -> list[Score]:
        # Where the model's output is run, each episode answers for its own time.
        is_batched = self._process.description["is_batched"] and not self._code.sandboxed
        size = max(1, len(episodes)) if is_batched else 1
        batches = {start: episodes[start : start + size] for start in range(0, len(episodes), size)}
        return [score for start, batch in batches.items() for score in self._score(batch, start, step_info)]

    @property
    def is_undecided(self) -> bool:
        return self.is_for_trl and self._input is None

    def try_on_golds(self, examples: Sequence[Example]) -> RewardInput:
        """Find whether a function for trl takes turns or text, from its scores of the golds and of a wrong reply."""
        episodes = [with_ids(Episode.replying(example, WRONG_REPLY)) for example in examples]
        when = f"as turns and as text (`reward_input` can name one), on the golds from {examples[0].place} on"
        return self._find_input(episodes, StepInfo(), when)

    def close(self) -> None:
        self._process.close()

    def _score(self, batch: Sequence[Episode], start: int, step_info: StepInfo) -> list[Score]:
        when = f"on the {'example at' if len(batch) == 1 else 'batch that starts with'} {batch[0].example.place}"
        try:
            if self.is_undecided:  # No plan could try it. It gets the whole batch, since it may count on its groups.
                self._input = self._find_input(batch, step_info, when)
            request = self._request(batch, start, step_info) | {"input": self._input}
            return list(map(Score, self._process.ask(request, when, self._seconds * len(batch))))
        except Stalled:
            if not self._code.sandboxed:
                raise
        self.close()  # The model's output hung or crashed the process, so this is a wrong answer. Start afresh.
        self._process = UserProcess("reward", [self._code], self._seconds)
        return [Score(0.0, timed_out=True)]

    def _find_input(self, episodes: Sequence[Episode], step_info: StepInfo, when: str) -> RewardInput:
        golds = [with_ids(Episode.gold(each.example)) if each.example.target else each for each in episodes]
        with_golds = {"golds": list(map(self._describe, golds)), "is_interactive": self._code.is_interactive}
        seconds = self._seconds * 4 * len(episodes)  # Each gold and each other reply is scored in both forms.
        form: RewardInput = self._process.ask(self._request(episodes, 0, step_info) | with_golds, when, seconds)
        return form

    def _request(self, episodes: Sequence[Episode], start: int, step_info: StepInfo) -> dict[str, Any]:
        return {
            "seed": f"{step_info.seed}/{start}",
            "episodes": list(map(self._describe, episodes)),
            "state": {"global_step": step_info.step, "max_steps": step_info.steps},
        }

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


def with_ids(episode: Episode) -> Episode:
    """Give a reply that no model sampled a token for each word, because a reward may divide by their number."""
    return replace(episode, ids=[0] * max(1, len(episode.reply.split())))
