"""What a run says before it starts, and `tuneproof plan` too: what is left to do, and what may not be as expected."""

import sys
from collections import defaultdict
from collections.abc import Iterable

from tuneproof.planning.plan import Plan
from tuneproof.stages.freezing import SplitSource
from tuneproof.stages.recipes import HELD_OUT
from tuneproof.stages.stage import DataStage, EvalStage, Stage
from tuneproof.streams import harmless
from tuneproof.workflow.rounds import Rounds


def warn(rounds: Rounds) -> None:
    """Warn of the data, and of stages that would not fit the card. An estimate is no ground to refuse."""
    warn_of_data(pending := rounds.plan.pending())
    on_cards = [stage for stage in pending if stage.gpus]
    titles = defaultdict(list)
    for stage in on_cards if on_cards and rounds.site.card_bytes() else ():
        if (fit := rounds.estimator.fit(stage)) and fit.fits is False:
            titles[str(fit)].append(rounds.plan.title(stage))
    for finding, (first, *others) in titles.items():
        alike = f" (like {len(others)} more)" if others else ""
        print(f"warning: by an estimate, {first}{alike} {finding}.", file=sys.stderr)


def warn_of_data(pending: Iterable[Stage]) -> None:
    """Say what is passed over in each source that has yet to be frozen, so that later runs do not say it again."""
    pending = list(pending)
    stages = [stage for stage in pending if isinstance(stage, DataStage)]
    lines = [
        f"warning: {name}: {caution}"
        for stage in stages
        for name, cautions in zip(SplitSource.of(stage).names, stage.outline.cautions, strict=True)
        for caution in cautions
    ]
    lines += [
        f"note: {SplitSource.of(stage).name}: {sentence}"
        for stage in stages
        if stage.outline.overlap
        for sentence in stage.outline.overlap.sentences("validation" if stage.label.split in HELD_OUT else "training")
    ]
    for stage in stages:
        users = dict.fromkeys(str(each.label.run) for each in pending if each.inputs.get("unlabelled") == stage.folder)
        if users:
            name = SplitSource.of(stage).name
            lines.append(f"note: {name}: only the runs that need no answers get these prompts: {', '.join(users)}.")
    for scored in pending:
        if isinstance(scored, EvalStage) and scored.seen and (count := len(scored.seen.items)):
            lines.append(f"note: {scored.label}: held-out items that its training data held are left out: {count:,}.")
    for line in dict.fromkeys(lines):
        print(harmless(line), file=sys.stderr)


def work_left(plan: Plan) -> str | None:
    """Return "2 runs in 7 stages", or None if nothing is left to do."""
    stages = {stage.folder for stage in plan.pending()}
    unfinished = [run.label for run in plan.runs if any(stage.folder in stages for stage in run.stages())]
    runs = {(label.model, label.task, label.run) for label in unfinished}
    counts = {"run": len(runs), "stage": len(stages)}
    return " in ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items()) if stages else None
