"""What must hold of earlier stages for a stage to run. Expansion sets it, and `Stage.state` asks it."""

from collections.abc import Iterable
from pathlib import Path

from tuneproof.stages.receipts import current_receipt, read_receipt
from tuneproof.storage import Frozen


class Conditions(Frozen):
    """The earlier stages, by their folders, that must turn out well."""

    proofs: tuple[tuple[Path, Path], ...] = ()
    """Each training that the stage builds on, with the proof that must accept it."""
    sweeps: tuple[Path, ...] = ()
    """The sweeps that it follows, each of which must have a winner, and a race's last decision."""
    gates: tuple[Path, ...] = ()
    """The gates that it follows, and the stages in which a run samples its own demonstrations. Each must pass."""

    def needs(self) -> list[Path]:
        return [*(proof for _, proof in self.proofs), *self.sweeps, *self.gates]

    def __and__(self, other: "Conditions") -> "Conditions":
        return Conditions(
            proofs=tuple(dict.fromkeys(self.proofs + other.proofs)),
            sweeps=tuple(dict.fromkeys(self.sweeps + other.sweeps)),
            gates=tuple(dict.fromkeys(self.gates + other.gates)),
        )

    def is_skipped(self) -> bool:
        """Return whether a gate has stayed shut."""
        return _any_chose_nothing(self.gates)

    def have_failed(self) -> bool:
        proofs = (current_receipt(prove, train) for train, prove in self.proofs)
        return _any_chose_nothing(self.sweeps + self.gates) or any(proof and proof.rejected for proof in proofs)


ALWAYS = Conditions()


def _any_chose_nothing(decisions: Iterable[Path]) -> bool:
    return any(receipt and receipt.chosen is None for receipt in map(read_receipt, decisions))
