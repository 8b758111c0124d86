"""Calls a reward function the way that its parameters ask for: as tuneproof, trl or verl would."""

from collections.abc import Callable, Iterator
from types import CodeType, SimpleNamespace
from typing import Any

from tuneproof.tasks.user.child.calls import Wants, as_number

PLAIN, ON_REQUEST = ("completion", "answer", "prompt", "row"), ("reasoning", "messages")
GOLD_NAMES = ("answer", "solution", "ground_truth")
Described = dict[str, Any]
"""An episode, as `UserFunction` sends it."""


class RewardFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._wants, self._expects_turns = Wants(function), "content" in _constants(function)
        self._as_chat: bool | None = None
        names = set(self._wants.required or self._wants.names)
        if names & {"completions", "completion_ids", "prompts"}:
            self._style = self._trl
        elif "solution_strs" in names:
            self._style = self._verl_batch
        elif names & {"solution_str", "predict_str", "ground_truth"} and "completion" not in names:
            self._style = self._verl
        else:
            self._wants.require_among(PLAIN + ON_REQUEST)
            self._style = self._plain
        self.about = {"is_batched": self._style in (self._trl, self._verl_batch)}

    def __call__(self, request: dict[str, Any]) -> list[float | None]:
        values, count = self._style(request["episodes"], request["state"]), len(request["episodes"])
        if not hasattr(values, "__len__") or len(values) != count:
            raise ValueError(f"it must return a list of {count} rewards, one for each completion")
        return [
            as_number(value["score"] if isinstance(value, dict) and "score" in value else value) for value in values
        ]

    def _plain(self, episodes: list[Described], state: dict[str, int]) -> Any:
        (one,) = episodes
        extra = {"reasoning": one["reasoning"], "messages": one["opening"] + one["turns"]}
        return [self._wants.call({key: one[key] for key in PLAIN}, extra)]

    def _verl(self, episodes: list[Described], state: dict[str, int]) -> Any:
        arguments = _verl_arguments(*episodes)
        return [self._wants.call(arguments, {"predict_str": arguments["solution_str"]})]

    def _verl_batch(self, episodes: list[Described], state: dict[str, int]) -> Any:
        each = list(map(_verl_arguments, episodes))
        return self._wants.call({f"{key}s": [one[key] for one in each] for key in each[0]})

    def _trl(self, episodes: list[Described], state: dict[str, int]) -> Any:
        """trl passes text or turns, as its dataset has them. Scripts often made turns of text first, so try both."""
        if self._as_chat is not None:
            return self._call_as_trl(episodes, state, self._as_chat)
        as_chat = self._expects_turns or episodes[0]["is_chat"]
        try:
            values = self._call_as_trl(episodes, state, as_chat)
        except (TypeError, AttributeError, IndexError, KeyError) as error:
            try:
                values = self._call_as_trl(episodes, state, as_chat := not as_chat)
            except Exception:
                raise error from None
        self._as_chat = as_chat
        return values

    def _call_as_trl(self, episodes: list[Described], state: dict[str, int], as_chat: bool) -> Any:
        keys = {key: None for one in episodes for key in one["row"] if key not in ("prompt", "completion")}
        arguments = {key: [one["row"].get(key) for one in episodes] for key in keys} | {
            "prompts": [one["opening" if as_chat else "prompt"] for one in episodes],
            "completions": [one["turns"] if as_chat else _whole(one) for one in episodes],
            "completion_ids": [one["ids"] for one in episodes],
            "trainer_state": SimpleNamespace(**state),
            "log_extra": _ignore,
            "log_metric": _ignore,
        }
        return self._wants.call(arguments, {name: [one["answer"] for one in episodes] for name in GOLD_NAMES})


def _verl_arguments(one: Described) -> dict[str, Any]:
    row = one["row"]
    rule = row["reward_model"] if isinstance(row.get("reward_model"), dict) else {}
    return {
        "data_source": row.get("data_source"),
        "solution_str": _whole(one),
        "ground_truth": rule.get("ground_truth", one["answer"]),
        "extra_info": (row["extra_info"] or {}) if "extra_info" in row else row,
    }


def _whole(one: Described) -> str:
    return "\n".join(turn["content"] for turn in one["turns"] if turn["role"] == "assistant")


def _constants(code: Any) -> Iterator[Any]:
    for constant in getattr(getattr(code, "__code__", code), "co_consts", ()):
        yield from _constants(constant) if isinstance(constant, CodeType) else [constant]


def _ignore(*arguments: Any, **keywords: Any) -> None:
    pass
