"""What `export`, `chat` and `predict` tell their workers about a finished run, and what the model card is told."""

from pathlib import Path
from typing import Literal

from tuneproof.data.cells import template_fields
from tuneproof.stages.scores import Scores
from tuneproof.stages.stage import BaselineStage, EvalStage
from tuneproof.storage import Frozen, added_later

MODELFILE, GGUF_RECORD = "Modelfile", "tuneproof-gguf.json"
LOADING = "loading.json"
"""The export's worker leaves this file beside its order."""
QUESTIONS, ANSWERS = "questions.jsonl", "answers.jsonl"
"""Each has a line for every row of the file that `predict` labels. A row without a prompt has a blank question."""


class Usage(Frozen):
    """This says how a run was asked when it was scored. With its defaults, the model got just the user's message."""

    system: str | None = None
    """All its items had this system message."""
    system_varies: bool = False
    template: str | None = None
    """The user's message was this template, filled with a row."""
    has_options: bool = False
    has_tools: bool = False
    """The items came with tools' schemas of their own."""
    thinking: bool | None = None
    stop: tuple[str, ...] = ()

    @property
    def fields(self) -> list[str]:
        return template_fields(self.template or "")

    @property
    def plain_stops(self) -> tuple[str, ...]:
        """Other programs would stop inside a thought too, so they get the stop strings only if there is none."""
        return () if self.thinking else self.stop


class Loading(Frozen):
    """This is what the export's worker found out for the card's snippet."""

    auto_class: str = "AutoModelForCausalLM"
    """This class of transformers loads the whole model."""
    takes_parts: bool = False
    """The chat template wants a turn's content as a list of parts, and not as a string."""
    local_base: str | None = None
    """What an adapter calls its base model, if that is a folder. It is a name, and not where the folder lies."""


class LlamaCpp(Frozen):
    """These are llama.cpp's programs on this machine."""

    converter: Path
    server: Path
    quantizer: Path | None
    """This is None if the converter writes the wanted type itself."""


class GgufOrder(Frozen):
    type: str
    programs: LlamaCpp
    evaluation: EvalStage


class GgufScore(Frozen):
    """This is the score of a GGUF file, which goes into the export as GGUF_RECORD. It holds no data text."""

    file: str
    type: str
    size: int
    sha256: str
    llama_cpp: str
    """This is the build of llama-server that ran it."""
    scores: Scores
    prompts: int
    prompts_alike: int
    """With the file's own chat template and tokenizer, llama.cpp gave the scored tokens for this many of `prompts`."""
    context: int | None = added_later(None)
    """A context of this many tokens holds every scored prompt with its reply."""


class ExportOrder(Frozen):
    usage: Usage = Usage()
    gguf: GgufOrder | None = None


class ChatOrder(Frozen):
    evaluation: EvalStage
    usage: Usage
    message: str | None
    """Without this, the messages are the lines of standard input."""
    keeps_history: bool
    as_json: bool


class PredictOrder(Frozen):
    """The folder of the stage has the rows' examples in QUESTIONS, and gets a `Reply` to each in ANSWERS."""

    stage: EvalStage | BaselineStage
    prompts: int
    batches: Path
    """The folder of the finished batches, which outlives a kill."""
    identity: str
    """The digest of all that a reply depends on, besides its example."""

    @property
    def title(self) -> str:
        return f"predict {self.stage.label}"


class Reply(Frozen):
    text: str | None = None
    flaw: Literal["no prompt", "too long", "cut off"] | None = None
