"""Resolves the graders, rewards, tools and environment that a task names, each to a recipe and the files behind it."""

import ast
import json
import os
import re
import shlex
import shutil
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.config.pipeline import Task
from tuneproof.data.formats.text import read_text
from tuneproof.errors import InputError, suggest
from tuneproof.planning.resolve.imported_packages import ImportedPackages
from tuneproof.planning.resolve.judges import LocatedJudge, locate_judge
from tuneproof.planning.resolve.library_environments import FORMS, EnvironmentRows, locate_environment
from tuneproof.planning.resolve.resolver import Resolver, locate_server
from tuneproof.planning.resolve.reward_inputs import reward_input
from tuneproof.stages.code_lock import grader_identity
from tuneproof.stages.imports import user_imports
from tuneproof.stages.placement import Server
from tuneproof.stages.recipes import ClassifierRecipe, CodeRecipe, Component, JudgeRecipe, TargetRecipe
from tuneproof.stages.stage import DataStage
from tuneproof.storage import digest, files_under
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.graders.built_in import ENVIRONMENT, GRADERS, NATURALNESS, OF_A_TARGET, built_in
from tuneproof.tasks.judge import JUDGE
from tuneproof.tasks.other_models import ClassifierTable, JudgeTable, RewardNames, Served, UnderTest
from tuneproof.tasks.user.code import COMMAND, DECIDE, Hiding, UserCode, code_digest, variable_digest
from tuneproof.tasks.user.ledger import current_ledger
from tuneproof.tasks.user.private_files import offered_files
from tuneproof.tasks.user.sandbox import search_path

RUNS_CODE = {"eval", "exec", "subprocess", "system", "popen", "sympify", "parse_expr", "runpy", "numexpr"}
CACHES = {"__pycache__", ".pytest_cache"}


class LocatedTarget(NamedTuple):
    recipe: TargetRecipe
    files: dict[str, Path]
    server: Server | None


class TaskCode:
    """All the code of one task. Each method takes the key that named the thing, for its errors."""

    def __init__(
        self,
        name: str,
        task: Task,
        resolver: Resolver,
        data: Callable[[], DataStage] | None = None,
        stages: Path | None = None,
    ) -> None:
        """`data` gives the stage on whose golds a function for trl is tried. Without it, its first batch serves.

        `stages` is the folder of the stages, where the files that the code has opened are remembered.
        """
        self._data, self._stages = data, stages
        self._key, self.task, self._resolver = f"tasks.{name}", task, resolver
        self._recipes: dict[str, CodeRecipe] = {}
        self._located: dict[str, UserCode] = {}
        self.judges: dict[JudgeRecipe, LocatedJudge] = {}
        self._extras: dict[str, Path] = {}
        for extra in task.files or ():
            if not (found := self._files_under(extra)):
                raise resolver.error(f"{self._key}.files", f"{extra!r} is no file or folder below the pipeline file.")
            self._extras |= found
        if task.grader == NATURALNESS:
            raise resolver.error(f"{self._key}.grader", f"{NATURALNESS!r} is no score from 0 to 1. Use it in `reward`.")
        self.grader = self._scorer(f"{self._key}.grader", task.grader)
        self.reward(f"{self._key}.reward", task.reward or task.grader)
        named = [*(("tools", tool) for tool in task.tools or ()), ("environment", task.environment)]
        if task.library:
            self.environment: tuple[CodeRecipe, ...] = (self._packaged(f"{self._key}.environment"),)
        else:
            self.environment = tuple(self._responder(f"{self._key}.{key}", part) for key, part in named if part)
        self.responders = list(self.environment)
        """All the code that answers the model's turns: tools, the environment, a target and its scorer."""
        self.target = self._target(f"{self._key}.under_test", task.under_test) if task.under_test else None
        self.constraint = task.constraint and self.checked_constraint(f"{self._key}.constraint", task.constraint)

    def located(self, *recipes: CodeRecipe) -> dict[str, UserCode]:
        return {recipe.key: self._located[recipe.key] for recipe in recipes if recipe.content}

    def environment_rows(self) -> EnvironmentRows:
        """Return what lists the rows of the task's environment, which must be one of OpenEnv or verifiers."""
        return EnvironmentRows(self.task, self._located[self.environment[0].key])

    def reward(self, key: str, reward: RewardNames) -> CodeRecipe | tuple[Component, ...]:
        if not isinstance(reward, dict):
            return self._scorer(key, reward)
        return tuple(Component(scorer=self._scorer(key, name), weight=reward[name]) for name in sorted(reward))

    def _judge(self, key: str, table: str | JudgeTable) -> CodeRecipe:
        if not isinstance(table, JudgeTable):
            how = 'grader = { judge = MODEL, rubric = "..." }'
            raise self._resolver.error(key, f"{JUDGE!r} stands for a judge that is the task's grader. Set `{how}`.")
        if self.task.under_test:
            why = "a judge is tried on golds, and a task with `under_test` has none. Remove one of them."
            raise self._resolver.error(key, why)
        located = locate_judge(table, key, self._resolver)
        self.judges.setdefault(located.recipe, located)
        return CodeRecipe(name=JUDGE, judge=located.recipe)

    def _scorer(self, key: str, name: str | JudgeTable) -> CodeRecipe:
        if isinstance(name, JudgeTable) or name == JUDGE:
            return self._judge(key, self.task.grader if name == JUDGE else name)
        if name == ENVIRONMENT and not self.task.environment:
            raise self._resolver.error(key, "this is the score of the task's `environment`, which is not set. Set it.")
        if name in OF_A_TARGET and not self.task.under_test:
            raise self._resolver.error(key, f"{name!r} is about the task's `under_test`, which is not set. Set it.")
        with self._resolver.at(key):
            if built_in(name):
                return CodeRecipe(name=name, code=grader_identity(name))
        if name not in self._recipes:
            is_command = name.startswith(COMMAND)
            code = self._command(key, name) if is_command else self._python(key, name, "grader")
            hiding: Hiding = "always" if name == self.task.grader else "from plain functions"
            recipe = self._recipe(code, hiding if self.task.thinking and not is_command else "never")
            self._recipes[name] = recipe if is_command else self._with_reward_input(recipe)
        return self._recipes[name]

    def _with_reward_input(self, recipe: CodeRecipe) -> CodeRecipe:
        """Settle whether a function for trl gets turns or text, in its located code and in its recipe."""
        code, asked = self._located[recipe.key], self.task.reward_input
        form = reward_input(code, recipe, self._data(), self.task.time_limit, asked) if self._data else asked
        self._located[recipe.key] = code.replace(reward_input=form)
        return recipe.replace(reward_input=form)

    def _target(self, key: str, table: UnderTest) -> LocatedTarget:
        resolver, model, scorer = self._resolver, table.model, table.scorer
        fields = table.model_dump(exclude={"model", "scorer"})
        server, folders = None, {}
        if isinstance(model, Served):
            fields["model"], folders["target"], server, _ = locate_server(model, f"{key}.model", resolver)
        elif ".py:" in model:
            fields["model"] = self._responder(f"{key}.model", model)
        else:
            fields["model"], folders["target"] = resolver.model(f"{key}.model", model)
        if isinstance(scorer, ClassifierTable):
            classifier, folders["scorer"] = resolver.model(f"{key}.scorer.classifier", scorer.classifier)
            fields["scorer"] = ClassifierRecipe(model=classifier, label=scorer.label)
        elif scorer in OF_A_TARGET:
            raise resolver.error(f"{key}.scorer", f"{scorer!r} is made from this scorer's scores. Name another.")
        else:
            fields["scorer"] = self._scorer(f"{key}.scorer", scorer)
        self.responders += [part for part in fields.values() if isinstance(part, CodeRecipe)]
        return LocatedTarget(
            TargetRecipe(**fields), {role: folder for role, folder in folders.items() if folder}, server
        )

    def _responder(self, key: str, name: str) -> CodeRecipe:
        return self._recipe(self._python(key, name, "name"), "never")

    def _packaged(self, key: str) -> CodeRecipe:
        with self._resolver.at(key):
            code = locate_environment(self.task, self._resolver.folder)
        assert code.main
        top = code.main.parent if code.main.stem == "__init__" else code.main
        for path in files_under(top, is_skipped=lambda name: name.startswith(".")):
            if path.suffix == ".py" and (call := executing_call(path)):
                self._require_decision(key, f"{path} uses {call}")
        texts = [value for value in self.task.environment_options.values() if isinstance(value, str)]
        named = {name: path for text in texts for name, path in self._files_under(text).items()}
        named |= {text: self._resolver.folder / text for text in texts if os.path.isfile(self._resolver.folder / text)}  # noqa: PTH113
        return self._recipe(code.replace(files=named | self._extras), "never")

    def _python(self, key: str, name: str, kind: str) -> UserCode:
        file, _, function = name.rpartition(":")
        if not file.endswith(".py") or not function.isidentifier():
            others = f"{suggest(name, GRADERS)} " if kind == "grader" else ""
            others += f"A package is {FORMS}. " if key.endswith(".environment") else ""
            raise self._resolver.error(key, f'unknown {kind} {name!r}. {others}Your own is "file.py:function".')
        path = self._resolver.user_file(key, file)
        with self._resolver.at(key):
            files = user_imports(path) | self._extras
        for source in (path, *(file for file in files.values() if file.suffix == ".py")):
            if call := executing_call(source):
                self._require_decision(key, f"{source} uses {call}")
        return UserCode(name=function, main=path, files=files)

    def _command(self, key: str, name: str) -> UserCode:
        try:
            words = shlex.split(name.removeprefix(COMMAND))
        except ValueError as error:
            raise self._resolver.error(key, f"the command cannot be split into words ({error}). Correct it.") from None
        if not words:
            raise self._resolver.error(key, f"the command is empty. Write it after {COMMAND!r}.")
        self._require_decision(key, "a command could run the answer that it is given")
        files = {name: path for word in words for name, path in self._files_under(word).items()}
        with self._resolver.at(key):
            for script in [path for path in files.values() if path.suffix == ".py"]:
                imported = user_imports(script, must_parse=False).values()
                inside = [path for path in imported if path.is_relative_to(self._resolver.folder)]
                files |= {path.relative_to(self._resolver.folder).as_posix(): path for path in inside}
        outside = tuple(Path(word) for word in words if word.startswith("/") and os.path.isfile(word))  # noqa: PTH113
        files |= self._extras
        return UserCode(name=name, main=None, files=files, outside=outside, answer_file=self.task.answer_file)

    def _require_decision(self, key: str, why: str) -> None:
        if self.task.executes_output is None:
            raise self._resolver.error(key, f"{why}. {DECIDE}")

    def _recipe(self, code: UserCode, hiding: Hiding) -> CodeRecipe:
        try:
            code = code.replace(
                hides_reasoning=hiding,
                sandboxed=bool(self.task.executes_output),
                is_interactive=self.task.is_interactive,
                may_execute=self.task.executes_output is not None,
                **self._dependencies(code),
            )
        except OSError as error:
            message = f"{code} needs {error.filename}, which cannot be read ({error.strerror}). Check its permissions."
            raise self._resolver.error(self._key, message) from None
        recipe = CodeRecipe(
            # A command line can hold paths, and recipes are published.
            name=code.name if code.main else "command",
            content=code.content(),
            sandbox_seconds=self.task.time_limit if code.sandboxed else None,
            hides_reasoning=hiding,
            packages=code.packages,
            variables=code.variables,
        )
        if code.sandboxed and not code.main:
            with self._resolver.at(self._key):
                offered_files(code)
        if self._stages and not code.sandboxed:
            ledger, changes = current_ledger(self._stages, self._project_of(code), digest(recipe.plain()))
            code, recipe = code.replace(ledger=ledger), recipe.replace(opened=changes)
        self._located[recipe.key] = code
        return recipe

    def _project_of(self, code: UserCode) -> Path:
        """Return the folder that moves with the pipeline file. It reaches up to code that is named through `..`."""
        folder = self._resolver.folder
        if code.main and code.main.is_relative_to(folder):
            return Path(os.path.commonpath([folder, os.path.normpath(code.main)]))
        return folder

    def _dependencies(self, code: UserCode) -> dict[str, Any]:
        """Return the fields of `UserCode` that identify its files, its packages and its variables as they are now."""
        own = {path for path in (code.main, *code.files.values()) if path}
        program = None if code.main else _script_on_the_path(code)
        named = [code.main, program, *code.outside, *(code.files.get(os.path.normpath(word)) for word in code.words)]
        scripts = [path for path in named if path and _is_python(path)]
        modules = [module for flag, module in pairwise(code.words) if flag == "-m" and re.fullmatch(r"[\w.]+", module)]
        packages = ImportedPackages(scripts, modules, own, self._resolver.folder)
        if program:
            packages.add_program(program)
        if code.packaged:
            packages.add_modules([code.packaged.library, code.packaged.module], code.packaged.folder)
        return {
            "digests": {path: code_digest(path) for path in sorted({*own, *code.outside})},
            "packages": dict(sorted(packages.identities.items())),
            "package_files": packages.files,
            "variables": {name: variable_digest(name) for name in sorted(self.task.variables or ())},
        }

    def _files_under(self, name: str) -> dict[str, Path]:
        """Return the files at or under `name`. The pipeline's own folder does not count, as it holds the results."""
        folder, relative = self._resolver.folder, Path(name)
        try:
            if not relative.parts or relative.is_absolute() or ".." in relative.parts:
                return {}
            paths = list(files_under(folder / relative, CACHES.__contains__, above=(folder,)))
        except (OSError, ValueError):  # A word that is no possible name.
            return {}
        return {path.relative_to(folder).as_posix(): path for path in paths}

    def checked_constraint(self, key: str, constraint: Constraint) -> Constraint:
        schema = constraint.json_schema
        path = self._resolver.user_file(key, schema) if isinstance(schema, str) else None
        with self._resolver.at(key):
            try:
                schema = json.loads(read_text(path)) if path else schema
            except ValueError as error:
                raise InputError(f"{path} is not valid JSON ({error}). Correct it.") from None
            if not isinstance(schema, dict) and (path or schema is not None):
                raise InputError("a JSON schema must be a table, or the name of a file that holds an object.")
            if schema is not None:
                constraint = Constraint(json_schema=json.dumps(schema, default=str))
            constraint.grammar()
        return constraint


def _script_on_the_path(command: UserCode) -> Path | None:
    """Return the file of a command's program, if it is found on the PATH and is not compiled."""
    program = shutil.which(command.words[0], path=search_path()) if "/" not in command.words[0] else None
    return Path(program).absolute() if program and _first_line(Path(program)).startswith(b"#!") else None


def _is_python(file: Path) -> bool:
    return file.suffix == ".py" or bool(re.match(rb"#!.*python", _first_line(file)))


def _first_line(file: Path) -> bytes:
    with file.open("rb") as lines:
        return lines.readline(1000)


def executing_call(file: Path) -> str | None:
    """Return a sign that this file runs code that it is given. child/execution.py finds what this misses."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except SyntaxError:
        return None
    for node in nodes:
        match node:
            case (
                ast.Call(func=ast.Name(id=name))
                | ast.alias(name=name)
                | ast.ImportFrom(module=name)
                | ast.Attribute(value=ast.Name(id="os" | "builtins" | "sympy" | "pandas" | "pd"), attr=name)
            ) if name in RUNS_CODE:
                return f"`{name}` on line {node.lineno}"
    return None
