"""Makes a merged export's GGUF file with llama.cpp's own programs, and scores that file as the run was scored."""

import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from tuneproof.data.example import Example
from tuneproof.data.references import read_prompts
from tuneproof.errors import InputError
from tuneproof.stages.handover import GGUF_RECORD, MODELFILE, GgufOrder, GgufScore, Usage
from tuneproof.stages.scores import SCORES, Scores
from tuneproof.storage import file_digest
from tuneproof.workers.commands.defaults import fixed_thinking
from tuneproof.workers.commands.llama_server import LlamaSampler, last_words, llama_server
from tuneproof.workers.commands.modelfile import modelfile
from tuneproof.workers.models.loading import context_length
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.progress import Progress
from tuneproof.workers.rollouts.engine import Engine
from tuneproof.workers.stages.evaluate import evaluate

SENTENCEPIECE = "tokenizer.model"
NO_PREDICTION_LAYER = "--no-mtp"
LEAST_CONTEXT = 4096
"""Ollama's default on a small machine."""
MISSING_MODULE = re.compile(r"No module named '(\w+)")


def check_converter(order: GgufOrder, base: Path) -> list[str]:
    """Convert the vocabulary alone, which shows before any weights load whether the converter can take the model.

    Return the flags that it needs for a merged model.
    """
    file = order.evaluation.folder / "vocabulary.gguf"
    # transformers drops a model's layer for multi-token prediction, which the file must then not declare. The
    # converter refuses this flag for a family that has no such layer.
    with suppress(InputError):
        _convert(order, base, file, "--vocab-only", NO_PREDICTION_LAYER)
        return [NO_PREDICTION_LAYER]
    _convert(order, base, file, "--vocab-only")
    return []


def add_gguf(order: GgufOrder, usage: Usage, base: Path, destination: Path, flags: list[str]) -> None:
    """Write the GGUF file, its score and its Modelfile into `destination`, which holds the merged model."""
    stage, file = order.evaluation, destination / f"model-{order.type}.gguf"
    progress = Progress(stage.replace(shown_model=file.name), sys.stderr)
    progress.say("converting")
    renderer, config = Renderer.load(base), AutoConfig.from_pretrained(base, trust_remote_code=False)
    with fixed_thinking(renderer, usage, destination):
        _write_file(order, base, destination, file, flags)
    examples = read_prompts(stage.inputs["data"], stage.recipe.prompting.pools_references)
    asking = renderer.with_thinking(usage.thinking)
    prompts = [(example, asking.prompt(example.messages, example.tools)) for example in examples]
    # A whole context of 100,000 tokens or more would take many times the file's memory.
    has_one_turn = stage.recipe.decoding.max_turns == 1 and not stage.recipe.prompting.world
    tokens = max(len(ids) for _, ids in prompts) + stage.recipe.max_new_tokens + 1 if has_one_turn else 0
    with llama_server(order.programs.server, file, tokens, stage.folder / "server.log") as client:
        sampler = LlamaSampler(client, context_length(config))
        evaluate(stage, Engine(renderer, config, sampler), None, progress)
        # A power of two leaves room for prompts that are somewhat longer than any in the test set.
        context = int(min(max(LEAST_CONTEXT, 2 ** sampler.longest.bit_length()), sampler.context))
        plain = [(example, ids) for example, ids in prompts if not example.tools]
        GgufScore(
            file=file.name,
            type=order.type,
            size=file.stat().st_size,
            sha256=file_digest(file),
            llama_cpp=sampler.build(),
            scores=Scores.read(stage.folder / SCORES),
            prompts=len(plain),
            prompts_alike=sum(_is_prompted_alike(sampler, example, ids, usage) for example, ids in plain),
            context=context,
        ).write(destination / GGUF_RECORD)
    text = modelfile(file.name, renderer, usage, stage.recipe.max_new_tokens, context)
    (destination / MODELFILE).write_text(text, encoding="utf-8")


def _is_prompted_alike(sampler: LlamaSampler, example: Example, scored_ids: list[int], usage: Usage) -> bool:
    """Tell whether a chat request that leaves out the task's system message leads to the tokens that were scored."""
    turns = example.messages if usage.system is None else example.messages[1:]
    with suppress(InputError):  # llama.cpp has a Jinja of its own, which may fail on the template.
        return sampler.chat_prompt([turn.as_chat() for turn in turns]) == scored_ids
    return False


def _write_file(order: GgufOrder, base: Path, merged: Path, file: Path, flags: list[str]) -> None:
    if (base / SENTENCEPIECE).exists():  # The converter wants it, and transformers 5 no longer saves it.
        shutil.copyfile(base / SENTENCEPIECE, merged / SENTENCEPIECE)
    if not order.programs.quantizer:
        _convert(order, merged, file, "--outtype", order.type.lower(), *flags)
        return
    _convert(order, merged, wide := order.evaluation.folder / "wide.gguf", "--outtype", "f16", *flags)
    _run(order, order.programs.quantizer, [order.programs.quantizer, wide, file, order.type], "Try another type.")
    wide.unlink()


def _convert(order: GgufOrder, model: Path, file: Path, *flags: str) -> None:
    converter = order.programs.converter
    command = [sys.executable, converter, model, "--outfile", file, "--model-name", order.evaluation.label.run, *flags]
    _run(order, converter, command, "A later llama.cpp may know this model.")


def _run(order: GgufOrder, program: Path, command: list[Any], remedy: str) -> None:
    with (log := order.evaluation.folder / "conversion.log").open("w") as output:
        code = subprocess.run(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output
        ).returncode
    if not code:
        return
    if missing := MISSING_MODULE.search(why := last_words(log)):
        remedy = f"Run `{sys.executable} -m pip install {missing[1]}`."
    raise InputError(f"--gguf: {program.name} failed ({why}). {remedy}")
