import torch
from torch.testing import assert_close

TARGET = torch.tensor([0, 1, 2, 1])


def assert_same_maps(maps, expected):
    assert expected.flatten(1).std(1).any()
    assert_close(maps / expected.abs().max(), expected / expected.abs().max(), atol=1e-4, rtol=1e-4)
