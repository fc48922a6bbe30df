"""Texts, stores and small learners for the text tests."""

import os
import random
from pydoc_data.topics import topics

import numpy as np
import pandas as pd
import torch
from fastai.text.all import (
    AWD_LSTM,
    Callback,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    language_model_learner,
    text_classifier_learner,
)

from fastai_memsafe.all import TokenStore

TINY = {"emb_sz": 16, "n_hid": 16, "n_layers": 1}


def paragraphs(n):
    "Real prose, of very different lengths."
    found = [part for name in sorted(topics) for part in topics[name].split("\n\n") if 30 < len(part) < 600]
    return random.Random(0).sample(found, n)


def frame(n=60):
    return pd.DataFrame(
        {
            "text": paragraphs(n),
            "label": [["neg", "pos", "mixed"][i % 3] for i in range(n)],
            "is_valid": [i % 4 == 0 for i in range(n)],
        }
    )


def write_folder(path, df):
    "`df` as `train/<label>/*.txt` and `valid/<label>/*.txt`."
    for i, row in enumerate(df.itertuples()):
        file = path / ("valid" if row.is_valid else "train") / row.label / f"{i:03}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(row.text, encoding="utf-8")
    return path


def counting_docs(lens):
    "Documents that together count from 0, so that each token tells where it came from."
    return list(torch.arange(int(sum(lens))).split(list(map(int, lens))))


def counting_store(path, lens):
    vocab = [str(i) for i in range(max(int(sum(lens)), 2))]
    return TokenStore.from_ids(counting_docs(lens), path, vocab, overwrite=True)


def words(store):
    return [[store.vocab[i] for i in store.ids(doc)] for doc in range(len(store))]


def store_bytes(store):
    return {name: (store.path / name).read_bytes() for name in [*store.manifest["files"], "manifest.json"]}


def assert_same_batches(ours, stock):
    ours, stock = list(ours), list(stock)
    assert len(ours) == len(stock)
    for our_batch, stock_batch in zip(ours, stock, strict=True):
        assert type(our_batch) is type(stock_batch)
        for a, b in zip(our_batch, stock_batch, strict=True):
            assert (type(a), a.dtype, a.shape, a.is_contiguous()) == (type(b), b.dtype, b.shape, True)
            np.testing.assert_array_equal(a.numpy(), b.numpy())


class Steps(Callback):
    "Prints each training step, and presses Ctrl-C at the one that STOP_AT names. So it is the same in every run."

    def before_batch(self):
        if self.training:
            if os.environ.get("STOP_AT") == (step := f"{self.epoch}.{self.iter}"):
                raise KeyboardInterrupt
            print(f"step {step}")


def steps_taken(capsys):
    return [line.split()[-1] for line in capsys.readouterr().out.splitlines() if line.startswith("step ")]


def lm_learner(dls, **kwargs):
    return language_model_learner(dls, AWD_LSTM, config=awd_lstm_lm_config | TINY, pretrained=False, **kwargs)


def classifier(dls, **kwargs):
    return text_classifier_learner(dls, AWD_LSTM, config=awd_lstm_clas_config | TINY, pretrained=False, **kwargs)
