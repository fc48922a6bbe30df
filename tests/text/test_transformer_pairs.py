"""Pairs of texts, against `tok(a, b)`; and rows that are called by the user's own ids."""

import pandas as pd
import pytest
import torch
import transformers
from fastai.text.all import load_learner
from tokenizers import processors
from torch.testing import assert_close
from transformer_samples import CLS, SEP, bert, bert_tokenizer, gpt_tokenizer, learner, loaders, reviews

from fastai_memsafe.all import LazyTextDataLoaders, LazyTransformerDataLoaders, ToTable
from fastai_memsafe.loading.adapters import adapt
from fastai_memsafe.text.stored_dataset import Origins

WITH_SEGMENTS = ["input_ids", "token_type_ids", "attention_mask"]
DF = reviews(40, longest=14).assign(other=reviews(40, longest=14, seed=1).text[::-1].tolist())


def pair_tokenizer(family="bert", **settings):
    if family == "gpt":
        return gpt_tokenizer(pad_token="<|endoftext|>", **settings)
    tok = bert_tokenizer(**settings, **{"model_input_names": WITH_SEGMENTS} if family == "bert" else {})
    processor = processors.BertProcessing if family == "bert" else processors.RobertaProcessing
    tok.backend_tokenizer.post_processor = processor(("[SEP]", SEP), ("[CLS]", CLS))
    return tok


def assert_batches_are_the_tokenizers(dl, tok, df, max_len):
    order = iter(dl.items[i].number if isinstance(dl.items, Origins) else i for i in dl.get_idxs().tolist())
    for inputs, *_ in dl:
        own = df.iloc[[next(order) for _ in inputs["input_ids"]]]
        expected = tok(own.text.tolist(), own.other.tolist(), padding=True, truncation=True, max_length=max_len)
        assert {name: values.tolist() for name, values in inputs.items()} == dict(expected)


@pytest.mark.parametrize(("side", "max_len"), [("right", 16), ("right", 11), ("left", 16)])
@pytest.mark.parametrize("family", ["bert", "roberta", "gpt"])
def test_pairs_are_joined_and_truncated_as_the_tokenizer_does_it(family, side, max_len, tmp_path):
    tok, df = pair_tokenizer(family, padding_side=side, truncation_side=side), DF.copy()
    df.loc[3, "text"] = "w1 [SEP] w2"
    options = {"max_len": max_len, "bs": 4, "valid_pct": 0, "shuffle": False}
    dls = loaders("classify", tok, df, text_col=["text", "other"], label_col="label", store=tmp_path, **options)
    again = LazyTransformerDataLoaders.from_store(dls.store.path, task="classify", **options)
    for dl in (dls.train, again.train, again.test_dl(df), dls.test_dl(list(zip(df.text, df.other, strict=True)))):
        assert_batches_are_the_tokenizers(dl, tok, df, max_len)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_pairs_that_come_as_ids_keep_their_segments(family):
    tok, df = pair_tokenizer(family), DF[(DF.text != "") & (DF.other != "")]
    df = df.assign(ids=tok(df.text.tolist(), df.other.tolist(), padding=True).input_ids)
    dls = loaders("classify", tok, df, ids_col="ids", label_col="label", valid_pct=0, shuffle=False)
    assert_batches_are_the_tokenizers(dls.train, tok, df, 16)


def test_a_store_of_pairs_is_reused_and_appended_to(tmp_path):
    options = {"text_col": ["text", "other"], "label_col": "label", "store": tmp_path, "valid_pct": 0, "shuffle": False}
    assert len({loaders("classify", pair_tokenizer(), DF[:20], **options).store.id for _ in range(2)}) == 1
    grown = loaders("classify", pair_tokenizer(), DF, append=True, **options)
    assert_batches_are_the_tokenizers(grown.train, pair_tokenizer(), DF, 16)


def test_a_pairs_probabilities_are_those_of_transformers(tmp_path):
    tok, model = pair_tokenizer(), bert("ForSequenceClassification")
    learn = learner(loaders("classify", tok, DF, text_col=["text", "other"], label_col="label", path=tmp_path), model)
    learn.fit(1)
    learn.export()
    expected = model.eval()(**tok("w1 w2", "w40", return_tensors="pt")).logits[0].softmax(0)
    for each in (learn, load_learner(tmp_path / "export.pkl")):
        assert_close(each.predict(("w1 w2", "w40"))[2].as_subclass(torch.Tensor), expected)
    scoring = transformers.pipeline("text-classification", str(learn.save_pretrained(tmp_path / "saved")), device="cpu")
    assert scoring({"text": "w1 w2", "text_pair": "w40"})["score"] == pytest.approx(expected.max().item())
    with pytest.raises(TypeError, match="pair"):
        learn.predict("w1 w2")


def test_a_table_of_predictions_has_the_users_ids(tmp_path):
    df = DF.assign(id=[f"0{i}" for i in range(len(DF))])
    df.to_csv(file := tmp_path / "reviews.csv", index=False)
    options = {"name_col": "id", "task": "classify", "bs": 4, "seed": 1, "n_workers": 0}
    learn = learner(dls := LazyTransformerDataLoaders.from_files(file, bert_tokenizer(), **options))

    def names(dl):
        table = learn.get_preds_streamed(dl=dl, reducer=ToTable(tmp_path / "out.csv"))
        return pd.read_csv(table, dtype=str).item.tolist()

    assert names(dls.valid) == [df.id[origin.number] for origin in dls.valid.items]
    assert names(dls.test_dl(df[5:9])) == df.id[5:9].tolist() and names(dls.test_dl(file)) == df.id.tolist()
    assert names(dls.test_dl(df[5:7].drop(columns="id"))) == ["5", "6"]
    with pytest.raises(TypeError, match="name_col= has no effect"):
        loaders("causal", df=df, name_col="id")


def test_an_rnns_rows_have_the_users_ids_too():
    dls = LazyTextDataLoaders.from_df(DF.assign(id=range(100, 140)), name_col="id", bs=4, seed=1, n_workers=0)
    assert adapt(dls.valid).items.name(2) == 100 + dls.valid.items[2].number
