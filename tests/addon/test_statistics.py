"""Intervals, against scipy and against simulation."""

import numpy as np
import pytest
from scipy import stats

from ams_addon.evaluation.statistics import paired_difference, student_quantile


def test_the_paired_interval_covers_the_truth_and_widens_to_the_spread_between_seeds():
    rng = np.random.default_rng(0)
    intervals = [paired_difference(rng.choice([-1, 0, 1], (1, 400), p=[0.03, 0.92, 0.05])) for _ in range(1000)]
    assert 0.93 < np.mean([each.low < 0.02 < each.high for each in intervals]) < 0.98
    changes = np.array([np.arange(1000) < count for count in (5, 50, 120)], float)
    expected = stats.ttest_1samp(changes.mean(1), 0).confidence_interval()
    assert (paired_difference(changes).low, paired_difference(changes).high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("degrees", [1, 2, 5, 40])
def test_students_quantile(degrees):
    assert student_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-6)
