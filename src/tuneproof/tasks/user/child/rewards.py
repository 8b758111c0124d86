"""Calls a reward function for `UserFunction`, the way that its parameters ask: as tuneproof, trl or verl would."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tuneproof.tasks.user.child.calls import UserCallable, as_number
from tuneproof.tasks.user.child.reward_input import SentEpisode, find_input

PLAIN = ("completion", "answer", "prompt", "row")
ON_REQUEST = ("reasoning", "messages")
GOLD_NAMES = ("answer", "solution", "ground_truth")
WITHOUT_THE_ROW = ("completion", "prompt", *ON_REQUEST, "completions", "prompts", "completion_ids", "solution_str")


class RewardHandler:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = UserCallable(function)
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
        self.description = {
            "is_batched": self._style in (self._trl, self._verl_batch),
            "is_for_trl": self._style == self._trl,
            "takes_gold": self._takes_gold(),
        }

    def _takes_gold(self) -> bool | None:
        names = set(self._function.names)
        if names & {*GOLD_NAMES, "ground_truths"}:
            return True
        return None if self._function.has_kwargs or names - set(WITHOUT_THE_ROW) else False

    def __call__(self, request: dict[str, Any]) -> Any:
        """Return the scores of a request's `episodes`. For one with `golds` too, return which input to pass."""
        if "golds" not in request:
            return self._scores(request["episodes"], request)
        return find_input(
            lambda episodes, form: self._scores(episodes, request | {"input": form}),
            request["golds"],
            request["episodes"],
            request["is_interactive"],
        )

    def _scores(self, episodes: list[SentEpisode], request: dict[str, Any]) -> list[float | None]:
        values, count = self._style(episodes, request), len(episodes)
        if not hasattr(values, "__len__") or len(values) != count:
            raise ValueError(f"it must return a list of {count} rewards, one for each completion")
        scores = (value["score"] if isinstance(value, dict) and "score" in value else value for value in values)
        return [as_number(score) for score in scores]

    def _plain(self, episodes: list[SentEpisode], request: dict[str, Any]) -> Any:
        (episode,) = episodes
        extra = {"reasoning": episode["reasoning"], "messages": episode["opening"] + episode["turns"]}
        return [self._function.call({key: episode[key] for key in PLAIN}, extra)]

    def _verl(self, episodes: list[SentEpisode], request: dict[str, Any]) -> Any:
        arguments = _verl_arguments(*episodes)
        return [self._function.call(arguments, {"predict_str": arguments["solution_str"]})]

    def _verl_batch(self, episodes: list[SentEpisode], request: dict[str, Any]) -> Any:
        batch = list(map(_verl_arguments, episodes))
        return self._function.call({f"{key}s": [arguments[key] for arguments in batch] for key in batch[0]})

    def _trl(self, episodes: list[SentEpisode], request: dict[str, Any]) -> Any:
        as_chat = request["input"] == "turns"
        keys = {key: None for episode in episodes for key in episode["row"] if key not in ("prompt", "completion")}
        arguments = {key: [episode["row"].get(key) for episode in episodes] for key in keys} | {
            "prompts": [episode["opening" if as_chat else "prompt"] for episode in episodes],
            "completions": [episode["turns"] if as_chat else _assistant_text(episode) for episode in episodes],
            "completion_ids": [episode["ids"] for episode in episodes],
            "trainer_state": SimpleNamespace(**request["state"]),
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
