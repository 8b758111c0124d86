"""Preference pairs: from a task's data, or from the best and the worst siblings of tree rollouts."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from tuneproof.data.example import Example
from tuneproof.data.rows.preferences import replies
from tuneproof.proof.evidence import RewardGroup, is_flat
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.collector import Rollout
from tuneproof.workers.rollouts.prompts import PromptBuilder


class Pair(NamedTuple):
    winner: TokenRow
    loser: TokenRow


def written_pair(prompt_builder: PromptBuilder, example: Example, column: str) -> Pair | None:
    """None is a tie, or a pair in which a reply is empty."""
    texts = replies(example, column)
    pair = Pair(
        *(
            prompt_builder.supervised_row(example.model_copy(update={"target": text, "demonstration": ()}))
            for text in texts
        )
    )
    return pair if all(texts) and pair.winner.ids != pair.loser.ids else None


def sibling_pairs(leaves: Sequence[Rollout], rewards: Sequence[float]) -> tuple[list[Pair], list[RewardGroup]]:
    """One group for each node that branched, and a pair unless its children tie. A child is worth its leaves' mean."""
    families: dict[tuple[int, ...], dict[int, list[int]]] = {}
    for place, leaf in enumerate(leaves):
        for depth in range(1, len(leaf.lineage)):
            families.setdefault(leaf.lineage[:depth], {}).setdefault(leaf.lineage[depth], []).append(place)
    pairs, groups = [], []
    for parent, children in families.items():
        if len(children) < 2:
            continue
        rows = [
            _own_turns(leaves[places[0]], len(parent) - 1, is_whole=len(places) == 1) for places in children.values()
        ]
        values = [fmean(rewards[place] for place in places) for places in children.values()]
        cut = sum(leaves[places[0]].episode.ending == "truncated" for places in children.values() if len(places) == 1)
        groups.append(RewardGroup(prompts=1, rewards=values, tokens=[len(row.scored) for row in rows], truncated=cut))
        pair = Pair(rows[values.index(max(values))], rows[values.index(min(values))])
        if not is_flat(values) and pair.winner.ids != pair.loser.ids and all(row.scored for row in pair):
            pairs.append(pair)
    return pairs, groups


def _own_turns(leaf: Rollout, number: int, is_whole: bool) -> TokenRow:
    """With loss on the turn in which siblings part, or where nothing branches later, on all from there on."""
    turn = leaf.turns[number]
    end = len(leaf.row.ids) if is_whole else turn.start + len(turn.completion.ids)
    return leaf.row._replace(ids=leaf.row.ids[:end], scored=[at for at in leaf.row.scored if turn.start <= at < end])
