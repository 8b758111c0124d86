"""The part of `tuneproof predict` that runs the baseline `words`, without torch. Its argument is a `PredictOrder`."""

from pathlib import Path

from tuneproof.data.example import read_examples
from tuneproof.errors import Exit
from tuneproof.stages.handover import PredictOrder, Reply
from tuneproof.stages.stage import BaselineStage
from tuneproof.workers.commands.rows import answer_rows
from tuneproof.workers.stages.baseline import word_classifier

BATCH_SIZE = 1024


def main(order_file: str) -> Exit:
    order = PredictOrder.read(Path(order_file))
    assert isinstance(order.stage, BaselineStage)
    try:
        classify = word_classifier(order.stage, read_examples(order.stage.inputs["answers"]))
        answer_rows(order, BATCH_SIZE, lambda examples, _: [Reply(text=text) for text in classify(examples)])
    except KeyboardInterrupt:
        return Exit.CRASH
    return Exit.FINE
