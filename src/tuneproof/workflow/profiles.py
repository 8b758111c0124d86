"""Reads a Snakemake profile as Snakemake does, so that `plan`, `status` and `doctor` see the site that a run sees.

Like wiring.py, it relies on the exact version of Snakemake that is pinned. Without a profile, it does not import that.
"""

import io
import logging
import os
import re
from argparse import Namespace
from contextlib import redirect_stderr
from typing import Any, NamedTuple
from unittest.mock import patch

from packaging.version import Version
from pydantic import ValidationError

from tuneproof.config.site import THIS_MACHINE, Site, SiteKeys
from tuneproof.errors import InputError, suggest
from tuneproof.runtime.software import installed_version

RUN_KEYS = {"pipeline": "pipelines/quickstart/pipeline.toml", "results": "results", "only": []}
"""The keys of `--config` beside the site's, with their defaults."""
ALL_CORES = -1
"""Stands for `--cores all`, which Snakemake would resolve to the cores of the host."""
SLURM_PLUGIN, OLDEST_SLURM_PLUGIN = "snakemake-executor-plugin-slurm", "2.8.0"
"""2.6.1 hangs on a wrong account and inside an allocation, and gives each card all of a job's threads."""


class Profile(NamedTuple):
    site: Site
    flags: Namespace
    """The command line that it stands for."""


def parse_flags(words: list[str]) -> Namespace:
    """Return Snakemake's command line, with the settings of the profiles that it names."""
    from snakemake.cli import parse_args
    from snakemake.exceptions import CliException, WorkflowError

    with redirect_stderr(said := io.StringIO()), patch("snakemake.cli.available_cpu_count", lambda: ALL_CORES):
        try:
            return parse_args(words)[1]
        except SystemExit:
            why = said.getvalue().rpartition("error: ")[2]
        except (CliException, WorkflowError, ValueError) as error:
            why = str(error)
    remedy = "Install tuneproof with its `slurm` extra" if "invalid choice: 'slurm'" in why else "Correct the profile"
    raise InputError(f"--profile: Snakemake does not take it: {' '.join(why.split())}. {remedy}.")


def read_profile(profile: str | None) -> Profile:
    """Read a profile, by its folder or its name. Without one, jobs run on this machine."""
    if profile is None or profile == "none":
        return Profile(THIS_MACHINE, Namespace(executor=None))
    from snakemake.cli import get_profile_dir, parse_config
    from snakemake.exceptions import WorkflowError
    from snakemake.settings.types import ConfigSettings

    if not (profile and get_profile_dir(profile)):
        raise InputError(f"--profile: {profile} holds no profile.yaml. Name the folder of a Snakemake profile.")
    flags = parse_flags([f"--profile={profile}", "--workflow-profile", "none"])
    try:
        config = ConfigSettings(config=parse_config(flags.config), configfiles=flags.configfile or ()).overwrite_config
    except (WorkflowError, ValueError, OSError) as error:
        files, why = ", ".join(map(str, flags.configfile or ["its `config`"])), str(error).rstrip(".")
        raise InputError(f"--profile: {files}: {why}. Write it in UTF-8, with lines like `device: cuda`.") from None
    return Profile(site_of(flags, config), flags)


def usual_site() -> Site:
    """Return the site that a run without `--profile` has, for the callers that take no such flag."""
    return read_profile(os.environ.get("SNAKEMAKE_PROFILE") or None).site


def site_of(flags: Namespace, config: dict[str, Any]) -> Site:
    """`config` has the keys of the profile's site.yaml and of `--config`."""
    from snakemake.settings.types import DeploymentMethod

    where, known = "site.yaml or --config", [*RUN_KEYS, *SiteKeys.model_fields]
    if unknown := sorted(map(str, config.keys() - known)):
        raise InputError(f"{where}: unknown key {unknown[0]!r}. {suggest(unknown[0], known)}")
    try:
        return Site(
            **{key: value for key, value in config.items() if key not in RUN_KEYS and value is not None},
            demands_images=flags.use_apptainer or DeploymentMethod.APPTAINER in flags.software_deployment_method,
            is_cluster=flags.executor not in (None, "local", "dryrun", "touch"),
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{where}: {first['loc'][0]}: got {first['input']!r}. {first['msg']}.") from None


def require_slurm(flags: Namespace) -> None:
    """Refuse now what the executor would find only after `prepare`, and then again for every attempt of every job."""
    if flags.executor != "slurm":
        return
    if (version := installed_version(SLURM_PLUGIN)) and Version(version) < Version(OLDEST_SLURM_PLUGIN):
        raise InputError(
            f"{SLURM_PLUGIN} {version} can hang, and asks for too many CPUs. "
            f"Install {OLDEST_SLURM_PLUGIN} or later, as the Slurm guide does."
        )
    from snakemake.exceptions import WorkflowError
    from snakemake_executor_plugin_slurm.accounts import validate_account

    for account in _accounts(flags):
        try:
            validate_account(account, logging.getLogger(__name__))
        except (WorkflowError, OSError) as error:
            why = " ".join(str(error).split())
            raise InputError(
                f"slurm_account: Slurm does not confirm {account!r}. Correct or remove it. {why}"
            ) from None


def _accounts(flags: Namespace) -> list[str]:
    """Return the accounts that are written out. One that an expression or a variable gives is left to the executor."""
    tables = [flags.default_resources or {}, *(flags.set_resources or {}).values()]
    texts = [str(table["slurm_account"].raw).strip("'\"") for table in tables if "slurm_account" in table]
    return sorted({text for text in texts if re.fullmatch(r"[\w.@-]+", text) and not text.startswith("wildcards.")})
