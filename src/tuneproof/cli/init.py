"""`tuneproof init`: writes a pipeline that runs as it is, on sample data or on the user's."""

import json
import math
import os
import random
import re
import shlex
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tuneproof.cli.examples import layout_of, prepared_rows, remedies_as_flags
from tuneproof.cli.plan import as_duration, estimated_plan
from tuneproof.data.columns import Columns
from tuneproof.data.example import THOUGHT_END, Example
from tuneproof.data.formats.text import is_compressed
from tuneproof.data.references import taught_replies
from tuneproof.data.shapes.columns import TEXT_GRADERS
from tuneproof.data.shapes.description import describe
from tuneproof.data.shapes.layout import ColumnLayout
from tuneproof.data.shapes.rows.preferences import replies as pair_of
from tuneproof.data.sketches import ANY_SHAPE
from tuneproof.data.splits.drawing import fitting_fraction, usual_test_size
from tuneproof.data.splits.index import Index, index_of
from tuneproof.durations import budget_text, seconds_of
from tuneproof.errors import InputError
from tuneproof.planning.checks.defaults import MOST_CUT_OFF
from tuneproof.planning.checks.preflight import MOST_CLASSES
from tuneproof.planning.checks.tokens import tokens_of
from tuneproof.planning.planner import expand
from tuneproof.runtime.models import resolve_model
from tuneproof.stages.stage import RaceStage
from tuneproof.storage import write_atomically
from tuneproof.streams import harmless
from tuneproof.tasks.answer_structures import items
from tuneproof.tasks.contract import Episode
from tuneproof.tasks.grader_skeletons import FILE, SKELETONS
from tuneproof.tasks.grader_suggestion import CODE, has_classes, suggest_grader
from tuneproof.tasks.graders.built_in import LABELS, is_partial
from tuneproof.tasks.graders.grader import composed
from tuneproof.tasks.metric_suggestion import suggest_metric

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
SMALL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct@d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
PICTURE = re.compile(r"\.(?:png|jpe?g|webp|gif|bmp|tiff?)\b|^data:image|'bytes':", re.IGNORECASE)
LOOKED_AT, LISTED_CLASSES, LABEL_LENGTH = 20_000, 20, 40
FEWEST_VALIDATION_ITEMS, USUAL_VALIDATION_ITEMS, MOST_VALIDATION_ITEMS = 40, 100, 500
VALIDATION_SHARE = 0.01
"""One score on the validation split should take about this share of the budget."""
USUAL_BUDGET = "15m"
"""It stands in where the time of a fair try cannot be estimated."""
SPARE_ROOM, SPARE_TOKENS = 1.1, 2
"""A right reply may be a little longer than the gold, as with a full stop after it or a template's markup."""
PROMPTED = """
# Training has to beat this: the same model, shown some training examples. The race chooses which, and how many.
[runs.few_shot]
method = "prompt"
"""
RUNS = """
# The race chooses each rate and each number of steps, unless you set `learning_rate` or `steps`.
[runs.sft]
method = "sft"

# GRPO learns only where some samples score higher than others. SFT gets the model there.
[runs.grpo]
method = "grpo"
start_from = "sft"
batch_size = 4
"""
DISTILLATION = """
[runs.opd]
method = "opd"
teacher = "sft"
"""
PREFERENCES = """
[runs.dpo]
method = "dpo"
start_from = "sft"
"""


@remedies_as_flags()
def write_pipeline(
    folder: Path,
    data: Path | None,
    test: Path | None,
    model: str | None,
    columns: Columns,
    encoding: str | None,
    prepare: str | None = None,
    budget: str | None = None,
) -> None:
    try:
        seconds_of(USUAL_BUDGET if budget is None else budget)
    except ValueError as error:
        raise InputError(f"--budget: got {budget!r}. {error}.") from None
    pipeline, sample = folder / "pipeline.toml", folder / "data.csv"
    if data is None and (test or encoding or prepare or columns != Columns()):
        flags = "--test, --encoding, --prepare, --prompt and --answer"
        raise InputError(f"{flags} describe your own data. Name its file with --data.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: this is a file. Name a folder, and give your data with --data.")
    for path in [pipeline] if data else [pipeline, sample]:
        _require_new(path)
    if data is None:
        write_atomically(data := sample, _sample_data())
    task = {"train": _relative(data, folder), "test": _relative(test, folder) if test else None}
    prepared = {file: prepared_rows(file, prepare, encoding) for file in (data, test) if file}
    if prepare:
        script, _, function = prepare.rpartition(":")
        task["prepare"] = f"{_relative(Path(script).expanduser(), folder)}:{function}"

    def layout(file: Path, keys: Columns) -> ColumnLayout:
        return layout_of(file, keys, encoding, prepared[file])

    task |= {"encoding": encoding, "prompt": columns.prompt, "answer": columns.answer}
    detected = layout(data, columns)
    examples = _answered_examples(detected)
    pictures = [value for key, value in examples[0].row.items() if key.casefold() in ("image", "images")]
    has_images = any(PICTURE.search(str(value)) for value in pictures)
    grader, why = suggest_grader(examples, detected.answer)
    executes_output = grader == CODE or None
    if skeleton := SKELETONS.get(grader):
        _require_new(folder / FILE)
        grader = f"{FILE}:score"
    as_written = columns.replace(lists_are_references=grader in TEXT_GRADERS)
    examples = _answered_examples(layout(data, as_written))
    thinks = any(THOUGHT_END in example.target for example in examples)  # A closed thought would drop the reasoning.
    settings = task | _settings_for(examples, grader, has_images) | {"images": has_images or None, "thinking": thinks}
    index = index_of(layout(data, as_written.replace(images=has_images)).examples())
    prompts = len(set(index.items))
    held_out = 0 if test else usual_test_size(prompts)
    validation = min(USUAL_VALIDATION_ITEMS, max(1, prompts // 10))
    if prompts - held_out - validation < 1:
        raise InputError(f"{data}: {prompts} prompts are too few to train, validate and test on. Add examples.")
    model = model or (SMALL_VISION_MODEL if has_images else SMALL_MODEL)
    tested = _answered_examples(layout(test, as_written)) if test else []
    reasons = {"grader": why}
    if suggested := suggest_metric(grader, examples, tested, held_out, validation):
        settings["metric"], reasons["metric"] = suggested
    settings |= {"max_new_tokens": _reply_tokens([*examples, *tested], model), "executes_output": executes_output}
    model = _relative(Path(model), folder) if Path(model).is_dir() else model
    as_written = as_written.replace(images=has_images)
    print(harmless(str(description := describe(layout(data, as_written)))))
    if test:
        of_test = describe(layout(test, as_written))
        is_alike = of_test._replace(source=description.source) == description
        print(harmless(f"{test} is read in the same way." if is_alike else str(of_test)))
    lines = [
        "# Paths are relative to this file. For numbers to publish, use several seeds.",
        f"model = {_toml(model)}",
        "seeds = [0]",
        f"\n[tasks.{_toml((Path(data.stem) if is_compressed(data) else data).stem)}]",
        *(
            f"# {reasons[key]}\n{key} = {_toml(value)}" if key in reasons else f"{key} = {_toml(value)}"
            for key, value in settings.items()
            if value is not None
        ),
    ]
    classes = _classes(layout(data, as_written)) if _are_classes(examples, grader) else []
    runs = [
        PROMPTED if classes or not has_images else "",
        f"constraint.choice = {_toml(classes)}\n" if classes else "",
        RUNS,
        "" if has_images else DISTILLATION,
        PREFERENCES if _has_pairs(examples) else "",
    ]

    def write(time: str, validation_size: int) -> None:
        head = [*lines[:2], "# The race ends in about this time. What the runs cannot use buys more seeds."]
        body = [*lines[2:], *_size_lines(index, held_out, validation_size), ""]
        write_atomically(pipeline, "\n".join([*head, f"budget = {_toml(time)}", *body]) + "".join(runs))

    write(budget or USUAL_BUDGET, validation)
    if not skeleton:
        with suppress(InputError):  # The next look at the file says what is wrong.
            write(*_fitted(pipeline, budget, validation, most=max(1, prompts // 10)))
    name = shlex.quote(str(pipeline))
    for key, reason in reasons.items():
        print(f"The {key} is `{settings[key]}`. {reason}")
    if skeleton:
        write_atomically(folder / FILE, skeleton)
        wrote = f"Wrote {pipeline}, and a skeleton in {folder / FILE}. Write its function `score`, and then:"
    else:
        wrote = f"Wrote {pipeline}. {_duration(pipeline)} Next:"
    print(f"{wrote}\n  tuneproof check {name}\n  tuneproof run {name}")


def _size_lines(index: Index, test: int, validation: int) -> list[str]:
    """Return the keys that hold out about so many items: as fractions, unless those do not suit the data."""
    counts = {split: size for split, size in {"test": test, "validation": validation}.items() if size}
    fractions = {split: fitting_fraction(index, split, size) for split, size in counts.items()}
    if all(fractions.values()):
        comment = "# These shares of the prompts are held out. Each stays on its side when rows are added or corrected."
        return [comment, *(f"{split}_size = {fraction}" for split, fraction in fractions.items())]
    comment = "# The prompts are too few or too alike for fractions, so new rows will replace some held-out items."
    return [comment, *(f"{split}_size = {size}" for split, size in counts.items())]


def _require_new(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise InputError(f"{path}: it is there already, and is left as it is. Name another folder.")


def _reply_tokens(examples: list[Example], model: str) -> int:
    """Return room for the longest reply in the model's tokens, or in bytes, which are no fewer, without a tokenizer."""
    replies = {reply for example in examples for reply in (*taught_replies(example), Episode.gold(example).reply)}
    lengths, context = [len(reply.encode()) + 1 for reply in replies], None
    with suppress(InputError):  # Planning says what is wrong with the model.
        if tokens := tokens_of(*resolve_model(model, Path.cwd(), weights=False)):
            lengths, context = tokens.of_replies(list(replies)), tokens.context
    if context:  # One freak answer must not leave the prompts without room.
        too_long = [length for length in lengths if length > context / 2]
        lengths = lengths if len(too_long) > MOST_CUT_OFF * len(lengths) else list(set(lengths) - set(too_long))
    return math.ceil(SPARE_ROOM * max(lengths)) + SPARE_TOKENS


def _classes(layout: ColumnLayout) -> list[str]:
    """Return the replies of all rows, to which a prompted model can be held, if each is a class and nothing else."""
    names: set[str] = set()
    for example in layout.examples():
        if example.target != example.answer or example.tools or len(names) > MOST_CLASSES:
            return []
        names.add(example.target)
    return sorted(names - {""})


def _are_classes(examples: list[Example], grader: str) -> bool:
    return has_classes(examples) and not is_partial(grader) and not grader.startswith(FILE)


def _has_pairs(examples: list[Example]) -> bool:
    try:
        return all(all(pair_of(example, "rejected")) for example in examples)
    except InputError:
        return False


def _fitted(pipeline: Path, budget: str | None, validation: int, most: int) -> tuple[str, int]:
    """Return the budget, and a number of validation items that suits it. The file has `validation` of them so far."""
    plan = expand(pipeline, pipeline.parent / "results")
    rules = next(stage for stage in plan.stages() if isinstance(stage, RaceStage)).rules
    [sft] = [entrant for entrant in rules.entrants if entrant.name == "sft"]
    budget = budget or budget_text(2 * (plan.races[0].least_budget or 0))
    affordable = int(validation * VALIDATION_SHARE * seconds_of(budget) / sft.variants[""].guess.scoring)
    return budget, min(max(affordable, FEWEST_VALIDATION_ITEMS), MOST_VALIDATION_ITEMS, most)


def _duration(pipeline: Path) -> str:
    try:
        seconds = estimated_plan(pipeline, pipeline.parent / "results")[1].seconds
    except InputError as error:
        return f"It cannot run yet: {error}"
    if seconds is None:
        return "How long it takes is unknown without the model's config.json."
    return f"It should take about {as_duration(seconds)} here."


def _answered_examples(layout: ColumnLayout) -> list[Example]:
    examples = list(islice(layout.examples(), LOOKED_AT))
    if not any(example.answer for example in examples):
        remedy = f"Name their column with --answer. {ANY_SHAPE}"
        raise InputError(f"{layout.source}: no answers found among {list(examples[0].row)}. {remedy}")
    return [example for example in examples if example.answer]


def _settings_for(examples: list[Example], grader: str, has_images: bool) -> dict[str, str | int | list[str] | None]:
    answers = {composed(example.answer) for example in examples}
    are_classes = _are_classes(examples, grader)
    are_words_enough = are_classes and len(answers) <= min(MOST_CLASSES, len(examples) / 4) and not has_images
    is_plain = all(example.target == example.answer and example.messages[0].role != "system" for example in examples)
    return {
        "system": _instruction(examples, grader) if is_plain and (are_classes or grader == LABELS) else None,
        "grader": grader,
        "metric": None,  # It is picked later, and written here.
        "baseline": ["majority", "words"] if are_words_enough else "majority" if are_classes else None,
    }


def _instruction(examples: list[Example], grader: str) -> str | None:
    """Return a system message that lists the classes or the labels, if they are few and short."""
    answers = {composed(example.answer) for example in examples}
    if grader == LABELS and any(example.choices for example in examples):
        return "Reply with the letters of all right options, separated by commas."
    names = sorted({label for answer in answers for label in items(answer)} if grader == LABELS else answers)
    if len(names) > LISTED_CLASSES or max(map(len, names)) > LABEL_LENGTH:
        return None
    if grader != LABELS:
        return f"Reply with one of: {', '.join(names)}."
    if any(answer.startswith("[") for answer in answers):
        return f"Reply with a JSON list of all that apply: {json.dumps(names, ensure_ascii=False)}."
    return f"Reply with all that apply: {', '.join(names)}."


def _sample_data() -> str:
    pairs = random.Random(0).sample([(a, b) for a in range(10, 50) for b in range(2, 20)], 500)
    return "question,answer\n" + "".join(f"What is {a} + {b}?,{a + b}\n" for a, b in pairs)


def _relative(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()


def _toml(value: str | int | list[str]) -> str:
    # JSON's strings are TOML's too, but for the one control character that JSON leaves bare.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
