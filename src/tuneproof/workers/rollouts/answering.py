"""Opens the model of an evaluation, a teacher or `chat`. These need only text, so it may be behind a chat API."""

from typing import NamedTuple

from tuneproof.stages.stage import InferenceStage
from tuneproof.tasks.contract import Environment
from tuneproof.workers.rollouts.chat_collector import ChatCollector
from tuneproof.workers.rollouts.collector import Collector
from tuneproof.workers.rollouts.engine import Engine, collector_for, engine_for, served_role
from tuneproof.workers.sampling.chat import ChatClient


class ChatEngine(NamedTuple):
    client: ChatClient
    reload: None = None
    """It has no adapter to probe."""


AnyEngine = Engine | ChatEngine


def any_engine_for(stage: InferenceStage) -> AnyEngine:
    if stage.server and stage.server.is_chat:
        return ChatEngine(ChatClient(stage.server, served_role(stage)))
    return engine_for(stage)


def any_collector_for(stage: InferenceStage, engine: AnyEngine, environment: Environment) -> Collector:
    if isinstance(engine, ChatEngine):
        return ChatCollector(engine.client, stage, environment)
    return collector_for(stage, engine, environment)
