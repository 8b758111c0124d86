"""`tuneproof init`: writes a pipeline that runs as it is, on sample data or on the user's."""

import json
import math
import os
import random
import re
import shlex
from itertools import islice
from pathlib import Path

from tuneproof.cli.examples import examples_in
from tuneproof.data.columns import Columns
from tuneproof.data.example import Example
from tuneproof.errors import InputError
from tuneproof.storage import write_atomically
from tuneproof.tasks.graders.documents import documents
from tuneproof.tasks.graders.formulas import DELIMITER
from tuneproof.tasks.graders.numbers import NUMBER

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
SMALL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct@d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
PICTURE = re.compile(r"\.(?:png|jpe?g|webp|gif|bmp|tiff?)\b|^data:image|'bytes':", re.IGNORECASE)
LOOKED_AT, LISTED_CLASSES, LABEL_LENGTH = 20_000, 20, 40
RUNS = """
[runs.sft]
method = "sft"
steps = 24
learning_rate = 1e-3

# GRPO learns only where some samples are right and others wrong. A few steps of SFT get the model there.
[runs.warmup]
method = "sft"
steps = 6
learning_rate = 1e-3
schedule = "constant"

[runs.grpo]
method = "grpo"
start_from = "warmup"
steps = 12
learning_rate = 2e-4
"""
DISTILLATION = """
[runs.opd]
method = "opd"
teacher = "sft"
steps = 12
learning_rate = 1e-3
"""


def write_pipeline(folder: Path, data: Path | None, test: Path | None, model: str | None, columns: Columns) -> None:
    pipeline, sample = folder / "pipeline.toml", folder / "data.csv"
    if data is None and (test or columns != Columns()):
        raise InputError("--test, --prompt and --answer describe your own data. Name its file with --data.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: this is a file. Name a folder, and give your data with --data.")
    for path in [pipeline] if data else [pipeline, sample]:
        if path.exists() or path.is_symlink():
            raise InputError(f"{path}: it is there already, and is left as it is. Name another folder.")
    if data is None:
        write_atomically(data := sample, _sample_data())
    task = {"train": _relative(data, folder), "test": _relative(test, folder) if test else None}
    task |= {"prompt": columns.prompt, "answer": columns.answer}
    examples = _answered_examples(data, columns)
    pictures = [value for key, value in examples[0].row.items() if key.casefold() in ("image", "images")]
    has_images = any(PICTURE.search(str(value)) for value in pictures)
    settings = task | _settings_for(examples) | {"images": has_images or None, "thinking": False}
    if test:  # It is read only so that nothing is written for a file that cannot be used.
        _answered_examples(test, columns)
    if not model:
        model = SMALL_VISION_MODEL if has_images else SMALL_MODEL
    elif Path(model).is_dir():
        model = _relative(Path(model), folder)
    lines = [
        "# Paths are relative to this file. For numbers to publish, use several seeds and more steps.",
        f"model = {_toml(model)}",
        "seeds = [0]",
        f"\n[tasks.{_toml(data.stem)}]",
        *(["# Without a `test` source, a fifth of the prompts, at most 200, are held out."] if not test else []),
        *(f"{key} = {_toml(value)}" for key, value in settings.items() if value is not None),
    ]
    write_atomically(pipeline, "\n".join(lines) + "\n" + (RUNS if has_images else RUNS + DISTILLATION))
    name = shlex.quote(str(pipeline))
    print(f"Wrote {pipeline}. Next:\n  tuneproof check {name}\n  tuneproof run {name}")


def _answered_examples(file: Path, columns: Columns) -> list[Example]:
    examples = list(islice(examples_in(file, columns), LOOKED_AT))
    if not any(example.answer for example in examples):
        raise InputError(f"{file}: no answers found among {list(examples[0].row)}. Name their column with --answer.")
    return [example for example in examples if example.answer]


def _settings_for(examples: list[Example]) -> dict[str, str | int | None]:
    answers = sorted({example.answer for example in examples})
    are_classes = 1 < len(answers) <= len(examples) / 3
    is_listed = are_classes and len(answers) <= LISTED_CLASSES and max(map(len, answers)) <= LABEL_LENGTH
    is_plain = all(example.target == example.answer and example.messages[0].role != "system" for example in examples)
    # Tokenizers cut numbers into digits, and other text into pieces of two bytes or more.
    lengths = sorted(sum(map(str.isdigit, example.target)) + len(example.target.encode()) / 2 for example in examples)
    return {
        "system": f"Reply with one of: {', '.join(answers)}." if is_listed and is_plain else None,
        "grader": _grader_for(answers),
        "max_new_tokens": math.ceil(lengths[len(lengths) * 99 // 100]) + 2,
        "baseline": "majority" if are_classes else None,
    }


def _grader_for(answers: list[str]) -> str:
    if all(NUMBER.fullmatch(answer) and not (answer[:1] == "0" and answer[1:2].isdigit()) for answer in answers):
        return "number"
    if set(answers) <= set("ABCDEFGHIJ"):
        return "choice"
    if all(answer[0] + answer[-1] in ("{}", "[]") and len(documents(answer)) == 1 for answer in answers):
        return "json"
    formulas = sum(bool(DELIMITER.search(answer)) or "\\frac" in answer or "\\sqrt" in answer for answer in answers)
    return "math" if formulas > len(answers) / 20 else "exact"


def _sample_data() -> str:
    pairs = random.Random(0).sample([(a, b) for a in range(10, 50) for b in range(2, 20)], 500)
    return "question,answer\n" + "".join(f"What is {a} + {b}?,{a + b}\n" for a, b in pairs)


def _relative(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()


def _toml(value: str | int) -> str:
    # JSON's strings are TOML's too, but for the one control character that JSON leaves bare.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
