"""`StreamedInterpretation` beside `ClassificationInterpretation`."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from fastai.data.load import SkipItemException
from fastai.interpret import ClassificationInterpretation
from preds_learners import Batches, assert_same, multi_label, points, segmentation, tabular, text_classifier, vision
from torch import nn

from fastai_memsafe.preds.interpret import StreamedInterpretation

pytestmark = pytest.mark.filterwarnings("ignore:(Precision|Recall|F-score) is ill-defined")


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def drawn_text():
    figure = plt.gcf()
    figure.canvas.draw()
    return [text.get_text() for text in figure.findobj(plt.Text)]


@pytest.mark.parametrize("make", [vision, tabular, text_classifier])
def test_the_tables_are_fastais_and_take_one_pass(make, capsys):
    learn = make()
    stock, seen = ClassificationInterpretation.from_learner(learn), Batches()
    stock.print_classification_report()
    report, matrix, confused = capsys.readouterr().out, stock.confusion_matrix(), stock.most_confused()
    ours = StreamedInterpretation.from_learner(learn.add_cb(seen))
    ours.print_classification_report()
    assert capsys.readouterr().out == report
    assert ours.most_confused() == confused and np.array_equal(ours.confusion_matrix(), matrix)
    assert_same(ours.top_losses(3), stock.top_losses(3))
    assert len(ours.top_losses(3, items=True)[2]) == 3
    assert seen.numbers == list(range(len(learn.dls.valid)))


@pytest.mark.parametrize("make", [vision, tabular, text_classifier])
def test_items_come_back_in_the_order_asked_for(make):
    learn, wanted = make(), [0, 5, 2, 7]
    _, preds, targs, decoded, losses = StreamedInterpretation.from_learner(learn)[wanted]
    expected = learn.get_preds(with_decoded=True, with_loss=True)
    assert_same((preds, targs, decoded, losses), [rows[wanted] for rows in expected])


@pytest.mark.parametrize(
    "plot, args", [("plot_top_losses", [4]), ("plot_confusion_matrix", []), ("show_results", [[1, 2]])]
)
def test_the_plots_are_fastais(plot, args):
    learn, texts = vision(), []
    for kind in ClassificationInterpretation, StreamedInterpretation:
        getattr(kind.from_learner(learn), plot)(*args)
        texts.append(drawn_text())
    assert texts[0] == texts[1]


def test_a_slice_gives_those_items():
    interp = StreamedInterpretation.from_learner(points())
    assert_same(interp[2:5], interp[[2, 3, 4]])
    assert_same(interp[:][-1], interp.losses)


def test_class_names_are_drawn_as_text():
    interp = StreamedInterpretation.from_learner(vision(names=(r"$\nope$", "$5-$10", "c")))
    interp.plot_confusion_matrix()
    assert r"$\nope$" in drawn_text()
    interp.plot_top_losses(11)
    assert any(r"$\nope$" in text for text in drawn_text())


@pytest.mark.parametrize("normalize", [False, True])
def test_a_plot_of_many_classes_has_few_texts(normalize):
    interp = StreamedInterpretation.from_learner(points(nn.Linear(4, 1000)))
    interp.plot_confusion_matrix(normalize)
    shown = plt.gcf().axes[0].images[0].get_array()
    assert len(drawn_text()) < 100 and shown.shape == (1000, 1000)
    assert shown.sum() == pytest.approx(3 if normalize else 23)


def test_segmentation_counts_pixels():
    interp = StreamedInterpretation.from_learner(segmentation())
    assert list(interp.vocab) == ["sky", "road", "car"] and interp.confusion_matrix().sum() == 11 * 64
    interp.plot_top_losses(2)
    assert f"pred; loss = {interp.losses.max():.4f}" in drawn_text()


def test_a_multi_label_model_has_top_losses_but_no_matrix():
    learn = multi_label()
    interp = StreamedInterpretation.from_learner(learn)
    assert_same(interp.top_losses(2), tuple(learn.get_preds(with_loss=True)[2].topk(2)))
    with pytest.raises(ValueError, match="multi-label"):
        interp.confusion_matrix()


def test_top_losses_name_the_right_items_after_a_skip():
    learn = vision()
    dataset, losses = learn.dls.valid.dataset, learn.get_preds(with_loss=True)[2]

    def create_item(i):
        if i == 1:
            raise SkipItemException
        return dataset[i or 0]

    interp = StreamedInterpretation.from_learner(learn, dl=learn.dls.valid.new(create_item=create_item), on_skip="drop")
    top, idxs = interp.top_losses()
    assert 1 not in idxs
    assert_same(top, losses[idxs])
