"""What a race is told, and what it stores. planning/racing.py sets it up, and tuning/race.py has its rules.

A race spends the budget of one model on one task. It goes in rounds: each decision orders some candidates, and the next
one is made once they are proved and scored on the validation split.
"""

from pathlib import Path
from typing import Literal

from pydantic import Field

from tuneproof.stages.conditions import Conditions
from tuneproof.storage import Frozen, added_later

PACE, RACE = "pace.json", "race.json"


class Pace(Frozen):
    """The seconds of device time that the parts of a candidate take."""

    step: float = 0.0
    setup: float = 0.0
    """Starting, loading, saving and the proof."""
    scoring: float = 0.0
    """Scoring the validation split."""
    once: float = 0.0
    """A gate, or a teacher's demonstrations, which all candidates of a seed share."""


class Variant(Frozen):
    """One combination of the values that a run lists, or of the shots that the race tries for a prompt."""

    guess: Pace = Pace()
    """Planning's estimate, which serves until the run has been timed."""
    steps: int | None = None
    """None if the race is to choose them. A prompt has 0."""
    test_share: float = 1.0
    """Its scores when the race is over take about this many times as long as one on the validation split."""
    snapshots: int = 0
    """A final training scores so many of its own, if the run sets `evaluate_every` or `keep`."""
    has_seeds: bool = True
    is_optional: bool = False
    """If set, the race has added it, and tries it only if there is time."""


class Entrant(Frozen):
    """A run, as far as the race's rules need to know it."""

    name: str
    seeds: list[int]
    variants: dict[str, Variant]
    """By the name that spells out its values, which is empty for a run that lists none."""
    ancestors: list[str] = Field(default_factory=list)
    """Its parent and its teacher, and theirs."""
    prior: float | None = None
    """The rate to try first, or None if the rate is not tuned."""
    shortest: int = 0
    """The fewest steps at which a candidate is scored, or 0."""
    longest: int = 0
    continues: bool = False
    """If set, a longer training goes on from the checkpoint of a shorter one."""
    copies: int = 1
    """The trainings of one seed: 2 if it has a control."""

    @property
    def is_whole(self) -> bool:
        """Whether its candidates are never cut short, as with prompts, or with listed values of different lengths."""
        return not self.shortest


class Rules(Frozen):
    budget: float
    """In seconds."""
    share: float = 1.0
    """Its part of the pipeline's budget."""
    margin: float
    """As a fraction."""
    entrants: list[Entrant]
    """Each comes after its ancestors."""
    others: Pace = Pace()
    """Planning's estimate for what is scored but does not race: the base model, teachers and imported adapters."""


class Candidate(Frozen):
    """One seed of a run, with values for all that is tuned."""

    run: str
    variant: str
    rate: float | None
    """None if the pipeline file sets it."""
    steps: int
    seed: int
    is_final: bool = False
    """If set, it has the winner's values, and is scored on the test split when the race is over."""

    def __str__(self) -> str:
        values = [self.variant, self.rate and f"rate {self.rate:g}", self.steps and f"{self.steps:,} steps"]
        return ", ".join(str(value) for value in values if value) or "its settings"

    @property
    def line(self) -> tuple[str, float | None, int]:
        """What the shorter and the longer trainings of the same values have in common."""
        return self.variant, self.rate, self.seed


Part = Literal["training", "sampling", "setup", "scoring", "once"]
"""What a stage's time counts as. Sampling is the writing of as many demonstrations as the steps will use."""


class Work(Frozen):
    """The stages of a candidate, for the decision that follows it."""

    candidate: Candidate
    evaluation: Path
    when: Conditions
    """The evaluation's."""
    stages: dict[Path, Part]
    cards: int = 1
    """Those of its trainings."""
    shared: list[Path] = Field(default_factory=list)
    """The stages that an earlier candidate has paid for."""
    resumed: int = 0
    """The steps that an earlier candidate has paid for."""


class Timing(Frozen):
    pace: Pace
    seconds: float
    """What the candidate took from the budget."""


class Timings(Frozen):
    """The stored pace of one round's candidates. A decision depends on the clock through this file alone."""

    format: Literal[1] = 1
    timings: list[Timing]


class Result(Timing):
    candidate: Candidate
    round: int
    score: float | None
    """On the validation split. None if the proof rejected it, or what it builds on."""
    did_too_little: bool = added_later(False)
    """It was rejected only for want of a signal or an effect, so its rate was not too high."""


Ending = Literal["racing", "set", "converged", "longest", "improving", "out of time", "rejected"]
"""Why a run was trained no longer, or got no more shots. With "improving", time ran out while it still gained."""


class Standing(Frozen):
    run: str
    offered: float
    """Its share in seconds, less the trainings of its ancestors. It stays as it was when its winner was chosen."""
    spent: float
    """With the estimate for its test scores, once it has a winner."""
    leader: Candidate | None
    """Its best candidate so far, and in the end its winner."""
    score: float | None
    """The leader's on the validation split, averaged over the seeds of a winner."""
    seeds: list[int]
    ending: Ending
    seed_seconds: float = 0.0
    """What one more seed of the winner would take, with its test scores."""
    test_seconds: float = 0.0
    """The part of that which is test scores."""


class Race(Frozen):
    """A race as one decision leaves it. It holds no text, and the last one is published in the manifest."""

    format: Literal[1] = 1
    budget: float
    spent: float
    """By the runs so far, and by the estimate for all that is certain to follow."""
    results: list[Result]
    standings: list[Standing]
    ordered: list[Candidate]
    """The next round. If there is none, the race is over."""
