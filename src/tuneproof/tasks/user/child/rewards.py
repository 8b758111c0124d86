"""Calls a reward function for `UserFunction`, the way that its parameters ask: as tuneproof, trl or verl would."""

from collections.abc import Callable, Iterator
from types import CodeType, SimpleNamespace
from typing import Any

from tuneproof.tasks.user.child.calls import UserCallable, as_number

PLAIN = ("completion", "answer", "prompt", "row")
ON_REQUEST = ("reasoning", "messages")
GOLD_NAMES = ("answer", "solution", "ground_truth")
SentEpisode = dict[str, Any]
"""This is an episode as `UserFunction` sends it."""


class RewardHandler:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = UserCallable(function)
        self._expects_turns = "content" in _constants(function)
        self._as_chat: bool | None = None
        names = set(self._function.required or self._function.names)
        if names & {"completions", "completion_ids", "prompts"}:
            self._style = self._trl
        elif "solution_strs" in names:
            self._style = self._verl_batch
        elif names & {"solution_str", "predict_str", "ground_truth"} and "completion" not in names:
            self._style = self._verl
        else:
            self._function.require_among(PLAIN + ON_REQUEST)
            self._style = self._plain
        self.description = {"is_batched": self._style in (self._trl, self._verl_batch)}

    def __call__(self, request: dict[str, Any]) -> list[float | None]:
        values = self._style(request["episodes"], request["state"])
        count = len(request["episodes"])
        if not hasattr(values, "__len__") or len(values) != count:
            raise ValueError(f"it must return a list of {count} rewards, one for each completion")
        scores = (value["score"] if isinstance(value, dict) and "score" in value else value for value in values)
        return [as_number(score) for score in scores]

    def _plain(self, episodes: list[SentEpisode], state: dict[str, int]) -> Any:
        (episode,) = episodes
        extra = {"reasoning": episode["reasoning"], "messages": episode["opening"] + episode["turns"]}
        return [self._function.call({key: episode[key] for key in PLAIN}, extra)]

    def _verl(self, episodes: list[SentEpisode], state: dict[str, int]) -> Any:
        arguments = _verl_arguments(*episodes)
        return [self._function.call(arguments, {"predict_str": arguments["solution_str"]})]

    def _verl_batch(self, episodes: list[SentEpisode], state: dict[str, int]) -> Any:
        batch = list(map(_verl_arguments, episodes))
        return self._function.call({f"{key}s": [arguments[key] for arguments in batch] for key in batch[0]})

    def _trl(self, episodes: list[SentEpisode], state: dict[str, int]) -> Any:
        """Pass text or turns, as trl would. Users' own programs often made turns of text first, so try both."""
        if self._as_chat is not None:
            return self._call_as_trl(episodes, state, self._as_chat)
        as_chat = self._expects_turns or episodes[0]["is_chat"]
        try:
            values = self._call_as_trl(episodes, state, as_chat)
        except (TypeError, AttributeError, IndexError, KeyError) as error:
            as_chat = not as_chat
            try:
                values = self._call_as_trl(episodes, state, as_chat)
            except Exception:
                raise error from None
        self._as_chat = as_chat
        return values

    def _call_as_trl(self, episodes: list[SentEpisode], state: dict[str, int], as_chat: bool) -> Any:
        keys = {key: None for episode in episodes for key in episode["row"] if key not in ("prompt", "completion")}
        arguments = {key: [episode["row"].get(key) for episode in episodes] for key in keys} | {
            "prompts": [episode["opening" if as_chat else "prompt"] for episode in episodes],
            "completions": [episode["turns"] if as_chat else _assistant_text(episode) for episode in episodes],
            "completion_ids": [episode["ids"] for episode in episodes],
            "trainer_state": SimpleNamespace(**state),
            "log_extra": lambda *arguments, **keywords: None,
            "log_metric": lambda *arguments, **keywords: None,
        }
        answers = {name: [episode["answer"] for episode in episodes] for name in GOLD_NAMES}
        return self._function.call(arguments, if_named=answers)


def _verl_arguments(episode: SentEpisode) -> dict[str, Any]:
    row = episode["row"]
    rule = row["reward_model"] if isinstance(row.get("reward_model"), dict) else {}
    return {
        "data_source": row.get("data_source"),
        "solution_str": _assistant_text(episode),
        "ground_truth": rule.get("ground_truth", episode["answer"]),
        "extra_info": (row["extra_info"] or {}) if "extra_info" in row else row,
    }


def _assistant_text(episode: SentEpisode) -> str:
    return "\n".join(turn["content"] for turn in episode["turns"] if turn["role"] == "assistant")


def _constants(code: Any) -> Iterator[Any]:
    """Yield the literals in a function's code. One that reads `turn["content"]` was written for turns."""
    for constant in getattr(getattr(code, "__code__", code), "co_consts", ()):
        yield from _constants(constant) if isinstance(constant, CodeType) else [constant]
