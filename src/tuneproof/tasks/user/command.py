"""Scores episodes with a user's command, for `open_scorer`. Each gets a scratch folder with its reply and files."""

import json
import math
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import IO

from tuneproof.errors import InputError
from tuneproof.tasks.contract import Episode, Score, StepInfo
from tuneproof.tasks.user.child.verifying.sitecustomize import REWARD, TASK
from tuneproof.tasks.user.code import ANSWER, TOO_SLOW, NotInstalled, UserCode
from tuneproof.tasks.user.descendants import kill_all
from tuneproof.tasks.user.guard import EditGuard
from tuneproof.tasks.user.opened import OpenedFiles
from tuneproof.tasks.user.private_files import PrivateFiles, offered_files
from tuneproof.tasks.user.sandbox import sandbox_variables, sandboxed, search_path

PASSED, FAILED, NOT_FOUND = 0, 1, 127
CODE_BLOCK = re.compile(r"^```[^\n]*\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run_verifier(code: UserCode, seconds: float, episodes: Sequence[Episode], step_info: StepInfo) -> list[Score]:
    guard, offered = EditGuard([code]), offered_files(code)
    # Snakemake sets this to the cores that the stage was given.
    pool = ThreadPoolExecutor(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 1))
    with closing(OpenedFiles([code])) as opened:
        try:
            return list(pool.map(partial(_verify, code, seconds, offered, opened.variables), episodes))
        finally:
            pool.shutdown(cancel_futures=True)
            guard.check()
            opened.check()


def _verify(code: UserCode, seconds: float, offered: list[str], watching: dict[str, str], episode: Episode) -> Score:
    where = f"on the example at {episode.example.place}"
    # The folder is hidden, so that its files are not taken for ones that the code depends on.
    with tempfile.TemporaryDirectory(prefix=".tuneproof-") as name, tempfile.TemporaryFile() as output:
        scratch = Path(name)
        task = _write_inputs(scratch, code, episode)
        if code.sandboxed:
            with closing(PrivateFiles(code, scratch, task, offered)) as private:
                words = sandboxed(code.words, code.outside, scratch, _scripts(code))
                variables = private.added_to(sandbox_variables([code]))
                status = _run(code, words, variables, scratch, seconds, output, private.descriptors)
                written = private.reward()
        else:
            (scratch / TASK).write_text(task)
            variables = os.environ | watching | {"PATH": search_path()}
            status = _run(code, code.words, variables, scratch, seconds, output)
            written = (scratch / REWARD).read_bytes() if (scratch / REWARD).is_file() else None
        reward = _number(written) if status == PASSED and written is not None else None
        output.seek(max(0, output.tell() - 2**16))  # It is cut further only once no half of a secret can be left.
        output_tail = code.without_secrets(output.read().decode(errors="replace")).strip()[-300:]
    if code.sandboxed and status != NOT_FOUND:
        # Whatever went wrong, the model's program can have caused it.
        if status is None:
            return Score(0.0, timed_out=True)
        if reward is not None and not math.isfinite(reward):
            return Score(0.0)
    elif status is None:
        raise InputError(f"{code} gave no result within {seconds:g} s {where}. {TOO_SLOW}")
    elif status not in (PASSED, FAILED):
        remedy = "Make it exit with 0 for right and 1 for wrong."
        raise InputError(f"{code} exited with {status} {where} ({output_tail}). {remedy}")
    return Score(float(status == PASSED) if reward is None else reward)


def _write_inputs(scratch: Path, code: UserCode, episode: Episode) -> str:
    """Write the code's files and the reply, and return the text of task.json."""
    for name, path in code.files.items():
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, scratch / name)
    answer_file = code.answer_file or ANSWER
    text = episode.final
    if not answer_file.endswith((".txt", ".md")) and (blocks := CODE_BLOCK.findall(text)):
        text = blocks[-1]
    (scratch / answer_file).write_text(text, encoding="utf-8")
    task = {"prompt": episode.example.prompt, "answer": episode.example.answer, "row": episode.example.plain()["row"]}
    return json.dumps(task | {"messages": [turn.as_chat() for turn in episode.turns]})


def _scripts(code: UserCode) -> list[str]:
    """Return the files that the model's program must not rewrite. The command may well change a copy of its data."""
    named = {os.path.normpath(word) for word in code.words}
    is_code = {name: name.endswith((".py", ".sh")) or (name in named and not Path(name).suffix) for name in code.files}
    return [name for name in code.files if is_code[name] and name != code.answer_file]


def _run(
    code: UserCode,
    words: list[str],
    variables: dict[str, str],
    scratch: Path,
    seconds: float,
    output: IO[bytes],
    descriptors: Sequence[int] = (),
) -> int | None:
    """Run the command without a shell. Return its exit status, or None if the time ran out."""
    try:
        process = subprocess.Popen(
            words,
            cwd=scratch,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=descriptors,
            start_new_session=True,
        )
    except OSError as error:
        raise NotInstalled(f"{code} cannot be started ({error.strerror}). Install {words[0]}, or correct it.") from None
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        kill_all(process.pid)
        process.wait()


def _number(text: bytes) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
