import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import r2_score, roc_auc_score

from lightning_xai.audits import calibration
from lightning_xai.audits.fidelity.ridge import linearity
from lightning_xai.metrics import intervals, overlap
from lightning_xai.metrics.intervals import auroc

quick = settings(max_examples=40, deadline=None, derandomize=True)
tied_maps = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.booleans()), min_size=3, max_size=30)


def top_by_definition(values, fraction):
    k = max(1, int(len(values) * fraction + 0.5))
    top = {i for i, value in enumerate(values) if (values >= value).sum() <= k}
    return top or set(np.flatnonzero(values == values.max()))


@quick
@given(tied_maps, st.sampled_from([0.1, 0.2, 0.5]), st.sampled_from([1e-30, 1.0, 1e25]))
def test_overlap_matches_scipy_with_ties_and_padding(entries, fraction, scale):
    a, b, valid = (torch.tensor([column]) for column in zip(*entries, strict=True))
    scores = overlap.compare(*(overlap.rank(maps * scale, valid, fraction) for maps in (a, b)))
    a, b = a[valid].numpy(), b[valid].numpy()
    if len(set(a)) < 2 or len(set(b)) < 2:
        assert all(score.isnan() for score in scores.values())
        return
    top_a, top_b = top_by_definition(a, fraction), top_by_definition(b, fraction)
    assert scores["iou"].item() == pytest.approx(len(top_a & top_b) / len(top_a | top_b))
    assert scores["pearson"].item() == pytest.approx(stats.pearsonr(a, b)[0], abs=1e-5)
    assert scores["spearman"].item() == pytest.approx(stats.spearmanr(a, b)[0], abs=1e-5)


def test_chance_iou():
    assert overlap.chance_iou(1024, 0.2) == pytest.approx(0.2 / 1.8, abs=1e-3)
    assert overlap.chance_iou(5, 0.2) == pytest.approx(1 / 5)


def test_intervals_match_scipy():
    values = np.random.default_rng(0).normal(size=9)
    assert intervals.mean(np.append(values, np.nan))[1:] == pytest.approx(
        (*stats.ttest_1samp(values, 0).confidence_interval(), 9)
    )
    wilson = stats.binomtest(7, 9).proportion_ci(method="wilson")
    assert intervals.share(np.arange(9) < 7)[1:3] == pytest.approx(wilson)
    assert intervals.mean(np.array([np.nan])) is None
    assert intervals.mean(np.array([0.3])) == (0.3, None, None, 1)


def test_intervals_cover_the_truth():
    rng, hits = np.random.default_rng(0), []
    for _ in range(400):
        truth, noise = rng.normal(size=(300, 1)), rng.normal(size=300)
        confidence = rng.uniform(0.6, 1, 300)
        estimates = [
            (linearity(truth, 0.25 * noise**2), 0.75),
            (intervals.auroc(noise, truth[:, 0] + 1), stats.norm.cdf(0.5**0.5)),
            (calibration.ece(confidence, rng.random(300) < confidence - 0.3, 15), 0.3),
        ]
        hits.append([estimate.low <= true <= estimate.high for estimate, true in estimates])
    assert np.mean(hits, 0) == pytest.approx(0.95, abs=0.03)


def test_auroc_and_linearity_match_scikit_learn():
    rng = np.random.default_rng(1)
    a, b = rng.integers(0, 6, 20).astype(float), rng.integers(2, 8, 30).astype(float)
    assert intervals.auroc(a, b).value == pytest.approx(roc_auc_score([0] * 20 + [1] * 30, [*a, *b]))
    truth, guess = rng.normal(size=(2, 40, 3))
    expected = r2_score(truth, guess, multioutput="variance_weighted")
    assert linearity(truth, np.square(truth - guess).sum(1)).value == pytest.approx(expected)


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_a_perfect_auroc_from_few_samples_is_uncertain():
    found = auroc(np.array([0.0, 1.0]), np.array([2.0, 3.0]))
    assert (found.value, found.high) == (1, 1)
    assert found.low < 0.5
