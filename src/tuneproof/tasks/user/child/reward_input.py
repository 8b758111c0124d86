"""Finds whether a reward written for trl takes turns or text, by trying both. `RewardHandler` calls this.

trl passes turns where the data is a chat. But users' own programs often made turns of plain data first, so the data
alone does not tell.
"""

import math
import random
from collections.abc import Callable
from typing import Any, Literal

RewardInput = Literal["turns", "text"]
SentEpisode = dict[str, Any]
"""An episode as `UserFunction` sends it."""
Reward = Callable[[list[SentEpisode], RewardInput], list[float | None]]


def find_input(
    reward: Reward, golds: list[SentEpisode], others: list[SentEpisode], is_interactive: bool
) -> RewardInput:
    """Choose the form in which the function runs and tells the golds from the other replies to the same prompts."""
    attempts: dict[RewardInput, _Attempt] = {
        "turns": _Attempt(reward, "turns", golds, others),
        "text": _Attempt(reward, "text", golds, others),
    }
    usual: RewardInput = "turns" if golds[0]["is_chat"] or attempts["turns"].reads_content else "text"
    # Where there are several turns, a function may need those that only a real episode has.
    if not (is_interactive or any(attempt.runs for attempt in attempts.values())):
        raise attempts[usual].errors[0]
    implied = max(attempts, key=lambda form: (attempts[form].runs, form == usual))
    best = max(attempts, key=lambda form: (attempts[form].runs, attempts[form].tells_apart, form == implied))
    return implied if is_interactive else best


class _Attempt:
    """Calls the function in one form: once on the golds, and once on the other replies."""

    def __init__(self, reward: Reward, form: RewardInput, golds: list[SentEpisode], others: list[SentEpisode]) -> None:
        self._reward, self._form = reward, form
        self.errors: list[Exception] = []
        self.reads_content = False
        gold_scores, other_scores = self._scores(golds), self._scores(others)
        self.runs = 2 - len(self.errors)
        self.tells_apart = not self.errors and gold_scores != other_scores
        """Which it prefers does not count: a reward for brevity or format may well put a gold last."""

    def _scores(self, episodes: list[SentEpisode]) -> list[float]:
        watched = [
            episode | {key: [_WatchedTurn(turn, self) for turn in episode[key]] for key in ("opening", "turns")}
            for episode in episodes
        ]
        random.seed(0)
        try:
            scores = self._reward(watched, self._form)
        except Exception as error:
            self.errors.append(error)
            return []
        return [score if score is not None and math.isfinite(score) else 0.0 for score in scores]


class _WatchedTurn(dict[str, Any]):
    """Notes that its content was read. A function that catches its own errors may give no other sign."""

    def __init__(self, turn: dict[str, Any], attempt: _Attempt) -> None:
        super().__init__(turn)
        self._attempt = attempt

    def __getitem__(self, key: str) -> Any:
        self._attempt.reads_content |= key == "content"
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __reduce__(self) -> tuple[Any, ...]:
        """Be pickled as a plain turn, for a function that hands its work to other processes."""
        return dict, (dict(self),)
