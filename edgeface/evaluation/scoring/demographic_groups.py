"""Rates overall and per demographic group. Groups come from the user's file, and are never inferred from a face."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeface.common.arrays import Array
from edgeface.common.csv_reader import LabelNormalizer, read_rows
from edgeface.common.errors import EdgefaceError
from edgeface.evaluation.scoring.confidence_intervals import Estimate, estimate_clustered_proportion, withhold_rate
from edgeface.storage.validation import normalize_name

UNLISTED_GROUP = "(not listed)"
MAX_GROUPS = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GroupedRates:
    """Rates by key, overall and for each demographic group. The field names are keys of metrics.json."""

    overall: dict[str, Estimate]
    groups: dict[str, dict[str, Estimate]]

    def withhold_rates(self, keys: Collection[str]) -> "GroupedRates":
        """Return a copy with only the counts of the rates in `keys`, whose threshold is based on too few scores."""

        def withhold_selected(rates: dict[str, Estimate]) -> dict[str, Estimate]:
            return {key: withhold_rate(estimate) if key in keys else estimate for key, estimate in rates.items()}

        return GroupedRates(
            withhold_selected(self.overall), {name: withhold_selected(rates) for name, rates in self.groups.items()}
        )


class DemographicGroups:
    """Group membership, as read from the `--groups` file. A person with several rows is in several groups."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._groups_by_person = path, defaultdict[str, set[str]](set)
        spellings = LabelNormalizer()
        for line_number, row in read_rows(path, ["person", "group"]) if path else []:
            if not row["person"]:
                raise EdgefaceError(f"{path}, line {line_number}: the person is missing")
            if row["group"]:
                self._groups_by_person[_normalize_person_key(row["person"])].add(spellings(row["group"]))
        if (group_count := len(spellings.canonical_labels)) > MAX_GROUPS:
            raise EdgefaceError(f"{path}: {group_count} groups are more than the {MAX_GROUPS} that a report shows")

    def check_coverage(self, people: Collection[str]) -> None:
        """Log a warning if some of `people` have no group, and raise EdgefaceError if none has one."""
        if not self._path or not (
            unlisted_people := sorted(
                person for person in people if _normalize_person_key(person) not in self._groups_by_person
            )
        ):
            return
        if len(unlisted_people) == len(people):
            raise EdgefaceError(
                f"{self._path}: it gives a group for none of these people, such as {unlisted_people[0]!r}"
            )
        log.warning(
            "%s gives no group for %d of the people, such as %r.", self._path, len(unlisted_people), unlisted_people[0]
        )

    def compute_member_masks(self, people: Sequence[str]) -> dict[str, Array]:
        """Return a boolean mask over `people` for each group that contains any of them."""
        memberships = (
            [self._groups_by_person.get(_normalize_person_key(person), {UNLISTED_GROUP}) for person in people]
            if self._path
            else []
        )
        group_names = sorted(set[str]().union(*memberships), key=lambda name: (name == UNLISTED_GROUP, name))
        return {name: np.array([name in membership for membership in memberships]) for name in group_names}

    def compute_rates(self, trials: Mapping[str, Array], people: Sequence[str]) -> GroupedRates:
        """Return the rate of each boolean array in `trials`, which has one outcome per element of `people`."""
        person_labels = np.array(people)

        def compute_subset_rates(selection: Array | slice) -> dict[str, Estimate]:
            return {
                key: estimate_clustered_proportion(hits[selection], person_labels[selection])
                for key, hits in trials.items()
            }

        return GroupedRates(
            compute_subset_rates(slice(None)),
            {name: compute_subset_rates(mask) for name, mask in self.compute_member_masks(people).items()},
        )


def _normalize_person_key(name: str) -> str:
    """Return a comparison key. A directory is often Ada_Lovelace or 007 where a spreadsheet has Ada Lovelace or 7."""
    return " ".join(normalize_name(name).casefold().replace("_", " ").split()).lstrip("0")
