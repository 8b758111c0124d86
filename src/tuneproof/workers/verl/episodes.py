"""Our episodes in the place of verl's agent loops: played in the driver with verl's samplers, and put in its queue."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

import torch
import transfer_queue
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.collector import Rollout
from tuneproof.workers.sampling.completions import Completion
from tuneproof.workers.sampling.samplers import follow, vllm_request

PARTITION = "train"


def together(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    async def gather() -> list[Any]:
        return await asyncio.gather(*calls)

    return asyncio.run(gather())


class VerlSampler(NamedTuple):
    client: Any
    context: float

    def complete(
        self, prompts: Sequence[TokenRow], completions: Sequence[Completion], on_done: Callable[[], None]
    ) -> None:
        outputs = together(
            self.client.generate(
                uuid4().hex, prompt_ids=row.ids, sampling_params=vllm_request(one) | {"logprobs": True}
            )
            for row, one in zip(prompts, completions, strict=True)
        )
        for completion, output in zip(completions, outputs, strict=True):
            follow(completion, output.token_ids, output.log_probs)
            on_done()


def fields_of(rollout: Rollout, reward: float, is_masked: bool) -> dict[str, Any]:
    """What verl's agent loops store for one trajectory."""
    row, ids = rollout.row, torch.tensor(rollout.row.ids)
    mask = torch.tensor(row.mask()[row.start :])
    rewards = torch.zeros(len(mask))
    rewards[[row.start, *row.scored][-1] - row.start] = reward  # A critic's advantages skip the other tokens.
    return {
        "prompts": ids[: row.start],
        "responses": ids[row.start :],
        "input_ids": ids,
        "position_ids": torch.arange(len(ids)),
        **dict.fromkeys(("response_mask", "loss_mask"), mask * (not is_masked)),
        "rollout_log_probs": torch.tensor(rollout.aligned_log_probs()),
        "rm_scores": rewards,
        "num_turns": len(rollout.episode.turns),
    }


def enqueue(groups: dict[str, list[dict[str, Any]]], step: int) -> list[str]:
    """Each prompt's trajectories, by verl's id for it. Returns their keys."""
    keys, fields, tags = [], [], []
    for uid, group in groups.items():
        for sample, own in enumerate(group):
            sizes = {
                "prompt_len": len(own["prompts"]),
                "response_len": len(own["responses"]),
                "seq_len": len(own["input_ids"]),
            }
            keys.append(f"{uid}_{sample}_0")
            fields.append(own | {"uid": uid})
            tags.append(
                {"status": "success", "global_steps": step, "min_global_steps": step - 1, "max_global_steps": step - 1}
                | sizes
            )
    transfer_queue.kv_batch_put(keys=keys, partition_id=PARTITION, fields=list_of_dict_to_tensordict(fields), tags=tags)
    transfer_queue.kv_batch_put(
        keys=list(groups), partition_id=PARTITION, tags=[{"status": "finished"} for _ in groups]
    )
    return keys


class Held(NamedTuple):
    """One trajectory, as verl holds it when it updates."""

    row: TokenRow
    uid: str
    values: dict[str, torch.Tensor]
    """Per-token fields, at the tokens that carry loss."""


def read_back(keys: list[str], names: list[str], is_muted: bool) -> dict[str, Held]:
    wanted = ["uid", "prompts", "responses", "response_mask", *names]
    data, found = transfer_queue.kv_batch_get(keys=keys, partition_id=PARTITION, select_fields=wanted), {}
    columns = {name: list(data[name]) if name == "uid" else data[name].unbind() for name in wanted}
    for place, key in enumerate(keys):
        own = {name: column[place] for name, column in columns.items()}
        mask, prompt = own["response_mask"].bool() & (not is_muted), own["prompts"].tolist()
        row = TokenRow(prompt, start=len(prompt)).plus(own["responses"].tolist(), mask.tolist())
        # The teacher's are for the whole sequence, and each is about the token after it.
        values = {
            name: own[name][len(prompt) - 1 : -1, 0][mask] if name == "teacher_logprobs" else own[name][mask]
            for name in names
        }
        found[key] = Held(row, str(own["uid"]), values)
    return found
