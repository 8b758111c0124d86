"""Describes the machines that run a pipeline's jobs, for planning. workflow/profiles.py reads it from a profile.

On a cluster, planning learns of the hardware from here alone: a login node's cards and cores say nothing of the jobs'.
"""

from typing import Annotated, Literal

from pydantic import Field

from tuneproof.config.pipeline import Pipeline
from tuneproof.errors import InputError
from tuneproof.runtime import devices
from tuneproof.runtime.driver import installed_cuda
from tuneproof.runtime.software import trainers_are_installed
from tuneproof.settings import Parallelism, Settings

USUAL_MAX_HOURS = 10


class SiteKeys(Settings):
    """The keys of a profile's site.yaml. `--config` takes them too."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The best that the cards have."""
    card_gib: Annotated[float, Field(ge=1, le=4096)] | None = None
    """The memory of the smallest card that a job may get."""
    threads: Parallelism = 8
    """On a cluster, those of a job for each card, or without cards for each rank."""
    max_hours: Annotated[float, Field(ge=0.1, le=10_000)] = USUAL_MAX_HOURS
    """The longest time that a job asks for."""
    nodes_reach_servers: bool = True


class Site(SiteKeys):
    """Without arguments, this machine."""

    demands_images: bool = False
    is_cluster: bool = False

    def resolve(self, pipeline: Pipeline) -> Pipeline:
        """Return the pipeline with what the site states in the place of each "auto"."""
        if self.demands_images and pipeline.container == "none":
            raise InputError('container: it is "none", but the profile demands an image. Change one of them.')
        device = self.device if pipeline.device == "auto" else pipeline.device
        if self.is_cluster and device == "auto":
            raise InputError(
                'device: it is "auto", and the profile does not say what the cluster has. '
                "Set `device` here, or in the profile's site.yaml."
            )
        precision = pipeline.precision
        if precision == "auto" and (self.is_cluster or self.precision != "auto"):
            is_on_cards = devices.choose_device(device, "fp32")[0] == "cuda"
            precision = "bf16" if is_on_cards and self.has_bf16() else "fp32"
        container = "apptainer" if self.demands_images else pipeline.container
        return pipeline.replace(device=device, precision=precision, container=container)

    def has_bf16(self) -> bool:
        """Return whether the cards have it. A cluster's do, unless its profile says otherwise."""
        if self.is_cluster or self.precision != "auto":
            return self.precision != "fp32"
        return devices.choose_device("cuda", "auto")[1] == "bf16"

    def card_bytes(self) -> int | None:
        if self.card_gib:
            return round(self.card_gib * 2**30)
        return None if self.is_cluster else devices.card_bytes()

    def cores(self) -> int:
        """Return how many a stage can have."""
        if self.is_cluster:
            return self.threads
        from joblib import cpu_count  # Unlike Python and Snakemake 9.27, it heeds a container's quota.

        return cpu_count()

    def needs_cuda_locks(self, device: str) -> bool:
        """Return whether the jobs need cards that tuneproof's own environment, on a login node, has no torch for."""
        return self.is_cluster and device == "cuda" and not (trainers_are_installed() and installed_cuda())


THIS_MACHINE = Site()
