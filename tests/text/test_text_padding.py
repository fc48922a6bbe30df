"""An AWD-LSTM classifier on a Hugging Face tokenizer's ids: a text's scores are its own, whatever its batch."""

import pandas as pd
import pytest
import torch
from fastai.basics import DataLoader, DataLoaders, Learner
from text_samples import classifier
from tokenizers import processors
from torch.testing import assert_close
from transformer_samples import END, bert_tokenizer, gpt_tokenizer

from fastai_memsafe.all import LazyTextDataLoaders

TEXTS = ["w1 w2 " * 80, "w3 " * 72, "w4 w5", "", "unknown w6"]


def adds_its_padding_token():
    tok = gpt_tokenizer()
    template = processors.TemplateProcessing("<|endoftext|> $A <|endoftext|>", special_tokens=[("<|endoftext|>", END)])
    tok.backend_tokenizer.post_processor = template
    return tok


def loaders(tok):
    df = pd.DataFrame({"text": TEXTS * 4, "label": [0, 1] * 10})
    # Two whole chunks of seq_len: at other widths, stock fastai takes a short text's last state from the padding.
    return LazyTextDataLoaders.from_df(df, tok_tfm=tok, max_len=144, n_workers=0, num_workers=0, bs=4, seed=1)


@pytest.mark.parametrize("make", [bert_tokenizer, gpt_tokenizer, adds_its_padding_token])
def test_it_trains_on_empty_texts_and_scores_each_text_as_it_would_alone(make):
    learn = classifier(loaders(make()))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
        together, _ = learn.get_preds(dl=learn.dls.test_dl(TEXTS, bs=5))
        alone, _ = learn.get_preds(dl=learn.dls.test_dl(TEXTS, bs=1))
    assert all(parameter.isfinite().all() for parameter in learn.model.parameters())
    assert_close(together, alone)
    assert learn.model[0].pad_idx == learn.model[0].module.encoder.padding_idx == learn.dls.pad_id != 1


def test_no_learner_keeps_a_callback_of_ours():
    ours = classifier(loaders(bert_tokenizer()))
    other = Learner(DataLoaders(DataLoader([])), torch.nn.Linear(1, 1), loss_func=torch.nn.MSELoss())
    assert not [cb for cb in [*ours.cbs, *other.cbs] if type(cb).__module__.startswith("fastai_memsafe")]
