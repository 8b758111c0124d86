"""IPO, which differs from DPO in its loss alone."""

from tuneproof.workers.trl.dpo import build, run

__all__ = ["build", "run"]
