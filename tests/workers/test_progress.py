"""A worker's progress lines, and when they give the time left."""

import io

import pytest

from tuneproof.workers.progress import Progress


@pytest.fixture
def lines_for(project):
    """Returns the lines that are printed for calls of `advance`, each given as (seconds, done)."""

    def lines_for(calls, total):
        stream, now = io.StringIO(), 0
        progress = Progress(project.stage("eval", "base"), stream, lambda: now)
        for seconds, done in calls:
            now = seconds
            progress.advance("unit", done, total)
        return [line.removeprefix("[eval colours/base] unit ") for line in stream.getvalue().splitlines()]

    return lines_for


def test_a_retry_from_the_same_step_or_an_earlier_one_measures_the_pace_anew(lines_for):
    assert lines_for([(0, 0), (5, 0), (20, 1)], 10) == ["1/10"]
    calls = [(0, 2), (100, 3), (200, 4), (1000, 2), (1040, 3), (1080, 4)]
    assert lines_for(calls, 10) == ["3/10", "4/10  10:00 left", "3/10", "4/10  4:00 left"]


def test_a_short_stage_gives_no_time_left(lines_for):
    calls = [(0, 0), *((10 + done // 100, done) for done in range(1, 214))]
    assert lines_for(calls, 213) == ["1/213", "213/213"]


def test_batches_give_their_true_pace_and_the_end_gives_no_time_left(lines_for):
    calls = [(0, 0), *((60 * (1 + index // 100), index + 1) for index in range(300))]
    assert lines_for(calls, 300) == ["1/300", "101/300  1:59 left", "201/300  0:59 left", "300/300"]


def test_a_long_stage_gives_the_time_left_once_enough_is_done(lines_for):
    lines = lines_for([(20 * done, done) for done in range(52)], 10_000)
    assert [line for line in lines if "left" in line] == ["51/10000  55:16:20 left"]
