"""Says what a task's races gave each run, and what budget would settle a verdict, for conclusions.py and the tables."""

from collections.abc import Iterator, Sequence

from tuneproof.records.files import PublishedRace
from tuneproof.stages.race import Ending, Race, Standing

ENDINGS: dict[Ending, str] = {
    "racing": "still racing",
    "set": "",
    "converged": "converged",
    "longest": "had the most passes over the data that a race gives",
    "improving": "still improving",
    "out of time": "out of time",
    "rejected": "rejected",
}


def standings(races: Sequence[PublishedRace]) -> Iterator[tuple[str, Race, Standing]]:
    """Yield each run's standing with its race, under a name that has its model if there are several."""
    for published in races:
        for standing in published.race.standings:
            yield standing.run + f" on {published.model}" * (len(races) > 1), published.race, standing


def candidates_of(race: Race, run: str) -> int:
    """Count the different values that were tried for a run, at whatever length."""
    return len({result.candidate.line[:2] for result in race.results if result.candidate.run == run})


def budget_for(races: Sequence[PublishedRace], seeds: int, growth: float) -> float:
    """Return the seconds that would give every winner so many seeds, and `growth` times the test items."""
    seconds = sum(published.race.spent for published in races)
    for _, _, standing in standings(races):
        total = max(seeds, len(standing.seeds)) if standing.seeds else 1
        seconds += (total - max(1, len(standing.seeds))) * standing.seed_seconds
        seconds += total * (growth - 1) * standing.test_seconds
    return seconds
