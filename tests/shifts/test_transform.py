"""A Transform gets whole batches, and what it gives depends on neither chunks nor sample counts."""

import functools

import pytest
import torch
from torch import nn
from torchvision.transforms import v2

import lightning_xai as xai
from tests.support import toys
from tests.support.trainers import scalars

ROWS = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))


def blank_a_random_half(x):
    x[torch.randperm(len(x))[: len(x) // 2]] = 0
    return x


def blank_the_first_half(x):
    x[: len(x) // 2] = 0
    return x


class First(xai.Audit):
    def observe(self, probe):
        first = probe.inputs.values[:, 0]
        return {"first": first, "kept": first == (probe.clean or probe).inputs.values[:, 0]}


def twins(fn, **options):
    samples = xai.evaluate(nn.Linear(3, 2), [ROWS], [First(**options)], {"t": xai.Transform(fn)}).samples
    return samples.query("split == 't'").pivot(index="index", columns="stat", values="value")


@pytest.mark.parametrize(
    ("fn", "kept"),
    [
        (lambda x: x[torch.randperm(len(x))], 1 / 64),
        (lambda x: x.roll(1, 0), 0),
        (lambda x: x - x.mean(0), 0),
        (lambda x: x + torch.randn(()), 0),
        (blank_a_random_half, 0.5),
        (blank_the_first_half, 0.5),
    ],
)
def test_a_function_of_the_whole_batch_has_its_effect_whatever_the_batches(fn, kept):
    whole, few = twins(fn), twins(fn, max_samples=7, chunk_size=5000)
    assert whole.kept.mean() == pytest.approx(kept, abs=0.07)
    assert whole["first"].nunique() > 40
    assert few.equals(whole.loc[few.index])


def test_a_function_of_each_sample_alone_is_called_once_for_a_batch():
    sizes = []
    found = twins(lambda x: sizes.append(len(x)) or 2 * x)
    assert found["first"].tolist() == (2 * ROWS[:, 0]).tolist()
    assert sizes[-1] == 400 and len(sizes) < 6


def test_twins_of_several_shapes_are_refused():
    crop = xai.Transform(lambda x: x[..., : int(torch.randint(8, 16, ()))])
    with pytest.raises(ValueError, match="several shapes"):
        scalars(toys.cnn(), toys.image_loader(), [xai.Calibration()], shifts={"crop": crop})


def test_a_shift_that_changes_nothing_is_said_to():
    shifts = {
        "idle": xai.Transform(lambda x: x.clamp(-9, 9)),
        "rare": xai.Transform(lambda x: x.clamp(-3, 3)),
    }
    with pytest.warns(UserWarning, match="changed no sample") as caught:
        xai.evaluate(nn.Linear(3, 2), [ROWS], [xai.Calibration()], shifts | {"copy": xai.Paired([ROWS])})
    assert [str(one.message).split("'")[1] for one in caught] == ["idle", "copy"]


class Tint(xai.PixelShift):
    def __init__(self, colour):
        self._colour = colour

    def apply(self, pixels, index, seed):
        return pixels * torch.as_tensor(self._colour).view(-1, 1, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda level: Tint(level),
        lambda level: Tint([level, 1.0, 1.0]),
        lambda level: Tint(torch.full((3,), level)),
        lambda level: xai.Transform(lambda x: x * level),
        lambda level: xai.Transform(eval(f"lambda x: x * {level}")),
        lambda level: xai.Transform(functools.partial(torch.mul, other=level)),
        lambda level: xai.Transform(v2.Compose([v2.GaussianBlur(3, level)])),
    ],
)
def test_runs_are_pooled_only_where_their_shifts_have_the_same_settings(make):
    reports = [
        xai.evaluate(toys.cnn(), toys.image_loader(4), [xai.Calibration()], {"s": make(level)})
        for level in (0.5, 0.5, 0.9)
    ]
    assert xai.compare(reports).stats.query("split == 's' and stat == 'confidence'").runs.tolist() == [2, 1]


def test_a_function_that_breaks_category_codes_is_refused_with_advice_that_works():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(4, 2), nn.Linear(7, 3)

        def forward(self, codes, numbers):
            return self.head(torch.cat([self.embed(codes).flatten(1), numbers], 1))

    def audited(fn):
        batch = {"codes": torch.arange(16).view(8, 2) % 4, "numbers": torch.randn(8, 3)}
        adapter = xai.Adapter(unpack=lambda batch: (batch, torch.arange(8) % 3))
        return xai.evaluate(Mixed(), [batch], [xai.Calibration(adapter=adapter)], {"x": xai.Transform(fn)})

    with pytest.raises(ValueError, match="is given 'codes'"):
        audited(lambda values: 2 * values)
    found = audited(lambda inputs: {**inputs, "numbers": 2 * inputs["numbers"]}).scalars()
    assert found["calibration/x/nll"] != found["calibration/id/nll"]
