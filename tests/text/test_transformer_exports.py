"""Exported transformer learners must keep loading, and transformers must stay an extra.

The fixtures are exports of `learner(loaders(task))` with `model.hf_model = None`, since the pickle of a transformers
model holds for one version of that library only. Never make them again.
"""

from pathlib import Path

import pytest
import torch
from fastai.learner import load_learner
from torch.testing import assert_close
from transformer_samples import END, WORDS, bert, bert_tokenizer, gpt, gpt_tokenizer

EXPORTS = Path(__file__).parents[1] / "fixtures" / "transformer_exports_v1"


def load(task, hf_model):
    learn = load_learner(EXPORTS / f"{task}.pkl")
    learn.model.hf_model = hf_model
    return learn


@pytest.mark.posix  # the export holds a PosixPath
def test_a_causal_model():
    tok, model = gpt_tokenizer(), gpt()
    whole = model.generate(**tok("w1 w2", return_tensors="pt"), max_new_tokens=5, pad_token_id=END)[0]
    learn = load("causal", model)
    assert learn.predict("w1 w2", max_new_tokens=5) == tok.decode(whole, True)
    assert learn.dls.test_dl(["w1 w2"]).one_batch()[1][0, :3].tolist() == [WORDS.index("w2"), END, -100]


@pytest.mark.posix  # the export holds a PosixPath
def test_a_masked_model():
    model = bert()
    best = model(**bert_tokenizer()("w1 [MASK] w3", return_tensors="pt")).logits[0, 2].argmax()
    assert load("masked", model).predict("w1 [MASK] w3") == f"w1 {WORDS[best]} w3"


@pytest.mark.posix  # the export holds a PosixPath
def test_a_classifier():
    model, text = bert("ForSequenceClassification"), " ".join(WORDS[10:40])
    logits = model(**bert_tokenizer()(text, truncation=True, max_length=16, return_tensors="pt")).logits[0]
    label, _, probabilities = load("classify", model).predict(text)
    assert label == ["neg", "pos"][logits.argmax()]
    assert_close(probabilities.as_subclass(torch.Tensor), logits.softmax(0))


@pytest.mark.posix  # the export holds a PosixPath
def test_an_embedder():
    model = bert("Model")
    states = model(**bert_tokenizer()("w1 w2", return_tensors="pt")).last_hidden_state[0]
    assert_close(load("embed", model).predict("w1 w2"), states.mean(0))
