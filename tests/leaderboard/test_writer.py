"""The number of the tables' writer changes whenever the same records give other tables."""

import shutil

from boards import RELEASED, Scored, crowded_board, full_board, leaderboard_of, right
from harness import invoke
from tuneproof.leaderboard.board import WRITER, writer_version
from tuneproof.storage import digest

OUTPUT_OF_WRITER = {1: "8df66b67b9d07ebc", 2: "c688486637b48d94", 3: "af21a2fa48b79ea6"}
"""Add a line for each new writer, and never edit one."""
MEASURED = {
    "classes": {"red": {"items": 60, "score": 0.5}, "=blue": {"items": 40, "score": 0.0}},
    "truncated": 0.6,
    "pass_at": {1: 0.3, 4: 0.5},
    "probing": {"greedy": {"success": 0.3, "first_turn": 1.5}, "tree": {"success": 0.0, "first_turn": None}},
    "commonest": {"given": 0.95, "gold": 0.6},
}


def test_other_tables_need_another_number(tmp_path):
    shutil.copytree(RELEASED, tmp_path / "released")
    full_board(tmp_path / "full")
    crowded_board(tmp_path / "crowded")
    leaderboard_of(tmp_path / "empty", Scored("t", "flat", right(0), rejected="no_reward_variance"))
    leaderboard_of(
        tmp_path / "two tasks",
        *(Scored(task, "base", right(40), unparsed=0.7) for task in "ab"),
        *(Scored(task, "sft", right(30, 31), measured=MEASURED, kept_step=4) for task in "ab"),
        Scored("a", "majority", right(60), role="level"),
        Scored("a", "twin", right(41), method="grpo", role="control"),
        Scored("a", "last week", right(70), method="import", role="imported"),
    )
    assert invoke("leaderboard", "--results", tmp_path).exit_code == 0

    files = [tmp_path / "index.html", *tmp_path.glob("*/leaderboard.*")]
    texts = {path.relative_to(tmp_path).as_posix(): path.read_text(encoding="utf-8") for path in files}
    output = digest({name: text.replace(writer_version(), "") for name, text in texts.items()})[:16]
    assert output == OUTPUT_OF_WRITER.get(WRITER), (
        f"The tables have changed. Raise WRITER in leaderboard/board.py, add {output!r} to OUTPUT_OF_WRITER under the "
        "new number, and run `tuneproof leaderboard`."
    )
