import io
import math
import random

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.colors import hsv_to_rgb, rgb_to_hsv
from PIL import Image
from scipy import ndimage, stats

from lightning_xai.shifts import corruptions
from lightning_xai.shifts.corruptions import NAMES, SEVERITIES, check, corrupt
from lightning_xai.shifts.corruptions.blur import _sweep_sources
from lightning_xai.shifts.corruptions.digital import _affine_sources
from lightning_xai.shifts.corruptions.filters import gaussian_blur, streak

DETERMINISTIC = ("defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression")
RANDOM = tuple(name for name in NAMES if name not in DETERMINISTIC)
COLOUR_ONLY = ("snow", "frost", "brightness", "jpeg_compression")
every_name = pytest.mark.parametrize("name", NAMES)
every_severity = pytest.mark.parametrize("severity", SEVERITIES)


def pictures(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0)) / 255


def levels(images):
    return (images.double() * 255).round()


def decode(cell):
    return torch.from_numpy(np.array(Image.open(io.BytesIO(cell["bytes"])).convert("RGB"))).permute(2, 0, 1)


def rmse(a, b):
    return (a - b).square().mean((-3, -2, -1)).sqrt()


def assert_truncation_of(result, expected):
    lost = np.clip(expected, 0, 1) * 255 - levels(result).numpy()
    assert lost.min() > -0.01 and lost.max() < 1


@pytest.fixture(scope="module")
def clean(data_root):
    return decode(pd.read_parquet(data_root / "cifar10/test.parquet").img[0])[None] / 255


@pytest.fixture(scope="module")
def published(data_root):
    table = pd.read_parquet(data_root / "cifar10_c_reference/test_image_0.parquet")
    return {(row.corruption, row.severity): decode(row.img)[None].double() for row in table.itertuples()}


@every_severity
@pytest.mark.parametrize("name", DETERMINISTIC)
def test_deterministic_corruptions_match_cifar10_c(name, severity, clean, published):
    error = rmse(levels(corrupt(clean, name, severity)), published[name, severity])
    assert error < (5 if name == "jpeg_compression" else 0.5)


@every_severity
@pytest.mark.parametrize("name", RANDOM)
def test_cifar10_c_looks_like_one_of_our_draws(name, severity, clean, published):
    def statistics(images):
        change = images - levels(clean)
        roughness = [images.diff(dim=axis).abs().mean((1, 2, 3)) for axis in (2, 3)]
        return torch.stack([change.mean((1, 2, 3)), change.std((1, 2, 3)), *roughness], 1)

    ours = statistics(levels(corrupt(clean.expand(200, -1, -1, -1), name, severity)))
    distance = (statistics(published[name, severity]) - ours.mean(0)) / ours.std(0)
    # Over all 180 statistics, a true draw exceeds 4 about once in 100. The published shot noise at
    # severity 5 comes close, as it does against numpy's own Poisson sampler.
    assert distance.abs().max() < 4


@every_severity
def test_some_angle_reproduces_the_published_motion_blur(severity, clean, published):
    draws = levels(corrupt(clean.expand(200, -1, -1, -1), "motion_blur", severity))
    assert rmse(draws, published["motion_blur", severity]).min() < 0.5


@pytest.mark.parametrize(
    ("shape", "sigma"), [((32, 32), 0.04), ((64, 200), 0.04), ((65, 65), 0.08), ((224, 224), 0.08)]
)
def test_the_shorter_side_picks_the_constants(shape, sigma):
    noisy = corrupt(torch.full((8, 3, *shape), 0.5), "gaussian_noise", 1)
    assert noisy.std() == pytest.approx(sigma, rel=0.02)
    assert noisy.mean() == pytest.approx(0.5 - 0.5 / 255, abs=1e-3)
    assert abs(stats.kurtosis(noisy.flatten())) < 0.1


@pytest.mark.parametrize(("level", "severity", "photons"), [(5, 1, 60), (100, 3, 12), (200, 5, 3)])
def test_shot_noise_is_poisson(level, severity, photons):
    noisy = corrupt(torch.full((1, 3, 224, 224), level / 255), "shot_noise", severity)
    counts = (noisy * photons).round().long().flatten()
    cdf = counts.bincount(minlength=photons + 1).cumsum(0)[:photons] / len(counts)
    np.testing.assert_allclose(cdf, stats.poisson.cdf(range(photons), level / 255 * photons), atol=0.005)


def test_impulse_noise_is_half_salt_and_half_pepper():
    noisy = levels(corrupt(torch.full((1, 3, 224, 224), 0.4), "impulse_noise", 5))
    shares = [(noisy == level).double().mean().item() for level in (0, 102, 255)]
    assert shares == pytest.approx([0.135, 0.73, 0.135], abs=0.004)


def test_defocus_blur_averages_a_disc():
    images = pictures(1, 1, 70, 90)
    disc = np.hypot(*np.mgrid[-3:4, -3:4]) <= 3
    expected = ndimage.correlate(images[0, 0].double().numpy(), disc / disc.sum(), mode="mirror")
    assert_truncation_of(corrupt(images, "defocus_blur", 1), expected)


def test_zoom_blur_matches_scipy():
    image = pictures(1, 1, 71, 90)
    layers = [plane := image[0, 0].double().numpy()]
    for factor in np.arange(1, 1.31, 0.03):
        h, w = math.ceil(71 / factor), math.ceil(90 / factor)
        big = ndimage.zoom(plane[(71 - h) // 2 :, (90 - w) // 2 :][:h, :w], factor, order=1, mode="nearest")
        layers.append(big[(big.shape[0] - 71) // 2 :, (big.shape[1] - 90) // 2 :][:71, :90])
    assert_truncation_of(corrupt(image, "zoom_blur", 5), np.mean(layers, 0))


def test_brightness_raises_the_hsv_value():
    images = pictures(1, 3, 70, 70)
    images[..., 0] = 0
    hsv = rgb_to_hsv(images.permute(0, 2, 3, 1).double().numpy())
    hsv[..., 2] = np.minimum(hsv[..., 2] + 0.3, 1)
    assert_truncation_of(corrupt(images, "brightness", 3).permute(0, 2, 3, 1), hsv_to_rgb(hsv))


@pytest.mark.parametrize(("severity", "scale"), [(1, 0.6), (2, 0.5), (3, 0.4), (4, 0.3), (5, 0.25)])
def test_pixelate_matches_pillow(severity, scale):
    # At these sides no pixel is centred on a box's edge, where float error picks Pillow's box.
    image = pictures(1, 1, 224, 96)
    photo = Image.fromarray(levels(image)[0, 0].byte().numpy())
    expected = photo.resize((int(96 * scale), int(224 * scale)), Image.BOX).resize(photo.size, Image.BOX)
    np.testing.assert_allclose(levels(corrupt(image, "pixelate", severity))[0, 0], expected, atol=1)


@pytest.mark.parametrize("sigma", [0.4, 1.5, 30])
@pytest.mark.parametrize(("border", "mode"), [("edge", "nearest"), ("symmetric", "reflect")])
def test_gaussian_blur_matches_scipy(sigma, border, mode):
    images = pictures(2, 1, 30, 41)
    expected = ndimage.gaussian_filter(images.numpy(), (0, 0, sigma, sigma), mode=mode)
    np.testing.assert_allclose(gaussian_blur(images, sigma, border), expected, atol=1e-5)


def test_a_streak_trails_on_one_side():
    dot = torch.zeros(2, 1, 15, 15)
    dot[..., 7, 7] = 1
    weights = np.exp(-(np.arange(5) ** 2) / 8)
    expected = np.zeros((2, 1, 15, 15))
    expected[0, 0, 7, 7:2:-1] = expected[1, 0, 7:12, 7] = weights / weights.sum()
    np.testing.assert_allclose(streak(dot, 2, 2.0, torch.tensor([0.0, -90.0])), expected, atol=1e-6)


def test_glass_sweep_equals_copying_pixel_by_pixel():
    jumps = np.pad(np.random.default_rng(0).integers(-2, 9, 500), 10)
    expected = list(range(len(jumps)))
    for place in reversed(range(len(jumps))):
        expected[place] = expected[place + jumps[place]]
    assert _sweep_sources(torch.from_numpy(jumps)[None])[0].tolist() == expected


def test_elastic_tilt_moves_three_corners_by_their_nudges():
    nudges = torch.tensor([[[2.0, -1], [-3, 2], [1, 3]]])
    x, y = _affine_sources(torch.arange(40.0), torch.arange(30.0)[:, None], nudges)
    for corner, nudge in zip([(30, 25), (30, 5), (10, 5)], nudges[0], strict=True):
        column, row = (torch.tensor(corner) + nudge).long()
        assert (x[0, row, column].item(), y[0, row, column].item()) == pytest.approx(corner, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("side", [8, 65])
@pytest.mark.parametrize(
    "name",
    ["defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "contrast", "elastic_transform", "pixelate"],
)
def test_a_flat_image_keeps_its_level(name, side, dtype):
    flat = (torch.arange(0, 256, 5) / 255).to(dtype)[:, None, None, None].expand(-1, 1, side, side)
    assert torch.equal(levels(corrupt(flat, name, 3)), levels(flat))


@every_name
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    shape=st.tuples(st.integers(0, 3), st.sampled_from([1, 3]), st.integers(1, 100), st.integers(1, 100)),
    severity=st.sampled_from(SEVERITIES),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_any_size_gives_8_bit_images_and_leaves_the_input_alone(name, shape, severity, dtype):
    images = pictures(*shape).to(dtype)
    result = corrupt(images, name, severity)
    assert (result.shape, result.dtype) == (images.shape, dtype)
    torch.testing.assert_close(result.double() * 255, levels(result).clamp(0, 255), atol=1e-4, rtol=0)
    assert torch.equal(images, pictures(*shape).to(dtype))


@every_name
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_autocast_change_nothing(name, dtype):
    images = pictures(2, 3, 32, 32)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        result = corrupt(images.to(dtype), name, 3)
    assert result.dtype == dtype
    assert torch.equal(result, corrupt(images, name, 3).to(dtype))


@every_name
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 67, 75)])
def test_a_sample_does_not_depend_on_its_batch(name, shape, monkeypatch):
    images = pictures(7, *shape)
    whole = corrupt(images, name, 4, seed=5)
    assert torch.equal(corrupt(images[[6, 2]], name, 4, seed=5, index=[6, 2]), whole[[6, 2]])
    monkeypatch.setattr(corruptions, "_CPU_CHUNK", 1)
    assert torch.equal(corrupt(images, name, 4, seed=5, index=torch.arange(7)), whole)


@pytest.mark.parametrize("name", RANDOM)
def test_seed_and_index_change_the_draw(name):
    image = pictures(1, 3, 70, 70)
    keys = [(0, 0), (0, 1), (1, 0), (-1, 0), (2**32, 0)]
    results = torch.cat([corrupt(image, name, 5, seed, [index]) for seed, index in keys])
    assert len(results.unique(dim=0)) == len(keys)


def test_global_generators_are_left_alone():
    def states():
        return torch.get_rng_state().tolist(), repr(np.random.get_state()), random.getstate()

    before = states()
    for name in NAMES:
        corrupt(pictures(2, 3, 16, 16), name, 3)
    assert states() == before


@every_name
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_pixel_spoils_its_own_image_only(name, value):
    images = pictures(3, 3, 16, 16)
    expected = corrupt(images, name, 3)
    images[1, 0, 0, 0] = value
    result = corrupt(images, name, 3)
    assert result[1].isnan().all()
    assert torch.equal(result[::2], expected[::2])


@every_name
def test_other_channel_counts(name):
    images = pictures(2, 5, 16, 16)
    if name in COLOUR_ONLY:
        with pytest.raises(ValueError, match="1 or 3 channels"):
            corrupt(images, name, 3)
    else:
        assert (corrupt(images, name, 3) != images).flatten(2).any(2).all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@every_name
@pytest.mark.parametrize("side", [32, 224])
def test_cuda_agrees_with_the_cpu(name, side):
    images = pictures(4, 3, side, side)
    result = corrupt(images.cuda(), name, 3)
    assert result.is_cuda
    assert rmse(levels(result.cpu()), levels(corrupt(images, name, 3))).max() < 0.2


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(3, 8, 8), r"images\[None\]"),
        (torch.zeros(1, 3, 0, 8), r"\(B, C, H, W\)"),
        (torch.zeros(1, 8, 8, 3), "channels last"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), "by 255"),
        (torch.full((1, 3, 8, 8), -0.5), "normalisation"),
        (torch.tensor([math.nan, 255]).view(2, 1, 1, 1), r"span \[255, 255\]"),
    ],
)
def test_bad_images_are_refused(images, message):
    with pytest.raises(ValueError, match=message):
        corrupt(images, "contrast", 1)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match=r"gaussian_noise, shot_noise.*jpeg_compression"):
        check("noise", 1)
    for severity in (0, 6, 2.0, True, "3"):
        with pytest.raises(ValueError, match="1, 2, 3, 4, 5"):
            check("fog", severity)
    with pytest.raises(ValueError, match="one entry per image"):
        corrupt(pictures(2, 3, 8, 8), "fog", 1, index=[0])
    with pytest.raises(TypeError, match="ndarray"):
        corrupt(np.zeros((1, 3, 8, 8)), "fog", 1)


def test_float_error_from_undoing_a_normalisation_is_accepted():
    images = torch.tensor([-1e-6, 1 + 1e-6]).view(2, 1, 1, 1)
    assert corrupt(images, "contrast", 1).flatten().tolist() == [0, 1]
