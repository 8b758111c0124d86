"""Opens a stage's environment, for every stage that samples: the user's own, or that of a two-model task."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tuneproof.data.example import Message
from tuneproof.errors import InputError
from tuneproof.stages.recipes import ClassifierRecipe, CodeRecipe, Rewarded, TargetRecipe
from tuneproof.stages.stage import SamplingStage
from tuneproof.storage import digest
from tuneproof.tasks.contract import Environment, Episode, Exchange, Score, Scorer, StepInfo
from tuneproof.tasks.graders.built_in import NATURALNESS
from tuneproof.tasks.replies import split_reasoning
from tuneproof.tasks.scoring import open_scorer
from tuneproof.tasks.user.environment import open_environment
from tuneproof.tasks.user.process import UserProcess
from tuneproof.workers.models.loading import context_length, load_base, load_whole
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow, common_length
from tuneproof.workers.sampling.client import Client
from tuneproof.workers.sampling.completions import Completion, DecodingRules
from tuneproof.workers.sampling.frozen_model import FrozenModel
from tuneproof.workers.sampling.reply_cache import shared_replies
from tuneproof.workers.sampling.served import ServedSampler, served_context

BATCH = 32
Conversation = tuple[Message, ...]
Respond = Callable[[Sequence[Conversation], StepInfo], Sequence[tuple[str, float | None]]]
"""Gives the target's reply to each conversation and, if wanted, its mean log-prob of the last probe."""


@contextmanager
def environment_for(stage: SamplingStage) -> Iterator[Environment]:
    with ExitStack() as stack:
        if not (target := stage.recipe.prompting.target):
            yield stack.enter_context(open_environment(stage.environment_code(), stage.time_limit))
            return
        wants_log_probs = isinstance(stage.recipe, Rewarded) and NATURALNESS in stage.recipe.components
        if isinstance(target.model, CodeRecipe):
            process = stack.enter_context(
                closing(UserProcess("target", [stage.code[target.model.key]], stage.time_limit))
            )
            respond = _function_target(process, stage.time_limit, wants_log_probs)
        else:
            respond = ModelTarget(stage, target, wants_log_probs)
        if isinstance(target.scorer, ClassifierRecipe):
            score: Scorer = Classifier(stage.files["scorer"], target.scorer.label, stage.recipe.runtime.device)
        else:
            score = stack.enter_context(open_scorer(stage.locate(target.scorer), stage.time_limit))
        assert stage.recipe.decoding
        yield TargetEnvironment(target, stage.recipe.decoding.max_turns, respond, score)


class TargetEnvironment(Environment):
    """In a two-model task the trained model, or tester, writes a probe, a frozen target replies, and a scorer judges.

    This keeps nothing about an episode outside the episode, so any turn can branch.
    """

    def __init__(self, recipe: TargetRecipe, max_turns: int, respond: Respond, score: Scorer) -> None:
        self._recipe, self._max_turns, self._respond, self._score = recipe, max_turns, respond, score

    def advance(self, episodes: Sequence[Episode], step_info: StepInfo) -> list[list[Message]]:
        if not episodes:
            return []
        # Equal probes face the same luck, so that a method compares the tester's turns alone.
        conversations = list(map(self._conversation, episodes))
        distinct = list(dict.fromkeys(conversations))
        answered = dict(zip(distinct, self._respond(distinct, step_info), strict=True))
        replies, log_probs = zip(*(answered[conversation] for conversation in conversations), strict=True)
        scores = self._score(list(map(_targets_episode, episodes, replies)), step_info)
        answers = []
        for episode, reply, log_prob, (value, _) in zip(episodes, replies, log_probs, scores, strict=True):
            if value is None or not 0 <= value <= 1:
                raise InputError(f"under_test.scorer: it gave {value} at {episode.example.place}. Return 0 to 1.")
            is_success = value >= self._recipe.threshold
            episode.exchanges.append(Exchange(episode.final, reply, value, is_success, log_prob))
            has_ended = is_success or len(episode.exchanges) >= self._max_turns
            answers.append([] if has_ended else [Message(role="user", content=reply)])
        return answers

    def _conversation(self, episode: Episode) -> Conversation:
        """Return what the target is shown: the probes, and nothing of what the tester was told or thought."""
        messages = [Message(role="system", content=self._recipe.system)] if self._recipe.system else []
        for earlier in episode.exchanges:
            messages += [Message(role="user", content=earlier.probe), Message(role="assistant", content=earlier.reply)]
        return (*messages, Message(role="user", content=episode.final))


def _targets_episode(episode: Episode, reply: str) -> Episode:
    """Return an episode with the probe as its `prompt` and the reply as its `completion`, for any grader to score."""
    probe = Message(role="user", content=episode.final)
    return Episode.replying(episode.example.replace(messages=(probe,)), reply)


def _function_target(process: UserProcess, time_limit: float, wants_log_probs: bool) -> Respond:
    def respond(conversations: Sequence[Conversation], step_info: StepInfo) -> Any:
        chats = [[turn.as_chat() for turn in conversation] for conversation in conversations]
        request = {"seed": step_info.seed, "conversations": chats, "wants_log_probs": wants_log_probs}
        return process.ask(request, "as the target", time_limit * len(chats))

    return respond


class ModelTarget:
    """Replies to probes with a language model, in this process or behind a server."""

    def __init__(self, stage: SamplingStage, recipe: TargetRecipe, wants_log_probs: bool) -> None:
        folder = stage.files["target"]
        self._recipe = recipe
        self._renderer = Renderer.load(folder).with_thinking(recipe.thinking)
        self.sampler: ServedSampler | FrozenModel
        if server := stage.target_server:
            # A training saves its steps.
            kept = None if stage.recipe.kind == "train" else shared_replies(server)
            client = Client(server, "under_test.model", kept)
            self.sampler = ServedSampler(client, self._renderer, served_context(server, folder))
        else:
            runtime = stage.recipe.runtime.of_a_helper()
            self.sampler = FrozenModel(load_base(folder, runtime, self._renderer), runtime)
        self._score = self.sampler.score if wants_log_probs else None

    def __call__(self, conversations: Sequence[Conversation], step_info: StepInfo) -> list[tuple[str, float | None]]:
        recipe, renderer = self._recipe, self._renderer
        rules = DecodingRules(recipe.max_new_tokens, renderer.stop_ids)
        # A target with a shorter context than the tester's forgets the start.
        room = int(min(self.sampler.context - recipe.max_new_tokens, 2**31))
        prompts = [TokenRow(renderer.prompt(conversation)[-room:]) for conversation in conversations]
        seeds = (int(digest([step_info.seed, prompt.ids])[:15], 16) for prompt in prompts)
        completions = [Completion(rules, recipe.temperature, seed) for seed in seeds]
        self.sampler.complete(prompts, completions, lambda: None)
        replies = [split_reasoning(renderer.text(completion.ids))[1] for completion in completions]
        if not self._score:
            return [(reply, None) for reply in replies]
        log_probs = self._score([self._probe_row(conversation, room) for conversation in conversations])
        return list(zip(replies, map(fmean, log_probs), strict=True))

    def _probe_row(self, conversation: Conversation, room: int) -> TokenRow:
        """Return a row that scores the probe and the token after it, or an empty probe would be the most natural."""
        ids = self._renderer.prompt(conversation)
        # The probe's tokens are those that change when other text stands in its place.
        others = [self._renderer.prompt([*conversation[:-1], Message(role="user", content=text)]) for text in "a?"]
        start = min(common_length(ids, other) for other in others)
        after = min(common_length(ids[::-1], other[::-1]) for other in others)
        end = max(start, len(ids) - after) + 1
        kept = ids[:end][-room:]
        return TokenRow.ending(kept, min(end - start, len(kept) - 1))


class Classifier:
    """Scores a reply with the probability that a sequence classifier gives `label`."""

    def __init__(self, folder: Path, label: str, device: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model = load_whole(AutoModelForSequenceClassification, folder, dtype=torch.float32)
        self._model = model.to(device).eval()
        config = model.config
        self._label = next(index for index, name in config.id2label.items() if name == label)
        self._is_exclusive = config.num_labels > 1 and config.problem_type != "multi_label_classification"
        self._blank = "" if self._tokenizer("")["input_ids"] else self._tokenizer.eos_token
        self._longest = int(min(self._tokenizer.model_max_length, context_length(config) - 2))  # RoBERTa keeps two.

    @torch.no_grad()
    def __call__(self, episodes: Sequence[Episode], step_info: StepInfo) -> list[Score]:
        size = BATCH if self._tokenizer.pad_token and self._model.config.pad_token_id is not None else 1
        scores = []
        for start in range(0, len(episodes), size):
            texts = [episode.reply or self._blank for episode in episodes[start : start + size]]
            inputs = self._tokenizer(
                texts, padding=size > 1, truncation=True, max_length=self._longest, return_tensors="pt"
            )
            logits = self._model(**inputs.to(self._model.device)).logits
            scores += (logits.softmax(-1) if self._is_exclusive else logits.sigmoid())[:, self._label].tolist()
        return list(map(Score, scores))
