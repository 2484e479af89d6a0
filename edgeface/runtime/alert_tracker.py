"""The rule that only a published alert can be withdrawn."""

from edgeface.recognition.events import Decision


class AlertTracker:
    """Records the early alerts that pass a stage at which candidates can be dropped."""

    def __init__(self) -> None:
        self._open_alert_ids: set[str] = set()  # IDs of the encounters that have an alert and no final decision.

    def resolve_decision(self, encounter_id: str, decision: Decision, is_final: bool) -> Decision | None:
        """Return the decision to publish, or None for an early decision that has lost its candidates.

        A final "withdrawn" becomes "unknown" if no alert was published for `encounter_id`.
        """
        if is_final:
            has_alert = encounter_id in self._open_alert_ids
            self._open_alert_ids.discard(encounter_id)
            return "unknown" if decision == "withdrawn" and not has_alert else decision
        if decision != "candidate":
            return None
        self._open_alert_ids.add(encounter_id)
        return decision
