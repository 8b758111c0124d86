"""The value types that the tables of a pipeline file are written in. Methods, tasks and the schema all use them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Discriminator, Field, Tag

from tuneproof.storage import Frozen


class Settings(Frozen):
    """A table that a user writes. Unlike evidence, it may hold no NaN or infinity."""

    model_config = ConfigDict(allow_inf_nan=False)


def require_distinct(values: list[Any]) -> list[Any]:
    if len(set(values)) < len(values):
        raise ValueError("a value is listed twice")
    return values


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(as_list), Field(min_length=1), AfterValidator(require_distinct)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Precision = Literal["fp32", "bf16"]
RewardNames = Annotated[
    Annotated[Name, Tag("<name>")] | Annotated[dict[Name, float], Field(min_length=1), Tag("<weights>")],
    Discriminator(lambda value: "<weights>" if isinstance(value, dict) else "<name>"),
]
"""A reward is one scorer's name, or a table of such names with their weights."""
