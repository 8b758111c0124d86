"""IPO, which differs from DPO in its loss alone."""

from typing import Literal

from tuneproof.methods import dpo


class Ipo(dpo.Dpo):
    method: Literal["ipo"] = "ipo"  # type: ignore[assignment]


class IpoRun(Ipo, dpo.DpoRun):
    pass


SPEC = dpo.SPEC._replace(settings=Ipo, run_table=IpoRun)
