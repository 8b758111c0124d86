"""The `tuneproof` command. Each subcommand imports what it needs when it is called, so that `--help` is instant."""

import gc
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated, Literal

import typer

from tuneproof.errors import Exit, InputError
from tuneproof.streams import tolerate_any_locale

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _encoding(name: str | None) -> str | None:
    from tuneproof.data.formats.text import known_encoding

    try:
        return None if name is None else known_encoding(name)
    except ValueError as error:
        raise InputError(f"--encoding: {error}.") from None


File = Annotated[Path, typer.Argument(metavar="FILE", help="The pipeline file.", show_default=False)]
Results = Annotated[Path, typer.Option(metavar="DIR", help="The folder of results.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Prompt = Annotated[str | None, typer.Option(metavar="COL", help="The prompt's column. Default: detected.")]
Answer = Annotated[str | None, typer.Option(metavar="COL", help="The answer's column. Default: detected.")]
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", callback=_encoding, help="The text's encoding. Default: detected.")
]
Prepare = Annotated[
    str | None, typer.Option(metavar="FILE.py:FUNCTION", help="Your function that rewrites each row first.")
]
Task = Annotated[str | None, typer.Option(help="The task, if there are several.")]
TrainedOn = Annotated[
    str | None, typer.Option(metavar="TASK", help="For a score from `also_test`: the run's own task.")
]
OneSeed = Annotated[int | None, typer.Option(help="Only this seed. Default: all.")]
Model = Annotated[str | None, typer.Option(help="Its model, as the leaderboard names it.")]
Seed = Annotated[int | None, typer.Option(help="Its seed. Default: the first.")]
Base = Annotated[Path | None, typer.Option(metavar="DIR", help="Where a local base model is now.")]
By = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="Score each value of this column, instead of listing items.")
]
Profile = Annotated[
    str | None, typer.Option(metavar="DIR", envvar="SNAKEMAKE_PROFILE", help="The Snakemake profile that `run` gets.")
]
RESULTS = Path("results")


def _version(is_asked: bool) -> None:
    if is_asked:
        print(metadata.version("tuneproof"))
        raise typer.Exit


@app.callback()
def tuneproof(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Which post-training method helps on your task, and can the number be trusted?

    Exit codes: 0 fine, 1 crash, 2 bad input, 3 a run was rejected, or failed verification or `--require`.
    """


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write pipeline.toml.")],
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="Your examples. Default: sample data.")] = None,
    test: Annotated[Path | None, typer.Option(metavar="FILE", help="Your test items. Default: held out.")] = None,
    prompt: Prompt = None,
    answer: Answer = None,
    model: Annotated[str | None, typer.Option(help="A hub id or a folder. Default: one that suits a CPU.")] = None,
    encoding: Encoding = None,
    prepare: Prepare = None,
    budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 20m or 2h. Default: twice a fair try for each run.")
    ] = None,
) -> None:
    """Write a pipeline that runs as it is."""
    from tuneproof.cli.init import write_pipeline
    from tuneproof.data.columns import Columns

    write_pipeline(folder, data, test, model, Columns(prompt=prompt, answer=answer), encoding, prepare, budget)


@app.command()
def examples(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A data file.")],
    prompt: Prompt = None,
    answer: Answer = None,
    template: Annotated[str | None, typer.Option(metavar="TEXT", help="A prompt over {columns}.")] = None,
    encoding: Encoding = None,
    prepare: Prepare = None,
) -> None:
    """Print how a data file is read, as JSON lines."""
    from tuneproof.cli.examples import show_examples

    show_examples(file, prompt, answer, template, encoding, prepare)


@app.command()
def grade(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A data file with `completion` and `answer`.")],
    grader: Annotated[str | None, typer.Option(metavar="NAME", help="As in a pipeline file. Default: exact.")] = None,
    time_limit: Annotated[float, typer.Option(metavar="SECONDS", help="For one completion.")] = 30.0,
    executes_output: Annotated[bool | None, typer.Option(help="Run the grader in the sandbox.")] = None,
    thinking: Annotated[bool, typer.Option("--thinking", help="Hide the reasoning from your own grader.")] = False,
    answer_file: Annotated[str | None, typer.Option(metavar="NAME", help="Where a command finds the answer.")] = None,
    reward_input: Annotated[
        str | None, typer.Option(metavar="FORM", help="For a trl reward: turns or text. Default: found by trial.")
    ] = None,
    encoding: Encoding = None,
) -> None:
    """Print each line again, with its `score`."""
    from tuneproof.cli.grade import grade_file

    options = {"time_limit": time_limit, "executes_output": executes_output, "answer_file": answer_file}
    grade_file(file, {"grader": grader, "thinking": thinking, "reward_input": reward_input, **options}, encoding)


@app.command()
def check(
    file: File,
    results: Results = RESULTS,
    task: Annotated[str | None, typer.Option(help="Only this task.")] = None,
    rows: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only the first N rows of each split.")] = None,
    sample: Annotated[bool, typer.Option("--sample", help="Sample the model, to see if GRPO has signal.")] = False,
    prompts: Annotated[int, typer.Option(metavar="N", min=1, help="How many prompts to sample.")] = 16,
) -> None:
    """Test the tasks without training: the rendered example, the golds, and on request the signal."""
    from tuneproof.cli.check import check_tasks

    raise typer.Exit(check_tasks(file, results, task, rows, prompts if sample else 0))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run(
    context: typer.Context,
    file: File,
    results: Results = RESULTS,
    only: Annotated[
        list[str] | None, typer.Option(metavar="TASK/RUN", help="Only these runs and what they need. Takes globs.")
    ] = None,
) -> None:
    """Train, prove, evaluate and rank. Flags after FILE go to Snakemake."""
    from tuneproof.cli.run import run_workflow

    raise typer.Exit(run_workflow(file, results, only or [], context.args))


@app.command()
def status(file: File, results: Results = RESULTS, as_json: AsJson = False, profile: Profile = None) -> None:
    """Show what is done, running, waiting or failed, and where each log is. Changes no result."""
    from tuneproof.cli.status import show_status

    show_status(file, results, as_json, profile)


@app.command()
def plan(file: File, results: Results = RESULTS, as_json: AsJson = False, profile: Profile = None) -> None:
    """Show what would run, and which fields changed. Changes no result."""
    from tuneproof.cli.plan import show_plan

    show_plan(file, results, as_json, profile)


@app.command()
def verify(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A results folder, stage, adapter or trl output folder.")
    ],
    parent: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The adapter that a foreign run started from.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Derive verdicts again from the stored evidence, and check every hash."""
    from tuneproof.cli.verify import show_verdicts

    raise typer.Exit(show_verdicts(path, parent, as_json))


@app.command()
def leaderboard(
    results: Results = RESULTS,
    check: Annotated[bool, typer.Option("--check", help="Write nothing; exit 3 if a table or record is off.")] = False,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="First rewrite earlier records in format 2.")] = False,
) -> None:
    """Rebuild the tables from the records alone."""
    from tuneproof.cli.leaderboard import rebuild

    raise typer.Exit(rebuild(results, check, upgrade))


@app.command()
def show(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A name in the tables, or a train or eval stage's folder.")],
    results: Results = RESULTS,
    task: Task = None,
    model: Model = None,
    seed: OneSeed = None,
    trained_on: TrainedOn = None,
    by: By = None,
    wrong: Annotated[bool, typer.Option("--wrong", help="Only the items with less than full marks.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, a line for each item.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page.")] = None,
) -> None:
    """Print a run's test items, replies and grades, and which classes it confuses."""
    from tuneproof.cli.show import show_items
    from tuneproof.records.finding import Wanted

    show_items(results, Wanted(run, task, model, seed, trained_on), wrong, as_json, html, by)


@app.command()
def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="A run's name or folder, as for `show`.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The run to subtract from it.")],
    results: Results = RESULTS,
    task: Task = None,
    model: Annotated[list[str] | None, typer.Option(help="Their model. Given twice: A's, then B's.")] = None,
    seed: OneSeed = None,
    trained_on: TrainedOn = None,
    by: By = None,
    require: Annotated[
        Literal["better", "no-worse"] | None,
        typer.Option(help="Exit with 3 unless A is shown to be better, or at most the pipeline's `margin` worse."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print the difference between two runs on the items that both have, and where they differ."""
    from tuneproof.cli.compare import compare_runs
    from tuneproof.records.finding import Wanted

    if model and len(model) > 2:
        raise InputError("--model: give it once for both runs, or twice: for A and then for B.")
    a_model, b_model = (model[0], model[-1]) if model else (None, None)
    first, second = Wanted(a, task, a_model, seed, trained_on), Wanted(b, task, b_model, seed, trained_on)
    raise typer.Exit(compare_runs(results, first, second, as_json, by, require))


@app.command()
def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's name, or its train stage's folder.")],
    destination: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder to write to.")],
    results: Results = RESULTS,
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole model, not an adapter.")] = False,
    gguf: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Also write and score a GGUF file, such as Q8_0 or Q4_K_M.")
    ] = None,
    llama_cpp: Annotated[
        Path | None,
        typer.Option(metavar="DIR", envvar="TUNEPROOF_LLAMA_CPP", help="llama.cpp's source, for its converter."),
    ] = None,
    task: Task = None,
    model: Model = None,
    seed: Seed = None,
    base: Base = None,
) -> None:
    """Hand over a proved run in the Hugging Face layout, with a model card. It answers as it was scored."""
    from tuneproof.cli.export import export_run
    from tuneproof.records.finding import Wanted

    raise typer.Exit(export_run(Wanted(run, task, model, seed), destination, results, merge, base, gguf, llama_cpp))


@app.command()
def chat(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's name, or `base`, or a train stage's folder.")],
    message: Annotated[
        str | None, typer.Argument(metavar="[MESSAGE]", help="Default: each line of standard input.")
    ] = None,
    results: Results = RESULTS,
    history: Annotated[bool, typer.Option("--history", help="Show the model the earlier turns too.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, a line for each reply.")] = False,
    task: Task = None,
    model: Model = None,
    seed: Seed = None,
    base: Base = None,
) -> None:
    """Talk to a run, with the prompt and the decoding that it was scored with."""
    from tuneproof.cli.chat import chat_with
    from tuneproof.records.finding import Wanted

    raise typer.Exit(chat_with(Wanted(run, task, model, seed), message, results, history, as_json, base))


@app.command()
def predict(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's name as for `chat`, or `words`.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A data file. Its rows need no answers.")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="A new file, in the same format.", show_default=False)],
    results: Results = RESULTS,
    column: Annotated[str, typer.Option(metavar="NAME", help="The column for the replies.")] = "reply",
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="The workbook's sheet. Default: detected.")] = None,
    encoding: Encoding = None,
    prepare: Annotated[
        str | None, typer.Option(metavar="FILE.py:FUNCTION", help="Rewrites each row. Default: the task's `prepare`.")
    ] = None,
    task: Task = None,
    model: Model = None,
    seed: Seed = None,
    base: Base = None,
) -> None:
    """Write a file's rows again, each with the run's reply. After a kill, the same command goes on."""
    from tuneproof.cli.predict import predict_file
    from tuneproof.records.finding import Wanted

    wanted = Wanted(run, task, model, seed)
    raise typer.Exit(predict_file(wanted, file, output, results, column, sheet, encoding, prepare, base))


@app.command()
def clean(
    results: Results = RESULTS,
    yes: Annotated[bool, typer.Option("--yes", help="Remove them without asking.")] = False,
    superseded: Annotated[
        bool, typer.Option("--superseded", help="Also remove adapters that only a superseded record describes.")
    ] = False,
) -> None:
    """List the stages that no pipeline's last run used, and offer to remove them."""
    from tuneproof.cli.clean import remove_unused

    remove_unused(results, yes, superseded)


@app.command()
def setup(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="trl, trl-cuda, verl or verl-cuda. Default: this machine's."),
    ] = None,
    only: Annotated[
        Literal["environments", "images"] | None, typer.Option(help="Default: both, if images can be built here.")
    ] = None,
) -> None:
    """Build virtual environments and images ahead of a run, and print their paths."""
    from tuneproof.cli.setup import set_up

    set_up(names or [], only)


@app.command()
def doctor(
    model: Annotated[str | None, typer.Option(help="A hub id or a folder. Default: the quickstart's.")] = None,
    profile: Profile = None,
) -> None:
    """Report devices, environments, containers and model access, with the remedy for what is missing."""
    from tuneproof.cli.doctor import examine
    from tuneproof.cli.init import SMALL_MODEL

    examine(model or SMALL_MODEL, profile)


def main() -> None:
    tolerate_any_locale()
    # Records make many objects and no cycles. At its default pace, the collector makes large tables superlinear.
    gc.set_threshold(200_000, 50, 100)
    try:
        app()
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(Exit.BAD_INPUT)
    except OSError as error:
        print(f"error: {error}. Mend that and run the same command again.", file=sys.stderr)
        sys.exit(Exit.CRASH)
