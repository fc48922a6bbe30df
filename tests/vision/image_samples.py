"""Small folders of images, and ways to compare loaders."""

import random

import numpy as np
import torch
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    ImageBlock,
    RandomSplitter,
    Resize,
    get_image_files,
    parent_label,
)
from PIL import Image
from torch import nn

from fastai_memsafe.base.nests import leaves

SIZES = [(160, 120), (120, 160), (200, 100), (128, 128)]


def picture(seed, size):
    "Smooth, as a photo is, and different in every place."
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.BICUBIC)


def write_photos(folder, n=24, sizes=SIZES, ending="jpg"):
    for number in range(n):
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        picture(number, sizes[number // 2 % len(sizes)]).save(folder / "ab"[number % 2] / f"{number:03}.{ending}")
    return folder


def sorted_files(folder):
    return sorted(get_image_files(folder))


def loaders(folder, item_tfms=None, blocks=(ImageBlock, CategoryBlock), seed=1, bs=4, workers=0, **block):
    block = {"get_items": sorted_files, "get_y": parent_label, "splitter": RandomSplitter(1 / 3, seed)} | block
    tfms = Resize(32) if item_tfms is None else item_tfms
    return DataBlock(blocks, item_tfms=tfms, **block).dataloaders(folder, bs=bs, num_workers=workers)


def assert_same_batches(ours, theirs):
    ours, theirs = list(ours), list(theirs)
    assert len(ours) == len(theirs) > 0
    for mine, stock in zip(leaves(ours), leaves(theirs), strict=True):
        assert type(mine) is type(stock) and mine.dtype == stock.dtype and mine.stride() == stock.stride()
        assert torch.equal(mine.as_subclass(torch.Tensor), stock.as_subclass(torch.Tensor))


def item(dl, position, seed):
    "An item before the batch transforms, from a known state of the generator that fastai's crops use."
    dl.before_iter()
    random.seed(seed)
    return dl.do_item(position)


def gap(first, second):
    return np.abs(first.numpy().astype(float) - second.numpy()).mean()


def tiny_model(n_out=2):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, n_out))
