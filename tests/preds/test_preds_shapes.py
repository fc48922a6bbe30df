"""Outputs with an entry for each item, dict batches, several layers and several loaders."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from fastai.data.load import DataLoader
from fastai.learner import AvgLoss
from preds_learners import Points, assert_same, language_model, points, points_dl, tabular
from torch import nn
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import IterableDataset

import fastai_memsafe.preds.get_preds  # noqa: F401
from fastai_memsafe.preds.metrics import ReduceMetrics
from fastai_memsafe.preds.outputs.to_disk import ToDisk
from fastai_memsafe.preds.outputs.to_table import ToTable


class Detector(nn.Linear):
    "Like torchvision's, it takes a list of images and gives a dict for each."

    def forward(self, images):
        return [
            {"boxes": image[0, : self.count(image), :4], "scores": image[1, : self.count(image), 0]} for image in images
        ]

    def count(self, image):
        return image.shape[1] % 4


def as_list(images):
    return (list(images),)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("bs", [1, 2, 4])
def test_a_detector_gives_a_row_an_item(bs, stream, tmp_path):
    images = [torch.rand(3, 4 + i, 5) for i in range(9)]  # the last batch has one
    learn, dl = points(Detector(1, 1), nn.MSELoss()), TorchLoader(images, batch_size=bs, collate_fn=as_list)
    reducers = [None, ToDisk(tmp_path / "out", ["inputs", "preds"]), ToTable(tmp_path / "out.parquet")]
    (preds, _), saved, table = learn.get_preds_streamed(dl=list(dl) if stream else dl, reducer=reducers)
    expected = learn.model(images)
    assert_same([list(preds), list(saved.preds), list(saved.inputs)], [expected, expected, images])
    assert [row.tolist() for row in pd.read_parquet(table).scores] == [row["scores"].tolist() for row in expected]


class TwoViews(nn.Linear):
    def forward(self, views):
        return views[0].mean(2) - views[1].mean(2)


def test_the_model_shows_whether_a_streams_list_holds_inputs_or_items():
    first, second = torch.rand(2, 7, 5, 5)  # in batches of 3 and of 1, a view has the shape of an image
    stream = [(list(views),) for views in zip(first.split(3), second.split(3), strict=True)]
    learn = points(TwoViews(1, 1), nn.MSELoss())
    assert_same(learn.get_preds_streamed(dl=stream)[0], learn.model([first, second]))
    texts = [torch.rand(4 + i, 5) for i in range(5)]
    learn.model.forward = lambda texts: torch.stack([text.mean(0) for text in texts])
    assert_same(learn.get_preds_streamed(dl=[(texts[:3],), (texts[3:],)])[0], learn.model(texts))


def test_a_list_that_comes_out_as_it_went_in_is_refused_until_told():
    learn, images = points(nn.Linear(1, 1), nn.MSELoss()), torch.rand(4, 3, 5, 5)
    learn.model.forward = lambda images: [2 * image for image in images]
    stream = [(list(pair),) for pair in images.split(2)]
    with pytest.raises(ValueError, match="per_item=True"):
        learn.get_preds_streamed(dl=stream)
    assert_same(learn.get_preds_streamed(dl=stream, per_item=True)[0], 2 * images)


class BestBoxes(nn.Linear):
    "Its output for `n` items is `n` tensors of `n` rows, whether those are an item's boxes or a head's scores."

    def __init__(self, n, per_item):
        super().__init__(1, 1)
        self.n, self.per_item = n, per_item

    def forward(self, x):
        return [row.repeat(self.n, 1) for row in x] if self.per_item else [x + head for head in range(self.n)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 2, 4])
def test_a_list_that_could_be_heads_or_items_is_tried_on_another_batch_size(n, stream, tmp_path):
    x = Points(8).x
    dl = [(rows,) for rows in x.split(n)] if stream else TorchLoader([(row,) for row in x], batch_size=n)
    reducers = [None, ToDisk(tmp_path / "out", "preds"), ToTable(tmp_path / "out.parquet")]
    (preds, _), saved, table = points(BestBoxes(n, True), nn.MSELoss()).get_preds_streamed(dl=dl, reducer=reducers)
    boxes = x[:, None].repeat(1, n, 1)
    assert_same(
        [preds, saved.preds, np.float32([[*map(list, row)] for row in pd.read_parquet(table).pred])], [boxes] * 3
    )
    heads, _ = points(BestBoxes(n, False), nn.MSELoss()).get_preds_streamed(dl=dl)
    assert_same(heads, [x + head for head in range(n)])


def test_a_reducers_list_is_tried_too_or_refused_until_told():
    learn, dl = points(), points_dl(8)

    def boxes(batch):
        return [torch.full((4, 2), i) for i in batch.idxs]

    assert learn.get_preds_streamed(dl=dl, reducer=boxes)[:, 0, 0].tolist() == list(range(8))
    assert learn.get_preds_streamed(dl=dl, reducer=lambda b: tuple(boxes(b)))[:, 0, 0].tolist() == list(range(8))
    learn.model.reset = lambda: None  # so it must see no extra batch
    with pytest.raises(ValueError, match="per_item=True"):
        learn.get_preds_streamed(dl=dl, reducer=boxes)
    assert len(learn.get_preds_streamed(dl=dl, reducer=boxes, per_item=False)) == 4
    assert learn.get_preds_streamed(dl=dl, reducer=boxes, per_item=True)[:, 0, 0].tolist() == list(range(8))


def test_a_language_models_values_for_a_window_are_not_taken_for_its_tokens():
    learn = language_model()
    windows = learn.get_preds_streamed(reducer=lambda batch: batch.preds.mean(1))
    as_many, tokens = learn.get_preds_streamed(reducer=lambda batch: (batch.preds.mean(1)[:, :9], batch.token_losses))
    assert learn.dls.valid.seq_len == 9 and torch.equal(as_many, windows[:, :9])
    assert tokens.shape == learn.get_preds(reorder=False)[1].shape


def test_a_layer_of_a_compiled_model():
    learn = points()
    expected, layer = learn.get_preds_streamed(layer="0")[0], learn.model[0]
    learn.model = torch.compile(learn.model, backend="eager")
    learn.validate()
    assert_same([learn.get_preds_streamed(layer=given)[0] for given in (layer, "0")], [expected] * 2)


def test_strings_and_lists_of_any_length():
    def rows(batch):
        return ["é\0" * i for i in batch.items], [list(range(i % 3)) for i in batch.items]

    texts, numbers = points().get_preds_streamed(dl=points_dl(get_idxs=lambda: list(range(22, -1, -1))), reducer=rows)
    assert list(texts) == ["é\0" * i for i in range(23)]
    assert [row.tolist() for row in numbers] == [list(range(i % 3)) for i in range(23)]


@pytest.mark.parametrize("head", ["LMHeadModel", "ForSequenceClassification"])
def test_hugging_face_batches_give_the_models_own_numbers(head):
    config = transformers.GPT2Config(
        vocab_size=9, n_embd=8, n_layer=1, n_head=1, pad_token_id=0, bos_token_id=1, eos_token_id=1
    )
    model, ids = getattr(transformers, f"GPT2{head}")(config).eval(), torch.randint(1, 9, (6, 5))
    labels = ids if head == "LMHeadModel" else ids[:, 0] % 2
    dl = TorchLoader([{"id": "a", "input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)], batch_size=4)
    preds, scores = points(model).get_preds_streamed(dl=dl, reducer=[lambda b: b.preds, ReduceMetrics(AvgLoss())])
    expected = model(input_ids=ids, labels=labels)
    assert_same(preds, expected.logits.softmax(-1).detach())
    assert scores["loss"] == pytest.approx(expected.loss.item(), rel=1e-5)
    assert not model._forward_hooks and not model._forward_pre_hooks


def test_several_layers_in_one_pass():
    learn = points()
    first, last = (learn.get_preds_streamed(layer=name)[0] for name in "03")
    assert_same(learn.get_preds_streamed(layer=["0", learn.model[3]])[0], (first, last))
    assert_same(learn.get_preds_streamed(layer={"a": "3", "b": "0"})[0]["b"], first)


def test_a_csv_is_predicted_a_chunk_at_a_time(tmp_path):
    learn = tabular()
    frame = pd.DataFrame({"id": [f"r{i}" for i in range(20)], "user": np.arange(20) % 5, "rating": np.arange(20) / 20})
    frame.to_csv(tmp_path / "big.csv", index=False)
    loaders = (learn.dls.test_dl(chunk) for chunk in pd.read_csv(tmp_path / "big.csv", index_col="id", chunksize=7))
    table = pd.read_csv(learn.get_preds_streamed(dl=loaders, reducer=ToTable(tmp_path / "out.csv")))
    assert table.item.tolist() == frame.id.tolist()
    assert_same(np.float32(table[list("abc")]), learn.get_preds(dl=learn.dls.test_dl(frame))[0])


def test_positions_run_on_through_a_list_of_loaders():
    rows = points().get_preds_streamed(dl=[points_dl(5, skip=[4]), points_dl(3)], on_skip="drop")
    assert rows.idxs.tolist() == [0, 1, 2, 3, 5, 6, 7]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(Points().x, Points().y, strict=True)


@pytest.mark.posix
def test_workers_on_an_iterable_give_each_row_once():
    learn = points()
    assert_same(learn.get_preds_streamed(dl=DataLoader(Stream(), bs=4, num_workers=2)), learn.get_preds())
    assert_same(learn.get_preds_streamed(dl=TorchLoader(Stream(), batch_size=4, num_workers=2)), learn.get_preds())
