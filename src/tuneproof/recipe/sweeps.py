"""A list where a run's table takes one value asks for a sweep over those values."""

import json
from itertools import product
from typing import Any

from tuneproof.recipe.settings import METHODS

SETTINGS = {key for method in METHODS.values() for key in method.model_fields}
SWEEPABLE = (SETTINGS | {"lora_rank", "lora_alpha", "reward"}) - {"method", "shuffle_rewards"}


def variants_of(table: Any) -> dict[str | None, Any]:
    """Each combination of the listed values, by a name that spells it out; without lists, the table under None."""
    items = table.items() if isinstance(table, dict) else ()
    swept = {key: values for key, values in items if key in SWEEPABLE and isinstance(values, list) and values}
    combinations = [dict(zip(swept, values, strict=True)) for values in product(*swept.values())]
    if len(combinations) == 1:
        return {None: table | combinations[0] if swept else table}
    return {
        ", ".join(f"{key} = {json.dumps(value, default=str)}" for key, value in values.items()): table | values
        for values in combinations
    }
