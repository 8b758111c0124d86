"""How a plan's conditions turned out: by this machine's receipts, or else by records from other machines."""

from pathlib import Path

from tuneproof.leaderboard.records import Shelf
from tuneproof.proof.choice import winner
from tuneproof.recipe.plan import Plan
from tuneproof.recipe.recipes import ChooseRecipe
from tuneproof.recipe.stage import Conditions


class Outcomes:
    def __init__(self, plan: Plan, shelf: Shelf) -> None:
        self._winners: dict[Path, int | None] = {}
        self._rejected: set[Path] = set()
        for stage in plan.stages():
            recipe, receipt = stage.recipe, stage.receipt()
            if isinstance(recipe, ChooseRecipe) and receipt:
                self._winners[stage.folder] = receipt.chosen
            elif isinstance(recipe, ChooseRecipe):
                found = [[shelf.find(*fingerprints) for fingerprints in seeds] for seeds in recipe.candidates]
                records = [[one and one.record for one in seeds] for seeds in found]
                if all(record for seeds in records for record in seeds):
                    scores = [[record.scores.mean for record in seeds if record and record.scores] for seeds in records]
                    self._winners[stage.folder] = winner(scores)
            elif recipe.kind == "prove" and (receipt.rejected if receipt else shelf.find(recipe.fingerprint, None)):
                self._rejected.add(stage.folder)

    def is_expected(self, when: Conditions) -> bool:
        """Of the alternatives that follow a sweep, this is the winner's, or while there is none, the first."""
        return all((self._winners.get(choice) or 0) == index for choice, index in when.choices)

    def is_blocked(self, when: Conditions) -> bool:
        has_no_winner = any(self._winners.get(choice, 0) is None for choice, _ in when.choices)
        return has_no_winner or any(proof in self._rejected for _, proof in when.proofs)
