"""A frozen language model as the target, here or behind a server."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from tuneproof.recipe.recipes import TargetRecipe
from tuneproof.recipe.stage import Job
from tuneproof.storage import digest
from tuneproof.tasks.contract import Moment
from tuneproof.tasks.example import Message
from tuneproof.tasks.reasoning import split_reasoning
from tuneproof.workers.local import Passes
from tuneproof.workers.models import load_base
from tuneproof.workers.remote.client import Client
from tuneproof.workers.remote.served import ServedSampler, ServedScorer, served_context
from tuneproof.workers.rendering import Renderer
from tuneproof.workers.rows import Row, RowScorer, common_length
from tuneproof.workers.rules import Completion, Rules
from tuneproof.workers.sampling import Sampler
from tuneproof.workers.target.world import Conversation


class ModelTarget:
    def __init__(self, job: Job[Any], recipe: TargetRecipe, wants_log_probs: bool) -> None:
        folder, runtime = job.files["target"], job.recipe.runtime.model_copy(update={"vision": False})
        self._recipe, self._renderer = recipe, Renderer.load(folder).with_thinking(recipe.thinking)
        self._sampler: Sampler
        self._score: RowScorer | None
        if job.target_server:
            client = Client(job.target_server, "under_test.model")
            self._sampler = ServedSampler(client, self._renderer, served_context(job.target_server, folder))
            self._score = ServedScorer(client, self._renderer) if wants_log_probs else None
        else:
            self.passes = Passes(load_base(folder, runtime, self._renderer), runtime)
            self._sampler, self._score = self.passes.sampler, self.passes.score if wants_log_probs else None

    def __call__(self, conversations: Sequence[Conversation], moment: Moment) -> list[tuple[str, float | None]]:
        recipe, renderer = self._recipe, self._renderer
        rules = Rules(recipe.max_new_tokens, renderer.stop_ids)
        # A target with a shorter context than the tester's forgets the start.
        room = int(min(self._sampler.context - recipe.max_new_tokens, 2**31))
        prompts = [Row(renderer.prompt(conversation)[-room:]) for conversation in conversations]
        seeds = (int(digest([moment.seed, prompt.ids])[:15], 16) for prompt in prompts)
        completions = [Completion(rules, recipe.temperature, seed) for seed in seeds]
        self._sampler.complete(prompts, completions, lambda: None)
        replies = [split_reasoning(renderer.text(completion.ids))[1] for completion in completions]
        if not self._score:
            return [(reply, None) for reply in replies]
        values = self._score([self._probe_row(conversation, room) for conversation in conversations])
        return [(reply, fmean(own)) for reply, own in zip(replies, values, strict=True)]

    def _probe_row(self, conversation: Conversation, room: int) -> Row:
        """Scores the probe and the token after it, or an empty probe would be the most natural of all."""
        ids = self._renderer.prompt(conversation)
        blanks = [self._renderer.prompt([*conversation[:-1], Message(role="user", content=text)]) for text in "a?"]
        start = min(common_length(ids, blank) for blank in blanks)
        after = min(common_length(ids[::-1], blank[::-1]) for blank in blanks)
        end = max(start, len(ids) - after) + 1
        kept = ids[:end][-room:]
        return Row.ending(kept, min(end - start, len(kept) - 1))
