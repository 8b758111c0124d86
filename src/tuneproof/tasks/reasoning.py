"""Parts a reply's reasoning from its answer."""

OPEN, CLOSE = "<think>", "</think>"


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning and what follows it. A thought that is never closed leaves no answer."""
    thought, closed, answer = text.rpartition(CLOSE)
    answer, reopened, unfinished = answer.partition(OPEN)
    reasoning = (thought + unfinished).replace(OPEN, "").replace(CLOSE, "").strip()
    return reasoning, answer.strip() if closed or reopened else answer
