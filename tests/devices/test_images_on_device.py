"""Cached image batches on a device."""

import numpy as np
import pytest
import torch
from fastai.vision.all import Categorize, Datasets, PILImage, Resize, ToTensor

from fastai_memsafe.all import cache_items


@pytest.mark.parametrize("pin_memory", [False, True])
def test_cached_batches_arrive_as_stock_ones_do(device, tmp_path, pin_memory):
    images = list(np.random.default_rng(0).integers(0, 256, (48, 30, 40, 3), np.uint8))
    fields = [[PILImage.create], [lambda image: int(image[0, 0, 0]) % 3, Categorize(vocab=[0, 1, 2])]]
    dataset = Datasets(images, fields, splits=[range(24), range(24, 48)])
    steps = [Resize(16, "squish"), ToTensor]
    stock = dataset.dataloaders(2, after_item=steps, device=device, num_workers=0, pin_memory=pin_memory)
    dls = cache_items(stock, tmp_path, n_workers=0)
    for ours, theirs in zip(dls.loaders, stock.loaders, strict=True):
        assert ours.has_threads
        for batch, expected in zip(list(ours), list(theirs), strict=True):  # all kept, so no memory may be used twice
            for part, stock_part in zip(batch, expected, strict=True):
                assert part.device == device and type(part) is type(stock_part)
                assert torch.equal(part.cpu(), stock_part.cpu())
