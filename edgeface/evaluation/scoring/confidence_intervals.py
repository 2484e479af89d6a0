"""Point estimates with 95% confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from edgeface.common.arrays import Array

MIN_TRIALS = 20  # A proportion with fewer trials is shown as a count, without a percentage.
MIN_EVENTS = 3  # This many false alerts are needed to quote their rate, or to set a threshold from them.


@dataclass(frozen=True)
class Estimate:
    """A point estimate with its 95% confidence interval. A field is None if there is too little data for it."""

    value: float | None
    low: float | None
    high: float | None
    count: int
    of: float  # The denominator is a number of trials, hours or samples.


def estimate_proportion(count: int, trial_count: int) -> Estimate:
    """Estimate a proportion of independent trials, with the Clopper-Pearson interval."""
    if not trial_count:
        return Estimate(None, None, None, count, trial_count)
    low, high = stats.binomtest(count, trial_count).proportion_ci()
    return Estimate(count / trial_count, float(low), float(high), count, trial_count)


def compute_required_trials(rate: float) -> int:
    """Return the number of impostor scores needed to find the threshold that the fraction `rate` of them exceed."""
    return round(MIN_EVENTS / rate)


def withhold_rate(estimate: Estimate) -> Estimate:
    """Return `estimate` with only its counts, for use when its threshold is based on too few scores."""
    return replace(estimate, value=None, low=None, high=None)


def estimate_clustered_proportion(hits: Array, people: Array | Sequence[str]) -> Estimate:
    """Estimate the proportion of true values in `hits`, where trials with the same label in `people` are correlated.

    The interval is Clopper-Pearson on the effective sample size (Korn and Graubard's method).
    """
    if not len(hits):
        return estimate_proportion(0, 0)
    count, trial_count, fraction = int(hits.sum()), len(hits), float(hits.mean())
    cluster_residuals = np.bincount(np.unique(people, return_inverse=True)[1], hits - fraction)
    # Without any variation there is no evidence that a person's trials are independent, so each person counts once.
    effective_size: float = len(cluster_residuals)
    if 0 < count < trial_count and len(cluster_residuals) > 1:
        variance = max((cluster_residuals**2).sum() / trial_count**2, fraction * (1 - fraction) / trial_count)
        dof_correction = (stats.t.ppf(0.975, trial_count - 1) / stats.t.ppf(0.975, len(cluster_residuals) - 1)) ** 2
        effective_size = max(dof_correction * fraction * (1 - fraction) / variance, effective_size)
    successes, failures = fraction * effective_size, (1 - fraction) * effective_size
    low, high = stats.beta.ppf([0.025, 0.975], [successes, successes + 1], [failures + 1, failures])
    return Estimate(fraction, float(low) if successes else 0.0, float(high) if failures else 1.0, count, trial_count)


def estimate_hourly_rate(count: int, hours: float) -> Estimate:
    """Estimate events per hour, with Garwood's interval for a Poisson count."""
    if not hours:
        return Estimate(None, None, None, count, hours)
    low, high = np.nan_to_num(stats.gamma.ppf([0.025, 0.975], [count, count + 1])) / hours
    return Estimate(count / hours, float(low), float(high), count, hours)


def estimate_median(values: Sequence[float]) -> Estimate:
    """Estimate the median of `values`. The interval comes from order statistics, and needs at least six values."""
    if not values:
        return Estimate(None, None, None, 0, 0)
    bounds = stats.quantile_test(values).confidence_interval()
    low, high = (None if np.isnan(bound) else float(bound) for bound in bounds)
    return Estimate(float(np.median(values)), low, high, len(values), len(values))
