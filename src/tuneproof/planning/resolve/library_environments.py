"""Plans a task whose `environment` is a package for OpenEnv or verifiers: finds it, and lists its rows.

The rows are written to a file in the cache, which is then read like any other. They are listed again when the
environment's fingerprint changes.
"""

import json
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from tuneproof.config.pipeline import Task
from tuneproof.data.columns import Columns
from tuneproof.data.example import Example, Message
from tuneproof.data.notes import note_path, read_note
from tuneproof.errors import InputError
from tuneproof.planning.resolve.imported_packages import locate_modules
from tuneproof.planning.resolve.own_source import source_digest
from tuneproof.storage import digest, write_atomically
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.graders.built_in import ENVIRONMENT, OUT_OF_RANGE
from tuneproof.tasks.user.code import NotInstalled, Packaged, UserCode
from tuneproof.tasks.user.environment import UserEnvironment
from tuneproof.tasks.user.ledger import current_ledger
from tuneproof.tasks.user.process import IMPORT_SECONDS

ROWS_PER_REQUEST = 100
USUAL_EPISODES = 1000
FORMS = '"openenv:package.module:Class" or "verifiers:package"'


def locate_environment(task: Task, folder: Path) -> UserCode:
    """Return the task's environment, with the file of its top package as `main`. None of it is run."""
    assert task.environment and task.library
    module, _, class_name = task.environment.partition(":")[2].partition(":")
    if task.library == "verifiers":  # As verifiers does, take the id of its hub, "owner/some-name@version", too.
        module = module.rpartition("/")[2].partition("@")[0].replace("-", "_").lower()
    is_class_right = class_name.isidentifier() if task.library == "openenv" else not class_name
    if not (is_class_right and all(part.isidentifier() for part in module.split("."))):
        raise InputError(f"got {task.environment!r}. Write {FORMS}.")
    found = locate_modules([task.library, module], [folder])[1]
    if task.library not in found:
        raise NotInstalled(f"{task.library} is not installed. Run `pip install 'tuneproof[{task.library}]'`.")
    if module not in found:
        raise NotInstalled(f"there is no module {module!r}. Install its package, or put it beside the pipeline file.")
    name, origin = found[module]
    main = Path(origin)
    packaged = Packaged(
        library=task.library,
        module=module,
        class_name=class_name,
        options=task.environment_options,
        reward_range=task.reward_range and (task.reward_range[0], task.reward_range[1]),
        splits_reasoning=bool(task.thinking),
        folder=folder,
        root=main.parents[name.count(".") + (main.stem == "__init__")],
    )
    return UserCode(name=f"{task.library}:{module}:{class_name}".rstrip(":"), main=main, files={}, packaged=packaged)


class EnvironmentRows:
    """Makes the files of rows for one task. A row has `messages`, `answer` and the environment's `fields`."""

    def __init__(self, task: Task, code: UserCode) -> None:
        assert code.packaged
        self._task, self._code, self._module = task, code, code.packaged.module
        self.are_its_own = task.has_rows_of_its_environment
        self._key = [
            source_digest(__name__),
            code.name,
            code.content(),
            code.packages,
            code.variables,
            task.grader_name,
        ]
        if not code.sandboxed:  # The rows are listed anew once a file has changed that the package read for them.
            ledger, changes = current_ledger(note_path("ledgers"), code.packaged.folder, digest(self._key))
            self._code = code.replace(ledger=ledger)
            self._key.append(changes)

    def own(self) -> dict[str, Path]:
        """Return the file of each split that the environment brings."""
        episodes = self._task.episodes or USUAL_EPISODES
        note = note_path(*self._key, episodes)
        files = {split: note / f"{self._module}-{split}.jsonl" for split in ("train", "test")}
        if not ((splits := read_note(note / "splits")) and all(files[split].is_file() for split in splits)):
            with closing(self._open()) as environment:
                splits = self._ask(environment, action="splits")
                for split in splits:
                    self._write(files[split], environment, list(self._listed(environment, split, episodes)))
            write_atomically(note / "splits", json.dumps(splits))
        if "test" in splits and self._task.test_size:
            raise InputError("it has a test split of its own, so `test_size` holds nothing out. Use `test_limit`.")
        return {split: files[split] for split in splits}

    def opened(self, examples: list[Example], name: str) -> Path:
        """Return the file of the episodes that the user's examples start. An example's seed comes from its prompt."""
        seeded = [(int(example.id[:7], 16), _row_of(example)) for example in examples]
        file = note_path(*self._key, seeded) / f"{name}-{self._module}.jsonl"
        if not file.is_file():
            with closing(self._open()) as environment:
                waiting, rows = iter(seeded), []
                while batch := list(islice(waiting, ROWS_PER_REQUEST)):
                    rows += self._ask(environment, action="open", rows=batch)
                self._write(file, environment, rows)
        return file

    def _open(self) -> UserEnvironment:
        if self._code.ledger:
            self._code.ledger.folder.mkdir(parents=True, exist_ok=True)
        return UserEnvironment([self._code], self._task.time_limit)

    def _listed(self, environment: UserEnvironment, split: str, episodes: int) -> Iterator[dict[str, Any]]:
        while rows := self._ask(environment, action="rows", split=split, episodes=episodes, count=ROWS_PER_REQUEST):
            yield from rows

    def _ask(self, environment: UserEnvironment, **request: Any) -> Any:
        seconds = max(IMPORT_SECONDS, self._task.time_limit * ROWS_PER_REQUEST)
        return environment.process.ask(request | {"seed": 0}, "while its rows were listed", seconds)

    def _write(self, file: Path, environment: UserEnvironment, rows: list[dict[str, Any]]) -> None:
        if not rows:
            raise InputError(f"{self._code}: it has no rows. Check `environment_options`.")
        self._try(environment, rows[0])
        write_atomically(file, "".join(json.dumps(row) + "\n" for row in rows))

    def _try(self, environment: UserEnvironment, row: dict[str, Any]) -> None:
        """Play a row, so that an environment which fails, needs a server or has other rewards is refused now."""
        messages = (Message(role="user", content=row["messages"][-1]["content"]),)
        example = Example(messages=messages, answer="", target="", row=row, place="row 1")
        for reply in ("0", *([str(row["answer"])] if row["answer"] else [])):
            episode = Episode.replying(example, reply)
            environment.advance([episode], StepInfo())
            environment.finish([episode], StepInfo())
            if self._task.grader == ENVIRONMENT and not 0 <= (episode.outcome or 0) <= 1:
                raise InputError(f"{self._code}: a trial reply scored {episode.outcome:g}, not 0 to 1. {OUT_OF_RANGE}")


def columns_of_rows(of_the_task: Columns, are_its_own: bool) -> Columns:
    """Return how to read such a file. The task's keys apply to it, unless they applied to the user's data before."""
    if not are_its_own:
        return Columns(prompt="messages", answer="answer", opening="first question")
    return of_the_task.replace(prompt="messages", answer="answer", opening="last question")


def _row_of(example: Example) -> dict[str, Any]:
    turns = [*example.messages, *(example.supervised_turns if example.target or example.demonstration else ())]
    return {"messages": [turn.as_chat() for turn in turns], "answer": example.answer, "fields": example.plain()["row"]}
