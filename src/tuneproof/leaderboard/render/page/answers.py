"""Answers a reader's three questions about a task, for render.py: which method, how sure, at what cost.

It decides nothing. It puts the conclusion's recommendation, and the ranks and costs behind it, into a few words.
"""

import shlex
from typing import NamedTuple

from tuneproof.leaderboard.board import Leaderboard
from tuneproof.leaderboard.render.page.words import method_words
from tuneproof.leaderboard.render.tables import has_several_models, seconds_text
from tuneproof.leaderboard.schema import Conclusion, LeaderboardData, ScoreRow
from tuneproof.leaderboard.stats.costs import work_unit


class Answer(NamedTuple):
    question: str
    short: str
    detail: str


def recommended_row(board: LeaderboardData, conclusion: Conclusion) -> ScoreRow | None:
    wanted = (conclusion.task, conclusion.recommended_model, conclusion.recommended)
    return next((row for row in board.rows if (row.task, row.model, row.run) == wanted), None)


def answers(leaderboard: Leaderboard, conclusion: Conclusion) -> list[Answer]:
    """Return the three answers, or none if there was nothing to choose between."""
    if not (row := recommended_row(leaderboard.board, conclusion)):
        return []
    model = f", on {row.model}" if has_several_models(leaderboard.board) else ""
    return [
        Answer("Which method", row.run, f"It scores {row.score:.1%} with {method_words(row)}{model}."),
        Answer("How sure", *_certainty(leaderboard.board, row)),
        Answer("At what cost", *_cost(leaderboard, row)),
    ]


def _certainty(board: LeaderboardData, row: ScoreRow) -> tuple[str, str]:
    seeds = {0: "", 1: ", with one seed only"}.get(len(row.seeds), f", with {len(row.seeds)} seeds")
    sample = f"on {row.items:,} {board.split} items{seeds}"
    rivals = [other for other in board.rows if other.rank and (other.task, other.setup) == (row.task, row.setup)]
    rivals.remove(row)
    if tied := sum(other.rank == 1 for other in rivals):
        return "No clear winner", f"It shares the first rank with {tied} other{'s' if tied > 1 else ''}, {sample}."
    beaten = {
        (pair.b_model, pair.b)
        for pair in board.comparisons
        if pair.significant and (pair.task, pair.a_model, pair.a) == (row.task, row.model, row.run)
    }
    if all((other.model, other.run) in beaten for other in rivals):
        return "A clear lead", f"It is significantly ahead of every other ranked run, {sample}."
    return "It may be chance", f"Its lead is not significant {sample}."


def _cost(leaderboard: Leaderboard, row: ScoreRow) -> tuple[str, str]:
    tokens = (row.prompt_tokens or 0) + (row.reply_tokens or 0)
    use = f"An answer takes {tokens:,.0f} tokens." if tokens else ""
    if row.seconds is None:
        return "No training", use or "The model is used as it is."
    record = leaderboard.records[row.records[0]]
    if row.work_seconds is not None:
        amount = f"{seconds_text(row.work_seconds)} {work_unit(record)}"
    else:
        amount = f"{seconds_text(row.total_seconds or row.seconds)} seconds"
    device = "GPU" if record.recipes["train"]["runtime"]["device"] == "cuda" else "CPU"
    parents = ", with the runs that it builds on" if row.total_seconds not in (None, row.seconds) else ""
    return amount, f"That is one training on a {device}{parents}. {use}".strip()


def wrong_answers_command(leaderboard: Leaderboard, row: ScoreRow, with_model: bool) -> str:
    """Return the command that shows a run's mistakes. No name can pass for a flag or for shell syntax in it."""
    flags = ["--wrong", "--results", f"results/{leaderboard.name}", "--task", row.task]
    if row.model and with_model:
        flags += ["--model", row.model]
    arguments = [*flags, "--", row.run] if row.run.startswith("-") else [row.run, *flags]
    return shlex.join(["tuneproof", "show", *arguments])
