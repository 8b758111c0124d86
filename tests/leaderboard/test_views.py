"""What the terminal, the Markdown, the page and the index say, as far as that can be told without a browser."""

import html
import io
import re
import shlex
import shutil

import pytest
from markdown_it import MarkdownIt

from boards import Scored, crowded_board, full_board, leaderboard_of, right
from harness import SFT, invoke
from tuneproof.export.card import model_card
from tuneproof.leaderboard.render.files import prose, render
from tuneproof.leaderboard.render.page.charts import TaskCharts
from tuneproof.leaderboard.render.page.curves import training_curves
from tuneproof.leaderboard.render.page.plots import COLOURS
from tuneproof.leaderboard.render.page.render import wrong_answers_command
from tuneproof.leaderboard.render.terminal import show
from tuneproof.records.files import read_record

BASE = Scored("t", "base", right(20))


def test_markdown_shows_the_code_of_remedies_as_code_and_names_as_text(tmp_path):
    page = MarkdownIt().enable("table").render(render(full_board(tmp_path / "full"))["leaderboard.md"])
    assert "raise <code>temperature</code>." in page
    assert "`" not in page
    runs = BASE, Scored("t", "`sft`", right(5))
    page = MarkdownIt().enable("table").render(render(leaderboard_of(tmp_path, *runs))["leaderboard.md"])
    assert all(text in page for text in ("<code>learning_rate</code>", "<td>`sft`</td>"))


@pytest.mark.parametrize("text", ["`<b>`", "a` *b* `c", "``x`` [a](b)", "\\`x` _y_", "`a`b`c`"])
def test_other_backticks_in_a_sentence_stay_text(text):
    (paragraph,) = MarkdownIt().parseInline(prose(text))
    assert [(token.type, token.content) for token in paragraph.children] == [("text", text)]


def text_of(page):
    return html.unescape(re.sub(r"<(style|script)>.*?</\1>|<.*?>", "", page, flags=re.DOTALL))


def test_every_view_gives_the_conclusion_as_it_is_and_derives_nothing(tmp_path):
    """The conclusion is made to contradict the scores, so a view that worked anything out would disagree with it."""
    leaderboard = leaderboard_of(tmp_path, BASE, Scored("t", "sft", right(90)), Scored("t", "weak", right(30)))
    sft, weak, _ = leaderboard.board.rows
    sentences = ["Take weak.", "It is <b>cheap</b>.", "A note *besides*."]
    changes = {"text": "\n".join(sentences[:2]), "notes": sentences[2:], "outcome": "tie", "recommended": "weak"}
    conclusion = leaderboard.board.conclusions[0].model_copy(update=changes)
    leaderboard = leaderboard._replace(board=leaderboard.board.model_copy(update={"conclusions": [conclusion]}))
    show(leaderboard, terminal := io.StringIO())
    files = render(leaderboard)
    cards = [
        model_card(read_record(tmp_path / "records" / row.records[0]), row, False, conclusion=conclusion)
        for row in (weak, sft)
    ]
    pages = [files["leaderboard.html"], *map(MarkdownIt().render, [files["leaderboard.md"], *cards])]
    for text in (terminal.getvalue(), *map(text_of, pages)):
        assert all(sentence in text for sentence in sentences)
        assert re.search(r"(\(|use weak)tie", text)
        assert "clear winner" not in text
        assert "Score (accuracy)" in text
    for text in (terminal.getvalue(), files["leaderboard.md"]):
        assert ["weak" in line for line in text.splitlines() if "recommended" in line] == [True]
    assert ["is the recommended one" in card for card in cards] == [True, False]


def test_a_narrow_terminal_leaves_columns_out_and_breaks_no_line_of_a_ranking(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("TERM", "xterm")
    show(full_board(tmp_path / "full"), terminal := Terminal())
    assert re.search(r"opd .* 58\.0% .*\[.*\].* 1 warning", terminal.getvalue())
    assert "85.0%, 9.0%" not in terminal.getvalue()
    assert "leaderboard.md" in terminal.getvalue()
    monkeypatch.setenv("COLUMNS", "70")
    show(crowded_board(tmp_path / "two models"), terminal := Terminal())
    assert re.search(r"Run.*Model", terminal.getvalue())


def test_a_models_name_stays_text_where_it_may_wrap(tmp_path):
    runs = (Scored("t", "base", right(20), model=model) for model in ("<i>a/</i>b", "other"))
    page = render(leaderboard_of(tmp_path, *runs))["leaderboard.html"]
    assert ("<i>a" in page, "<td>&lt;i&gt;a/<wbr>&lt;/<wbr>i&gt;b</td>" in page) == (False, True)


def test_the_command_for_wrong_answers_keeps_names_from_being_flags_or_shell_syntax(tmp_path):
    leaderboard = leaderboard_of(tmp_path / "a b", Scored("$(t)", "--html", right(9), model="it's"), BASE)
    command = wrong_answers_command(leaderboard, leaderboard.board.rows[0], with_model=True)
    assert "'$(t)'" in command
    assert shlex.split(command)[3:] == ["--results", "results/a b", "--task", "$(t)", "--model", "it's", "--", "--html"]


def test_a_crowded_plot_keeps_the_best_lines_and_says_so(tmp_path):
    runs = (Scored("t", f"run{n}", right(50), curve=((0, 0), (9, n / 100))) for n in range(COLOURS + 2))
    leaderboard = leaderboard_of(tmp_path, *runs)
    (plot,) = TaskCharts(leaderboard, leaderboard.board.rows).progress()
    assert {line.name for line in plot.lines} == {f"run{n}" for n in range(2, COLOURS + 2)}
    assert f"Only the best {COLOURS} of {COLOURS + 2}" in plot.caption


def test_a_long_trainings_curve_is_drawn_against_its_steps(tmp_path):
    (record,) = leaderboard_of(tmp_path, Scored("t", "sft", right(9))).records.values()
    training = record.training.model_copy(update={"steps": 400, "curves": {"loss": [None, *[2.0] * 98, 1.0]}})
    (plot,) = training_curves([record.model_copy(update={"training": training})])
    first, *_, last = plot.places(plot.lines[0])
    assert (plot.x.ticks[-1], first, last) == ((100, "400"), (2, 100), (100, 50))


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
    assert "Use &lt;b&gt;sft (90.0% accuracy)" in index.read_text()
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
