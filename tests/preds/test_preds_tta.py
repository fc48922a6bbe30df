"""`tta_streamed` beside `tta`, under the same seed."""

import warnings

import numpy as np
import pytest
import torch
from fastai.metrics import accuracy, accuracy_multi, mae
from fastai.torch_core import set_seed
from fastai.vision.all import (
    Brightness,
    Contrast,
    DataBlock,
    Dihedral,
    Flip,
    FlipItem,
    ImageBlock,
    IntToFloatTensor,
    Learner,
    MaskBlock,
    PILImage,
    RandomErasing,
    RandomResizedCrop,
    RandTransform,
    Resize,
    TensorImage,
    ToTensor,
    Transform,
    aug_transforms,
)
from preds_learners import Batches, assert_same, multi_label, points, quiet, regression, throw, vision

import fastai_memsafe.preds.tta  # noqa: F401
from fastai_memsafe.preds.metrics import ReduceMetrics
from fastai_memsafe.preds.outputs.to_disk import ToDisk
from fastai_memsafe.preds.reducers import ConfusionCounts


def augmented(make=vision):
    return make(item_tfms=RandomResizedCrop(8), batch_tfms=aug_transforms())


def seeded(fn, **options):
    set_seed(3)
    return fn(**options)


@pytest.mark.parametrize("options", [{}, {"n": 1, "beta": 0.7}, {"n": 2, "beta": None}, {"n": 3, "use_max": True}])
def test_the_same_seed_gives_ttas_numbers(options):
    learn = augmented()
    assert_same(seeded(learn.tta_streamed, **options), seeded(learn.tta, **options))
    assert learn.dls.valid.dataset.split_idx == 1


def test_the_passes_are_augmented():
    learn = augmented()
    (blend, plain), _ = learn.tta_streamed(beta=None)
    assert_same(plain, learn.get_preds()[0])
    assert not torch.allclose(blend, plain, atol=1e-4)


def test_a_given_loader_with_workers_and_other_transforms():
    learn = vision()
    tfms = {"item_tfms": [ToTensor], "batch_tfms": [IntToFloatTensor, *aug_transforms()]}
    options = {"dl": learn.dls.valid.new(num_workers=2), "n": 2, **tfms}
    assert_same(seeded(learn.tta_streamed, **options), seeded(learn.tta, **options))


def test_the_training_set_gets_a_plain_pass_too():
    learn = augmented()
    (_, plain), _ = learn.tta_streamed(0, n=1, beta=None)
    assert_same(plain, learn.get_preds(dl=learn.dls.test_dl(learn.dls.train.items, with_labels=True))[0])
    assert learn.dls.train.dataset.split_idx == 0


@pytest.mark.parametrize(
    "make, metric, on_preds",
    [
        (vision, accuracy, accuracy),
        (multi_label, accuracy_multi, lambda *result: accuracy_multi(*result, sigmoid=False)),
        (regression, mae, mae),
    ],
)
def test_metrics_judge_the_blend(make, metric, on_preds):
    (preds, targs), scores = augmented(make).tta_streamed(n=2, reducer=[None, ReduceMetrics(metric)])
    assert list(scores.values()) == pytest.approx([on_preds(preds, targs).item()])


def test_losses_and_counts_are_those_of_the_blend():
    (preds, targs), losses, counts = augmented().tta_streamed(reducer=[None, lambda b: b.losses, ConfusionCounts()])
    assert_same(losses, torch.nn.functional.nll_loss(preds.log(), targs, reduction="none"))
    assert counts.trace() == (preds.argmax(1) == targs).sum()
    with pytest.raises(ValueError, match="beta"):
        augmented().tta_streamed(beta=None, reducer=lambda batch: batch.losses)


def test_resuming(tmp_path):
    learn, seen = vision(), Batches()

    def stop_late(batch):
        return throw(KeyboardInterrupt())() if batch.number == 1 else batch.idxs

    with pytest.raises(KeyboardInterrupt):
        learn.tta_streamed(n=2, reducer=[ToDisk(tmp_path), stop_late])
    with pytest.raises(ValueError, match="settings differ"):
        learn.tta_streamed(n=3, reducer=ToDisk(tmp_path, resume=True))
    saved = learn.tta_streamed(n=2, reducer=ToDisk(tmp_path, resume=True), cbs=seen)
    assert seen.numbers == [2, 2, 2]
    assert_same(saved.preds, learn.tta(n=2)[0])


def perfect_segmenter(shape=(8, 8), **tfms):
    "Its masks are the white pixels of random images."
    masks = np.random.default_rng(0).integers(0, 2, (20, *shape), dtype=np.uint8)
    block = DataBlock(
        (ImageBlock, MaskBlock(["no", "yes"])), get_x=lambda i: masks[i] * 255, get_y=lambda i: masks[i], **tfms
    )
    model = torch.nn.Conv2d(1, 2, 1)
    model.load_state_dict(
        {"weight": torch.tensor([[-26.0], [26.0]])[..., None, None], "bias": torch.tensor([13.0, -13.0])}
    )
    return quiet(Learner(block.dataloaders(range(20), bs=4, num_workers=0, device="cpu"), model))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_tfms": [Dihedral(p=1.0), Flip()]},
        {"item_tfms": FlipItem()},
        {"shape": (8, 12), "batch_tfms": Flip()},
        {"shape": (8, 12), "item_tfms": Resize(8), "batch_tfms": Flip()},
    ],
)
def test_masks_are_turned_back_before_they_are_blended(options):
    (augmented, plain), _ = seeded(perfect_segmenter(**options).tta_streamed, n=3, beta=None)
    assert_same(augmented, plain)


@pytest.mark.parametrize("tfms", [{"batch_tfms": aug_transforms()}, {"item_tfms": RandomResizedCrop(8)}])
def test_what_cannot_be_undone_in_a_mask_is_refused_and_the_remedy_works(tfms):
    learn = perfect_segmenter(**tfms)
    with pytest.raises(ValueError, match="cannot undo"):
        learn.tta_streamed()
    remedy = {"item_tfms": [Resize(8), ToTensor], "batch_tfms": [IntToFloatTensor, Flip(), Brightness()]}
    preds, targs = learn.tta_streamed(n=2, **remedy)
    assert torch.equal(preds.argmax(1), targs)


class Own(RandTransform):
    order = 20  # after the pixels are floats

    def __init__(self, fn, p=0.5):
        super().__init__(p=p)
        self.fn = fn

    def encodes(self, x: TensorImage):
        return self.fn(x)


class OwnItem(Transform):
    "It draws from a generator of its own, as albumentations does."

    split_idx = 0

    def __init__(self, fn):
        super().__init__()
        self.fn, self.rng = fn, np.random.default_rng(0)

    def encodes(self, x: PILImage):
        return PILImage.create(self.fn(np.array(x), self.rng))


@pytest.mark.parametrize(
    "tfms",
    [
        {"batch_tfms": Own(lambda x: x.flip(-1), p=0.01)},
        {"batch_tfms": Own(lambda x: x.transpose(-1, -2))},
        {"batch_tfms": Own(lambda x: x.roll(1, -2))},
        {"item_tfms": OwnItem(lambda x, rng: x[::-1].copy() if rng.random() < 0.3 else x)},
    ],
)
def test_a_transform_of_ones_own_that_moves_pixels_is_refused(tfms):
    with pytest.raises(ValueError, match="cannot undo `Own"):
        perfect_segmenter(**tfms).tta_streamed()


@pytest.mark.parametrize(
    "tfms",
    [
        {"batch_tfms": [Own(lambda x: x + torch.randn_like(x) / 100), Contrast(), RandomErasing(p=0.1, sh=0.1)]},
        {"batch_tfms": Own(lambda x: (8 * x + x.roll(1, -1) + x.roll(-1, -1)) / 10)},
        {"item_tfms": OwnItem(lambda x, rng: (x * rng.uniform(0.9, 1)).astype(np.uint8))},
    ],
)
def test_a_transform_of_ones_own_that_leaves_pixels_in_place_is_used(tfms):
    learn = perfect_segmenter(**tfms)
    with warnings.catch_warnings(action="error"):
        preds, targs = seeded(learn.tta_streamed)
    assert torch.equal(preds.argmax(1), targs)


def test_what_cannot_be_augmented_is_refused():
    with pytest.raises(TypeError, match="Datasets"):
        points().tta_streamed()
    with pytest.raises(ValueError, match="at least 1"):
        vision().tta_streamed(n=0)
