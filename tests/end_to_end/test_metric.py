"""A task's `metric` drives its scores and its choices, on the tiny model and uneven classes."""

import json
import re
import shutil
import tomllib
from collections import Counter

import pytest
from sklearn.metrics import balanced_accuracy_score, f1_score

import tiny
from harness import GRPO, SFT, Project, invoke, verify
from judges import serve_a_rule
from tuneproof.export.stored_run import find_run
from tuneproof.records.earlier_scores import repeats_in
from tuneproof.records.finding import Wanted
from tuneproof.records.runs import current_runs
from tuneproof.workflow.rounds import Rounds

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
SHORT, LONG = 5, 40


def write(project, split, rows):
    (project.folder / f"{split}.jsonl").write_text(
        "".join(json.dumps({"text": a, "answer": b}) + "\n" for a, b in rows)
    )
    project.task[split] = f"{split}.jsonl"


def replies(project, run):
    """Returns the golds and the replies of a run's evaluation on the task `colours`."""
    shown = invoke("show", run, "--task", "colours", "--results", project.results, "--json").stdout.splitlines()
    return zip(*((item["answer"], item["completion"].strip()) for item in map(json.loads, shown)), strict=True)


def macro_f1(gold, given):
    return f1_score(gold, given, labels=sorted(set(gold)), average="macro")


def scores_of(board):
    return {row.run: row.score for row in board.rows if row.task == "colours"}


@pytest.fixture(scope="module")
def _uneven(tmp_path_factory, model):
    """A short training always says red, and a long one names the prompt's colour.

    Most held-out golds are red whatever the prompt, so the first has the better accuracy and the second the better F1.
    """
    project = Project(tmp_path_factory.mktemp("uneven") / "demo", model)
    for split, verb in {"test": "see", "validation": "want"}.items():
        rows = [row for row in tiny.ROWS if row[0].startswith(verb)]
        write(project, split, [(text, colour if number < 6 else "red") for number, (text, colour) in enumerate(rows)])
    training = [row for row in tiny.ROWS if not row[0].startswith(("see", "want"))]
    write(project, "train", [row for row in training for _ in range(4 if row[1] == "red" else 1)])
    project.task.update(baseline=["majority", "chance", "words"], near_duplicates="keep")
    steady = SFT | {"schedule": "constant"}
    project.runs["swept"] = steady | {"steps": [SHORT, LONG]}
    project.runs["kept"] = steady | {"steps": LONG, "evaluate_every": SHORT, "keep": "best"}
    by_accuracy = project.run()
    project.task["metric"] = "macro_f1"
    return project, by_accuracy, project.todo(), project.run()


@pytest.fixture
def uneven(_uneven, tmp_path):
    return _uneven[0].copy(tmp_path / "demo")


def test_the_metric_changes_a_sweeps_winner_the_kept_step_and_the_order(_uneven):
    _, by_accuracy, _, by_f1 = _uneven
    before, after = ({row.run: row for row in board.rows} for board in (by_accuracy, by_f1))
    assert (before["swept"].variant, after["swept"].variant) == (f"steps = {SHORT}", f"steps = {LONG}")
    assert before["kept"].kept_steps < after["kept"].kept_steps
    assert before["majority"].score > before["words"].score and after["majority"].score < after["words"].score
    assert {row.measure for row in by_accuracy.rows} == {"accuracy"}
    assert {row.measure for row in by_f1.rows} == {"macro-F1"}


def test_only_a_training_that_validates_is_trained_again_and_going_back_runs_nothing(_uneven, uneven):
    assert {stage for stage in _uneven[2] if stage.startswith(("train", "data"))} == {"train kept"}
    uneven.task["metric"] = "mean"
    assert uneven.todo() == set()
    assert uneven.run().rows == _uneven[1].rows
    for run in current_runs(uneven.published):
        assert not re.search('"(metric|classified)"', run.record_path.read_text())


def test_a_reward_and_a_teachers_demonstrations_do_not_depend_on_the_metric(project):
    project.runs.update(sft=SFT, grpo=GRPO | {"gate": True}, taught=SFT | {"teacher": "sft"})

    def fingerprints():
        return [stage.recipe.fingerprint for stage in project.plan().stages() if stage.recipe.kind != "eval"]

    before = fingerprints()
    project.task["metric"] = "balanced_accuracy"
    assert fingerprints() == before


@pytest.mark.parametrize(
    ("metric", "measure", "reference"),
    [
        ("macro_f1", "macro-F1", macro_f1),
        ("balanced_accuracy", "balanced accuracy", balanced_accuracy_score),
        ("f1:green", "F1 of 'green'", lambda *rows: f1_score(*rows, labels=["green"], average="macro")),
    ],
)
def test_every_rows_score_is_scikit_learns(uneven, metric, measure, reference):
    del uneven.runs["kept"]
    uneven.task["metric"] = metric
    board = uneven.run()
    assert {row.measure for row in board.rows} == {measure}
    expected = {run: reference(*replies(uneven, run)) for run in ("base", "swept", "majority", "words")}
    gold, _ = replies(uneven, "base")
    expected["chance"] = reference(gold * 3, [colour for colour in tiny.COLOURS for _ in gold])
    assert scores_of(board) == pytest.approx(expected, abs=1e-6)
    assert verify(uneven.results)[0] == 0


def test_the_validation_curve_and_a_transfer_have_their_own_tasks_metric(uneven):
    uneven.config["tasks"]["again"] = {"test": "validation.jsonl", "max_new_tokens": 3, "metric": "macro_f1"}
    uneven.config["tasks"]["plain"] = {"test": "validation.jsonl", "max_new_tokens": 3}
    uneven.task["also_test"] = ["again", "plain"]
    board = uneven.run()
    again, plain = (
        next(row for row in board.transfer if (row.run, row.task) == ("kept", task)) for task in ("again", "plain")
    )
    best = max(point.score for row in board.rows if row.run == "kept" for point in row.curve)
    assert (again.measure, again.score, plain.measure) == ("macro-F1", best, "accuracy") and plain.score != best


def test_show_has_the_figures_that_the_metric_averages(uneven):
    gold, given = replies(uneven, "swept")
    shown = invoke("show", "swept", "--wrong", "--results", uneven.results).stdout
    assert f"It scores {macro_f1(gold, given):.1%} (macro-F1) on 18 items" in shown
    for colour in tiny.COLOURS:
        f1 = f1_score(gold, given, labels=[colour], average="macro")
        assert re.search(rf"{colour}\W+{gold.count(colour)}\W+[\d.]+%\W+[\d.]+%\W+{f1:.1%}", shown), shown


@pytest.mark.parametrize(
    ("grader", "names"),
    [
        ("number", ["1", "2.50", "3"]),
        ("choice", ["A", "B", "C"]),
        ("labels", ["Late Flight", "Lost Bag", "Other"]),
        ("json", ['{"mood": 1}', '{"mood": 2}', '{"mood": 3}']),
        ("regex:(r\\w+|gr\\w+|bl\\w+)", tiny.COLOURS),
        ("return float(completion.lower() == answer.lower())", ["RED", "GREEN", "BLUE"]),
    ],
)
def test_each_grader_tells_the_class_of_a_wrong_reply(project, grader, names):
    gold = [names[number] for number in (0, 0, 0, 1, 1, 2)]
    write(project, "test", [(f"see {number}", name) for number, name in enumerate(gold)])
    write(project, "train", [(f"find {number}", names[number % 4 % 3]) for number in range(12)])
    grader = project.function(grader) if grader.startswith("return") else grader
    project.task.update(grader=grader, metric="macro_f1", baseline="majority", max_new_tokens=8)
    assert scores_of(project.run())["majority"] == pytest.approx(macro_f1(gold, names[:1] * 6), abs=1e-6)


def test_rows_that_repeat_a_prompt_share_its_weight(project):
    rows = [("see cat", "red"), ("see cat", "red"), ("see cat", "blue"), ("see dog", "red"), ("see hat", "blue")]
    write(project, "test", rows)
    write(project, "train", [(f"find {number}", "red" if number else "blue") for number in range(9)])
    project.task.update(metric="f1:red", baseline="majority")
    expected = f1_score([gold for _, gold in rows], ["red"] * 5, pos_label="red", sample_weight=[1, 1, 1, 3, 3])
    assert scores_of(project.run())["majority"] == pytest.approx(expected, abs=1e-6)


def test_the_words_baseline_gives_a_small_class_its_weight(project):
    """The word "late" is in more rows of the large class, but in a far greater share of the small one."""
    words = [("late", "fine")] * 6 + [("good", "fine")] * 30 + [("late", "complaint")] * 4
    write(project, "train", [(f"{word} {number}", label) for number, (word, label) in enumerate(words)])
    write(project, "test", [("late again", "complaint"), ("good again", "fine")])
    project.task.update(baseline="words")
    assert scores_of(project.run())["words"] == 0.5
    project.task["metric"] = "balanced_accuracy"
    assert scores_of(project.run())["words"] == 1


def test_a_judges_pass_is_a_right_reply_for_balanced_accuracy(project, tmp_path):
    with serve_a_rule(tmp_path / "tokenizer") as server:
        project.task.update(grader=server.table(), metric="balanced_accuracy", baseline="majority")
        assert scores_of(project.run())["majority"] == pytest.approx(1 / 3, abs=1e-6)
    shown = invoke("show", "majority", "--results", project.results).stdout.partition("Classes")[2]
    assert Counter(re.findall(r"[\d.]+%", shown)) == {"100.0%": 1, "0.0%": 2, "33.3%": 1}


def test_without_per_class_no_class_is_named_in_what_is_published(project, workers_here):
    project.task.update(metric="f1:green", per_class=False, baseline="majority", validation_size=18)
    project.runs["sft"] = SFT | {"keep": "best"}
    assert {row.measure for row in project.run().rows} == {"F1 of one class"}
    assert invoke("export", "sft", project.folder / "out", "--results", project.results).exit_code == 0
    files = [
        *project.published.rglob("*.json"),
        *project.published.glob("*.[mc]*"),
        project.folder / "out" / "README.md",
    ]
    assert [file.name for file in files if re.search(r"\b(red|green|blue)\b", file.read_text())] == []
    assert "green" in invoke("show", "sft", "--results", project.results).stdout.partition("Classes")[2]

    # A GGUF file is scored by the same class, also where only the record is left of the evaluation.
    shutil.rmtree(project.stage("eval", "sft").folder)
    stage = find_run(project.results, Wanted("sft")).evaluation(None, project.folder / "scratch", is_graded=True)
    assert stage.recipe.metric == "f1:green"


def test_a_fresh_clone_has_the_same_table_and_repeats_only_scores_of_the_same_metric(uneven):
    del uneven.runs["swept"], uneven.runs["kept"]
    uneven.run()
    shutil.rmtree(uneven.results / "stages")
    assert invoke("leaderboard", "--results", uneven.results, "--check").exit_code == 0
    assert uneven.command().returncode == 0  # In this warm process, the records could be the same to the byte.
    assert [repeat.is_reproduced for repeat in repeats_in(uneven.published)] == [True] * 4
    uneven.task["metric"] = "balanced_accuracy"
    uneven.run()
    assert repeats_in(uneven.published) == []


@pytest.mark.parametrize(
    ("body", "measure"),
    [
        ("chrf", "chrF"),
        ("f1", "token F1"),
        ("regex:(red|green|blue)", "accuracy"),
        ("regex:red", "match rate"),
        ("return float(completion == answer)", "mean of score()"),
    ],
)
def test_the_mean_is_named_after_its_grader(project, body, measure):
    project.task["grader"] = project.function(body) if body.startswith("return") else body
    assert [row.measure for row in project.run().rows] == [measure]


@pytest.mark.parametrize(
    ("sizes", "metric", "said"),
    [
        ({"negative": 192, "neutral": 60, "positive": 50}, "macro_f1", "from 64% of the prompts down to 17%"),
        ({"0": 250, "1": 50}, "macro_f1", "uneven"),
        ({"fine": 294, "fraud": 6}, "mean", "too few are held out"),
        ({"negative": 110, "neutral": 100, "positive": 90, "postive": 1}, None, ""),
        ({str(number): 10 + 2 * number for number in range(12)}, None, ""),
        ({"A": 200, "B": 50, "C": 50}, None, ""),
    ],
    ids=["airline tweets", "numbered classes", "a rare class", "a stray label", "sums", "letters of options"],
)
def test_init_picks_macro_f1_for_uneven_classes_and_says_so(tmp_path, model, sizes, metric, said):
    rows = [f"tweet{number},{label}\n" for number, label in enumerate(Counter(sizes).elements())]
    (data := tmp_path / "tweets.csv").write_text("".join(["text,label\n", *rows]))
    printed = invoke("init", tmp_path / "new", "--data", data, "--model", model).stdout
    text = (tmp_path / "new" / "pipeline.toml").read_text()
    assert tomllib.loads(text)["tasks"]["tweets"].get("metric") == metric
    assert not metric or (re.search(f"# .*{said}.*\nmetric = ", text) and f"The metric is `{metric}`" in printed)
    assert Rounds(tmp_path / "new", tmp_path / "results").plan.pending()
