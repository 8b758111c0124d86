"""Surveys each split for planning's checks and estimates, whether or not its data stage has run yet."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from tuneproof.data.example import Example
from tuneproof.data.survey import Survey
from tuneproof.stages.freezing import SplitSource
from tuneproof.stages.receipts import require_intact
from tuneproof.stages.stage import DataStage


class Surveys(dict[Path, Survey]):
    """Maps a data stage's folder to its survey. It is read from the source, so errors name today's lines.

    However many splits share a source, one pass picks out the few rows that their outlines name.
    """

    def __init__(self, stages: Mapping[Path, DataStage]) -> None:
        self._stages = stages

    def examples(self, folder: Path) -> Iterable[Example]:
        """Return every example of the split."""
        survey, stage = self[folder], self._stages[folder]
        if len(survey.sample) == survey.size:
            return survey.sample
        return SplitSource.of(stage).layout(decodes=False).examples(set(stage.outline.positions()))

    def __missing__(self, folder: Path) -> Survey:
        split = SplitSource.of(self._stages[folder])
        sharing = [stage for stage in self._stages.values() if SplitSource.of(stage).reading_key == split.reading_key]
        wanted = {row for stage in sharing for row in (*stage.outline.sample, *stage.outline.golds)}
        examples = dict(zip(sorted(wanted), split.layout(decodes=False).examples(wanted), strict=False))
        if len(examples) < len(wanted):
            raise split.changed()
        for stage in sharing:
            if stage.receipt():
                require_intact(stage.folder)
            sample, golds = ([examples[row] for row in rows] for rows in (stage.outline.sample, stage.outline.golds))
            self[stage.folder] = Survey(split.name, stage.outline.size, sample, golds, stage.outline.distinct)
        return self[folder]
