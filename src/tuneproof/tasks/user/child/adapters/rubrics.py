"""Adapts a verifiers package whose `load_environment` returns a `SingleTurnEnv`, as those before verifiers 0.4 do."""

import inspect
import json
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

from tuneproof.tasks.user.child.adapters.adapter import Adapter, Attempt, Row, Unfit, range_of, text_turns
from tuneproof.tasks.user.child.calls import awaited

SINGLE_TURN = "Use a SingleTurnEnv whose rubric scores each reply by itself."


class RubricAdapter(Adapter):
    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self._failures: list[Exception] = []
        ranges = [range_of(self._prepare(member)) for member in _members(environment)]
        self._range = min(low for low, _ in ranges), max(high for _, high in ranges)

    def splits(self) -> list[str]:
        train, test = self._environment.build_dataset(), self._environment.build_eval_dataset()
        return ["train", "test"] if train is not None and test is not None else ["train"]

    def rows(self, split: str, episodes: int) -> Iterator[Row]:
        has_train = split == "train" and self._environment.build_dataset() is not None
        for row in self._environment.get_dataset() if has_train else self._environment.get_eval_dataset():
            info = json.loads(row["info"]) if isinstance(row.get("info"), str) else row.get("info")
            if isinstance(info, dict) and info.get("tool_defs"):
                raise Unfit(f"its rows give the model tools. {SINGLE_TURN}")
            yield {"messages": text_turns(row["prompt"]), "answer": row.get("answer"), "fields": row}

    def start(self, fields: dict[str, Any]) -> Attempt:
        return RubricAttempt(self._environment, fields, self._failures)

    def reward_range(self, fields: dict[str, Any]) -> tuple[float, float]:
        return self._range

    def _prepare(self, environment: Any) -> list[float]:
        """Refuse an environment that does not fit, watch its reward functions, and return their weights."""
        import verifiers as vf

        kind = type(environment).__name__
        if getattr(environment, "tool_defs", None):
            raise Unfit(f"{kind} gives the model tools. {SINGLE_TURN}")
        if getattr(environment, "max_turns", None) != 1:
            raise Unfit(f"{kind} takes several turns. {SINGLE_TURN}")
        if environment.message_type != "chat":
            raise Unfit("its prompts are to be continued without a chat template. Use an environment for chat.")
        weights = []
        for rubric in _rubrics(environment.rubric):
            if isinstance(rubric, vf.JudgeRubric):
                raise Unfit(f"a served judge scores it. {SINGLE_TURN}")
            if rubric.has_group_rewards:
                raise Unfit(f"a reward function compares the replies of a group. {SINGLE_TURN}")
            pairs = zip(rubric.funcs, rubric.weights, strict=True)
            rubric.funcs = [self._watched(function) if weight else function for function, weight in pairs]
            weights += rubric.weights
        if not any(weights):
            raise Unfit("its rubric has no reward function with a weight. Give it one.")
        return weights

    def _watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """verifiers 0.3 scores 0 where a reward function raises or returns no number, so note what went wrong."""

        @wraps(function)
        async def watched(**arguments: Any) -> float:
            try:
                result = function(**arguments)
                return float(await result if inspect.isawaitable(result) else result)
            except Exception as error:
                self._failures.append(error)
                return 0.0

        return watched


class RubricAttempt(Attempt):
    """Runs verifiers' own rollout on the reply, so that reward functions find the `state` that they expect."""

    def __init__(self, environment: Any, row: dict[str, Any], failures: list[Exception]) -> None:
        self._environment, self._row, self._failures = environment, row, failures

    def finish(self, reply: str, is_truncated: bool) -> float:
        self._failures.clear()
        client = _replaying_client()((reply, is_truncated))
        state = awaited(self._environment.rollout(self._row, client, "tuneproof", {}))
        if state["error"]:
            raise state["error"]
        awaited(self._environment.rubric.score_rollout(state))
        awaited(self._environment.rubric.cleanup(state))
        if self._failures:
            raise self._failures[0]
        return float(state["reward"])


@cache
def _replaying_client() -> Any:
    """Return the class of a verifiers client that answers with the reply that it was made with."""
    from verifiers.clients import Client
    from verifiers.types import Response, ResponseMessage

    class ReplayingClient(Client):
        async def get_response(self, prompt: Any, **settings: Any) -> Any:
            reply, is_truncated = self.client
            reason = "length" if is_truncated else "stop"
            message = ResponseMessage(content=reply, finish_reason=reason, is_truncated=is_truncated)
            return Response(id="reply", created=0, model="tuneproof", message=message)

    ReplayingClient.__abstractmethods__ = frozenset()  # The others translate for a provider's API.
    return ReplayingClient


def _members(environment: Any) -> list[Any]:
    """Return the environments of an `EnvGroup`, or else the one."""
    import verifiers as vf

    if isinstance(environment, vf.EnvGroup):
        return [member for part in environment.envs for member in _members(part)]
    return [environment]


def _rubrics(rubric: Any) -> list[Any]:
    import verifiers as vf

    if isinstance(rubric, vf.RubricGroup):
        return [member for part in rubric.rubrics for member in _rubrics(part)]
    return [rubric]
