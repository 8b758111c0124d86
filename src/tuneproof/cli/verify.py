"""`tuneproof verify` prints the verdicts that records/verification.py derives, as text or as JSON."""

import json
from collections import Counter
from pathlib import Path

from tuneproof.errors import Exit
from tuneproof.records.verification import Finding, verify
from tuneproof.stages.receipts import Label


def _names(label: Label | None) -> dict[str, object]:
    names = label.model_dump() if label else {}
    return {key: names.get(key) for key in ("model", "task", "run", "seed")}


def _is_trained_or_faulty(finding: Finding) -> bool:
    is_only_a_record = [claim.name for claim in finding.verdict.claims] == ["record"]
    return not (finding.label and is_only_a_record) or bool(finding.verdict.reasons)


def show_verdicts(path: Path, parent: Path | None, as_json: bool) -> Exit:
    findings = verify(path, parent)
    # The base model, prompts and baselines did not train, so they are shown only if their record is at fault.
    findings = list(filter(_is_trained_or_faulty, findings)) or findings
    if as_json:
        runs = [
            {
                "path": str(finding.path),
                **_names(finding.label),
                "verdict": finding.verdict.outcome,
                "reasons": [reason.plain() for reason in finding.verdict.reasons],
                "claims": [claim.plain() for claim in finding.verdict.claims],
            }
            for finding in findings
        ]
        print(json.dumps({"format": 1, "runs": runs}, indent=1))
    else:
        for finding in findings:
            print(f"{finding.verdict.outcome.upper()}  {f'{finding.label}  ' if finding.label else ''}{finding.path}")
            for claim in finding.verdict.claims:
                print(f"  {claim.name:<13} {claim.status:<15} {claim.measured}")
            for reason in finding.verdict.reasons:
                print(f"  {reason}")
            print()
        counts = Counter(finding.verdict.outcome for finding in findings)
        print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "No run has finished yet.")
    return Exit.REJECTED if any(finding.verdict.reasons for finding in findings) else Exit.FINE
