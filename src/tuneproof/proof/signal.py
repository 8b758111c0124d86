"""The first claim, by method: there was something to learn from, and it reached the loss."""

import math
from collections.abc import Callable, Iterator, Sequence

from tuneproof.proof.evidence import Alignment, Group, MethodName, Request, Step, is_flat
from tuneproof.proof.reasons import ALL_RIGHT, ALL_WRONG, Reason, reason
from tuneproof.proof.verdict import Claim, judged
from tuneproof.recipe.settings import Thresholds


def targets_were_supervised(request: Request, steps: Sequence[Step], thresholds: Thresholds) -> Claim:
    tokens, stops = sum(step.tokens for step in steps), sum(step.stop_tokens for step in steps)

    def failures() -> Iterator[Reason]:
        if not tokens:
            yield reason("no_supervised_tokens", "no token carried loss")
        elif not stops:
            yield reason("stop_token_masked", f"none of {tokens} supervised tokens was a stop token")
        elif tokens < thresholds.min_supervised_tokens:
            yield reason("too_little_signal", f"{tokens} supervised tokens, under {thresholds.min_supervised_tokens}")

    measured = f"{tokens} supervised tokens, {stops} of them stop tokens"
    return judged("signal", measured, failures(), supervised_tokens=tokens, stop_tokens=stops)


def rewards_varied_within_groups(request: Request, steps: Sequence[Step], thresholds: Thresholds) -> Claim:
    groups = [group for step in steps for group in step.groups]
    finite = [group for group in groups if group.rewards and all(map(math.isfinite, group.rewards))]
    flat = [group for group in finite if is_flat(group.rewards, thresholds.min_reward_spread)]
    informative = sum(group.is_informative(thresholds.min_reward_spread) for group in finite)
    wrong, right = sum(max(group.rewards) <= 0 for group in flat), sum(min(group.rewards) >= 1 for group in flat)
    needed = _needed(len(groups), thresholds)
    measured = f"{informative} of {len(groups)} groups informative, {wrong} all-wrong, {right} all-right"

    def failures() -> Iterator[Reason]:
        if broken := sum(_is_incomplete(group, request) for group in groups):
            yield reason("group_incomplete", f"{broken} groups were not {request.group_size} samples of one prompt")
        if len(finite) < len(groups):
            invalid = len(groups) - len(finite)
            yield reason("reward_not_finite", f"in {invalid} groups a reward was None, NaN, infinite or no number")
        elif len(flat) == len(groups):
            yield _all_flat(flat, wrong, right)
        elif not informative:
            varied = len(groups) - len(flat)
            yield reason(
                "signal_masked", f"rewards varied in {varied} groups, but those samples were cut off and masked"
            )
        elif informative < needed:
            yield reason("too_little_signal", f"{informative} of {len(groups)} groups were informative, under {needed}")

    values = {"groups": len(groups), "informative": informative, "all_wrong": wrong, "all_right": right}
    return judged("signal", measured, failures(), truncated=sum(group.truncated for group in groups), **values)


def _needed(candidates: int, thresholds: Thresholds) -> int:
    return max(thresholds.min_informative_groups, math.ceil(thresholds.min_informative_fraction * candidates - 1e-9))


def _is_incomplete(group: Group, request: Request) -> bool:
    if request.group_size == 1:  # PPO's group is then the whole batch.
        return len(group.rewards) != group.prompts
    return group.prompts != 1 or len(group.rewards) != request.group_size


def _all_flat(groups: list[Group], wrong: int, right: int) -> Reason:
    rewards = [reward for group in groups for reward in group.rewards]
    if not rewards:
        return reason("no_reward_variance", "no group was sampled")
    constant = f" (every reward was {rewards[0]:.6g})" if is_flat(rewards) else ""
    for count, kind, remedy in ((wrong, "all-wrong", ALL_WRONG), (right, "all-right", ALL_RIGHT)):
        if count == len(groups):
            check = " Check too that the reward depends on the completion."
            return reason("no_reward_variance", f"all {count} groups were {kind}{constant}", remedy + check)
    return reason("no_reward_variance", f"rewards did not vary within any of {len(groups)} groups{constant}")


def teacher_differed_from_student(request: Request, steps: Sequence[Step], thresholds: Thresholds) -> Claim:
    # Only the gap before the first update counts. Adam turns rounding noise into a full-size step, which opens a gap
    # to a teacher that had nothing to teach.
    gap, tokens = (steps[0].teacher_gap or 0.0) if steps else 0.0, sum(step.tokens for step in steps)
    measured = f"{tokens} tokens scored by the teacher, {gap:.3g} nats a token from the student at the start"
    failures = []
    if not gap > thresholds.min_teacher_gap:
        message = f"the teacher was {gap:.3g} nats a token from the student, not over {thresholds.min_teacher_gap:g}"
        failures.append(reason("no_teacher_gap", message))
    if not (parts := [step.alignment for step in steps if step.alignment]):
        return judged("signal", measured, failures, tokens=tokens, teacher_gap=gap)
    whole = Alignment.total(parts)
    coverage, granularity = whole.coverage or 0.0, whole.granularity or 0.0
    measured += (
        f"; coverage {coverage:.1%}, granularity {granularity:.2f}, {whole.sequences} sequences aligned and "
        f"{whole.empty_sequences} empty, {whole.truncated} truncated, {whole.forced_groups} groups forced, "
        f"{whole.teacher_tokens} teacher tokens"
    )
    values = whole.model_dump(exclude={"tokens"}) | {"coverage": coverage, "granularity": granularity}
    failures = list(_alignment_held(whole, thresholds)) or failures
    return judged("signal", measured, failures, tokens=tokens, teacher_gap=gap, **values)


def _alignment_held(whole: Alignment, thresholds: Thresholds) -> Iterator[Reason]:
    if whole.coverage is None or whole.granularity is None or whole.empty_sequences > whole.sequences:
        total = whole.sequences + whole.empty_sequences
        yield reason("nothing_aligned", f"no text aligned in {whole.empty_sequences or total} of {total} sequences")
    elif whole.coverage < (least := thresholds.min_alignment_coverage):
        yield reason("alignment_sparse", f"{whole.coverage:.1%} of the student's tokens aligned, under {least:.0%}")
    elif whole.granularity > (most := thresholds.max_alignment_granularity):
        yield reason("alignment_coarse", f"a group held {whole.granularity:.1f} tokens on average, over {most:g}")


def pairs_had_a_winner(request: Request, steps: Sequence[Step], thresholds: Thresholds) -> Claim:
    pairs, ties = sum(step.pairs for step in steps), sum(step.ties for step in steps)
    needed = _needed(pairs + ties, thresholds)

    def failures() -> Iterator[Reason]:
        if invalid := sum(not math.isfinite(reward) for step in steps for reward in step.rewards):
            yield reason("reward_not_finite", f"{invalid} siblings had a reward that was None, NaN or infinite")
        elif not pairs:
            yield reason("no_preference", f"all {ties} candidate pairs were tied")
        elif pairs < needed:
            yield reason("too_little_signal", f"{pairs} pairs had a winner, under {needed}")

    return judged("signal", f"{pairs} pairs with a winner, {ties} tied", failures(), pairs=pairs, ties=ties)


def rewards_varied_and_the_critic_learnt(request: Request, steps: Sequence[Step], thresholds: Thresholds) -> Claim:
    rewards, critics = rewards_varied_within_groups(request, steps, thresholds), [step.critic for step in steps]
    if not critics or not (last := critics[-1]) or not all(critics):
        return judged("signal", rewards.measured, [*rewards.reasons, reason("critic_unmoved", "no critic was updated")])

    def failures() -> Iterator[Reason]:
        yield from rewards.reasons
        if broken := [step.step for step in steps if step.critic and not math.isfinite(step.critic.loss)]:
            yield reason("value_loss_not_finite", f"the value loss was not finite at step {broken[0]}")
        elif not last.change > 0:
            yield reason("critic_unmoved", "the value head is what it was at the start")

    batches = rewards.measured.replace("groups", "batches" if request.group_size == 1 else "groups")
    measured = f"{batches}; value loss {last.loss:.3g}, and its head moved by {last.change:.3g}"
    return judged("signal", measured, failures(), **rewards.values, value_loss=last.loss, critic_change=last.change)


SIGNALS: dict[MethodName, Callable[[Request, Sequence[Step], Thresholds], Claim]] = {
    "sft": targets_were_supervised,
    "grpo": rewards_varied_within_groups,
    "opd": teacher_differed_from_student,
    "dpo": pairs_had_a_winner,
    "ipo": pairs_had_a_winner,
    "ppo": rewards_varied_and_the_critic_learnt,
}
