"""The golden runs: every kind of stage and every method on a tiny model, and what each of them computed.

`refresh.py` compares these results with the stored ones before it lets changed source keep its identity.
"""

import math
from statistics import fmean
from typing import NamedTuple

import tiny
from harness import LOOPBACK_ONLY, Project
from judges import RUBRIC, make_judge
from tuneproof.data.example import Example, Message, read_examples
from tuneproof.proof.evidence import Evidence, Reload, read_steps
from tuneproof.proof.verdict import Verdict
from tuneproof.runtime import locks
from tuneproof.stages.recipes import GRADING
from tuneproof.stages.scores import Scores
from tuneproof.storage import digest
from tuneproof.tasks.contract import Episode, StepInfo
from tuneproof.tasks.graders import built_in
from tuneproof.tasks.judge_trial import trial_pairs, try_judge
from tuneproof.workers.rollouts.judge import Judge

ENGINE = "tuneproof.workers.rollouts.engine"
SFT = {"method": "sft", "steps": 6, "learning_rate": 1e-2, "weight_decay": 0.1}
SHORT = {"steps": 3, "batch_size": 4, "learning_rate": 3e-3}
GRPO = SHORT | {"method": "grpo", "group_size": 4, "mask_truncated": False}
OPD = SHORT | {"method": "opd", "teacher": "teacher"}
WITHOUT_THE_TREE = {"fast_path": False}
ON_TRL = {
    "sft": SFT,
    "sft-plain": SFT | WITHOUT_THE_TREE,
    "sft-swept": SFT | {"learning_rate": [1e-3, 2e-2]},
    "sft-demonstrated": SFT | {"teacher": "sft"},
    "grpo": GRPO | {"kl_coef": 0.5, "temperature": 1.2},
    "grpo-plain": GRPO | WITHOUT_THE_TREE | {"loss": "grpo", "kl_coef": 0.5},
    "grpo-warm": GRPO | {"start_from": "sft", "loss": "dapo", "mask_truncated": True, "gate": True},
    "grpo-control": GRPO | {"shuffle_rewards": True},
    "opd": OPD,
    "opd-plain": OPD | WITHOUT_THE_TREE | {"estimator": "sampled"},
    "opd-aligned": OPD | {"teacher": "renumbered-teacher"},
    "dpo": SHORT | {"method": "dpo"},
    "ipo": SHORT | {"method": "ipo", "pairs": "rollouts"},
}
ON_VERL = {
    f"{run['method']}-verl": run | {"backend": "verl"}
    for run in (SFT, ON_TRL["grpo"], OPD | {"estimator": "sampled"}, SHORT | {"method": "ppo"})
}
GUESSING_GAME = """
class Game:
    def __init__(self, answer):
        self.answer = answer

    def step(self, reply):
        return None if reply.strip() == self.answer else "find a " + self.answer
"""
ANSWERS = {"exact": "42", "number": "42", "math": "42", "choice": "B", "regex": r"\d+", "json": '{"a": 42}'}
ANSWERS |= dict.fromkeys(("f1", "rouge_l", "chrf"), "It is 42 or B.") | {"json_fields": '{"a": 42, "b": [1]}'}
ANSWERS["labels"] = '["b", "42"]'
REPLIES = [
    *("42", " 42.\n", "42.0", "41", "42 or 43", "It is $42.", "#### 42", r"\boxed{\frac{84}{2}}", "4.2e1", ""),
    *("B", "b", "(B) two", "The answer is B.", "A or B", "<think>41</think>42", '{"a":42}', '```json\n{"a": 4}\n```'),
]


class Result(NamedTuple):
    module: str
    """The module that computed the values. They speak for every worker that imports it."""
    values: dict


def golden_project(folder):
    """A pipeline with every method on trl. Most runs start from the base model, so that a change in one stays there."""
    project = Project(folder / "golden", tiny.make_model(folder / "model"))
    tiny.make_model(project.folder / "teacher", seed=1)
    tiny.renumbered(tiny.make_model(project.folder / "renumbered-teacher", seed=1))
    header, *rows = (project.folder / "train.csv").read_text().splitlines()
    (project.folder / "train.csv").write_text(f"{header},rejected\n" + "".join(f"{row},a hat\n" for row in rows))
    (project.folder / "game.py").write_text(GUESSING_GAME)

    project.task["reward"] = project.function("return (completion == answer) + 0.1 * len(completion)")
    project.config["tasks"]["game"] = project.task | {"environment": "game.py:Game", "max_turns": 2}
    project.task.update(validation_size=9, baseline=["chance", "words"], pass_at=[2])
    project.runs.update({name: run | {"tasks": ["colours"]} for name, run in ON_TRL.items()})
    project.runs["grpo-turns"] = GRPO | {"start_from": "warm-up", "tasks": ["game"]}
    project.runs["warm-up"] = SFT | {"tasks": ["game"]}
    return project


def add_tasks_with_other_keys(project):
    plain = {key: project.task[key] for key in ("train", "test", "max_new_tokens")}
    reward = {"exact": 1.0, project.task["reward"]: 0.5}
    shaped = {"template": "find {text}", "limit": 40, "stop": ["cat"], "thinking": False, "baseline": "majority"}
    target = {"model": "teacher", "scorer": "regex:red", "max_new_tokens": 4}
    project.config["tasks"]["shaped"] = plain | shaped | {"reward": reward}
    project.config["tasks"]["probing"] = plain | {"under_test": target, "max_turns": 2, "tree_width": 2}
    on_shaped = {"tasks": ["shaped"], "weight_decay": 0.1, "lora_modules": ["q_proj", "v_proj"]}
    project.runs.update({f"{run['method']}-shaped": run | on_shaped for run in (SFT, GRPO)})
    project.runs["prompted"] = {"method": "prompt", "shots": 2, "prefill": "a", "tasks": ["colours"]}
    project.runs["similar"] = {"method": "prompt", "shots": 2, "shots_by": "similarity", "tasks": ["colours"]}
    project.runs["sft-self"] = SFT | {
        "teacher": "self",
        "rounds": 2,
        "steps": 3,
        "start_from": "sft",
        "tasks": ["colours"],
    }
    (project.folder / "more.csv").write_text("text\n" + "".join(f"{noun} red\n" for noun in tiny.NOUNS))
    project.config["tasks"]["partly"] = plain | {"unlabelled": "more.csv", "limit": 12}
    project.runs["sft-partly"] = SFT | {"tasks": ["partly"]}
    project.runs["sft-unlabelled"] = SFT | {"teacher": "sft-partly", "steps": 2, "tasks": ["partly"]}
    project.runs["shots-partly"] = {"method": "prompt", "shots": 2, "tasks": ["partly"]}
    project.runs["opd-prompted"] = OPD | {"teacher": "shots-partly", "tasks": ["partly"]}
    choosing = {"choices": ["category", "rejected"], "answer_is": "text", "grader": "likelihood"}
    project.config["tasks"]["choosing"] = {"test": "train.csv", "test_limit": 12} | choosing
    project.runs["dpo-plain"] = ON_TRL["dpo"] | WITHOUT_THE_TREE | {"tasks": ["colours"]}
    project.runs["opd-turns"] = OPD | {"start_from": "warm-up", "tasks": ["game"], "score_teacher": False}
    project.runs["grpo-probing"] = GRPO | {"tasks": ["probing"], "reward": {"success": 1.0, "naturalness": 0.1}}


def repeat_golden_runs(folder, with_verl, watching):
    """Runs them in `folder`, those on trl within `watching`, and returns a result for each stage and grader."""
    project = golden_project(folder)
    add_tasks_with_other_keys(project)
    with watching:
        project.run()
        results = {f"grader {name}": Result(built_in.module_of(name), _grades(name)) for name in ANSWERS}
        results["judge"] = Result(Judge.__module__, _judged(folder))
    if with_verl:
        locks.create("verl", print)
        project.runs.update({name: run | {"tasks": ["colours"]} for name, run in ON_VERL.items()})
        command = project.command(prefix=LOOPBACK_ONLY)
        assert command.returncode == 0, command.stderr

    for stage in project.plan().stages():
        # Proofs and evaluations run on trl's side for every backend, so those of the runs on trl are enough.
        if stage.receipt() and (stage.recipe.kind == "train" or stage.label.run not in ON_VERL):
            results[f"{stage.recipe.kind} {stage.label}"] = Result(stage.worker, _computed_by(stage))
            if stage.recipe.kind == "prove":
                (reload,) = stage.inputs["subject"].glob("reload-*.json")
                results[f"reload {stage.label}"] = Result(ENGINE, {"probe": sum(Reload.read(reload).trained)})
    return results


def _computed_by(stage):
    match stage.recipe.kind:
        case "data" | "teach":
            return {"examples": digest([example.line().decode() for example in read_examples(stage.folder)])}
        case "train":
            steps, modules = read_steps(stage.folder), Evidence.read(stage.folder / "evidence.json").weights.modules
            return {
                **{field: [getattr(step, field) for step in steps] for field in ("loss", "grad_norm", "tokens")},
                "reward": [fmean(step.rewards) for step in steps if step.rewards],
                "weight_change": math.hypot(*(change.product for change in modules.values())),
            }
        case "prove":
            return {"claims": [claim.status for claim in Verdict.read(stage.folder / "verdict.json").claims]}
        case "eval":
            scores, completions = Scores.read(stage.folder / "scores.json"), stage.folder / "completions.jsonl"
            return {
                "score": scores.score,
                "pass_at": list(scores.pass_at.values()),
                "completions": digest(completions.read_text()) if completions.exists() else None,
            }
    return {"chosen": stage.receipt().chosen}


def _judged(folder):
    """A random judge would be refused, so its trial is held outside a stage."""
    project = Project(folder / "judged", folder / "model")
    project.task.update(grader={"judge": str(make_judge(folder / "judge", steps=0)), "rubric": RUBRIC}, limit=6)
    project.run(kinds=("data",))
    stage = next(stage for stage in project.plan().stages() if stage.recipe.kind == "trial")
    judge, pairs = Judge(stage, GRADING), trial_pairs([read_examples(stage.inputs["data"])])
    agreement = try_judge(judge, pairs, judge.verdicts.source)
    episodes = [Episode.replying(pairs[0][0].example, reply) for reply in ("red", "blue", 'a "cat" <end>\nYes')]
    return {
        "scores": [score.value for score in judge(episodes, StepInfo())],
        "items": [agreement.items, agreement.needed],
        "means": [agreement.gold_score, *(kind.score for kind in agreement.against.values())],
    }


def _grades(name):
    answer = ANSWERS[name]
    example = Example(messages=(Message(role="user", content="?"),), answer=answer, target=answer, row={}, place="")
    return {"scores": [built_in.built_in(name).score(Episode.replying(example, reply)) for reply in REPLIES]}
