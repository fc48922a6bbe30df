"""Learners that the first release exported must load and predict as they did then."""

from pathlib import Path

import pytest
import torch
from fastai.learner import load_learner

EXPORTS = Path(__file__).parent / "fixtures" / "exports_v1"


def first_logits(learn):
    learn.model.eval().reset()
    return learn.model(torch.tensor([[1, 2, 3]]))[0][0, -1, :3].tolist()


@pytest.mark.posix
def test_a_language_model_with_a_guard():
    learn = load_learner(EXPORTS / "language_model.pkl")
    assert learn.predict("A dull", 4, temperature=0.05) == "a dull film , and a"
    assert learn.memory_guard.options.limit == 64 * 1024**3 and learn.memory_guard.history.empty


@pytest.mark.posix
def test_a_classifier_with_a_torchmetric():
    learn = load_learner(EXPORTS / "classifier.pkl")
    texts = ["A dull film .", "A fine film ."]
    assert [learn.predict(text)[2][1].item() for text in texts] == pytest.approx([0.575, 0.566], abs=1e-3)
    assert learn.dls.vocab[1] == ["neg", "pos"] and type(learn.metrics[0]).__name__ == "TorchMetric"


def test_a_language_model_of_ready_made_ids():
    learn = load_learner(EXPORTS / "ready_made_ids.pkl")
    assert first_logits(learn) == pytest.approx([0.0109, 0.0080, -0.0102], abs=1e-4)
    with pytest.raises(ValueError, match="tokenizer"):
        learn.predict("a b")


def test_a_language_model_with_a_hugging_face_tokenizer():
    learn = load_learner(EXPORTS / "hugging_face.pkl")
    assert first_logits(learn) == pytest.approx([0.0150, 0.0350, -0.0060], abs=1e-4)
    assert learn.dls.test_dl(["a fine film"]).items[0].tolist() == [2, 4, 5]
