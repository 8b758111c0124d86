"""Says whether a stage fits the card and, if not, which settings would make it, for `plan` and a run's warnings."""

from collections.abc import Iterator
from functools import cache
from itertools import combinations, product
from typing import Any, NamedTuple

from tuneproof.planning.placement.memory import MIB, Load, least_bytes
from tuneproof.storage import Frozen

MOST_SETTINGS, MOST_REMEDIES = 4, 3
"""A remedy changes at most this many settings, and this many remedies are given."""
DIVISORS, FACTORS = (2, 4, 8, 16), (2, 4, 8, 16, 32)


class Fit(Frozen):
    needed_mb: int
    """A card must have at least this much."""
    card_mb: int | None
    fits: bool | None
    """None, like `card_mb`, if no card is visible, as on a login node."""
    remedies: tuple[str, ...] = ()
    """Each of these would make it fit."""

    def __str__(self) -> str:
        needed = f"{self.needed_mb / 1024:.1f} GiB"
        if self.card_mb is None:
            return f"needs a card of {needed}"
        card = f"the card's {self.card_mb / 1024:.1f} GiB"
        if self.fits:
            return f"fits {card}"
        if not self.remedies:
            return f"does not fit {card}: it needs {needed}, and no setting tried would do. Take a smaller model"
        return f"does not fit {card}: it needs {needed}. It would with {', or with '.join(self.remedies)}"


class Change(NamedTuple):
    """A setting as a user would write it, and the fields of a `Load` that it changes."""

    setting: str
    fields: dict[str, Any]


@cache
def fit_of(load: Load, card: int | None, has_bf16: bool) -> Fit:
    needed = least_bytes(load)
    if card is None:
        return Fit(needed_mb=needed // MIB, card_mb=None, fits=None)
    remedies = _remedies(load, card, has_bf16) if needed > card else ()
    return Fit(needed_mb=needed // MIB, card_mb=card // MIB, fits=needed <= card, remedies=remedies)


def _remedies(load: Load, card: int, has_bf16: bool) -> tuple[str, ...]:
    """Return ways to fit that change no setting needlessly, with the fewest settings first."""
    keys = [changes for changes in _changes_by_key(load, has_bf16) if changes]
    found: dict[frozenset[int], str] = {}
    for count in range(1, MOST_SETTINGS + 1):
        for chosen in map(frozenset, combinations(range(len(keys)), count)):
            if len(found) < MOST_REMEDIES and not any(enough <= chosen for enough in found):
                options = product(*(keys[index] for index in sorted(chosen)))
                if changes := next((changes for changes in options if _would_fit(load, changes, card)), None):
                    found[chosen] = " and ".join(change.setting for change in changes)
    return tuple(found.values())


def _would_fit(load: Load, changes: tuple[Change, ...], card: int) -> bool:
    """A combination that planning would refuse does not count."""
    changed = load._replace(**{field: value for change in changes for field, value in change.fields.items()})
    if changed.quantization and (changed.sampler == "vllm" or changed.is_sharded):
        return False
    return (changed.is_sharded or changed.ranks == 1) and least_bytes(changed) <= card


def _changes_by_key(load: Load, has_bf16: bool) -> Iterator[list[Change]]:
    """Yield the values worth trying for each key, the mildest first."""
    if load.precision == "fp32" and has_bf16:
        yield [Change('`precision = "bf16"`', {"precision": "bf16"})]
    if load.is_sharded:
        teachers = bool(load.teacher)
        counts = [load.ranks * factor for factor in FACTORS]
        yield [Change(f"`gpus = {ranks + teachers}`", {"ranks": ranks}) for ranks in counts]
        if load.ranks == 1 and not load.has_critic:
            own_sampler = ' and `sampler = "transformers"`' if load.sampler == "vllm" else ""
            fields = {"is_sharded": False, "sampler": "transformers", "fast_path": True}
            yield [Change(f'`backend = "trl"`{own_sampler}', fields)]
    elif load.sampler == "vllm":
        yield [Change('`sampler = "transformers"`', {"sampler": "transformers"})]
    if not load.quantization:
        yield [Change('`quantization = "nf4"`', {"quantization": "nf4"})]
    if load.teacher:
        yield [Change("a teacher on a server", {"teacher": None})]
    if load.target:
        yield [Change("`under_test.model` on a server", {"target": None})]
    if load.judge:
        yield [Change("a judge on a server", {"judge": None})]
    yield _smaller("max_new_tokens", "max_new_tokens", load.max_new_tokens)
    if load.lora_rank:
        yield _smaller("batch_size", "prompts", load.prompts)
        yield _smaller("lora_rank", "lora_rank", load.lora_rank)


def _smaller(key: str, field: str, value: int) -> list[Change]:
    return [Change(f"`{key} = {less}`", {field: less}) for divisor in DIVISORS if (less := value // divisor) > 1]
