"""The transformer loaders' batches, against what the plain tokenizer gives."""

import json
import pickle
import random
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from transformer_samples import (
    CLS,
    END,
    MASK,
    PAD,
    SEP,
    WORDS,
    as_lists,
    bert_tokenizer,
    gpt_tokenizer,
    loaders,
    reviews,
    texts_of,
)

from fastai_memsafe.all import LazyLMDataLoader, LazyTextDataLoaders, LazyTransformerDataLoaders, TokenStore
from fastai_memsafe.sampling import selections, token_stream
from fastai_memsafe.text import corpus, document_edges


def joined(dl, part):
    "The real tokens of all rows."
    return [i for x, y in dl for i in (x["input_ids"], y)[part][x["attention_mask"] == 1].tolist()]


@pytest.mark.parametrize(
    ("max_len", "valid_pct", "groups"), [(1, 0.25, 2**19), (7, 0.05, 4), (16, 0.5, 7), (5, 0.25, 1)]
)
def test_causal_windows_cover_every_token_once(max_len, valid_pct, groups, monkeypatch):
    monkeypatch.setattr(token_stream, "MAX_GROUPS", groups)
    if groups < 7:  # as for a store of many millions
        monkeypatch.setattr(corpus, "_KEPT_DOCS", 0)
        monkeypatch.setattr(selections, "_MOST_BITS", 0)
    df, tok = reviews(), gpt_tokenizer()
    dls = loaders("causal", max_len=max_len, valid_pct=valid_pct, shuffle=False)
    for dl in dls.loaders:
        inputs, targets = joined(dl, 0), joined(dl, 1)
        assert inputs[1:] == targets[:-1] and targets[-1] == END
        documents = " ".join(WORDS[i] for i in inputs).split(WORDS[END])
        assert Counter(map(str.strip, documents)) == Counter(texts_of(dl.dataset, df))
        assert all((y[x["attention_mask"] == 0] == -100).all() and y.shape[1] == max_len for x, y in dl)
    texts = df.text[:9].tolist()
    assert joined(dls.test_dl(texts), 1) == [i for text in texts for i in [*tok(text).input_ids, END]][1:]


def test_windows_are_shuffled_exactly_and_anew():
    dl = loaders("causal", drop_last=False).train
    first, second, in_order = ([row for x, _ in as_lists(d) for row in x] for d in (dl, dl, dl.new(shuffle=False)))
    assert sorted(first) == sorted(second) == sorted(in_order) and in_order != first != second


@pytest.mark.parametrize("task", ["causal", "masked", "classify"])
def test_an_epoch_depends_only_on_its_seed_and_number(task):
    dl = loaders(task).train
    copy, with_workers = pickle.loads(pickle.dumps(dl)), dl.new(num_workers=2)
    assert as_lists(dl) == as_lists(copy) == as_lists(with_workers)


def test_masked_windows_hold_every_token_once_inside_the_special_tokens():
    df, dl = reviews(), loaders("masked").valid
    text = []
    for x, y in dl:
        for row, length in zip(y.where(y != -100, x["input_ids"]).tolist(), x["attention_mask"].sum(1), strict=True):
            assert (row[0], row[length - 1]) == (CLS, SEP) and set(row[length:]) <= {PAD}
            text += row[1 : length - 1]
    documents = " ".join(WORDS[i] for i in text).split("[SEP]")
    assert Counter(map(str.strip, documents)) == Counter(texts_of(dl.dataset, df))


def test_masking_follows_berts_shares_and_spares_special_tokens():
    dl = loaders("masked", df=reviews(3000), max_len=32, bs=256).train
    x, y = (torch.cat(parts) for parts in zip(*((x["input_ids"], y) for x, y in dl), strict=True))
    hidden = y != -100
    assert (y[hidden] > MASK).all() and (x[hidden] >= MASK).all() and not (x[~hidden] == MASK).any()
    assert hidden.sum() / (hidden | (x > MASK)).sum() == pytest.approx(0.15, abs=0.007)
    assert (x[hidden] == MASK).float().mean() == pytest.approx(0.8, abs=0.02)
    assert (x[hidden] == y[hidden]).float().mean() == pytest.approx(0.1, abs=0.015)


def test_masks_are_new_in_each_epoch_and_fixed_in_validation():
    dls, other = loaders("masked", shuffle=False), loaders("masked", bs=3)
    assert as_lists(dls.train) != as_lists(dls.train)
    assert joined(dls.valid, 0) == joined(dls.valid, 0) == joined(other.valid, 0)
    assert len({tuple(dls.train_ds[0][1].tolist()) for _ in range(5)}) > 1
    assert dls.valid_ds[1][0].tolist() == dls.valid.one_batch()[0]["input_ids"][1].tolist()


@pytest.mark.parametrize("padding_side", ["left", "right"])
@pytest.mark.parametrize("truncation_side", ["left", "right"])
def test_rows_are_padded_and_truncated_as_the_tokenizer_would(padding_side, truncation_side):
    df, tok = reviews(), bert_tokenizer(padding_side=padding_side, truncation_side=truncation_side)
    dl = loaders("classify", tok).valid
    texts, order = texts_of(dl.dataset, df), iter(dl.get_idxs())
    for inputs, target in dl:
        own = [texts[next(order)] for _ in target]
        expected = tok(own, padding=True, truncation=True, max_length=16, return_tensors="pt")
        for name, values in inputs.items():
            assert type(values) is torch.Tensor and values.tolist() == expected[name].tolist()
        assert [dl.vocab[1][i] for i in target] == [df.label[df.text == text].item() for text in own]


def test_batches_are_grouped_by_length_and_no_length_is_always_dropped():
    dl = loaders("classify", df=reviews(203, longest=30), max_len=32, bs=8, valid_pct=0).train
    masks = [x["attention_mask"] for x, _ in dl]
    assert sum(mask.sum() for mask in masks) > 0.95 * sum(mask.numel() for mask in masks)
    seen = set()
    for epoch in range(4):
        dl.set_epoch(epoch)
        seen.update(dl.get_idxs().tolist())
    assert len(seen) == 203


@pytest.mark.parametrize(
    "name, content", [("a.csv", "id,text\n1,w1\n,\n3,w2\n"), ("a.csv", 'text\nw1\n""\nw2\n'), ("a.txt", "w1\n\nw2\n")]
)
def test_embedding_keeps_empty_rows(tmp_path, name, content):
    (file := tmp_path / name).write_text(content)
    options = {"bs": 2, "n_workers": 0, "max_len": 4}
    other = LazyTransformerDataLoaders.from_files(file, bert_tokenizer(), task="masked", valid_pct=0, **options)
    dls = LazyTransformerDataLoaders.from_files(file, bert_tokenizer(), task="embed", **options)
    assert len(other.store) == 2 and [len(dls.valid_ds[i][0]) for i in range(len(dls.valid_ds))] == [3, 2, 3]


def test_embedding_has_every_document_and_no_target(tmp_path):
    for i, text in enumerate(reviews(9).text):
        (tmp_path / f"{i}.txt").write_text(text)
    dls = LazyTransformerDataLoaders.from_folder(tmp_path, bert_tokenizer(), task="embed", bs=4, n_workers=0)
    assert [len(x["input_ids"]) for (x,) in dls.valid] == [4, 4, 1] and dls.task.max_len == 32


def test_a_store_without_the_tokenizers_settings_serves_as_it_is(tmp_path):
    "The first release kept only tokenizer.json and a padding id."
    for task, tok in [("masked", bert_tokenizer()), ("causal", gpt_tokenizer())]:
        dls = loaders(task, tok, store=tmp_path / task)
        manifest = json.loads((file := tmp_path / task / "manifest.json").read_text())
        del manifest["tokenizer"]["settings"], manifest["checksum"]
        file.write_text(json.dumps(manifest))
        old = LazyTransformerDataLoaders.from_store(file.parent, task=task, max_len=16, bs=4, seed=1, valid_pct=0.25)
        assert as_lists(old.valid) == as_lists(dls.valid)


def test_ready_made_ids_get_what_they_lack_and_no_more(tmp_path):
    def first_row(docs, tok, task):
        store = TokenStore.from_ids(docs, tmp_path / "ids", WORDS, overwrite=True)
        split = {} if task == "embed" else {"valid_pct": 0}
        dls = LazyTransformerDataLoaders.from_store(store, tok, task=task, bs=1, shuffle=False, **split)
        inputs = dls.train.one_batch()[0]
        return inputs["input_ids"][inputs["attention_mask"] == 1].tolist()

    for docs in ([[7, 8], [9]], [[7, 8, END], [9, END]]):
        assert first_row(docs, gpt_tokenizer(), "causal") == [7, 8, END, 9]
    assert first_row([[7, 8]], bert_tokenizer(), "embed") == [CLS, 7, 8, SEP]
    with pytest.raises(ValueError, match="another vocabulary"):
        first_row([[7, 8]], gpt_tokenizer(WORDS[::-1]), "causal")


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("translate", {}, "task must be one of"),
        ("masked", {"tok": gpt_tokenizer()}, "mask token"),
        ("causal", {"tok": gpt_tokenizer(eos_token=None)}, "no end token"),
        ("causal", {"tok": gpt_tokenizer(model_max_length=int(1e30)), "max_len": None}, "Pass max_len="),
        ("classify", {"max_len": 2}, "no room"),
        ("classify", {"tok": lambda texts: map(str.split, texts)}, "Hugging Face tokenizer"),
        ("causal", {"seq_len": 8}, "does not support seq_len=. Use max_len="),
        ("masked", {"mlm_probability": 0.2}, "Use mask_pct="),
        ("embed", {"valid_pct": 0.1}, "no split"),
        ("embed", {"valid_batches": 2}, "Leave valid_batches= out"),
        ("causal", {"label_col": "label"}, "label_col= has no effect"),
        ("causal", {"mask_pct": 0.2}, "mask_pct= has no effect.*task='masked'"),
        ("masked", {"y_block": object}, "y_block= has no effect"),
        ("classify", {"prompt": "query: "}, "prompt= has no effect"),
    ],
)
def test_bad_settings_are_refused_before_tokenizing(task, settings, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        loaders(task, **settings, store=tmp_path / "store")
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    "starts, ends", [([1], [1]), ([0], [0]), ([1], [0, 1]), ([0, 1, 2], [1]), ([0, 1, 2], [0, 1, 2])]
)
@pytest.mark.parametrize("task", ["causal", "masked"])
def test_each_document_has_one_start_and_one_end_whatever_it_came_with(
    task, starts, ends, is_large, tmp_path, monkeypatch
):
    if is_large:
        for module, name in [(document_edges, "_KEPT_FROM"), (document_edges, "_MOST_TOKENS"), (corpus, "_KEPT_DOCS")]:
            monkeypatch.setattr(module, name, 0)
        monkeypatch.setattr(document_edges, "_DOCS_AT_ONCE", 7)
    draw, tok = random.Random(0), bert_tokenizer()
    texts = [[draw.randrange(6, 60) for _ in range(draw.randrange(9))] for _ in range(40)]
    padding = [[PAD] * draw.randrange(3 if len(ends) > 2 else 1) for _ in texts]
    docs = [
        [CLS] * draw.choice(starts) + text + [SEP] * draw.choice(ends) + pad
        for text, pad in zip(texts, padding, strict=True)
    ]
    store = TokenStore.from_ids(docs, tmp_path, WORDS, pad_id=PAD)
    dl = LazyTransformerDataLoaders.from_store(store, tok, task=task, max_len=5, bs=3, valid_pct=0.5, seed=1).valid
    own = sorted(origin.number for origin in dl.dataset.documents.items)
    if task == "causal":
        assert joined(dl, 0) == [i for doc in own for i in [CLS, *texts[doc], SEP]][:-1]
    else:
        rows = [y.where(y != -100, x)[1:-1].tolist() for x, y in dl.dataset]
        assert sum(rows, []) == [i for doc in own for i in [*texts[doc], SEP]][:-1]


def test_texts_that_spell_their_end_token_do_not_get_another():
    df = pd.DataFrame({"text": ["w0 w1" + " <|endoftext|>" * (i < 97) for i in range(100)]})
    dls = loaders("causal", df=df, valid_pct=0, shuffle=False)
    assert joined(dls.train, 1) == ([6, 7, END] * 100)[1:]
    assert joined(dls.test_dl(df.text[96:98].tolist()), 1) == [7, END, 6, 7, END]


@pytest.mark.parametrize("task", ["causal", "embed"])
def test_several_columns_are_joined_by_a_blank_line(task):
    tok = gpt_tokenizer()
    tok.add_tokens(["\n\n"])
    df = pd.DataFrame({"title": ["w0"] * 8, "body": ["w1 w2"] * 8})
    dls = loaders(task, tok, df, text_col=["title", "body"], bs=1, max_len=4)
    expected = tok("w0\n\nw1 w2").input_ids
    assert dls.store[0].tolist() == dls.test_dl(df[:1]).one_batch()[0]["input_ids"][0].tolist() == expected


def test_token_tags_do_not_pass_for_several_labels():
    with pytest.raises(ValueError, match="a tag for each token"):
        loaders("classify", df=reviews().assign(label=[["O", "NAME", "O"]] * 60))
    assert loaders("classify", df=reviews().assign(label=[["b", "a"]] * 60)).c == 2


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("make_tokenizer", [bert_tokenizer, lambda **s: gpt_tokenizer(pad_token="<|endoftext|>", **s)])
def test_padding_in_given_ids_is_not_text(make_tokenizer, side):
    tok, df = make_tokenizer(padding_side=side), reviews(longest=12)
    df["ids"] = tok(df.text.tolist(), padding="max_length", max_length=32).input_ids
    given, tokenized = (loaders("classify", tok, df, bs=1, **source).valid for source in ({"ids_col": "ids"}, {}))
    assert sorted(as_lists(given)) == sorted(as_lists(tokenized))


@pytest.mark.parametrize("task", ["causal", "classify"])
def test_another_sampler_gets_the_stores_by_their_weights(task, tmp_path):
    tok = gpt_tokenizer()
    stores = [
        TokenStore.from_texts([f"{w} " * 30] * n, tmp_path / w, tok, n_workers=0) for w, n in (("w0", 90), ("w1", 10))
    ]
    labels = {"labels": [0, 1] * 50} if task == "classify" else {}
    dls = LazyTransformerDataLoaders.from_store(stores, task=task, weights=[1, 9], bs=4, valid_pct=0, **labels)
    loader = torch.utils.data.DataLoader(dls.train_ds, 4, shuffle=True, collate_fn=dls.collator)
    counts = torch.cat([batch["input_ids"].flatten() for batch in loader]).bincount()
    assert counts[7] / counts[6:].sum() == pytest.approx(0.9, abs=0.02)


def test_the_blocks_of_one_huge_text_get_no_end_tokens(tmp_path):
    (tmp_path / "book.txt").write_text("w1 w2 w3\n" * 40_000)
    options = {"task": "causal", "format": "blocks", "valid_pct": 0, "bs": 512, "shuffle": False, "n_workers": 0}
    dls = LazyTransformerDataLoaders.from_files(tmp_path / "book.txt", gpt_tokenizer(), **options)
    assert len(dls.store) > 1 and joined(dls.train, 1) == ([7, 8, 9] * 40_000)[1:]


def test_too_little_text_is_refused():
    with pytest.raises(ValueError, match="fewer than one batch.*smaller bs or max_len"):
        loaders("causal", bs=1000)


@pytest.mark.parametrize("backwards", [False, True])
def test_an_rnns_documents_are_separated_where_the_tokenizer_does_not(backwards):
    df = pd.DataFrame({"text": ["w0 w1 w2"] * 10})
    for tok, document in [(gpt_tokenizer(), [6, 7, 8]), (bert_tokenizer(), [CLS, 6, 7, 8, SEP])]:
        options = {"is_lm": True, "bs": 1, "seq_len": 3, "backwards": backwards, "n_workers": 0}
        dls = LazyTextDataLoaders.from_df(df, tok_tfm=tok, **options)
        unit = (document[::-1] if backwards else document) + [END] * (len(document) == 3)
        for dl, n in [(dls.train, 8), (dls.test_dl(df.text[:2].tolist()), 2)]:
            assert [i for x, _ in dl for i in x[0].tolist()] == (unit * n)[:-1]


def test_a_stores_own_lengths_still_serve_as_lens(tmp_path):
    store = TokenStore.from_texts(["w0 w1", "w2"], tmp_path, gpt_tokenizer(), n_workers=0)
    assert LazyLMDataLoader(store, lens=store.lens, bs=1).one_batch()[1].tolist() == [[7, END, 8, END]]


def test_the_rnn_loaders_point_to_the_transformer_loaders():
    with pytest.raises(TypeError, match="LazyTransformerDataLoaders"):
        LazyTextDataLoaders.from_df(reviews(), task="causal")


def test_a_huge_rnn_batch_gives_a_warning(tmp_path):
    store = TokenStore.from_ids([np.full(200_000 if i == 0 else 5, 2) for i in range(100)], tmp_path, ["a", "b", "c"])
    with pytest.warns(UserWarning, match="max_len="):
        LazyTextDataLoaders.from_store(store, labels=[0, 1] * 50, valid_pct=0, num_workers=0)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("n_ends", [[1] * 95 + [0] * 5, [0, 1, 2, 0] * 25, [2] * 100])
def test_an_rnn_gets_one_end_token_after_each_document(n_ends, backwards):
    df = pd.DataFrame({"text": [f"w{i % 60} w0" + " <|endoftext|>" * n for i, n in enumerate(n_ends)]})
    options = {"is_lm": True, "backwards": backwards, "valid_pct": 0.5, "seed": 1, "bs": 1, "n_workers": 0}
    dls = LazyTextDataLoaders.from_df(df, tok_tfm=gpt_tokenizer(), **options)
    for dl, docs in (dls.valid, [item.number for item in dls.valid_ds.items]), (dls.test_dl(df), range(100)):
        expected = [token for i in docs for token in [*[6 + i % 60, 6][:: -1 if backwards else 1], END]]
        assert torch.cat([y[0] for _, y in dl]).tolist() == expected[1:]
    assert sum(int((y == END).sum()) for _, y in dls.train.new(drop_last=False)) == 50
