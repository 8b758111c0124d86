"""Words a run's items and replies for people, in `show` and `compare`."""

import json
from typing import Any

from tuneproof.leaderboard.items import Item
from tuneproof.streams import harmless

INDENT = " " * 4


def reply_text(reply: dict[str, Any]) -> str:
    """Return a reply as people read it: with its turns if it has several, and how the grader read it."""
    text = str(reply["completion"])
    if turns := reply.get("turns"):
        text = "\n".join(map(_turn_text, turns))
    if "given" in reply and reply["given"] != text.strip():
        text += "\n(unparsed)" if reply["given"] is None else f"\n(read as {reply['given']})"
    return text


def _turn_text(turn: dict[str, Any]) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", [])]
    return " ".join(filter(None, [f"{turn['role']}:", turn["content"], *calls]))


def reply_fields(item: Item, name: str) -> list[tuple[str, str]]:
    """Return a heading and a text for each of an item's replies."""
    if len(item.replies) == 1:
        return [(name, reply_text(item.replies[0]))]
    fields = []
    for reply in item.replies:
        seed = "" if reply["seed"] is None else f", seed {reply['seed']}"
        fields.append((f"{name}{seed} ({reply['score']:.3g})", reply_text(reply)))
    return fields


def answer_text(item: Item) -> str:
    """Return the item's gold, with each further reference on a line of its own."""
    alternatives = item.replies[0].get("alternatives", []) if item.replies else []
    return "\nor: ".join([item.answer or "", *alternatives])


def item_block(heading: str, item: Item, replies: list[tuple[str, str]]) -> str:
    """Return an item as lines for the terminal. All its text is indented, so that none can pass for a heading."""
    fields = [(name, text) for name, text in (("prompt", item.prompt), ("answer", answer_text(item))) if text] + replies
    width = max((len(name) for name, _ in fields), default=0)
    lines = [f"{item.id}  {heading}"]
    for name, text in fields:
        first, *others = harmless(text).splitlines() or [""]
        lines += [f"  {name:<{width}}  {first}", *(f"{'':<{width}}{INDENT}{line}" for line in others)]
    return harmless("\n".join(lines)) + "\n"
