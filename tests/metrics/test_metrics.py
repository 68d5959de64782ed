import runpy
from pathlib import Path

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

COVERAGE = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/interval_coverage.py"))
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
    values = np.random.default_rng(0).normal(size=2000)
    student = stats.ttest_1samp(values, 0).confidence_interval()
    assert intervals.mean(np.append(values, np.nan))[1:] == pytest.approx((*student, 2000), abs=0.002)
    wilson = stats.binomtest(14, 20).proportion_ci(method="wilson")
    assert intervals.share(np.arange(20) < 14)[1:3] == pytest.approx(wilson)
    assert intervals.mean(np.array([np.nan])) is None
    assert intervals.mean(np.array([0.3])) == (0.3, None, None, 1)


def test_a_limited_mean_gets_the_bayesian_bootstrap_with_an_unseen_extreme():
    rng = np.random.default_rng(0)
    values = rng.beta(2, 0.3, 24)
    weights = rng.dirichlet([*[1] * 24, intervals.UNSEEN], 40_000)
    low, high = (np.quantile(weights @ [*values, end], at) for end, at in ((0, 0.025), (1, 0.975)))
    assert intervals.share(values)[1:3] == pytest.approx((low, high), abs=0.005)


@pytest.mark.parametrize("n", [2, 3, 8, 12, 24, 100])
@pytest.mark.parametrize("top", [1, 0.98])
def test_a_score_of_two_values_is_covered_at_every_rate(n, top):
    rates, counts = np.linspace(0.001, 0.999, 999), np.arange(n + 1)
    _, low, high, _ = np.array([intervals.share(top * (np.arange(n) < k)) for k in counts]).T[:, :, None]
    held = (low <= top * rates) & (top * rates <= high)
    assert (stats.binom.pmf(counts[:, None], n, rates) * held).sum(0).min() >= 0.9


@pytest.mark.parametrize("name", [name for name in COVERAGE["CASES"] if not name.startswith("share")])
def test_intervals_cover_the_truth(name):
    case = COVERAGE["CASES"][name]
    (small, _), (usual, width) = COVERAGE["simulate"](case, case.sizes[:2], runs=100, population=100_000)
    assert min(small, usual) >= 0.9
    assert width < 5


@pytest.mark.parametrize("value", [0.0, 0.4, 1.0])
def test_equal_values_give_a_wide_interval_or_none(value):
    found = intervals.share(np.full(3, value))
    assert found.high - found.low > 0.4
    assert intervals.mean(np.full(30, value), low=0)[1:3] == (None, None)
    floor = calibration.calibrated_ece(np.ones(3), 15, np.random.default_rng(0))
    assert floor.high > 0.3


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


def test_an_auroc_needs_several_samples_of_each_kind_and_stays_uncertain():
    assert auroc(np.arange(200.0), np.full(4, 300.0)) is None
    found = auroc(np.arange(5.0), np.arange(5.0) + 5)
    assert (found.value, found.high) == (1, 1)
    assert found.low < 0.6
