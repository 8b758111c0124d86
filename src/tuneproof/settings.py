"""The value types that the tables of a pipeline file are written in. Methods, tasks and the schema all use them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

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


# Each limit is far above real use, and turns a slip of the hand into a message. docs/pipeline.md lists them.
MOST_STEPS = 1_000_000
MOST_SAMPLES = 65_536
MOST_LISTED = 10_000
LARGEST_NUMBER = 1e38
"""fp32 holds little more. A rate or a weight that is merely too large is for the proof to reject."""

Name = Annotated[str, Field(min_length=1)]
Names = Annotated[
    list[Name], BeforeValidator(as_list), Field(min_length=1, max_length=MOST_LISTED), AfterValidator(require_distinct)
]
Seeds = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1, max_length=1000), AfterValidator(require_distinct)
]
Count = Annotated[int, Field(ge=1, le=10**12)]
"""This is for a cap or a threshold, which costs nothing when it is large. What counts work has a type below."""
Steps = Annotated[int, Field(ge=1, le=MOST_STEPS)]
Samples = Annotated[int, Field(ge=1, le=MOST_SAMPLES)]
SeveralSamples = Annotated[int, Field(ge=2, le=MOST_SAMPLES)]
Tokens = Annotated[int, Field(ge=1, le=2**20)]
Turns = Annotated[int, Field(ge=1, le=1000)]
LoraRank = Annotated[int, Field(ge=1, le=4096)]
Parallelism = Annotated[int, Field(ge=1, le=4096)]
DataSeed = Annotated[int, Field(ge=0, lt=2**63)]
Number = Annotated[float, Field(ge=-LARGEST_NUMBER, le=LARGEST_NUMBER)]
Positive = Annotated[float, Field(gt=0, le=LARGEST_NUMBER)]
NonNegative = Annotated[float, Field(ge=0, le=LARGEST_NUMBER)]
Precision = Literal["fp32", "bf16"]
