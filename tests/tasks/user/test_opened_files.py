"""A file that users' code opens counts in its fingerprint, though nobody named it."""

import sqlite3
from contextlib import closing

import pytest

from harness import Heard
from tuneproof.errors import InputError
from tuneproof.workers.runner import run_stage

FROM_DATABASE = "sqlite3.connect({}).execute('select * from marks').fetchone()[0]"
MARKS = {
    "database": FROM_DATABASE.format("HERE + '/marks' + '.db'"),
    "uri": FROM_DATABASE.format("f'file:{HERE}/marks.db?mode=ro', uri=True"),
    "copy": "(lambda scratch: "
    + FROM_DATABASE.format("shutil.copy(HERE + '/marks' + '.db', scratch.name)")
    + ")(tempfile.TemporaryDirectory())",
    "text": "float(open(f'{HERE}/lists/mark').read())",
    "folder": "len(os.listdir(f'{HERE}/lists')) / 4",
    "another program": "float(subprocess.check_output(['cat', os.path.join(HERE, 'lists/mark')]))",
}


def set_mark(folder, mark):
    with closing(sqlite3.connect(folder / "marks.db")) as database:
        database.executescript(f"drop table if exists marks; create table marks as select {mark}")
    (folder / "lists").mkdir(exist_ok=True)
    (folder / "lists" / "mark").write_text(str(mark))
    if mark == 0.5:
        (folder / "lists" / "more").touch()


def graded(project, body, is_command=False):
    """Has only the majority baseline scored, which needs no model."""
    source = f"import json, os, shutil, sqlite3, subprocess, sys, tempfile\nHERE = {str(project.folder)!r}\n"
    source += f"def score(completion):\n    {body} if completion else 0\n"
    source += "if __name__ == '__main__': open('reward.txt', 'w').write(str(score(open('answer.txt').read())))"
    (project.folder / "marks.py").write_text(source)
    grader = "command:python marks.py" if is_command else "marks.py:score"
    project.task.update(grader=grader, executes_output=False, baseline="majority", test_limit=2)
    set_mark(project.folder, 0.25)


def score(project):
    for stage in project.plan().pending():
        if stage.recipe.kind == "data" or stage.label.run == "majority":
            run_stage(stage, Heard())
    return next(row.score for row in project.run(kinds=[]).rows if row.run == "majority")


OTHERS = [*((kind, False) for kind in list(MARKS)[1:]), ("database", True)]


@pytest.mark.parametrize(
    ("kind", "is_command"), [("database", False), *(pytest.param(*case, marks=pytest.mark.extended) for case in OTHERS)]
)
def test_a_changed_file_leaves_no_stale_score(project, monkeypatch, kind, is_command):
    monkeypatch.chdir(project.folder)
    graded(project, f"return {MARKS[kind]}", is_command)
    assert score(project) == 0.25
    assert "eval majority" not in project.todo()
    set_mark(project.folder, 0.5)
    assert score(project) == 0.5


def test_logs_caches_keys_and_temporary_files_rerun_nothing(project):
    (project.folder / ".env").write_text("KEY=1")
    steps = [
        "open(HERE + '/.env').read()",
        f"print(1, file=open({str(project.folder / 'calls.log')!r}, 'a'))",
        "open(HERE + '/calls.log').read()",
        f"subprocess.run(['date +%N >> $0', {str(project.folder / 'other.log')!r}], shell=True)",
        "scratch = tempfile.mkdtemp()",
        "subprocess.run(['cp', HERE + '/marks.db', scratch])",
        "open(scratch + '/marks.db', 'rb').read()",
        "subprocess.run(['rm', '-r', scratch])",
        "return 1",
    ]
    graded(project, "; ".join(steps))
    score(project)
    (project.folder / ".env").write_text("KEY=2")
    assert "eval majority" not in project.todo()


def test_a_database_that_the_code_changes_stops_it(project):
    change = "sqlite3.connect(HERE + '/marks.db').executescript('update marks set \"0.25\" = random()')"
    graded(project, f"{change}; return 1")
    with pytest.raises(InputError, match=r"marks\.db changed while .* read-only"):
        score(project)
