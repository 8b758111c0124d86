"""Makes preference pairs for DPO: from a task's data, or from the best and the worst siblings of tree rollouts."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from tuneproof.data.example import Example
from tuneproof.methods.spec import TrainingSettings
from tuneproof.proof.evidence import RewardGroup, is_flat
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.collector import Rollout
from tuneproof.workers.rollouts.prompts import PromptBuilder


class Pair(NamedTuple):
    winner: TokenRow
    loser: TokenRow


def written_pair(prompt_builder: PromptBuilder, example: Example, settings: TrainingSettings) -> Pair | None:
    """Return the example's pair, or None for a tie, an empty reply, or a method without written pairs."""
    if not (texts := settings.written_replies(example)):
        return None
    with_each_reply = (example.replace(target=text, demonstration=()) for text in texts)
    pair = Pair(*map(prompt_builder.supervised_row, with_each_reply))
    return pair if all(texts) and pair.winner.ids != pair.loser.ids else None


def sibling_pairs(leaves: Sequence[Rollout], rewards: Sequence[float]) -> tuple[list[Pair], list[RewardGroup]]:
    """Return a pair for each node whose children do not tie, and a group for each node that branched.

    A child is worth the mean reward of its leaves.
    """
    families: dict[tuple[int, ...], dict[int, list[int]]] = {}  # By parent and by child, the places of its leaves.
    for place, leaf in enumerate(leaves):
        for depth in range(1, len(leaf.lineage)):
            families.setdefault(leaf.lineage[:depth], {}).setdefault(leaf.lineage[depth], []).append(place)
    pairs, groups = [], []
    for parent, family in families.items():
        if len(children := family.values()) < 2:
            continue
        rows = [_from_turn(leaves[places[0]], len(parent) - 1, to_the_end=len(places) == 1) for places in children]
        values = [fmean(rewards[place] for place in places) for places in children]
        cut = sum(leaves[places[0]].is_truncated for places in children if len(places) == 1)
        groups.append(RewardGroup(prompts=1, rewards=values, tokens=[len(row.scored) for row in rows], truncated=cut))
        pair = Pair(rows[values.index(max(values))], rows[values.index(min(values))])
        if not is_flat(values) and pair.winner.ids != pair.loser.ids and all(row.scored for row in pair):
            pairs.append(pair)
    return pairs, groups


def _from_turn(leaf: Rollout, number: int, to_the_end: bool) -> TokenRow:
    """Return a row with loss on the turn in which siblings part, and on the later ones if nothing branches there."""
    turn = leaf.turns[number]
    end = len(leaf.row.ids) if to_the_end else turn.start + len(turn.completion.ids)
    scored = [position for position in leaf.row.scored if turn.start <= position < end]
    return leaf.row._replace(ids=leaf.row.ids[:end], scored=scored)
