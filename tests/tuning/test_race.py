"""A budget on real trainers."""

import re
import shutil
import tomllib

import pytest

from harness import GRPO, SFT, Project, invoke, status, verify
from racing import AT_AN_EVEN_PACE, RUNS, adapters, copy_the_pace, even_pace, race_of, with_budget
from tuneproof.errors import InputError
from tuneproof.proof.evidence import read_steps
from tuneproof.stages.conditions import ALWAYS
from tuneproof.workers.runner import run_stage
from tuneproof.workflow.rounds import Rounds


@pytest.fixture(scope="module")
def _raced(tmp_path_factory, model):
    project = with_budget(Project(tmp_path_factory.mktemp("raced") / "demo", model), "4m", **RUNS)
    with even_pace():
        return project, project.run(), project.heard.lines


@pytest.fixture
def raced(_raced, tmp_path):
    return _raced[0].copy(tmp_path / "demo")


def finals(plan):
    return {
        (run.label.task, run.label.model, run.label.run, run.label.seed): run.eval.recipe.fingerprint
        for run in plan.runs
    }


def test_each_run_is_tuned_proved_and_ranked_within_the_budget(_raced):
    project, board, _ = _raced
    race, rows = board.races[0].race, {row.run: row for row in board.rows}
    assert rows.keys() == {"base", "majority", *RUNS} and not (board.unfinished or board.rejected or race.ordered)
    assert 0.8 * 240 <= race.spent <= 1.05 * 240
    for run in RUNS:
        assert len({result.candidate.line for result in race.results if result.candidate.run == run}) > 1
    assert rows["sft"].verdict == rows["grpo"].verdict == "proved" and rows["sft"].score > rows["base"].score
    assert "learning_rate = " in rows["sft"].variant and "shots = " in rows["few"].variant
    assert verify(project.results)[0] == 0 and not project.todo()


def test_no_test_score_exists_until_the_last_decision(_raced):
    stages = _raced[0].plan().stages()

    def times(wanted):
        return [(stage.folder / "receipt.json").stat().st_mtime_ns for stage in stages if wanted(stage)]

    tests = times(lambda stage: stage.recipe.kind == "eval" and stage.label.split != "validation")
    assert len(tests) >= 5 and min(tests) > max(times(lambda stage: stage.recipe.kind == "race"))


def test_the_standings_the_conclusion_and_the_page_tell_of_the_race(_raced):
    project, board, lines = _raced
    assert any(line.startswith("  grpo: waits") for line in lines) and any("of 4m spent" in line for line in lines)
    said = "\n".join([board.conclusions[0].text, *board.conclusions[0].notes])
    assert "The race for 4m gave few " in said and "steps" in said
    page = (project.published / "leaderboard.html").read_text()
    assert "The race of sft" in page and "The candidates" in page


def test_a_winner_goes_on_from_its_checkpoint_to_the_adapter_of_a_whole_training(raced, _raced):
    final = next(run.train for run in raced.plan().runs if run.label.run == "sft")
    assert "resuming after step 8" in _raced[2]
    before = (final.folder / "adapter" / "adapter_model.safetensors").read_bytes()
    shutil.rmtree(final.folder)
    run_stage(final.replace(shorter=(), when=ALWAYS), raced.heard)
    assert not any("resuming" in line for line in raced.heard.lines)
    assert (final.folder / "adapter" / "adapter_model.safetensors").read_bytes() == before


def test_tuned_toml_has_the_same_final_recipes_and_nothing_left_to_do(raced):
    file = raced.published / "tuned.toml"
    written = tomllib.loads(file.read_text())
    assert "budget" not in written and {"learning_rate", "steps", "schedule"} <= written["runs"]["sft"].keys()
    tuned = Rounds(file, raced.results)
    assert finals(tuned.plan) == finals(raced.plan()) and not tuned.next()
    assert str(raced.folder) not in file.read_text() and "tuned.toml" in (raced.published / ".gitignore").read_text()


def test_only_the_longest_training_of_a_line_keeps_a_checkpoint(raced):
    race, kept = race_of(raced), list(raced.results.glob("stages/train-*/checkpoints/checkpoint-*"))
    tuned = [result.candidate for result in race.results if result.candidate.steps and not result.candidate.is_final]
    assert len(kept) == len({(candidate.run, candidate.line) for candidate in tuned})


def test_a_race_that_is_over_stays_as_it_is_and_runs_can_be_named(raced):
    assert not Rounds(raced.file, raced.results).next() and status(raced)["race round 1"]["state"] == "done"
    assert invoke("show", "sft", "--results", raced.results).exit_code == 0
    assert invoke("compare", "sft", "few", "--results", raced.results).exit_code == 0
    assert "0 unused stages" in invoke("clean", "--results", raced.results).stdout


def test_a_larger_budget_goes_on_from_the_work_that_is_done(project):
    with even_pace():
        [smaller] = with_budget(project, "60s", sft={"method": "sft"}).run().races
        before = {file: file.stat().st_mtime_ns for file in project.results.glob("stages/train-*/receipt.json")}
        project.heard.lines.clear()
        [larger] = with_budget(project, "4m").run().races
    assert before == {file: file.stat().st_mtime_ns for file in before}
    new = set(project.results.glob("stages/train-*/receipt.json")) - before.keys()
    assert 0 < len(new) < len(larger.race.results)
    assert larger.race.standings[0].leader.steps > smaller.race.standings[0].leader.steps
    final = larger.race.standings[0].leader
    shorter = [each.candidate.steps for each in larger.race.results[:-1] if each.candidate.line == final.line]
    assert f"resuming after step {max(shorter)}" in project.heard.lines


def test_the_pace_is_measured_and_stored_with_each_decision(project):
    with_budget(project, "1h", sft=SFT | {"learning_rate": [1e-4, 1e-2], "steps": 32})
    [published] = project.run().races
    *tuned, final = published.race.results
    assert (final.candidate.variant, final.candidate.is_final) == ("learning_rate = 0.01", True)
    assert {result.candidate.steps for result in tuned} <= {8, 16} and published.race.standings[0].ending == "set"
    steps = [step.seconds for step in read_steps(project.stage("train", "sft").folder)]
    assert all(0 < result.pace.step < result.seconds and result.pace.scoring > 0 for result in published.race.results)
    assert final.seconds > sum(steps[16:]) and len(list(project.results.glob("stages/race-*/pace.json"))) == final.round


def test_a_run_without_signal_is_rejected_with_its_reason_and_blocks_what_builds_on_it(project):
    flat = {"method": "grpo", "batch_size": 2, "group_size": 2, "reward": project.function("return 0.5")}
    with_budget(project, "5m", flat=flat, child={"method": "sft", "start_from": "flat"}, sft=SFT)
    with even_pace():
        board = project.run()
    assert [(run.run, run.codes[0]) for run in board.rejected] == [("flat", "no_reward_variance")]
    assert [run.run for run in board.blocked] == ["child"] and not board.unfinished
    first, _, second = (result.candidate for result in board.races[0].race.results)
    assert second == first.replace(steps=4 * first.steps) and first.run == "flat", "its rate was not at fault"
    assert tomllib.loads((project.published / "tuned.toml").read_text())["runs"]["sft"] == SFT
    assert (
        finals(Rounds(project.published / "tuned.toml", project.results).plan).keys() == finals(project.plan()).keys()
    )


@pytest.mark.extended
def test_a_run_whose_rewards_do_not_vary_is_no_failure_of_a_race(project):
    flat = {"method": "grpo", "batch_size": 2, "group_size": 2, "reward": project.function("return 0.5")}
    result = with_budget(project, "5m", flat=flat).command(inject=AT_AN_EVEN_PACE)
    assert result.returncode == 0 and "no_reward_variance" in result.stdout


def test_each_task_has_a_race_of_its_own_and_tuned_toml_a_case_for_it(project):
    with_budget(project, "4m", sft={"method": "sft", "learning_rate": 1e-2})
    project.config["tasks"]["few"] = project.task | {"limit": 8}
    with even_pace():
        board = project.run()
    assert [(published.task, published.race.budget) for published in board.races] == [("colours", 120), ("few", 120)]
    file = project.published / "tuned.toml"
    assert [case["task"] for case in tomllib.loads(file.read_text())["runs"]["sft"]["cases"]] == ["colours", "few"]
    assert finals(Rounds(file, project.results).plan) == finals(project.plan())


def test_a_run_that_sets_its_rate_and_its_length_is_trained_as_it_is_written(project):
    with_budget(project, "1h", sft={"method": "sft", "epochs": 3, "learning_rate": 1e-2})
    project.task["limit"] = 48
    [candidate] = [each for each in race_of(project).ordered if each.run == "sft"]
    raced = project.stage("train", "sft").recipe
    del project.config["budget"]
    assert (candidate.steps, candidate.is_final, raced) == (18, True, project.stage("train", "sft").recipe)


def test_demonstrations_and_unlabelled_prompts_count_by_the_step(project):
    (project.folder / "more.csv").write_text("text\n" + "".join(f"red cat number {n}\n" for n in range(400)))
    with_budget(project, "1h", few={"method": "prompt", "shots": 2}, pupil={"method": "sft", "teacher": "few"})
    project.task["unlabelled"] = "more.csv"
    pupil = next(stage for stage in project.plan().stages() if stage.recipe.kind == "race").rules.entrants[-1]
    assert pupil.longest > 500 and not pupil.continues and pupil.variants[""].guess.once == 0


def test_a_budget_that_is_too_small_is_refused_with_one_that_does(project):
    with_budget(project, "20s", **RUNS)
    with pytest.raises(InputError, match="fair try") as refusal:
        project.plan()
    assert not project.results.exists()
    project.config["budget"] = re.search(r'budget = "(\w+)"', str(refusal.value))[1]
    assert race_of(project).ordered


def test_a_machine_that_is_slower_than_estimated_refuses_after_the_first_round(project):
    with_budget(project, "70s", sft={"method": "sft"}, other={"method": "sft", "batch_size": 4})
    with even_pace(), pytest.raises(InputError, match=r'pace of this machine.*budget = "2m"'):
        project.run()
    assert len(list(project.results.glob("stages/train-*"))) == 2


@pytest.mark.parametrize(
    ("top", "runs", "reason"),
    [
        ({"budget": 20}, {}, "budget: got 20. Give a time with its unit"),
        ({"tasks": {"t": {"train": "train.csv"}}}, {"sft": SFT}, "never decided on the test split"),
        ({}, {"sft": {"method": "sft", "evaluate_every": 2}}, "evaluate_every: the race has yet to choose"),
        ({}, {"sft": SFT | {"cases": [{"steps": 3}]}}, "cases: a sweep or a `budget`"),
        ({}, {"sft": SFT, "grpo": GRPO | {"seeds": [0, 5]}}, "start_from: 'sft' has no seed 5"),
        ({"budget": None}, {"sft": SFT | {"cases": [{"task": "color"}]}}, "cases.task: the run has no 'color'"),
        ({"budget": None}, {"sft": SFT | {"cases": [{"backend": "verl"}]}}, "cases.backend: a case takes only"),
        ({"budget": None}, {"sft": SFT | {"cases": [{"steps": 0}]}}, "runs.sft.steps: got 0"),
        (
            {},
            {"sft": SFT, "other": SFT | {"seeds": [1]}},
            "other.seeds: runs are compared on the seeds that they share",
        ),
        ({"relative_to": "gone"}, {}, "relative_to: there is no folder"),
    ],
)
def test_what_cannot_be_honoured_is_refused(project, top, runs, reason):
    with_budget(project, "1h", **runs)
    project.config = {key: value for key, value in (project.config | top).items() if value is not None}
    with pytest.raises(InputError, match=re.escape(reason)):
        project.plan()


@pytest.mark.extended
def test_a_race_that_is_killed_in_each_phase_ends_with_the_same_adapters(project, tmp_path):
    with_budget(project, "260s", sft=SFT | {"steps": 32, "weight_decay": [0.0, 1e-4]}, rival=SFT)
    whole = project.copy(tmp_path / "whole" / "demo")
    assert whole.command(inject=AT_AN_EVEN_PACE).returncode == 0
    copy_the_pace(whole, project)
    trainings = {str(stage.label): stage for stage in whole.plan().stages() if stage.recipe.kind == "train"}
    survivor = next(stage for stage in trainings.values() if stage.recipe.settings.steps == 16)
    winner, further = (run.train for run in whole.plan().runs if run.label.run == "sft" and run.label.seed < 2)
    moments = [
        {"on": "checkpoint-8/trainer_state"},
        {"on": r"race-colours-round_2-.*\.tmp", "nth": 2},
        {"on": f"{survivor.folder.name}/opening"},  # It is copying its first steps.
        *({"on": f"{stage.folder.name}/events", "nth": 5} for stage in (survivor, winner, further)),
        {"on": r"eval-colours-base-.*/checkpoints"},
    ]
    for moment in moments:
        assert project.command(inject=moment | {"do": "kill everything"}).returncode == -9, moment
    result = project.command()
    assert result.returncode == 0, result.stderr
    assert adapters(project) == adapters(whole) and race_of(project) == race_of(whole)
    assert "tuned.toml" in result.stdout and verify(project.results)[0] == 0
