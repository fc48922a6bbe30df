"""Real gloo processes beside one process."""

import multiprocessing
import pickle
import shutil

import numpy as np
import pandas as pd
import preds_on_ranks as on_ranks
import pytest
from preds_learners import Batches, assert_same, points, throw

from fastai_memsafe.preds.outputs.load import load_preds
from fastai_memsafe.preds.outputs.to_disk import ToDisk

pytestmark = pytest.mark.posix


def launch(scenario, world, folder):
    "Run `scenario` on `world` ranks, and return their exit codes."
    fork = multiprocessing.get_context("fork")  # a new interpreter would spend most of its time importing
    ranks = [fork.Process(target=on_ranks.run_rank, args=(scenario, rank, world, folder)) for rank in range(world)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(timeout=150)
        rank.kill()
    return [rank.exitcode for rank in ranks]


def outcomes(scenario, world, folder):
    assert launch(scenario, world, folder) == [0] * world
    return [pickle.loads((folder / f"{scenario.__name__}-{rank}.pkl").read_bytes()) for rank in range(world)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return on_ranks.results(tmp_path_factory.mktemp("alone"))


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, tmp_path_factory):
    return outcomes(on_ranks.everything, request.param, tmp_path_factory.mktemp("ranks"))


def test_every_rank_gets_the_result_of_one_process(ranks, alone):
    for rank in ranks:
        for name, expected in alone.items():
            print(name)
            assert_same(rank["results"][name], expected)


def test_inside_and_after_distrib_ctx(ranks, alone):
    for rank in ranks:
        assert "DistributedTrainer" in rank["context"]["cbs"]
        assert_same([rank["context"]["inside"], rank["context"]["after"]], [alone["points"]] * 2)


def test_inside_a_fit_on_our_own_loader(ranks):
    for rank in ranks:
        assert_same(*rank["in a fit"])


def test_items_are_split_by_batch_and_a_language_model_by_row(ranks):
    world = len(ranks)
    for number, rank in enumerate(ranks):
        (batches, ran), (windows, ran_windows) = rank["shares"]
        assert sorted(sum(batches, [])) == list(range(23)) and len(ran) == 6 // world
        assert sorted(sum(windows, [])) == list(range(24)) and len(ran_windows) == 6
        assert {idx % 4 for idxs in windows[6 * number :][:6] for idx in idxs} == set(range(number, 4, world))


@pytest.mark.parametrize(
    "case, message",
    [
        ("no merge", "merge(other)"),
        ("no pickle", "picklable"),
        ("fold", "merge="),
        ("counted twice", "neutral"),
        ("metric", "cannot merge"),
        ("shuffled", "shuffles"),
        ("stateful", "`reset`"),
        ("weights", "different weights"),
        ("items", "different items"),
    ],
)
def test_what_cannot_be_shared_is_refused_before_the_pass(ranks, case, message):
    for rank in ranks:
        error, ran = rank["refusals"][case]
        assert message in error and ran == []


def test_an_error_on_one_rank_reaches_all_and_they_stay_in_step(ranks):
    for rank in ranks:
        assert "Item 5" in rank["refusals"]["skip"][0] and "different items" in rank["refusals"]["streams"][0]
        assert rank["gathered"] == list(range(len(ranks)))


def test_one_rank_can_predict_alone(ranks):
    assert_same(ranks[0]["alone"], points().get_preds())


def test_ranks_without_a_process_group_are_warned(monkeypatch):
    learn = points()
    expected = learn.get_preds()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="distrib_ctx"):
        assert_same(learn.get_preds_streamed(), expected)


def test_no_two_ranks_write_to_one_file(tmp_path):
    (first, counts), (second, other_counts) = outcomes(on_ranks.write_outputs, 2, tmp_path)
    assert first and second and not first & second and counts == other_counts == [22] * 3
    kept = [i for i in range(23) if i != 5]
    expected, table = points().get_preds()[0][kept], pd.read_csv(tmp_path / "table.csv")
    assert table.item.tolist() == kept
    assert_same(np.float32([row.split() for row in table.pred]), expected)
    assert_same(np.stack([np.load(tmp_path / "files" / f"{i}.npy") for i in kept]), expected)
    assert_same(load_preds(tmp_path / "disk").preds, expected)


def test_a_result_that_lacks_rows_is_never_published(tmp_path):
    for errors in outcomes(on_ranks.lose_a_journal, 2, tmp_path):
        assert len(errors) == 3 and all("11 rows that were predicted are missing" in error for error in errors)
    assert not [path for name in ("table.csv", "files", "disk/manifest.json") if (path := tmp_path / name).exists()]


def test_a_dead_rank_leaves_a_result_that_any_number_of_ranks_resume(tmp_path):
    assert 0 not in launch(on_ranks.crash, 2, tmp_path)
    with pytest.raises(FileNotFoundError, match="unfinished"):
        load_preds(tmp_path / "out")
    learn, seen = points(), Batches()
    shutil.copytree(tmp_path / "out", tmp_path / "to_one")
    learn.get_preds_streamed(reducer=ToDisk(tmp_path / "to_one", resume=True), cbs=seen)
    assert seen.numbers == [3, 5]

    with pytest.raises(KeyboardInterrupt):
        learn.get_preds_streamed(reducer=ToDisk(tmp_path / "from_one"), cbs=Batches({4: throw(KeyboardInterrupt())}))
    assert outcomes(on_ranks.resume, 2, tmp_path) == [{"out": [], "from_one": [2]}, {"out": [1, 2], "from_one": [2]}]
    for name in "out", "to_one", "from_one":
        saved = load_preds(tmp_path / name)
        assert_same((saved.preds, saved.targs), learn.get_preds())
