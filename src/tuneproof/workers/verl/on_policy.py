"""The base of verl's GRPO, PPO and OPD trainers: its synchronous PPO trainer, with our rollouts and evidence.

In each step, `generate_sequences` collects the rollouts in the driver, with verl's samplers, and puts them in verl's
transfer queue as trajectories. verl computes log-probs and advantages. `_update_actor` then reads the trajectories
back, lets verl update the policy, and records the step.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import chain
from typing import Any, NamedTuple
from uuid import uuid4

import torch
import transfer_queue
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage, register_adv_est
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils.config import omega_conf_to_dataclass, validate_config
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from tuneproof.proof.evidence import Leads, is_flat
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.stages.stage import TrainStage
from tuneproof.workers.contract import Outputs, Reporter
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.collector import Rollout
from tuneproof.workers.rollouts.environments import environment_for
from tuneproof.workers.sampling.completions import Completion
from tuneproof.workers.sampling.samplers import follow, vllm_request
from tuneproof.workers.training.event_log import LoggedSample
from tuneproof.workers.training.validation import train_and_validate
from tuneproof.workers.verl.card_shares import card_shares, micro_batch_tokens
from tuneproof.workers.verl.cluster import call_engines, cluster_card_bytes, ray_cluster
from tuneproof.workers.verl.training import VerlTraining, compose_config, update_config
from tuneproof.workers.verl.translation import ADVANTAGES, VerlInputs, VerlSettings, on_policy_settings

PARTITION = "train"
TRL_EPSILON = 1e-4

Trajectory = dict[str, Any]
"""The fields that verl's agent loops store for one rollout."""


class StoredTrajectory(NamedTuple):
    """A trajectory as verl holds it at the update. `values` has per-token fields, at the tokens with loss."""

    row: TokenRow
    prompt_id: str
    values: dict[str, torch.Tensor]


class VerlOnPolicyTrainer(PPOTrainerSync):
    """A method subclasses this, and writes `method_settings`, `trajectories` and `step_evidence`. See `grpo.py`."""

    evidence_fields: tuple[str, ...] = ()
    """`step_evidence` reads these per-token fields, beside the policy's and the sampler's log-probs."""

    def __init__(self, config: Any, training: VerlTraining) -> None:
        super().__init__(config)
        self.training = training

    @staticmethod
    def method_settings(recipe: TrainRecipe, inputs: VerlInputs) -> VerlSettings:
        """Return what this method adds to, or changes in, `on_policy_settings`."""
        raise NotImplementedError

    def sample(self, indices: list[int]) -> list[Rollout]:
        """Return the rollouts to train on, given the index of each row's planned example."""
        return self.training.collect_rollouts(self.collector, indices, self.global_steps - 1)

    def trajectories(self, rollouts: Sequence[Rollout]) -> list[Trajectory]:
        """Score the step's rollouts, and return a trajectory for each."""
        raise NotImplementedError

    def step_evidence(self, stored: Sequence[StoredTrajectory]) -> dict[str, Any]:
        """Return the method's own fields of the step's `Step`."""
        raise NotImplementedError

    @classmethod
    def configure(cls, recipe: TrainRecipe, inputs: VerlInputs) -> Any:
        """Return verl's config, which verl has instantiated and validated before anything starts."""
        config = compose_config("ppo_trainer", on_policy_settings(recipe, inputs) | cls.method_settings(recipe, inputs))
        for part in (config.actor_rollout_ref.model, config.actor_rollout_ref.rollout, config.distillation):
            omega_conf_to_dataclass(part)
        if need_critic(config):
            omega_conf_to_dataclass(config.critic)
        checked = copy.deepcopy(config)
        if not find_spec("vllm"):  # With LoRA, the validation imports it.
            checked.actor_rollout_ref.rollout.name = "absent"
        validate_config(checked, need_reference_policy(config), need_critic(config))
        return config

    @classmethod
    def run(cls, stage: TrainStage, progress: Reporter, **arguments: Any) -> Outputs:
        """Train the stage from start to end. `arguments` go to the trainer's constructor."""
        return train_and_validate(stage, progress, partial(cls._train_on_a_cluster, stage, progress, arguments))

    @classmethod
    def _train_on_a_cluster(cls, stage: TrainStage, progress: Reporter, arguments: dict[str, Any]) -> Outputs:
        with environment_for(stage) as environment:
            training = VerlTraining(stage, progress, environment)
            inputs = training.write_inputs(training.order)
            config = cls.configure(stage.recipe, inputs)
            with ray_cluster(stage, progress):
                if inputs.sampler == "vllm":
                    card, has_critic = cluster_card_bytes(), need_critic(config)
                    inputs = inputs._replace(token_budget=micro_batch_tokens(stage.recipe, inputs, has_critic, card))
                    shares = card_shares(stage.recipe, inputs, has_critic, card)
                    config = update_config(cls.configure(stage.recipe, inputs), shares)
                transfer_queue.init(config.transfer_queue)
                try:
                    trainer = cls(config, training, **arguments)
                    trainer.init()
                    outputs = training.train(trainer.actor_rollout_wg, trainer.take_all_steps, trainer.servers())
                    trainer.logger.finish()
                    return outputs
                finally:
                    transfer_queue.close()

    def servers(self) -> list[Any]:
        """Return the actors that sample, and those of a teacher."""
        teachers = self.teacher_model_manager.server_handles.values() if self.teacher_model_manager else []
        return list(chain(self.llm_server_manager.server_handles, *teachers))

    def take_all_steps(self) -> None:
        self.fit(self)  # The trainer is its own agent loop manager, so verl calls its `generate_sequences`.
        self.checkpoint_manager.sleep_replicas()  # The probe needs the memory that the samplers hold while awake.

    def on_train_begin(self) -> None:
        context = self.config.actor_rollout_ref.rollout.max_model_len - 1
        self.collector = self.training.collector_with(VerlSampler(self.get_llm_client(), context))
        self.training.event_log.clock.restart()

    def generate_sequences(self, prompts: Any) -> None:
        size = self.training.group_size
        indices = [int(index) for index in prompts["raw_prompt"] for _ in range(size)]
        self.rollouts = self.sample(indices)
        trajectories = self.trajectories(self.rollouts)
        self._is_muted = not any(trajectory["response_mask"].any() for trajectory in trajectories)
        if self._is_muted:  # verl fails on a batch without loss, so all tokens get one, and the engines make it 0.
            for trajectory in trajectories:
                trajectory["response_mask"] = trajectory["loss_mask"] = torch.ones_like(trajectory["response_mask"])
        groups = {uid: trajectories[index * size : (index + 1) * size] for index, uid in enumerate(prompts["uid"])}
        self._keys = _enqueue(groups, self.global_steps)

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        fields = ["old_log_probs", "rollout_log_probs", *self.evidence_fields]
        by_key = _read_back(list(batch.keys), fields, self._is_muted)
        # This restores the rollouts' order. Anything that verl added stays in, so that the proof sees it.
        stored = [by_key.pop(key) for key in self._keys if key in by_key] + list(by_key.values())
        rows = [trajectory.row for trajectory in stored]
        self.training.before_update(rows)
        leads: dict[str, Any] = self._leads(stored)
        call_engines(self.actor_rollout_wg, "mute", self._is_muted)
        batch = super()._update_actor(batch, metrics)
        call_engines(self.actor_rollout_wg, "mute", False)
        gaps = log_prob_gaps(stored, "old_log_probs", "rollout_log_probs").abs()
        self.training.after_update(
            rows,
            loss=float(metrics["actor/loss"]),
            grad_norm=float(metrics["actor/grad_norm"]),
            sampler_gap=gaps.mean().item() if len(gaps) else None,
            **leads,
            **self.step_evidence(stored),
        )
        return batch

    def _leads(self, stored: Sequence[StoredTrajectory]) -> dict[str, Leads | None]:
        """Compare the policy with the KL reference before the first update, and with the sampler before the last."""
        samples: dict[str, list[LoggedSample]] = {}
        if self.global_steps == 1 and "ref_log_prob" in self.evidence_fields:
            samples["reference_leads"] = [(row, values["ref_log_prob"].tolist()) for row, _, values in stored]
        if self.global_steps == self.training.recipe.settings.steps:
            samples["sampler_leads"] = [(rollout.row, rollout.log_probs) for rollout in self.rollouts]
        temperature = self.config.actor_rollout_ref.rollout.temperature
        return {field: self.training.event_log.leads_of(logged, temperature) for field, logged in samples.items()}

    def _save_checkpoint(self) -> None:
        with self.training.event_log.clock.paused():
            super()._save_checkpoint()
            self.training.after_saving(self.global_steps)


class VerlSampler(NamedTuple):
    """A `Sampler` that asks verl's rollout servers."""

    client: Any
    context: float

    def complete(
        self, prompts: Sequence[TokenRow], completions: Sequence[Completion], on_done: Callable[[], None]
    ) -> None:
        await_all(self._sample(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True))
        for _ in completions:
            on_done()

    async def _sample(self, prompt: TokenRow, completion: Completion) -> None:
        rules = completion.rules
        await self._extend(prompt, completion, stop=list(rules.stop))
        if not completion.is_done:  # vLLM also ends at a stop string inside a thought, where it does not count.
            rest = rules.max_new_tokens - len(completion.ids)
            await self._extend(prompt, completion, max_tokens=rest, seed=completion.seed + 1)
        if not completion.is_done:
            raise RuntimeError(f"the sampler gave up after {len(completion.ids)} tokens, with no stop among them")

    async def _extend(self, prompt: TokenRow, completion: Completion, **changes: Any) -> None:
        ids, request = [*prompt.ids, *completion.ids], vllm_request(completion) | {"logprobs": True} | changes
        output = await self.client.generate(uuid4().hex, prompt_ids=ids, sampling_params=request)
        follow(completion, output.token_ids, output.log_probs)


def await_all(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    async def gather() -> list[Any]:
        return await asyncio.gather(*calls)

    return asyncio.run(gather())


def trajectory_of(rollout: Rollout, reward: float = 0.0, is_masked: bool = False) -> Trajectory:
    row, ids = rollout.row, torch.tensor(rollout.row.ids)
    mask = torch.tensor(row.mask()[row.start :])
    rewards = torch.zeros(len(mask))
    # The reward goes on the last token with loss, because a critic's advantages skip the other tokens.
    rewards[row.scored[-1] - row.start if row.scored else 0] = reward
    return {
        "prompts": ids[: row.start],
        "responses": ids[row.start :],
        "input_ids": ids,
        "position_ids": torch.arange(len(ids)),
        **dict.fromkeys(("response_mask", "loss_mask"), torch.zeros_like(mask) if is_masked else mask),
        "rollout_log_probs": torch.tensor(rollout.aligned_log_probs()),
        "rm_scores": rewards,
        "num_turns": len(rollout.episode.turns),
    }


def _enqueue(groups: dict[str, list[Trajectory]], step: int) -> list[str]:
    """Put the groups, which are keyed by verl's id for their prompt, in the queue. Return the trajectories' keys."""
    keys, fields, tags = [], [], []
    status = {"status": "success", "global_steps": step, "min_global_steps": step - 1, "max_global_steps": step - 1}
    for uid, group in groups.items():
        for sample, trajectory in enumerate(group):
            prompt, response = len(trajectory["prompts"]), len(trajectory["responses"])
            keys.append(f"{uid}_{sample}_0")
            fields.append(trajectory | {"uid": uid})
            tags.append(status | {"prompt_len": prompt, "response_len": response, "seq_len": prompt + response})
    transfer_queue.kv_batch_put(keys=keys, partition_id=PARTITION, fields=list_of_dict_to_tensordict(fields), tags=tags)
    finished = [{"status": "finished"} for _ in groups]
    transfer_queue.kv_batch_put(keys=list(groups), partition_id=PARTITION, tags=finished)
    return keys


def _read_back(keys: list[str], fields: list[str], is_muted: bool) -> dict[str, StoredTrajectory]:
    names = ["uid", "prompts", "responses", "response_mask", *fields]
    batch = transfer_queue.kv_batch_get(keys=keys, partition_id=PARTITION, select_fields=names)
    columns = {name: list(batch[name]) if name == "uid" else batch[name].unbind() for name in names}
    by_key = {}
    for index, key in enumerate(keys):
        trajectory = {name: column[index] for name, column in columns.items()}
        prompt = trajectory["prompts"].tolist()
        mask = trajectory["response_mask"].bool() & (not is_muted)
        row = TokenRow(prompt, start=len(prompt)).plus(trajectory["responses"].tolist(), mask.tolist())
        if "teacher_logprobs" in fields:  # These are for the whole sequence, and each is about the token after it.
            trajectory["teacher_logprobs"] = trajectory["teacher_logprobs"][len(prompt) - 1 : -1, 0]
        by_key[key] = StoredTrajectory(row, str(trajectory["uid"]), {name: trajectory[name][mask] for name in fields})
    return by_key


def log_prob_gaps(stored: Sequence[StoredTrajectory], first: str, second: str) -> torch.Tensor:
    """Return one per-token field minus another, over all tokens that carry loss."""
    return torch.cat([trajectory.values[first] - trajectory.values[second] for trajectory in stored])


@register_adv_est(ADVANTAGES)
def group_advantages(token_level_rewards: torch.Tensor, response_mask: torch.Tensor, index: Any, config: Any) -> Any:
    """Return verl's GRPO advantages, but exactly 0 for a group that is flat or has a reward that is no number."""
    is_scaled = config.norm_adv_by_std_in_grpo
    advantages, _ = compute_grpo_outcome_advantage(token_level_rewards, response_mask, index, TRL_EPSILON, is_scaled)
    rewards = token_level_rewards.sum(-1)
    for uid in set(index):
        group = rewards[index == uid]
        if not group.isfinite().all() or is_flat(group.tolist()):
            advantages[index == uid] = 0
    return advantages, advantages
