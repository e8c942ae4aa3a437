"""Which images are held out."""

import numpy as np
import pytest

from ams_addon.data.splitting import held_out_rows


@pytest.mark.parametrize(("count", "held"), [(200, 20), (50_000, 1024)])
def test_the_held_out_split_is_a_stratified_tenth_whatever_the_seed(count, held):
    from ams_addon.training import Pool

    labels = (np.arange(count) % 10).clip(max=5)
    rows = held_out_rows(Pool(labels, labels))
    np.random.seed(1)
    assert np.array_equal(rows, held_out_rows(Pool(labels, labels))) and len(set(rows)) == held
    assert np.abs(np.bincount(labels[rows]) - held * np.bincount(labels) / count).max() <= 1
