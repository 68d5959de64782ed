import torch

import lightning_xai as xai
from lightning_xai.modalities import Table


def test_a_sequence_of_another_length_is_masked_with_each_channels_mean():
    clean = xai.Inputs({"": torch.randn(64, 5, 2, generator=torch.Generator().manual_seed(0))})
    table, longer = Table(clean, lambda count: clean), xai.Inputs({"": torch.ones(3, 7, 2)})
    masked = table.mask(longer, ~table.valid(longer))
    torch.testing.assert_close(masked.values, clean.values.mean((0, 1)).expand(3, 7, 2))
    assert table.design(longer).shape == table.statistics(longer)["input"].shape == (3, 10)
