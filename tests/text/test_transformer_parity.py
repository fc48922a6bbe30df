"""Real weights give the numbers of plain transformers."""

import pandas as pd
import pytest
import torch
import transformers
from text_samples import paragraphs
from torch.nn.functional import cosine_similarity
from transformer_samples import learner, loaders, texts_of

pytestmark = pytest.mark.hub
DF = pd.DataFrame({"text": paragraphs(8), "label": ["a", "b"] * 4})


def tokenizer(name):
    try:
        transformers.AutoConfig.from_pretrained(name)
        return transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip("The Hugging Face hub cannot be reached.")


@torch.no_grad()
def test_distilgpt2s_loss_on_the_same_windows():
    tok = tokenizer(name := "distilbert/distilgpt2")
    learn = learner(loaders("causal", name, DF, max_len=48, bs=2), name)
    texts = sorted(texts_of(learn.dls.valid_ds, DF), key=DF.text.tolist().index)
    stream = torch.tensor([i for text in texts for i in [*tok(text).input_ids, tok.eos_token_id]])
    windows = [stream[None, start : start + 49] for start in range(0, len(stream) - 1, 48)]
    total = sum(learn.hf_model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in windows)
    assert learn.validate()[0] == pytest.approx(float(total) / (len(stream) - 1), rel=1e-5)
    assert learn.predict("The capital of", max_new_tokens=2).startswith("The capital of ")


@torch.no_grad()
def test_distilberts_masked_loss_and_class_probabilities():
    tok = tokenizer(name := "distilbert/distilbert-base-uncased")
    learn = learner(loaders("masked", tok, DF, max_len=32, bs=2), name)
    batch = learn.dls.collator(list(learn.dls.valid_ds))
    assert learn.validate()[0] == pytest.approx(learn.hf_model(**batch).loss.item(), rel=1e-5)
    best = learn.hf_model(**tok("A [MASK] day.", return_tensors="pt")).logits[0, 2].argmax()
    assert learn.predict("A [MASK] day.") == f"a {tok.decode(best)} day."

    learn = learner(loaders("classify", tok, DF, max_len=32, valid_pct=0.4, vocab=["a", "b"]), name)
    ours = learn.get_preds()[0]
    for text, probabilities in zip(texts_of(learn.dls.valid_ds, DF), ours, strict=True):
        ids = tok(text, truncation=True, max_length=32, return_tensors="pt").input_ids
        assert probabilities.tolist() == pytest.approx(learn.hf_model(ids).logits.softmax(1)[0].tolist(), abs=1e-5)


@torch.no_grad()
def test_minilms_vectors_at_any_batch_size():
    tok = tokenizer(name := "sentence-transformers/all-MiniLM-L6-v2")
    learn = learner(loaders("embed", tok, DF, max_len=64), name)
    rows = (tok(text, truncation=True, max_length=64, return_tensors="pt") for text in DF.text)
    expected = torch.cat([learn.hf_model(**row).last_hidden_state.mean(1) for row in rows])
    for bs in (3, 8):
        vectors = learn.get_preds_streamed(dl=learn.dls.valid.new(bs=bs), reducer=lambda batch: batch.preds)
        assert cosine_similarity(vectors, expected).min() >= 0.9999
        assert vectors.norm(dim=1).tolist() == pytest.approx([1] * 8)
