"""Checks with a model's tokenizer that the model can read a task's examples, for preflight.py.

A worker would find the same faults, but only after the hours of training that come before it.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from tuneproof.data.example import Example, Message
from tuneproof.data.formats.prepared import as_json
from tuneproof.errors import InputError
from tuneproof.planning.checks.defaults import check_reply_lengths
from tuneproof.planning.plan import Plan
from tuneproof.planning.survey import Surveys
from tuneproof.runtime.chat_templates import rendered_prompt, special_tokens
from tuneproof.runtime.model_files import embedding_rows
from tuneproof.runtime.models import cached_folder, config_folder, fetch, text_config, vocabulary_of
from tuneproof.stages.freezing import SplitSource
from tuneproof.stages.recipes import AnyModel, EvalRecipe, HubModel, ServedModel
from tuneproof.stages.stage import EvalStage, SamplingStage
from tuneproof.tasks.graders.built_in import LIKELIHOOD
from tuneproof.tasks.prompt_recipe import PromptRecipe
from tuneproof.tasks.prompting import Prompter, ShotsFor, nearest_shots
from tuneproof.tasks.replies import without_reasoning

TEMPLATE_TOKENS = 1000
"""No chat template adds more than this to the JSON text of a prompt's turns and tools."""
MOST_SEARCHED = 100
"""So many tokens are looked for as plain text first. More are the vocabulary of another model."""
RESIZE = "Call `resize_token_embeddings(len(tokenizer))` and save the model again, or give it its own tokenizer."


class TokenChecks:
    """Checks each stage of a plan. `is_new` tells whether its arguments come for the first time."""

    def __init__(self, plan: Plan, surveys: Surveys, is_new: Callable[..., bool]) -> None:
        self._plan, self._surveys, self._is_new = plan, surveys, is_new
        self._splits = plan.data
        self._tokens_of = cache(tokens_of)

    def check(self, stage: SamplingStage) -> None:
        recipe = stage.recipe
        prompt = stage.prompt or PromptRecipe()
        texts = list(filter(None, [prompt.system, prompt.template, prompt.prefill]))
        splits = [
            stage.inputs[role] for role in ("data", "unlabelled", "shots") if stage.inputs.get(role) in self._splits
        ]
        for role, model in stage.recipe.models.items():
            if role not in ("model", "teacher") or not (tokens := self._tokens_of(model, stage.files.get(role))):
                continue
            for source in (SplitSource.of(self._splits[split]) for split in splits):
                if not isinstance(model, ServedModel) and self._is_new(model, source.reading_key, texts):
                    name = model.id if isinstance(model, HubModel) else stage.files[role]
                    tokens.require_embeddings(f"{role} {name}", texts, source)
            # A local teacher that cannot do the task itself may teach all the same.
            if isinstance(stage, EvalStage) and (not stage.runs_a_teacher or stage.server):
                self._require_room(stage, prompt, tokens)
                if self._is_new(model, stage.inputs["data"], recipe.max_new_tokens, bool(prompt.shots)):
                    check_reply_lengths(self._plan, stage, self._surveys[stage.inputs["data"]], tokens.of_replies)

    def _require_room(self, stage: EvalStage, prompt: PromptRecipe, tokens: "ModelTokens") -> None:
        """Refuse a prompt that leaves no room for its reply. Shots that a seed draws count as the shortest known."""
        recipe, data = stage.recipe, stage.inputs["data"]
        context = (stage.server and stage.server.context) or tokens.context
        new = 0 if recipe.grader.name == LIKELIHOOD else recipe.max_new_tokens
        if not (context and self._is_new(recipe.model, data, prompt, recipe.prompting, new)):
            return

        def first_too_long(shots: Sequence[Example] | ShotsFor) -> tuple[Example, int] | None:
            prompter = Prompter(prompt, shots)
            for example in self._surveys.examples(data):
                # A token is at least a byte, so most prompts need no tokenizer.
                turns = [turn.as_chat() for turn in prompter.messages(example)]
                most = len(json.dumps([turns, example.tools], ensure_ascii=False).encode()) + TEMPLATE_TOKENS
                if most + new > context and (count := tokens.count(recipe, prompter, example)) + new > context:
                    return example, count
            return None

        key = f"runs.{stage.label.run}" if recipe.prompt else f"tasks.{stage.label.task}"
        remedy = "Lower `shots` or `max_new_tokens`." if prompt.shots else "Shorten it, or lower `max_new_tokens`."
        if not prompt.shots:
            found = first_too_long(())
        else:
            pool, shown = stage.inputs["shots"], prompt.shots.count
            known = sorted(self._surveys[pool].sample, key=lambda shot: len(shot.prompt + shot.target))
            if prompt.shots.seed is not None:
                found = first_too_long(known[:shown])
            elif found := first_too_long(known[-shown:]):  # Only then is it worth the search for each item's own.
                found = first_too_long(nearest_shots(shown, list(self._surveys.examples(pool)), Path()))
        if found:
            example, count = found
            raise InputError(
                f"{key}: the held-out prompt at {self._surveys[data].source}, {example.place} has {count} "
                f"tokens{' or more' if prompt.shots else ''}, and with {new} new ones passes the model's "
                f"{context}. {remedy}"
            )


def tokens_of(named: AnyModel, folder: Path | None) -> "ModelTokens | None":
    """Return the model's tokenizer, if it can be had. No weights are downloaded for it."""
    model = named.tokenizer if isinstance(named, ServedModel) else named
    if isinstance(model, HubModel) and config_folder(model):
        with suppress(InputError):  # The run says so when it fetches the model.
            folder = cached_folder(model, weights=False) or fetch(model, weights=False)
    return ModelTokens(folder) if folder and (folder / "tokenizer.json").is_file() else None


class ModelTokens:
    """The tokenizer in a model's folder. Its file is read only as far as a check needs it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        config = text_config(folder)
        self.context: int | None = config.get("max_position_embeddings") or config.get("n_positions")

    def of_replies(self, replies: list[str]) -> list[int]:
        """Count the tokens of each reply, with its stop token."""
        return [len(tokens) + 1 for tokens in self._tokenizer.encode_batch(replies, add_special_tokens=False)]

    def count(self, recipe: EvalRecipe, prompter: Prompter, example: Example) -> int:
        """Count the prompt's tokens as a worker does, but without its images and the tools of the task's own code."""
        if recipe.grader.name == LIKELIHOOD:
            texts = (f"{prompter.bare_text(example)} {option}" for option in example.choices)
            return max((len(self._tokenizer.encode(text)) for text in texts), default=0)
        turns = [without_reasoning(turn) for turn in prompter.messages(example)]
        tools = () if recipe.prompting.world else example.tools
        text = rendered_prompt(self._folder, list(map(Message.as_chat, turns)), tools, recipe.prompting.thinking)
        text = text or "".join(f"{turn.content}\n" for turn in turns)
        return len(self._tokenizer.encode(text + prompter.prefill(example), add_special_tokens=False))

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        except Exception as error:  # tokenizers 0.23 raises nothing narrower.
            raise InputError(f"{self._folder}: tokenizer.json cannot be read ({error}). Save it again.") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def require_embeddings(self, name: str, texts: Iterable[str], source: SplitSource) -> None:
        """Refuse a token without an embedding, if the model's own markup, these texts or the source's examples have it.

        One that nothing uses is healthy: Gemma 3's text models have such a token for images.
        """
        if not self._beyond:
            return
        for where, text in self._texts_to_search(texts, source):
            if token := self._first_beyond(text):
                size, rows = len(vocabulary_of(self._folder)), embedding_rows(self._folder)
                raise InputError(
                    f"{name}: its tokenizer has more tokens ({size:,}) than the model has embeddings "
                    f"({rows:,}), and {token!r} in {where} has none. {RESIZE}"
                )

    def _texts_to_search(self, texts: Iterable[str], source: SplitSource) -> Iterable[tuple[str, str]]:
        special = special_tokens(self._folder)
        yield "tokenizer_config.json", " ".join(special.get(f"{kind}_token", "") for kind in ("pad", "bos", "eos"))
        turns = [{"role": role, "content": ""} for role in ("user", "assistant", "user")]
        yield "its chat template", rendered_prompt(self._folder, turns) or ""
        columns = source.selection.columns
        yield "the pipeline file", " ".join([*texts, *filter(None, [columns.system, columns.template, columns.target])])
        for layout in source.layouts(decodes=False):
            for place, row in layout.rows():
                if self._may_have_one(str(row)):  # It may stand in a column that the model never sees.
                    example = layout.example(place, row)
                    said = (*example.messages, *example.supervised_turns)
                    contents = [turn.content for turn in said]
                    calls = [call.plain() for turn in said for call in turn.tool_calls]
                    yield f"{layout.source}, {place}", " ".join([*contents, as_json([calls, example.tools])])

    def _may_have_one(self, text: str) -> bool:
        return len(self._beyond) > MOST_SEARCHED or any(token in text for token in self._beyond)

    def _first_beyond(self, text: str) -> str | None:
        if not self._may_have_one(text):
            return None
        found = map(self._tokenizer.id_to_token, self._tokenizer.encode(text).ids)
        return next((token for token in found if token in self._beyond), None)

    @cached_property
    def _beyond(self) -> set[str]:
        """The tokens that have no embedding."""
        try:
            vocabulary = vocabulary_of(self._folder)
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{self._folder}: tokenizer.json cannot be read ({error}). Save it again.") from None
        rows = embedding_rows(self._folder)
        return {token for token, index in vocabulary.items() if rows and index >= rows}
