from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lightning_xai as xai
from lightning_xai.audits import faithfulness
from tests.support import toys


class Backwards(xai.IntegratedGradients):
    def attribute(self, probe, target):
        return -super().attribute(probe, target)


def run(model, data, *explainers, shifts=None, **options):
    return xai.evaluate(model, data, [xai.Faithfulness(explainers, **options)], shifts=shifts or {})


def per_sample(report, explainer, stat):
    rows = report.samples
    return rows[(rows.explainer == explainer) & (rows.stat == stat)].sort_values("index").value.to_numpy()


def table(width, count=16):
    torch.manual_seed(0)
    model, rows = nn.Linear(width, 2), torch.randn(count, width)
    return model, rows, toys.loader(rows, toys.labels(count, 2))


@torch.no_grad()
@pytest.mark.parametrize("steps", [4, 10])
def test_scores_equal_a_plain_loop(steps):
    model, images = toys.cnn(), toys.images(3) * 20
    report = run(model, toys.loader(images, toys.labels(3)), "saliency", steps=steps)
    patches = nn.functional.avg_pool2d(xai.explain(model, images, "saliency").sum(1), 2).flatten(1).numpy()
    for row, (image, values) in enumerate(zip(images, patches, strict=True)):
        order, target = np.argsort(-values), model(image[None]).argmax()

        def without(removed, image=image, target=target):
            masked = image.clone()
            for patch in removed:
                masked[:, patch // 8 * 2 : patch // 8 * 2 + 2, patch % 8 * 2 : patch % 8 * 2 + 2] = 0
            return float(model(masked[None]).softmax(1)[0, target])

        counts = [round(64 * step / steps) for step in range(steps + 1)]
        groups = np.split(order, [round(6.4 * group) for group in range(1, 10)])
        pairs = list(combinations([(values[group].sum(), -without(group)) for group in groups], 2))
        expected = {
            "deletion": np.trapezoid([without(order[:k]) for k in counts], counts) / 64,
            "insertion": np.trapezoid([without(order[k:]) for k in counts], counts) / 64,
            "saco": sum((a - b) * np.sign(p - q) for (a, p), (b, q) in pairs)
            / sum(abs(a - b) for (a, _), (b, _) in pairs),
        }
        for stat, value in expected.items():
            assert per_sample(report, "saliency", stat)[row] == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize("width", [3, 20])
def test_exact_attributions_of_a_linear_model_are_perfect_and_their_reverse_the_worst(width):
    model, rows, _ = table(width)
    model.weight.data[0], model.bias.data[0] = -model.weight.data[1], -model.bias.data[1]
    report = run(model, toys.loader(rows, toys.labels(16, 2)), "integrated_gradients", Backwards())
    scalars = {key.removeprefix("faithfulness/id/"): value for key, value in report.scalars().items()}
    assert (scalars["integrated_gradients/saco"], scalars["backwards/saco"]) == pytest.approx((1, -1))
    assert (
        scalars["integrated_gradients/deletion"] < scalars["random/deletion"] < scalars["backwards/deletion"]
    )
    assert [finding.level for finding in report.sections[0].findings] == ["ok", "warning"]


def test_a_regressor_is_scored_by_how_far_its_output_moves():
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[-3.0, 1.0]])
    rows = torch.tensor([[1.0, 1.0], [-1.0, -1.0]])
    scalars = run(model, toys.loader(rows, rows[:, 0] / 3), "integrated_gradients").scalars()
    # The output is off by 0, 3, 2 as columns go, and by 2, 1, 0 as they come back.
    assert scalars["faithfulness/id/integrated_gradients/deletion"] == pytest.approx(-2)
    assert scalars["faithfulness/id/integrated_gradients/insertion"] == pytest.approx(-1)


def test_no_masked_input_reaches_the_model_twice():
    model, seen = toys.cnn(), []
    model.register_forward_pre_hook(lambda _, args: seen.extend(x.detach().numpy() for x in args[0]))
    run(model, toys.image_loader(4), "saliency", xai.Saliency(name="again"))
    masked = [x.tobytes() for x in seen if (x[:, ::2, ::2] == 0).any()]
    # Two orders, each with 9 masks for either curve and 8 more for SaCo, and one empty input for all.
    assert len(masked) == len(set(masked)) == 4 * 2 * (9 + 9 + 8) + 1


def test_bad_maps_and_inputs_are_counted_and_left_out():
    class Flat(xai.Explainer):
        def attribute(self, probe, target):
            return torch.ones_like(probe.inputs.values)

    images = toys.images(4)
    images[1, 0, 0, 0] = torch.nan
    scalars = run(toys.cnn(), toys.loader(images, toys.labels(4)), "saliency", Flat()).scalars()
    assert (scalars["faithfulness/id/saliency/degenerate"], scalars["faithfulness/id/flat/degenerate"]) == (
        1,
        4,
    )
    assert "faithfulness/id/flat/deletion" not in scalars
    assert np.isfinite(list(scalars.values())).all()


def test_every_split_is_scored_whatever_the_batches(monkeypatch):
    shifts = {"noise": xai.Corruption("gaussian_noise", 3), "other": xai.Novel(toys.image_loader(5, seed=1))}
    whole = run(toys.cnn(), toys.image_loader(6), "saliency", shifts=shifts).scalars()
    monkeypatch.setattr("lightning_xai.audits.faithfulness.MASK_ENTRIES", 1)
    parts = run(
        toys.cnn(), toys.image_loader(6, batch_size=5), "saliency", shifts=shifts, chunk_size=7
    ).scalars()
    assert parts == pytest.approx(whole, abs=1e-5)
    assert {"faithfulness/noise/random/saco", "faithfulness/other/saliency/insertion"} < set(whole)


def test_what_cannot_be_ranked_is_refused():
    with pytest.raises(ValueError, match="`steps`"):
        xai.Faithfulness(steps=1)
    model, _, data = table(1)
    with pytest.raises(xai.NotApplicable, match="at least two"):
        run(model, data, "saliency")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 40), st.integers(2, 20))
def test_a_straight_curve_stays_straight_for_any_number_of_features(count, steps):
    cut = faithfulness.cuts(torch.arange(50)[None] < count, steps)
    assert (cut[0, 0], cut[0, -1]) == (0, count)
    assert faithfulness.area(cut / count, cut).item() == pytest.approx(0.5)
    torch.testing.assert_close(faithfulness.resampled(cut / count, cut)[0], torch.linspace(0, 1, steps + 1))


def test_a_model_that_ignores_its_input_has_no_saco():
    assert (
        faithfulness.saco(torch.tensor([[3.0, 2, 1]]), torch.zeros(1, 3), torch.ones(1, 3, dtype=bool)) == 0
    )


def test_saco_can_be_left_out():
    both, curves = (
        run(toys.cnn(), toys.image_loader(4), "saliency", saco=on).scalars() for on in (True, False)
    )
    assert curves == pytest.approx({key: value for key, value in both.items() if "saco" not in key}, abs=1e-6)


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_bands_of_a_probability_stay_within_zero_and_one():
    model = nn.Linear(10, 3, bias=False)
    model.weight.data *= 50
    report = xai.evaluate(model, toys.loader(torch.randn(3, 10), torch.arange(3)), [xai.Faithfulness()], {})
    series = [s for curve in report.sections[0].curves if curve.key != "saco" for s in curve.series]
    assert min(min(s.low) for s in series) == 0
    assert max(max(s.high) for s in series) == 1
