"""Environments that were written for OpenEnv and verifiers, on the real libraries. They are in libraries/packages/."""

import json
import shutil
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub import constants

import libraries
from harness import invoke
from tuneproof.data.example import Message, ToolCall
from tuneproof.errors import InputError
from tuneproof.planning.planner import expand
from tuneproof.stages.freezing import SplitSource
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.user.environment import open_environment

GAME = "openenv:colour_game.server.game:ColourGame"
TASKSET, RUBRIC = "verifiers:colour-tasks", "verifiers:colour_rubric"
LIBRARY = {"colour-tasks": libraries.TASKSETS, "colour_rubric": libraries.RUBRICS}
GRPO = {"method": "grpo", "steps": 4, "batch_size": 4, "learning_rate": 3e-3}


@pytest.fixture
def use(project, monkeypatch, tmp_path):
    """Makes the project's task that of an environment, which lies beside the pipeline file."""
    shutil.copytree(Path(libraries.__file__).with_name("packages"), project.folder, dirs_exist_ok=True)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))

    def use(environment, library=None, **keys):
        libraries.use(library or LIBRARY.get(environment.split(":")[1], libraries.OPENENV), monkeypatch)
        project.task.clear()
        project.task.update(environment=environment, max_new_tokens=3, **keys)

    return use


@contextmanager
def opened(project):
    """Gives the examples of each split's source, and a function that plays replies and returns the episode."""
    plan = expand(project.file, project.results)
    sources = {stage.label.split: SplitSource.of(stage) for stage in plan.data.values()}
    stage = next(stage for stage in plan.stages() if stage.recipe.kind == "eval")
    with open_environment(stage.environment_code(), 30) as environment:

        def play(example, *replies, ending="finished"):
            episode = Episode(example, ending=ending)
            for reply in replies:
                said = {"content": "", "tool_calls": (reply,)} if isinstance(reply, ToolCall) else {"content": reply}
                episode.turns.append(Message(role="assistant", **said))
                episode.turns += environment.advance([episode], StepInfo())[0]
            environment.finish([episode], StepInfo())
            return episode

        play.tools = environment.tools
        yield {split: list(source.layout().examples()) for split, source in sources.items()}, play


def said(episode):
    return [turn.content for turn in episode.turns if turn.role != "assistant"]


@pytest.mark.parametrize(
    ("environment", "keys"),
    [
        pytest.param(GAME, {"episodes": 40}, marks=pytest.mark.extended, id="openenv"),
        pytest.param(TASKSET, {}, marks=pytest.mark.extended, id="taskset"),
        pytest.param(RUBRIC, {}, marks=pytest.mark.slow, id="rubric"),
    ],
)
def test_grpo_is_proved_and_an_edit_of_the_package_reruns_it(project, use, environment, keys):
    use(environment, **keys)
    project.runs["grpo"] = dict(GRPO)
    if environment == GAME:  # A random model seldom ends its turn, and a turn that is cut off is no action.
        project.task["max_new_tokens"] = 16
    board = project.run()
    assert not board.rejected
    assert {row.run for row in board.rows} == {"base", "grpo"}
    assert not expand(project.file, project.results).pending()

    edited = {GAME: "colour_game/models.py", TASKSET: "colour_tasks/taskset.py", RUBRIC: "colour_rubric.py"}
    with (project.folder / edited[environment]).open("a") as file:
        file.write("VERSION = 2\n")
    assert {stage.recipe.kind for stage in expand(project.file, project.results).pending()} >= {"train", "eval"}


@pytest.mark.parametrize(
    "environment", [pytest.param(TASKSET, marks=pytest.mark.slow), pytest.param(RUBRIC, marks=pytest.mark.extended)]
)
def test_verifiers_gives_its_splits_system_prompt_and_weights_and_a_failure_is_no_wrong_answer(
    project, use, environment
):
    use(environment)
    with opened(project) as (splits, play):
        assert (len(splits["train"]), len(splits["test"])) == (18, 6)
        example = splits["test"][0]
        assert [(turn.role, turn.content) for turn in example.messages] == [
            ("system", "find a"),
            ("user", "paint red cat"),
        ]
        assert example.answer == "red"
        assert [play(example, reply).outcome for reply in ("red", "blue")] == [1, 0.25 / 1.25]
        assert play(example, "a a red", ending="truncated").outcome == 1 / 1.25
        if environment == RUBRIC:
            with pytest.raises(InputError, match="NoneType"):
                play(example, "none")
        with pytest.raises(InputError, match="KeyError: 'no such colour'"):
            play(example, "boom")


@pytest.mark.slow
def test_a_group_of_environments_scores_each_row_with_its_own_parser(project, use):
    use(RUBRIC, environment_options={"kind": "group"})
    with opened(project) as (splits, play):
        plain, xml = splits["test"][0], splits["test"][6]
        assert [play(plain, "red").outcome, play(xml, "red").outcome] == [1, 0.2]
        assert play(xml, "<answer>red</answer>").outcome == 1


@pytest.mark.slow
def test_a_taskset_runs_on_the_older_verifiers_too(project, use):
    use(TASKSET, libraries.RUBRICS)
    with opened(project) as (splits, play):
        assert play(splits["test"][0], "red").outcome == 1


@pytest.mark.slow
@pytest.mark.parametrize("environment", [GAME, TASKSET])
def test_check_passes_without_golds_that_are_replies(project, use, environment):
    use(environment, **({"episodes": 20} if environment == GAME else {}))
    result = invoke("check", project.file)
    assert result.exit_code == 0, result.output
    assert "an empty answer fails on" in result.output


@pytest.mark.slow
def test_a_game_with_a_hidden_secret_numbers_its_episodes_and_sums_its_rewards(project, use):
    use("openenv:odd_games:Hidden", episodes=12, reward_range=[-1, 1])
    with opened(project) as (splits, play):
        first = splits["train"][0]
        assert first.prompt.startswith("free: [0, 1, 2]\n\nReply with the column alone.")
        assert len({example.id for example in splits["train"]}) == 12
        scores = [[play(example, column).outcome for column in "012"] for example in splits["train"]]
        assert all(sorted(row) == [0.25, 0.25, 1] for row in scores)
        assert len({row.index(1) for row in scores}) == 3
        right, wrong = scores[0].index(1), scores[0].index(0.25)
        episode = play(first, "left", str(wrong), f'```json\n{{"column": {right}}}\n```')
        assert said(episode)[0].startswith("Error: column: Input should be a valid integer")
        assert (said(episode)[1:], episode.outcome) == (["free: [0, 1, 2]"], 0.75)
        assert play(first, "left").outcome == 0
        with pytest.raises(InputError, match="IndexError: no such column"):
            play(first, "7")


@pytest.mark.slow
def test_rows_of_a_file_go_to_reset_and_an_action_of_several_fields_is_json(project, use):
    (project.folder / "goals.csv").write_text("prompt,goal\nReach it.,3\nReach it.,5\n")
    use("openenv:odd_games:Walk", train="goals.csv")
    with opened(project) as (splits, play):
        three, five = splits["train"]
        assert five.prompt.startswith("Reach it.\n\nfree: [5]\n\nReply with a JSON object.")
        assert [play(example, json.dumps({"x": 1, "y": 2})).outcome for example in (three, five)] == [1, 0]
        assert said(play(three, '{"x": 1}')) == ["Error: y: Field required."]


@pytest.mark.slow
def test_the_tools_of_an_mcp_environment_are_the_models(project, use):
    use("openenv:odd_games:Doubling", episodes=5)
    with opened(project) as (splits, play):
        assert [tool["function"]["name"] for tool in play.tools] == ["question", "submit"]
        calls = [("question", {}), ("submit", {"value": "many"}), ("submit", {"value": 6})]
        episode = play(splits["train"][3], *(ToolCall(name=name, arguments=given) for name, given in calls))
        assert [text[:8] for text in said(episode)] == ["Double 3", "Error: 1"]
        assert episode.outcome == 1


@pytest.mark.slow
def test_a_step_that_calls_a_server_is_refused_before_it_connects(project, use):
    with socket.create_server(("127.0.0.1", 0)) as server:
        use("openenv:odd_games:Remote", episodes=5, environment_options={"port": server.getsockname()[1]})
        with pytest.raises(InputError, match=r"it calls a server \(127.0.0.1\)"):
            project.plan()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("environment", "keys", "reason"),
    [
        ("openenv:odd_games:Painter", {}, "a text reply cannot fill its action Pixels"),
        ("openenv:odd_games:Unseeded", {}, "one seed gave two different first observations"),
        ("openenv:odd_games:HiddenClient", {}, "is a client, which needs a server"),
        ("openenv:odd_games:Remote", {}, "missing a required argument: 'port'"),
        ("openenv:odd_games:Walk", {}, "its `reset` needs 'goal'"),
        ("openenv:odd_games:Hidden", {}, "a trial reply scored -0.5, not 0 to 1.*reward_range"),
        (TASKSET, {"environment_options": {"task": {"kind": "sandbox"}}}, "it needs a sandbox, for `runtime.write`"),
        (TASKSET, {"environment_options": {"task": {"kind": "tools"}}}, "it gives the model tools"),
        (TASKSET, {"environment_options": {"splt": "test"}}, "it has no option 'splt'.*split"),
        (RUBRIC, {"library": libraries.TASKSETS}, "verifiers 0.4 dropped"),
        (RUBRIC, {"environment_options": {"kind": "tools"}}, "ToolEnv gives the model tools"),
        (RUBRIC, {"environment_options": {"kind": "chat"}}, "Chat takes several turns"),
        (RUBRIC, {"environment_options": {"kind": "relative"}}, "compares the replies of a group"),
    ],
)
def test_planning_refuses_what_does_not_fit(project, use, environment, keys, reason):
    use(environment, **keys)
    with pytest.raises(InputError, match=rf"tasks\.colours\.environment: .*{reason}"):
        project.plan()


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"environment": GAME}, r"openenv is not installed. Run `pip install 'tuneproof\[openenv\]'`"),
        ({"environment": TASKSET}, r"pip install 'tuneproof\[verifiers\]'"),
        ({"environment": "openenv:colour_game"}, 'Write "openenv:package.module:Class"'),
        ({"environment": "verifers:colours", "train": "train.csv"}, 'A package is .* "verifiers:package"'),
        ({"environment": TASKSET, "train": "train.csv"}, "train: an environment of verifiers brings its own rows"),
        ({"environment": TASKSET, "max_turns": 2}, "max_turns: an environment of verifiers has one turn"),
        ({"environment": GAME, "template": "{a}"}, "template: the environment makes the task's prompts"),
        ({"environment": GAME, "reward_range": [1, 0]}, "the lowest reward and then the highest"),
        ({"train": "train.csv", "episodes": 10}, "episodes: it is for an `environment` of OpenEnv or verifiers"),
    ],
)
def test_a_missing_extra_and_keys_that_cannot_apply_are_refused(project, keys, reason):
    project.task.clear()
    project.task.update(keys)
    with pytest.raises(InputError, match=reason):
        project.plan()


@pytest.mark.slow
def test_the_rows_are_listed_anew_when_a_file_that_the_package_read_has_changed(project, use):
    use(GAME, episodes=20)
    with (project.folder / "colour_game/server/game.py").open("a") as file:
        file.write("COLOURS = open('colours').read().split()\n")
    for colour in ("red", "blue"):
        (project.folder / "colours").write_text(colour)
        with opened(project) as (splits, _):
            assert all(colour in example.prompt for example in splits["train"])
