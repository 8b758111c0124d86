"""What the Markdown, the page and the index say, as far as that can be told without a browser."""

import shlex
import shutil
from itertools import combinations

import pytest
from markdown_it import MarkdownIt

from boards import Scored, full_board, leaderboard_of, right
from harness import SFT, invoke
from tuneproof.leaderboard.render.files import prose, render
from tuneproof.leaderboard.render.page.answers import answers, wrong_answers_command
from tuneproof.leaderboard.render.page.curves import training_curves
from tuneproof.leaderboard.render.page.plots import MOST_SERIES, Axis, Series, labelled_plot

BASE = Scored("t", "base", right(20))


def test_markdown_shows_the_code_of_conclusions_and_remedies_as_code(tmp_path):
    html = MarkdownIt().enable("table").render(render(full_board(tmp_path / "full"))["leaderboard.md"])
    assert "raise <code>temperature</code>." in html
    assert "`" not in html
    runs = BASE, Scored("t", "`sft`", right(5))
    html = MarkdownIt().enable("table").render(render(leaderboard_of(tmp_path, *runs))["leaderboard.md"])
    assert all(text in html for text in ("<code>also_test</code> does", "<code>learning_rate</code>", "<td>`sft`</td>"))


@pytest.mark.parametrize("text", ["`<b>`", "a` *b* `c", "``x`` [a](b)", "\\`x` _y_", "`a`b`c`"])
def test_other_backticks_in_a_sentence_stay_text(text):
    (paragraph,) = MarkdownIt().parseInline(prose(text))
    assert [(token.type, token.content) for token in paragraph.children] == [("text", text)]


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([Scored("t", "sft", right(90), curve=((0, 0), (7, 1)))], ["sft", "A clear lead", "7 core-seconds"]),
        ([Scored("t", "sft", right(21))], ["base", "No clear winner", "No training"]),
        (
            [Scored("t", f"p{n}", right(n), method="prompt") for n in (90, 83, 80)],
            ["p90", "It may be chance", "No training"],
        ),
        ([], []),
    ],
)
def test_the_three_answers_follow_the_conclusion(tmp_path, runs, expected):
    leaderboard = leaderboard_of(tmp_path, BASE, *runs)
    (conclusion,) = leaderboard.board.conclusions
    assert [answer.short for answer in answers(leaderboard, conclusion)] == expected
    assert conclusion.recommended == (expected[0] if expected else None)


def test_the_command_for_wrong_answers_keeps_names_from_being_flags_or_shell_syntax(tmp_path):
    leaderboard = leaderboard_of(tmp_path / "a b", Scored("$(t)", "--html", right(9), model="it's"), BASE)
    command = wrong_answers_command(leaderboard, leaderboard.board.rows[0], with_model=True)
    assert "'$(t)'" in command
    assert shlex.split(command)[3:] == ["--results", "results/a b", "--task", "$(t)", "--model", "it's", "--", "--html"]


@pytest.mark.parametrize("point", [(0, 0), (1, 1), (0.5, 0.5), (None, 1)])
def test_every_point_of_a_full_plot_has_a_label_even_if_all_coincide(point):
    axis = Axis("", [0, 1])
    plot = labelled_plot("", "", axis, axis, [Series(f"run {n}", "", n, point) for n in range(MOST_SERIES + 1)])
    assert (len(plot.marks), plot.is_numbered) == (MOST_SERIES, True)
    assert f"Only the best {MOST_SERIES} of {MOST_SERIES + 1}" in plot.caption
    for a, b in combinations((mark.label for mark in plot.marks), 2):
        assert abs(a.y - b.y) > 6 or a.span[1] <= b.span[0] or b.span[1] <= a.span[0]


def test_a_long_trainings_curve_is_drawn_against_its_steps(tmp_path):
    (record,) = leaderboard_of(tmp_path, Scored("t", "sft", right(9))).records.values()
    training = record.training.model_copy(update={"steps": 400, "curves": {"loss": [None, *[2.0] * 98, 1.0]}})
    (plot,) = training_curves([record.model_copy(update={"training": training})])
    assert (plot.x.ticks[-1], plot.marks[0].line[0], plot.marks[0].line[-1]) == ((100, "400"), (2, 100), (100, 50))


def test_a_model_in_a_folder_of_the_hubs_cache_goes_by_its_name_and_not_its_commit(project, model, tmp_path):
    project.config["model"] = str(shutil.copytree(model, tmp_path / "models--org--tiny" / "snapshots" / ("a1" * 20)))
    project.runs["sft"] = SFT
    assert list(project.plan().public_names.values()) == ["org/tiny"]


@pytest.fixture
def results(tmp_path):
    leaderboard_of(tmp_path / "results" / "one", BASE, Scored("t", "<b>sft", right(90)))
    invoke("leaderboard", "--results", tmp_path / "results")
    return tmp_path / "results"


def test_the_index_is_checked_and_follows_each_pipelines_tables(results):
    index = results / "index.html"
    assert "Use &lt;b&gt;sft (90.0%)" in index.read_text()
    index.write_text(index.read_text().replace("90.0%", "99.0%"))
    result = invoke("leaderboard", "--results", results, "--check")
    assert (result.exit_code, "index.html is not what" in result.stderr) == (3, True)
    leaderboard_of(results / "two", BASE)
    invoke("leaderboard", "--results", results / "two")
    assert "two/leaderboard.html" in index.read_text()
    assert invoke("leaderboard", "--results", results, "--check").exit_code == 0
    (results / "two" / "leaderboard.json").write_text("{")
    invoke("leaderboard", "--results", results / "one")
    assert "Its tables cannot be read" in index.read_text()


def test_the_index_never_replaces_a_users_file_or_appears_beside_a_lone_pipeline(results):
    (results / "index.html").write_text("mine")
    invoke("leaderboard", "--results", results)
    assert (results / "index.html").read_text() == "mine"
    assert invoke("leaderboard", "--results", results, "--check").exit_code == 0
    (results / "index.html").unlink()
    invoke("leaderboard", "--results", results / "one")
    assert list(results.rglob("index.html")) == []


@pytest.mark.parametrize("is_left_out", [False, True])
def test_the_average_says_if_it_leaves_a_ranked_run_out(tmp_path, is_left_out):
    runs = [Scored(task, run, right(score)) for task in "ab" for run, score in (("base", 20), ("warmup", 40))]
    if is_left_out:
        runs.append(Scored("a", "sft", right(90)))
    text = render(leaderboard_of(tmp_path / "demo", *runs))["leaderboard.md"]
    assert ("Runs without a score on every task are left out" in text) == is_left_out
