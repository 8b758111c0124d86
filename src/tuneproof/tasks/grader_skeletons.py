"""The grader functions that `tuneproof init` writes for the user to finish, where no built-in grader is right."""

from tuneproof.tasks.grader_suggestion import CODE, ORDERED

FILE = "grading.py"
SKELETONS = {
    CODE: '''\
"""The task's grader. tuneproof refuses to plan until it is written."""


def score(completion: str, answer: str, row: dict) -> float:
    """Return 1 if the model's code does what the gold `answer` does, and otherwise 0. `row` has the data's columns.

    Run both and compare the results, or run the row's tests. `executes_output = true` in the pipeline file keeps this
    function in a sandbox, which holds only the files that the task's `files` names. For SQL it could be:

        import sqlite3
        from pathlib import Path

        file = Path(__file__).with_name("shop.db")  # With `files = ["shop.db"]`.
        database = sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)
        wanted = database.execute(answer).fetchall()
        try:
            given = database.execute(completion).fetchall()
        except sqlite3.Error:
            return 0.0
        return float(sorted(given, key=repr) == sorted(wanted, key=repr))
    """
    raise NotImplementedError("write this function, as its docstring says")
''',
    ORDERED: '''\
"""The task's grader. tuneproof refuses to plan until it is written."""


def score(completion: str, answer: str, row: dict) -> float:
    """Return how right the model's list is, from 0 to 1. `row` has the data's columns.

    To ask for the very items of the gold `answer` in their order, it could be:

        given, wanted = ([item.strip(' "[]') for item in text.split(",")] for text in (completion, answer))
        return float(given == wanted)

    If the order does not matter, delete this file and set `grader = "labels"`.
    """
    raise NotImplementedError("write this function, as its docstring says")
''',
}
