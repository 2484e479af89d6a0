"""Demographic groups from FairFace's published labels, which are used only for evaluation."""

import csv
from collections import defaultdict

CHILDREN, TEENAGERS = "aged 3-9", "aged 10-19"
GROUP_ENROLLED_COUNT, WATCHLIST_SIZE = 200, 1000  # The largest watchlist has 200 people of the group under test.
MAX_STRANGER_COUNT = 900


def read_demographic_groups(faces_directory):
    """Return the people in each group, from the CSV file beside `faces_directory`.

    Children and teenagers are grouped only by age, and everyone else by race and by gender.
    """
    groups = defaultdict(list)
    with faces_directory.with_suffix(".csv").open() as file:
        for row in csv.DictReader(file):
            age_group = f"aged {row['age']}"
            for name in [age_group] if age_group in (CHILDREN, TEENAGERS) else [row["race"], row["gender"]]:
                groups[name].append(row["person"])
    return dict(sorted(groups.items()))
