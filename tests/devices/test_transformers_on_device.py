"""A transformer learner on a device gives the numbers of the CPU."""

import sys
from pathlib import Path

import pytest
from fastai.text.all import Perplexity, accuracy
from torch.testing import assert_close

sys.path.append(str(Path(__file__).parents[1] / "text"))
from transformer_samples import bert, bert_tokenizer, learner, loaders


def test_a_masked_models_scores_and_predictions(device):
    def results(where):
        model = bert(attn_implementation="eager")
        learn = learner(loaders("masked", device=where), model, metrics=[Perplexity(), accuracy])
        learn.dls.show_batch(max_n=1)
        return list(learn.validate()), learn.predict("w1 [MASK] w3")

    (scores, text), (cpu_scores, cpu_text) = results(device), results("cpu")
    assert scores == pytest.approx(cpu_scores, rel=1e-3) and text == cpu_text


def test_vectors_of_rows_that_are_padded_on_the_left(device):
    def vectors(where):
        dls = loaders("embed", bert_tokenizer(padding_side="left"), device=where)
        return learner(dls, bert("Model", attn_implementation="eager")).get_preds_streamed(reducer=lambda b: b.preds)

    assert_close(vectors(device), vectors("cpu"), rtol=1e-3, atol=1e-3)


def test_the_model_is_tried_on_the_device_and_ranks_get_its_tensors(device, monkeypatch):
    model, seen, sent = bert(attn_implementation="eager"), set(), []
    model.bert.register_forward_pre_hook(lambda module, args: seen.add(module.device.type))
    learn = learner(loaders("masked", device=device), model, metrics=[Perplexity(), accuracy])
    stock = learn.to_detach
    monkeypatch.setattr(learn, "to_detach", lambda value: sent.append(value.device.type) or stock(value))
    learn.validate()
    assert seen == {device.type} and sent == [device.type] * len(learn.dls.valid)
