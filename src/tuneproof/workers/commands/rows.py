"""Takes the rows of `tuneproof predict` through a worker in batches, for predict.py and predict_words.py.

A finished batch is saved under the digest of the run and of its examples. So a command that is started again finds its
own batches, and never those of another run or of other rows.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tuneproof.data.example import Example
from tuneproof.stages.handover import ANSWERS, QUESTIONS, PredictOrder, Reply
from tuneproof.storage import digest, write_atomically
from tuneproof.workers.progress import Progress

Answer = Callable[[Sequence[Example], Callable[[], None]], list[Reply]]
"""Gives a reply to each example. It may call its second argument as each is done."""


def answer_rows(order: PredictOrder, batch_size: int, answer: Answer) -> None:
    progress, folder, command = Progress(order, sys.stderr), order.stage.folder, os.getppid()
    done, is_resuming = 0, True

    def count_a_reply() -> None:
        nonlocal done
        progress.advance("reply", done := done + 1, order.prompts)

    with (folder / ANSWERS).open("w", encoding="utf-8") as answers:
        for rows in _batches(folder / QUESTIONS, batch_size):
            examples, start = [example for example in rows if example], done
            saved = order.batches / f"{digest([order.identity, *(each.line().decode() for each in examples)])}.jsonl"
            if (replies := _saved_replies(saved, len(examples))) is None:
                if is_resuming and done:
                    progress.say(f"resuming after {done} replies")
                if is_resuming:
                    progress.advance("reply", done, order.prompts)
                replies, is_resuming = answer(examples, count_a_reply), False
                write_atomically(saved, "".join(map(_line, replies)))
                if done < start + len(examples):
                    progress.advance("reply", start + len(examples), order.prompts)
            done, waiting = start + len(examples), iter(replies)
            answers.writelines(_line(next(waiting) if example else Reply(flaw="no prompt")) for example in rows)
            if os.getppid() != command:
                sys.exit("The command was killed. Start it again to go on.")


def _batches(questions: Path, size: int) -> Iterator[list[Example | None]]:
    """Yield batches with `size` examples, as the evaluation had, since their bounds can change the rounding."""
    rows: list[Example | None] = []
    examples = 0
    with questions.open("rb") as lines:
        for line in lines:
            example = Example.model_validate_json(line) if line.strip() else None
            if example and examples == size:
                yield rows
                rows, examples = [], 0
            rows.append(example)
            examples += example is not None
    yield rows


def _saved_replies(file: Path, count: int) -> list[Reply] | None:
    with suppress(OSError, ValueError):
        replies = [Reply.model_validate_json(line) for line in file.read_bytes().splitlines()]
        return replies if len(replies) == count else None
    return None


def _line(reply: Reply) -> str:
    return reply.model_dump_json() + "\n"
