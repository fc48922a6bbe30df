"""Small learners of each kind that fastai ships, on generated data, and what the tests do with them."""

import traceback

import numpy as np
import pandas as pd
import torch
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.data.block import CategoryBlock, DataBlock, MultiCategoryBlock, RegressionBlock
from fastai.data.core import DataLoaders, Datasets, TfmdDL
from fastai.data.load import SkipItemException
from fastai.data.transforms import Categorize, IndexSplitter, ItemGetter
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, tabular_learner
from fastai.text.all import (
    AWD_LSTM,
    BaseTokenizer,
    LMDataLoader,
    Numericalize,
    Pad_Chunk,
    SortedDL,
    Tokenizer,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    language_model_learner,
    text_classifier_learner,
)
from fastai.torch_core import set_seed
from fastai.vision.all import Callback, DynamicUnet, ImageBlock, MaskBlock
from torch import nn

from fastai_memsafe.base.nests import leaves
from fastai_memsafe.text.rnn.factories import LazyTextDataLoaders

TINY_LSTM = {"emb_sz": 8, "n_hid": 8, "n_layers": 2}


def quiet(learn):
    learn.remove_cb(learn.progress)
    learn.logger = lambda *_: None
    return learn


class Points(torch.utils.data.Dataset):
    "`n` labelled points, of which those in `skip` raise `SkipItemException`."

    def __init__(self, n=23, skip=(), seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.x, self.y = torch.randn(n, 4, generator=generator), torch.randint(3, (n,), generator=generator)
        self.skip = set(skip)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        if i in self.skip:
            raise SkipItemException
        return self.x[i], self.y[i]


def points_dl(n=23, skip=(), bs=4, workers=0, seed=0, **kwargs):
    return TfmdDL(Points(n, skip, seed), bs=bs, num_workers=workers, **kwargs)


def points(model=None, loss_func=None, **kwargs):
    set_seed(0)
    model = model or nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(6, 3))
    dls = DataLoaders(points_dl(shuffle=True, drop_last=True, seed=1), points_dl(), device="cpu")
    return quiet(Learner(dls, model, loss_func=loss_func or CrossEntropyLossFlat(), **kwargs))


def _images(target_block, targets, size=8, **tfms):
    set_seed(0)
    images = np.random.randint(0, 255, (len(targets), size, size, 3), dtype=np.uint8)
    block = DataBlock(
        (ImageBlock, target_block),
        get_x=ItemGetter(0),
        get_y=ItemGetter(1),
        splitter=IndexSplitter(range(11)),
        **tfms,
    )
    return block.dataloaders(list(zip(images, targets, strict=True)), bs=4, num_workers=0, device="cpu")


def _convnet(dls, n_out):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 36, n_out)
    return quiet(Learner(dls, nn.Sequential(*layers)))


def vision(names=("cat", "dog", "eel"), **tfms):
    return _convnet(_images(CategoryBlock, [names[i % 3] for i in range(21)], **tfms), 3)


def multi_label(**tfms):
    return _convnet(_images(MultiCategoryBlock, [list("abc"[: 1 + i % 3]) for i in range(21)], **tfms), 3)


def regression(**tfms):
    return _convnet(_images(RegressionBlock, [i / 7 for i in range(21)], **tfms), 1)


def segmentation():
    masks = np.random.default_rng(0).integers(0, 3, (21, 8, 8), dtype=np.uint8)
    dls = _images(MaskBlock(["sky", "road", "car"]), list(masks))
    encoder = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 2, 1))
    return quiet(Learner(dls, DynamicUnet(encoder, 3, (8, 8))))


def _frame():
    set_seed(0)
    columns = {"user": np.random.randint(5, size=40), "item": np.random.randint(7, size=40)}
    return pd.DataFrame(columns | {"rating": np.random.rand(40), "label": np.random.choice(list("abc"), 40)})


def tabular():
    dls = TabularDataLoaders.from_df(
        _frame(), procs=[Categorify, Normalize], cat_names=["user"], cont_names=["rating"], y_names="label", bs=3
    )
    return quiet(tabular_learner(dls, layers=[5]))


def collab():
    return quiet(collab_learner(CollabDataLoaders.from_df(_frame(), bs=3), n_factors=4))


def _texts():
    set_seed(0)
    return [(list(np.random.choice(list("abcdefgh"), 3 + i * 7 % 19)), "pqr"[i % 3]) for i in range(31)]


def _classifier_of(dls):
    config = awd_lstm_clas_config | TINY_LSTM
    return quiet(text_classifier_learner(dls, AWD_LSTM, seq_len=5, config=config, pretrained=False))


def _language_model_of(dls):
    learn = language_model_learner(dls, AWD_LSTM, config=awd_lstm_lm_config | TINY_LSTM, pretrained=False)
    with torch.no_grad():
        for weight in learn.model.parameters():
            weight.normal_()  # large enough for a wrong hidden state to show
    return quiet(learn)


def text_classifier():
    tfms = [[ItemGetter(0), Numericalize(min_freq=1)], [ItemGetter(1), Categorize]]
    dsets = Datasets(_texts(), tfms, splits=[range(14), range(14, 31)])
    return _classifier_of(dsets.dataloaders(bs=4, dl_type=SortedDL, before_batch=Pad_Chunk(seq_len=5), num_workers=0))


def language_model(bs=4, dl_type=LMDataLoader):
    dsets = Datasets(_texts(), [[ItemGetter(0), Numericalize(min_freq=1)]], splits=[range(14), range(14, 31)])
    return _language_model_of(dsets.dataloaders(bs=bs, dl_type=dl_type, seq_len=9))


def on_store(folder, is_lm, split_seed=0):
    "A language model or a classifier on our own loaders, with their store in `folder`."
    frame = pd.DataFrame([(" ".join(words), label) for words, label in _texts()])
    options = {"valid_pct": 0.6, "seed": split_seed, "bs": 4, "seq_len": 9 if is_lm else 5, "num_workers": 0}
    tok = Tokenizer(BaseTokenizer())
    dls = LazyTextDataLoaders.from_df(frame, is_lm=is_lm, tok_tfm=tok, store=folder / "store", n_workers=0, **options)
    set_seed(0)
    return _language_model_of(dls) if is_lm else _classifier_of(dls)


KINDS = [vision, segmentation, multi_label, regression, tabular, collab, text_classifier]


class Batches(Callback):
    "Notes the number of each batch that is run, and calls `at[number]` before it. A resume's checks are left out."

    def __init__(self, at=None):
        self.numbers, self.at = [], at or {}

    def before_batch(self):
        if any(frame.f_code.co_name == "run_some" for frame, _ in traceback.walk_stack(None)):
            return
        self.at.get(self.iter, lambda: None)()
        self.numbers.append(self.iter)


def throw(error):
    def raise_it(*_):
        raise error

    return raise_it


def assert_same(actual, expected):
    "Two nests of tensors or arrays have the same types, shapes and, up to rounding, values."
    for ours, theirs in zip(leaves(actual), leaves(expected), strict=True):
        if ours is None or theirs is None:
            assert ours is theirs
        else:
            ours, theirs = (torch.from_numpy(np.asarray(value).copy()) for value in (ours, theirs))
            torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
