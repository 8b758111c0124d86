"""Public API: the proof for your own trl script. See docs/own-script.md."""

from tuneproof.workers.trl.own_script import with_proof

__all__ = ["with_proof"]
