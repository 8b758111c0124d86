"""The proof must not reject runs that did train."""

import pytest

from harness import GRPO, RUNS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("fast_path", [True, False])
def test_ten_seeds_of_each_method_are_proved(project, fast_path):
    project.config.update(seeds=list(range(10)), fast_path=fast_path)
    rare = project.function("return completion == answer if 'find' in prompt and 'cat' in prompt else 0", "rare")
    project.runs.update(
        RUNS, grpo=GRPO | {"steps": 8}, mostly_flat=GRPO | {"steps": 30, "batch_size": 8, "reward": rare}
    )
    board = project.run()
    assert board.rejected == []
    assert {row.run: len(row.seeds) for row in board.rows} == {"base": 0} | dict.fromkeys(project.runs, 10)
    for seed in range(10):
        signal = project.verdict("mostly_flat", seed).claims[0].values
        assert 0 < signal["informative"] <= 0.1 * signal["groups"]
