"""Learners that the first release exported must load and predict as they did then."""

from pathlib import Path

import pytest
from fastai.learner import load_learner

EXPORTS = Path(__file__).parent / "fixtures" / "exports_v1"


def test_a_language_model_with_a_guard():
    learn = load_learner(EXPORTS / "language_model.pkl")
    assert learn.predict("A dull", 4, temperature=0.05) == "a dull film , and a"
    assert learn.memory_guard.options.limit == 64 * 1024**3 and learn.memory_guard.history.empty


def test_a_classifier_with_a_torchmetric():
    learn = load_learner(EXPORTS / "classifier.pkl")
    texts = ["A dull film .", "A fine film ."]
    assert [learn.predict(text)[2][1].item() for text in texts] == pytest.approx([0.575, 0.566], abs=1e-3)
    assert learn.dls.vocab[1] == ["neg", "pos"] and type(learn.metrics[0]).__name__ == "TorchMetric"
