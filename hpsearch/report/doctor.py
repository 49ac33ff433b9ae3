"""Prints the results of action=doctor: a line for each finding, and a conclusion."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from hpsearch.core.units import counted
from hpsearch.report.terminal import say


class Verdict(StrEnum):
    OK = "ok"
    NOTE = "note"
    WARNING = "warning"
    SKIPPED = "skipped"  # the check could not be run, so it may or may not pass
    FAULT = "FAULT"  # a search would fail, or give misleading results


_STYLES = {Verdict.WARNING: "yellow", Verdict.SKIPPED: "yellow", Verdict.FAULT: "bold red"}


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    check: str
    text: str
    fix: str = ""

    def line(self, secrets: Iterable[str]) -> str:
        text = " ".join(self.text.split())
        line = f"{self.check}: {text}{'' if text.endswith(('.', '?', '!')) else '.'}"
        line += f" Fix: {self.fix}" if self.fix else ""
        for secret in secrets:
            line = line.replace(secret, "*" * len(secret))
        return line


def show_finding(finding: Finding, secrets: Iterable[str]) -> None:
    say(f"{finding.verdict:<8}{finding.line(secrets)}", _STYLES.get(finding.verdict))


def conclusion(findings: Sequence[Finding]) -> str:
    def checks(verdict: Verdict) -> list[str]:
        return [finding.check for finding in findings if finding.verdict is verdict]

    faults, skipped = checks(Verdict.FAULT), checks(Verdict.SKIPPED)
    found = f"{counted(len(faults), 'fault')}: {', '.join(faults)}" if faults else "no fault"
    return f"The doctor found {found}." + (f" Not checked: {', '.join(skipped)}." if skipped else "")
