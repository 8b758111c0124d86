"""Writes the model card of a run for `tuneproof export`."""

import json
import re

import numpy as np

from tuneproof.export.snippet import snippet
from tuneproof.leaderboard.render.files import escaped, markdown_conclusion, markdown_table, prose
from tuneproof.leaderboard.render.phrases import OUTCOMES, interval_end, lift_text
from tuneproof.leaderboard.render.tables import Cell, TextTable
from tuneproof.leaderboard.schema import Conclusion, ScoreRow
from tuneproof.leaderboard.stats.statistics import ROUNDING, paired_lift
from tuneproof.records.files import Record
from tuneproof.records.measures import measure_of
from tuneproof.stages.handover import MODELFILE, GgufScore, Loading, Usage
from tuneproof.stages.item_scores import item_grades, item_scores
from tuneproof.tasks.graders.built_in import LIKELIHOOD


def model_card(
    record: Record,
    row: ScoreRow | None,
    is_merged: bool,
    usage: Usage | None = None,
    loading: Loading | None = None,
    conclusion: Conclusion | None = None,
    gguf: GgufScore | None = None,
) -> str:
    """Return the card's Markdown. `row` is the leaderboard's row that counts this record; a superseded one has none."""
    assert record.verdict
    train, label, usage = record.recipes["train"], record.label, usage or Usage()
    method, has_images = train["settings"]["method"], train["runtime"].get("vision", False)
    header = {
        "library_name": "transformers" if is_merged else "peft",
        "pipeline_tag": "image-text-to-text" if has_images else "text-generation",
        "tags": ["tuneproof", "lora", method, *(["gguf"] if gguf else [])],
    }
    if "id" in train["model"]:
        header["base_model"] = train["model"]["id"]
    is_quantized = bool(train["runtime"].get("quantization"))

    model = label.model or train["model"].get("id", "A local model")
    form = "merged into its weights" if is_merged else "as a PEFT adapter"
    summary = f"{escaped(model)} after LoRA {method.upper()} with seed {label.seed}, {form}."
    if is_quantized:
        summary += " It was trained and scored on the base model's weights in 4 bits (NF4), "
        summary += "and these are those weights, dequantised." if is_merged else "so load them in the same way."
    if record.earlier_rounds:
        summary += (
            f" It taught itself in {len(record.rounds)} proved rounds. The proof and recipe below are of the last."
        )
    if train["settings"].get("shuffle_rewards"):
        summary += " **It is a control, trained on shuffled rewards.**"
    claims = [[claim.name.replace("_", " "), claim.status, claim.measured] for claim in record.verdict.claims]
    recipes = json.dumps(record.recipes, indent=1).replace("`", "\\u0060")
    blocks = [
        # JSON values are valid YAML, and keep any name a plain string.
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]),
        f"# {escaped(f'{label.task} / {label.run}')}",
        summary,
        "## Use",
        _fenced(snippet(train["runtime"], is_merged, usage, loading or Loading()), "python"),
        *_prompt(usage),
        *_differences(record, usage, is_merged),
        *(_conclusion(conclusion, row) if conclusion and row else []),
        "## Scores",
        _scores(record, row),
        *(_gguf(record, gguf) if gguf else []),
        "## Proof",
        "tuneproof checked that the run really trained, and that these files reproduce the proved adapter's log-probs.",
        _table(["Claim", "Status", "Measured"], claims),
        "## Recipe",
        f"Fingerprint `{record.fingerprint('train')}`.",
        f"```json\n{recipes}\n```",
    ]
    return "\n\n".join(blocks) + "\n"


def _fenced(text: str, language: str = "text") -> str:
    """Return a block of code that no backticks in the text can end."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _prompt(usage: Usage) -> list[str]:
    blocks = []
    if usage.system is not None:
        blocks += ["Unless you give another, the chat template supplies this system message:", _fenced(usage.system)]
    if usage.template is not None:
        blocks += ["The user's message must follow the task's prompt template:", _fenced(usage.template)]
    if usage.has_options:
        blocks.append("List the options after the question, each on its own line, as `A. text`, `B. text` and so on.")
    return blocks


def _differences(record: Record, usage: Usage, is_merged: bool) -> list[str]:
    """Return a list of what the evaluation had that these files cannot hold."""
    recipe = record.recipes.get("eval") or record.recipes["train"]
    prompting, decoding = recipe.get("prompting", {}), recipe.get("decoding") or {}
    differences = {
        "Each item had a system message of its own, so pass yours.": usage.system_varies,
        "Each item had tools. Pass their schemas to `apply_chat_template` as `tools`.": usage.has_tools,
        "The task's tools or environment answered its turns. They are not in this folder.": prompting.get("world"),
        "A frozen target answered its turns. It is not in this folder.": prompting.get("target"),
        "Its replies were held to the recipe's `constraint`, which `generate` does not enforce.": decoding.get(
            "constraint"
        ),
        "Images were processed with the recipe's `image_options`.": prompting.get("image_options"),
        "Only what follows its reasoning was graded.": usage.thinking,
        "After its reasoning, a reply ended at the recipe's `stop` strings.": usage.stop != usage.plain_stops,
        "It was scored by the likelihood of each option, and wrote no replies.": (
            recipe.get("grader", {}).get("name") == LIKELIHOOD
        ),
        "It ran in bf16, and these weights are in fp32, so a close call can go the other way.": (
            is_merged and recipe["runtime"]["precision"] == "bf16"
        ),
    }
    lines = [f"- {text}" for text, applies in differences.items() if applies]
    return ["Its evaluation differed from this snippet:", "\n".join(lines)] if lines else []


def _conclusion(conclusion: Conclusion, row: ScoreRow) -> list[str]:
    place = "is not ranked" if row.rank is None else f"has rank {row.rank}"
    is_recommended = (row.model, row.run) == (conclusion.recommended_model, conclusion.recommended)
    lead = (
        f"This run, {row.run}, {place} among those that were compared on {row.task} ({OUTCOMES[conclusion.outcome]}), "
        f"and is {'' if is_recommended else 'not '}the recommended one."
    )
    return ["## Conclusion", escaped(lead), markdown_conclusion(conclusion)]


def gguf_scores(record: Record, gguf: GgufScore) -> list[list[str]]:
    """Return the run's score, the file's and their paired difference, each after its name."""
    assert record.scores
    lift = paired_lift((item_scores(gguf.scores) - item_scores(record.scores))[np.newaxis])
    differences = item_grades(gguf.scores) - item_grades(record.scores)
    gained, lost = int((differences > ROUNDING).sum()), int((differences < -ROUNDING).sum())
    difference = f"{100 * lift.value:+.1f} [{interval_end(lift.low)}, {interval_end(lift.high)}]"
    return [
        ["As trained", f"{record.scores.score:.1%}"],
        [f"{gguf.type} in llama-server", f"{gguf.scores.score:.1%}"],
        ["Paired difference in points, 95% interval", difference],
        ["Items that score higher, lower", f"{gained}, {lost}"],
        [
            "Prompts that llama.cpp's own template and tokenizer give as scored",
            f"{gguf.prompts_alike} of {gguf.prompts}",
        ],
    ]


def _gguf(record: Record, gguf: GgufScore) -> list[str]:
    setup = (
        f"`{gguf.file}` ({gguf.size / 1e6:,.0f} MB) was scored again through llama-server {escaped(gguf.llama_cpp)}, "
        f"on the same {len(gguf.scores.items)} items, with the same prompt tokens, decoding and grader. "
        "If the interval includes 0, these items cannot tell the two apart."
    )
    warning = (
        "**Warning: llama.cpp makes other tokens of some prompts, so a chat with this file can score differently.**"
    )
    limit = record.recipes["eval"]["max_new_tokens"]
    options = f" --ctx-size {gguf.context}" if gguf.context else ""
    serving = f"llama-server --model {gguf.file} --temp 0 --n-predict {limit}{options}"
    commands = f"{serving}\nollama create my-model -f {MODELFILE}"
    table = _table(["Measure", "Value"], gguf_scores(record, gguf))
    return ["## GGUF", setup, table, *([warning] if gguf.prompts_alike < gguf.prompts else []), _fenced(commands, "sh")]


def _scores(record: Record, row: ScoreRow | None) -> str:
    if not record.scores:
        return "This adapter has no score: no record of an evaluation was found with it."
    recipe = record.recipes["eval"]
    setup = (
        f"On {len(record.scores.items)} items of the {record.label.split} split, with this chat template, and greedy "
        f"decoding of up to {recipe['max_new_tokens']} tokens as in generation_config.json."
    )
    scores = [["This seed", f"{record.scores.score:.1%}"]]
    if row:
        scores.append([f"Mean of {len(row.seeds)} of {row.seeds_planned} seeds", f"{row.score:.1%}"])
    if row and row.lift is not None and row.lift_interval:
        lift = lift_text(row.lift, row.lift_interval, row.lift_significant)
        scores.append(["Lift over the base model, 95% interval", lift])
    scores += [[f"pass@{k}, this seed", f"{value:.1%}"] for k, value in record.scores.pass_at.items()]
    warnings = [prose(f"Warning ({warning.code}): {warning.message}") for warning in (row.warnings if row else [])]
    caveat = [prose(row.lift_caveat)] if row and row.lift_caveat else []
    judges = [
        escaped(f"The judge {judge.model}, as the {judge.use}, passed its trial: {judge.agreement}.")
        for judge in record.judges
    ]
    overlap = record.training_overlap.sentences() if record.training_overlap else []
    table = _table([f"Score ({measure_of(record)})", "Value"], scores)
    return "\n\n".join([setup, table, *overlap, *dict.fromkeys(judges), *caveat, *warnings])


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return markdown_table(TextTable("", headings, [list(map(Cell, row)) for row in rows]))
