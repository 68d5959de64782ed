import itertools
import math

import captum.attr
import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import lightning_xai as xai
from lightning_xai.core.seeding import generator
from tests.support import toys

BOTH = pytest.mark.parametrize("method", [xai.Lime, xai.KernelShap])
CELLS = torch.arange(16).view(4, 4).repeat_interleave(4, 0).repeat_interleave(4, 1)[None, None]


def mlp(columns=5):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(columns, 16), nn.Tanh(), nn.Linear(16, 3)).eval()


def table(count=3, columns=5):
    return torch.randn(count, columns, generator=torch.Generator().manual_seed(1))


def loud_cnn():
    model = toys.cnn()
    model[-1].weight.data *= 100
    return model


@BOTH
def test_equals_captum_on_the_same_masks(method):
    model, images = loud_cnn(), toys.images(2) - 0.5
    ours = xai.Lime(80, 4, alpha=0.01) if method is xai.Lime else xai.KernelShap(80, 4)
    maps = xai.explain(model, images, ours, target=1)
    assert maps.shape == (2, 1, 16, 16)
    for row, image in enumerate(images):
        masks = iter(torch.tensor(ours.masks(16, generator(0, row, "perturb"))).long()[:, None])
        theirs = getattr(captum.attr, method.__name__)(model)
        theirs.perturb_func = lambda *_, masks=masks, **__: next(masks)
        expected = theirs.attribute(
            image[None], target=1, feature_mask=CELLS, n_samples=80, return_input_shape=False
        )
        assert expected.abs().max() > 0.05
        patches = nn.functional.avg_pool2d(maps[row], 4).flatten() * 16
        torch.testing.assert_close(patches, expected.flatten(), atol=2e-3, rtol=0.01)


def test_kernel_shap_gives_shapley_values_when_it_can_list_every_mask():
    model, rows = mlp(), table()
    expected = torch.zeros(3, 5)
    with torch.no_grad():
        for order in itertools.permutations(range(5)):
            keep = torch.zeros(5)
            for column in order:
                before = model(rows * keep)[:, 2]
                keep[column] = 1
                expected[:, column] += (model(rows * keep)[:, 2] - before) / math.factorial(5)
    torch.testing.assert_close(xai.explain(model, rows, "kernel_shap", target=2), expected, atol=1e-5, rtol=0)


def test_kernel_shap_draws_sizes_from_the_shapley_kernel():
    masks = xai.KernelShap().draw(8, 20_002, np.random.default_rng(0))
    assert masks[0].all() and not masks[1].any()
    kernel = np.array([1 / (size * (8 - size)) for size in range(1, 8)])
    assert stats.chisquare(np.bincount(masks[2:].sum(1))[1:], 20_000 * kernel / kernel.sum()).pvalue > 0.01
    assert stats.chisquare(masks.sum(0)).pvalue > 0.01


@BOTH
@pytest.mark.parametrize("scale", [1, 1e-4])
def test_recovers_a_linear_model_at_any_scale(method, scale):
    torch.manual_seed(0)
    model, rows = nn.Linear(20, 3, bias=False), table(columns=20)
    model.weight.data *= scale
    expected = rows * model.weight[0].detach()
    found = xai.explain(model, rows, method(400), target=0)
    assert (found - expected).norm() < (0.1 if method is xai.Lime else 1e-3) * expected.norm()


@BOTH
def test_spends_its_budget_in_full_chunks_and_is_seeded(method):
    model, images, sizes = toys.cnn(), toys.images(3), []
    whole = xai.explain(model, images, method(50, 4))
    assert not torch.allclose(whole, xai.explain(model, images, method(50, 4), seed=1))
    torch.testing.assert_close(whole[:1], xai.explain(model, images[:1], method(50, 4)), atol=1e-6, rtol=0)
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    state = torch.get_rng_state()
    torch.testing.assert_close(
        whole, xai.explain(model, images, method(50, 4), chunk_size=10), atol=1e-6, rtol=0
    )
    assert sizes[-15:] == [10] * 15 and max(sizes) == 10 and sum(sizes) < 170
    assert torch.equal(state, torch.get_rng_state())


@BOTH
def test_a_bad_sample_spoils_only_its_own_map(method):
    rows = table()
    rows[1, 0], rows[2] = torch.nan, 0
    maps = xai.explain(mlp(), rows, method(), target=0)
    assert maps[0].abs().sum() > 0 and maps[1].isnan().all() and not maps[2].any()


def test_twins_share_their_masks_but_not_their_random_attribution():
    audit = xai.AttributionDrift([xai.Lime(40, 4), xai.KernelShap(40, 4), "random"])
    shifts = {"same": xai.Transform(lambda images: images)}
    scalars = xai.evaluate(toys.cnn(), toys.image_loader(6), [audit], shifts=shifts).scalars()
    assert scalars["drift/same/lime/iou"] == scalars["drift/same/kernel_shap/iou"] == 1
    assert scalars["drift/same/random/iou"] < 0.3


@BOTH
def test_bad_settings_are_refused(method):
    with pytest.raises(ValueError, match="`samples`"):
        method(samples=0)
    with pytest.raises(xai.NotApplicable, match="raise `patch_size`"):
        xai.explain(toys.cnn(), toys.images(1, (80, 80)), method(patch_size=1))
