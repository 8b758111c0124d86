"""Makes a run's teacher, for any backend."""

from collections.abc import Callable
from typing import Any

from transformers import AutoConfig

from tuneproof.recipe.models import token_map
from tuneproof.recipe.stage import Job
from tuneproof.workers.course import Course
from tuneproof.workers.models import context_length
from tuneproof.workers.playing import Script
from tuneproof.workers.remote.client import Client
from tuneproof.workers.remote.served import ServedScorer, served_context
from tuneproof.workers.rendering import Renderer
from tuneproof.workers.rows import RowScorer
from tuneproof.workers.teaching.teacher import Teacher


def has_same_tokens(job: Job[Any]) -> bool:
    student, teacher = job.files["model"], job.files["teacher"]
    return student == teacher or token_map(student) == token_map(teacher)


def reads_for_itself(job: Job[Any]) -> bool:
    """Otherwise the teacher is given the student's ids as they are."""
    return bool(job.server) or job.recipe.runtime.vision or not has_same_tokens(job)


def open_teacher(course: Course, local: Callable[[Renderer], RowScorer]) -> Teacher:
    """`local` makes the scorer of a teacher that is no server."""
    job, folder = course.job, course.job.files["teacher"]
    renderer = Renderer.load(folder, job.recipe.runtime.vision)
    script = Script(renderer, job.recipe.prompting, course.script.world, job.inputs["data"], is_the_students=False)
    if job.server:
        score: RowScorer = ServedScorer(Client(job.server), renderer)
        context = served_context(job.server, folder) - 1  # It generates one token.
    else:
        score, context = local(renderer), context_length(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    is_same = has_same_tokens(job)
    course.notes["teacher"] = ("served" if job.server else "local") + ", by aligned groups" * (not is_same)
    return Teacher(course.script.renderer, script, score, is_same, context)
