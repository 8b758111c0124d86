"""Public API: the proof for your own trl script. See docs/proof.md."""

from tuneproof.workers.trl.own_script import with_proof

__all__ = ["with_proof"]
