"""Finds the methods. The schema, planning, the proof and the Snakemake rules learn of a method only from here."""

import importlib
import pkgutil
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from tuneproof import methods
from tuneproof.methods.spec import MethodSpec, Run, TrainingSettings

_names = [module.name for module in pkgutil.iter_modules(methods.__path__) if module.name not in ("registry", "spec")]
METHODS: dict[str, MethodSpec] = {name: importlib.import_module(f"{methods.__name__}.{name}").SPEC for name in _names}

if TYPE_CHECKING:
    AnySettings = TrainingSettings
    AnyRun = Run
else:  # pydantic picks the class by the value of `method`.
    AnySettings = Annotated[reduce(or_, [spec.settings for spec in METHODS.values()]), Field(discriminator="method")]
    AnyRun = Annotated[reduce(or_, [spec.run_table for spec in METHODS.values()]), Field(discriminator="method")]
