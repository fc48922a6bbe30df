"""Streamed predictions on this package's own text loaders."""

import pytest
import torch
from fastai.interpret import ClassificationInterpretation
from fastai.learner import AvgLoss
from preds_learners import Batches, assert_same, language_model, on_store, throw

from fastai_memsafe.all import LazyLMDataLoader, ReduceMetrics, StreamedInterpretation, ToDisk, TopLosses


def everything(batch):
    return batch.preds, batch.targs, batch.decoded, batch.losses


@pytest.mark.parametrize("ds_idx", [0, 1])
@pytest.mark.parametrize("is_lm", [False, True])
def test_results_equal_get_preds(is_lm, ds_idx, tmp_path):
    learn = on_store(tmp_path, is_lm)
    ours = learn.get_preds_streamed(ds_idx, reducer=everything)
    assert learn.dls.train.epoch == 0
    assert_same(ours, learn.get_preds(ds_idx=ds_idx, reorder=not is_lm, with_decoded=True, with_loss=True))


@pytest.mark.parametrize("n_tokens", [19, 20])
def test_a_language_models_loss_is_a_mean_over_tokens(n_tokens):
    learn = language_model(dl_type=LazyLMDataLoader)
    dl = LazyLMDataLoader([torch.arange(n_tokens) % 7], bs=1, seq_len=9)
    scores, losses = learn.get_preds_streamed(dl=dl, reducer=[ReduceMetrics(AvgLoss()), lambda b: b.token_losses])
    assert scores["loss"] == pytest.approx(float(losses.mean()))
    last_batch_is_full = n_tokens == 19
    assert (scores["loss"] == pytest.approx(learn.validate(dl=dl)[0])) == last_batch_is_full


def test_a_window_leads_back_to_its_document(tmp_path):
    learn = on_store(tmp_path, is_lm=True)
    (_, worst), firsts = learn.get_preds_streamed(reducer=[TopLosses(5), lambda batch: batch.inputs[:, 0]])
    items, offsets = learn.dls.valid.locate(worst)
    assert [learn.dls.valid.items[i][offset] for i, offset in zip(items, offsets, strict=True)] == list(firsts[worst])


@pytest.mark.parametrize("is_lm", [False, True])
def test_resuming_needs_the_same_split(is_lm, tmp_path):
    learn, fields, seen = on_store(tmp_path, is_lm), ("inputs", "preds"), Batches()
    with pytest.raises(KeyboardInterrupt):
        learn.get_preds_streamed(reducer=ToDisk(tmp_path / "a", fields), cbs=Batches({2: throw(KeyboardInterrupt())}))
    to_disk = ToDisk(tmp_path / "a", fields, resume=True)
    with pytest.raises(ValueError, match="items differ"):
        learn.get_preds_streamed(dl=on_store(tmp_path, is_lm, split_seed=1).dls.valid, reducer=to_disk)
    saved = on_store(tmp_path, is_lm).get_preds_streamed(reducer=to_disk, cbs=seen)
    inputs, preds, _ = learn.get_preds(with_input=True, reorder=not is_lm)
    assert seen.numbers[0] == (0 if is_lm else 2)
    assert_same((list(saved.inputs), saved.preds), (list(inputs), preds))


def test_resuming_compares_the_items_of_a_dataset_that_is_no_store(tmp_path):
    learn, docs = language_model(dl_type=LazyLMDataLoader), [torch.arange(9) for _ in range(30)]
    learn.get_preds_streamed(dl=LazyLMDataLoader(docs, bs=4, seq_len=9), reducer=ToDisk(tmp_path))
    docs[-1] = docs[-1].flip(0)
    with pytest.raises(ValueError, match="items differ"):
        learn.get_preds_streamed(dl=LazyLMDataLoader(docs, bs=4, seq_len=9), reducer=ToDisk(tmp_path, resume=True))


def test_interpretation(tmp_path):
    learn = on_store(tmp_path, is_lm=False)
    ours, stock = StreamedInterpretation.from_learner(learn), ClassificationInterpretation.from_learner(learn)
    assert ours.most_confused() == stock.most_confused()
    losses, idxs, items = ours.top_losses(3, items=True)
    assert_same((losses, idxs), stock.top_losses(3))
    assert_same(ours[idxs][-1], losses)
    assert len(items) == 3
    ours.plot_top_losses(3)
