"""A transformer learner on a device gives the numbers of the CPU."""

import sys
from pathlib import Path

import pytest
import torch
from fastai.text.all import Callback, CancelFitException, Perplexity, accuracy, to_device
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from fastai_memsafe.text.transformer.deferred_logits import DeferredLogits

sys.path.append(str(Path(__file__).parents[1] / "text"))
from transformer_samples import bert, bert_tokenizer, gpt, learner, loaders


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


@pytest.mark.parametrize("task", ["masked", "causal"])
def test_the_chunked_loss_gives_the_gradients_of_the_whole_logits(device, task):
    def model():
        return (bert if task == "masked" else gpt)(attn_implementation="eager")

    learn, found = learner(loaders(task, device=device), inner := model()), {}

    def note(cb):
        assert isinstance(cb.pred, DeferredLogits) and cb.loss.device.type == device.type
        found.update({name: p.grad.cpu() for name, p in inner.named_parameters() if p.grad is not None})
        found.update(loss=cb.loss.detach().cpu(), batch=to_device((cb.x, cb.y), "cpu"))
        raise CancelFitException

    learn.fit(1, cbs=Callback(before_batch=lambda cb: cb.model.eval(), after_backward=note))
    (inputs, targets), plain = found.pop("batch"), model()
    loss = cross_entropy(plain(**inputs).logits.flatten(0, 1), torch.as_tensor(targets).flatten())
    loss.backward()
    expected = {name: p.grad for name, p in plain.named_parameters() if p.grad is not None} | {"loss": loss.detach()}
    assert_close(found, expected, rtol=1e-2, atol=1e-3)
