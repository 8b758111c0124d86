"""What must hold of earlier stages for a stage to run. Expansion sets it, and `Stage.state` asks it."""

from pathlib import Path

from tuneproof.stages.receipts import GATE_OPEN, current_receipt, read_receipt
from tuneproof.storage import Frozen


class Conditions(Frozen):
    """A stage runs only if these earlier stages turn out well. Each is named by its folder."""

    proofs: tuple[tuple[Path, Path], ...] = ()
    """Each pair is a training that the stage builds on, and the proof that must accept it."""
    choices: tuple[tuple[Path, int], ...] = ()
    """Each pair is a sweep that the stage follows, and the candidate that must win it."""
    gates: tuple[Path, ...] = ()

    def is_skipped(self) -> bool:
        """Return whether a gate has stayed shut."""
        return any(receipt and receipt.chosen != GATE_OPEN for receipt in map(read_receipt, self.gates))

    def have_failed(self) -> bool:
        if self.is_skipped() or any(winner != candidate for candidate, winner in self._decided_sweeps()):
            return True
        proofs = (current_receipt(prove, train) for train, prove in self.proofs)
        return any(proof and proof.rejected for proof in proofs)

    def is_expected(self) -> bool:
        """Return whether this follows each sweep's winner or, until there is one, its first candidate."""
        return all((getattr(read_receipt(sweep), "chosen", None) or 0) == index for sweep, index in self.choices)

    def _decided_sweeps(self) -> list[tuple[int, int | None]]:
        """Return the needed candidate and the winner, if any, of each sweep that has finished."""
        receipts = [(candidate, read_receipt(sweep)) for sweep, candidate in self.choices]
        return [(candidate, receipt.chosen) for candidate, receipt in receipts if receipt]
