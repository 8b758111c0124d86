"""The table of the shapes in which trl, LLaMA-Factory, ms-swift, axolotl, OpenAI and public data sets keep examples.

`ColumnFinder` takes the first shape whose columns a source has. Names match in any letter case, and dots lead into
nested fields. To read a new shape, add a line here and one to the table in docs/data.md.
"""

from typing import NamedTuple

from tuneproof.data.cells import named
from tuneproof.data.shapes.rows.preferences import CHOSEN, REJECTED

Names = tuple[str, ...]

PROMPTS = ("prompt", "question", "messages", "problem", "instruction", "query", "text", "input")
"""If a source has several of these, and no shape accounts for them all, the user is asked which is the prompt."""
REPLIES = ("answer", "completion", "target", "output", "response", "solution")
LABEL, CATEGORY = "label", "category"
"""Columns that hold the answer in a classification task, but are metadata beside a reply."""
CONTEXTS = ("context", "passage", "article")
SYSTEM_PROMPTS = ("system_prompt", "system_message", "system_instruction", "systemInstruction")
TOOLS = ("tools", "functions", "input.tools")
OPTIONS = ("choices", "options", "endings", "answer_choices", "question.choices")
OPTION_ANSWERS = ("answerKey", "answer_key", "gold", "correct", "correct_answer", "answer_index", "answer_idx")
REASONING = ("reasoning", "reasoning_content", "thinking", "thought", "rationale", "explanation", "cot")
MEDIA = {"image": ("image", "images"), "audio": ("audio", "audios"), "video": ("video", "videos")}
"""The columns of each medium. A prompt marks the place of an image with `<image>`, and so on."""
SHAREGPT = ("conversations", "conversation")
RARER_ANSWERS = (*CHOSEN, "answers", "reward_model.ground_truth")
"""In any shape, the first of these is the answer if none of REPLIES is there."""


class Shape(NamedTuple):
    """One way to keep examples. Each `Names` lists what one column may be called.

    >>> Shape("Alpaca", prompt=("instruction",), input=("input",), has_system=True)
    """

    name: str
    prompt: Names
    input: Names = ()
    """The shape has such a column, whose text follows the prompt's."""
    context: Names = ()
    """The shape has such a column, whose text comes before the prompt's."""
    answer: Names = ()
    """The shape has such a column, which is the answer if none of REPLIES is there."""
    beside: Names = ()
    """The shape has such a column too."""
    copies: Names = ()
    """Columns that only repeat others, and so are not taken for the prompt."""
    has_system: bool = False
    """A column called just `system` is the system message. Elsewhere it may well name a computer system."""
    refusal: str = ""
    """Why the shape cannot be read, and what to do."""

    def is_named_by(self, cells: list[str]) -> bool:
        """Tell whether the shape can be read, and these cells name all of its columns."""
        if self.refusal:
            return False
        if others := [names for names in (self.input, self.context, self.answer, self.beside) if names]:
            return all(named(names, cells) for names in (self.prompt, *others))
        return any(cell.strip() in self.prompt for cell in cells)  # With a capital, "Conversations" may be a title.


SHAPES = (
    Shape("OpenAI's preference pairs", ("input.messages",), answer=CHOSEN),
    Shape("ARC's questions with options", ("question.stem",)),
    Shape("chat messages with a rejected reply", ("messages",), beside=REJECTED, has_system=True),
    Shape("chat messages", ("messages",), has_system=True),
    Shape("Alpaca", ("instruction",), input=("input",), copies=("text",), has_system=True),
    Shape("Dolly's instructions with a context", ("instruction",), context=CONTEXTS, has_system=True),
    Shape("SQuAD's questions on a context", ("question",), context=CONTEXTS, answer=("answers",)),
    Shape("questions on a context", ("question", "query", "problem", "prompt", "input"), context=CONTEXTS),
    Shape("preference pairs", PROMPTS, answer=CHOSEN, beside=REJECTED, has_system=True),
    Shape("instructions with a revision", ("instruction",), answer=("revision",), has_system=True),
    Shape("Alpaca", ("instruction",), has_system=True),
    Shape("verl's prompts", ("prompt",), answer=("reward_model.ground_truth",)),
    Shape("prompt and completion", PROMPTS, answer=("completion", "generation"), has_system=True),
    Shape("query and response", PROMPTS, answer=("response", "output"), has_system=True),
    Shape("plain prompts", PROMPTS),
    Shape("ShareGPT with a rejected reply", SHAREGPT, beside=REJECTED, has_system=True),
    Shape("ShareGPT", SHAREGPT, has_system=True),
    Shape("Gemini's contents", ("contents",), beside=("contents.0.parts",)),
    Shape("preference pairs that hold their prompt", CHOSEN, beside=REJECTED, has_system=True),
    Shape("HellaSwag's contexts with endings", ("ctx",), beside=("endings",)),
    Shape("articles with summaries", ("article", "document", "dialogue"), answer=("summary", "highlights")),
    Shape("CAMEL's pairs of messages", ("message_1",), answer=("message_2",)),
    Shape(
        "axolotl's template-free segments",
        ("segments",),
        refusal="they hold one model's own markup, and here the chat template writes that. Save them as `messages`.",
    ),
    Shape(
        "token ids",
        ("input_ids",),
        refusal="they fit one tokenizer only. Save the text that they were made from, as `messages`.",
    ),
)
KNOWN_NAMES = {
    *(name for shape in SHAPES for name in (*shape.prompt, *shape.input, *shape.context, *shape.answer, *shape.beside)),
    *(*REPLIES, LABEL, CATEGORY, "id"),
}
NAMED = Shape("plain rows, with the prompt that you named", ())
"""Stands for the shape where `prompt` or `template` is given. Nothing is then added to the prompt unasked."""
