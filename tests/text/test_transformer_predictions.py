"""Streamed predictions on the transformer loaders."""

import pandas as pd
import pytest
import torch
from fastai.learner import AvgLoss
from transformer_samples import learner, loaders

from fastai_memsafe.all import ReduceMetrics, StreamedInterpretation, ToDisk, TopK
from fastai_memsafe.preds.outputs.to_table import ToTable


@pytest.mark.parametrize("task", ["causal", "masked"])
def test_a_language_models_losses_leave_out_ignored_targets(task):
    learn = learner(loaders(task))
    reducers = [lambda batch: (batch.losses, (batch.targs != -100).sum(1)), ReduceMetrics(AvgLoss()), TopK(2)]
    (losses, counts), scores, _ = learn.get_preds_streamed(reducer=reducers)
    assert scores["loss"] == pytest.approx(learn.validate()[0], rel=1e-5)
    assert scores["loss"] == pytest.approx(((losses * counts).sum() / counts.sum()).item(), rel=1e-5)


def test_a_classifier_gives_a_table_and_an_interpretation(tmp_path):
    learn = learner(loaders("classify"))
    table = pd.read_csv(learn.get_preds_streamed(reducer=ToTable(tmp_path / "out.csv")))
    preds, interp = learn.get_preds()[0], StreamedInterpretation.from_learner(learn)
    assert table.item.tolist() == list(map(str, learn.dls.valid.items))
    torch.testing.assert_close(torch.tensor(table[["neg", "pos"]].to_numpy()).float(), torch.as_tensor(preds))
    torch.testing.assert_close(interp[2:5][-1], interp.losses[2:5])
    assert interp.confusion_matrix().sum() == len(table)


def test_embeddings_go_to_disk_and_resume(tmp_path):
    learn = learner(loaders("embed"))
    for _ in range(2):
        saved = learn.get_preds_streamed(reducer=ToDisk(tmp_path, ["inputs", "preds"], resume=True))
    torch.testing.assert_close(torch.tensor(saved.preds), torch.as_tensor(learn.get_preds()[0]))
