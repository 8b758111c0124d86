"""The model card of an exported run, from its record."""

import json

from tuneproof.leaderboard.files import escaped, markdown_table
from tuneproof.leaderboard.records import Record
from tuneproof.leaderboard.schema import ScoreRow
from tuneproof.leaderboard.tables import Cell, TextTable, lift_text

LOAD = "from {0} import {1}\n\nmodel = {1}.from_pretrained(folder, dtype={2})"


def model_card(record: Record, row: ScoreRow, split: str, is_merged: bool) -> str:
    assert record.scores and record.verdict
    train, scoring, label = record.recipes["train"], record.recipes["eval"], record.label
    library, loader = ("transformers", "AutoModelForCausalLM") if is_merged else ("peft", "AutoPeftModelForCausalLM")
    has_images = train["runtime"].get("vision", False)
    library, loader = ("transformers", "AutoModelForImageTextToText") if has_images else (library, loader)
    # JSON values are valid YAML, and keep any name a plain string.
    header: dict[str, object] = {
        "library_name": "transformers" if is_merged else "peft",
        "pipeline_tag": "image-text-to-text" if has_images else "text-generation",
    }
    header |= {"tags": ["tuneproof", "lora", row.method]}
    header |= {"base_model": train["model"]["id"]} if "id" in train["model"] else {}

    scores = {
        "This seed": f"{record.scores.mean:.1%}",
        f"Mean of {len(row.seeds)} of {row.seeds_planned} seeds": f"{row.score:.1%}",
    }
    if row.lift is not None and row.lift_interval:
        scores["Lift over the base model, 95% interval"] = lift_text(row.lift, row.lift_interval, row.lift_significant)
    scores |= {f"pass@{k}, this seed": f"{value:.1%}" for k, value in record.scores.pass_at.items()}
    claims = [[claim.name.replace("_", " "), claim.status, claim.measured] for claim in record.verdict.claims]
    control = " **It is a control, trained on shuffled rewards.**" * (row.role == "control")
    recipes = json.dumps(record.recipes, indent=1).replace("`", "\\u0060")
    dtype = '"float32"' if is_merged or train["runtime"]["precision"] == "fp32" else '"bfloat16"'
    blocks = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]),
        f"# {escaped(f'{label.task} / {label.run}')}",
        f"{escaped(str(label.model))} after LoRA {row.method.upper()} with seed {label.seed}, "
        f"{'merged into its weights' if is_merged else 'as a PEFT adapter'}.{control}",
        f"```python\n{LOAD.format(library, loader, dtype)}\n```",
        "## Scores",
        f"On {row.items} items of the {split} split: the tokenizer's chat template, the system message in the recipe, "
        f"and greedy decoding of up to {scoring['max_new_tokens']} tokens as in generation_config.json."
        + " The recipe's `prompting` and `decoding` give the template's `enable_thinking`, and any tools, stop strings "
        "or constraint." * ("prompting" in scoring),
        _table(["Measure", "Value"], [list(pair) for pair in scores.items()]),
        "## Proof",
        "tuneproof checked that the run really trained, and that these files reproduce the proved adapter's log-probs.",
        _table(["Claim", "Status", "Measured"], claims),
        "## Recipe",
        f"Fingerprint `{record.fingerprint('train')}`.",
        f"```json\n{recipes}\n```",
    ]
    return "\n\n".join(blocks) + "\n"


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return markdown_table(TextTable("", headings, [list(map(Cell, row)) for row in rows]))[0]
