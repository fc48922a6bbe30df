"""The text loaders under `distrib_ctx`, on real gloo processes."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import text_on_ranks

from fastai_memsafe.all import LazyTextDataLoaders, TokenStore

pytestmark = pytest.mark.linux  # the name of the loopback interface


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return text_on_ranks.job(tmp_path_factory.mktemp("alone"))


@pytest.fixture(scope="module", params=[(2, "forkserver"), (3, "fork")], ids=str)
def launched(request, tmp_path_factory):
    folder, (world, start_method) = tmp_path_factory.mktemp("ranks"), request.param
    launch = f"-m torch.distributed.run --nproc-per-node {world} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *launch.split(), "--local-addr", "127.0.0.1", text_on_ranks.__file__, folder]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}
    subprocess.run([*command, start_method], env=env, check=True, timeout=400)
    return folder, [pickle.loads((folder / f"{rank}.pkl").read_bytes()) for rank in range(world)]


def test_the_store_is_built_once(launched):
    assert len(list(launched[0].glob("read by *"))) == 1


def test_ranks_agree_on_splits_seeds_figures_and_weights(launched):
    first, *others = launched[1]
    for name, result in first.items():
        assert result["after"][:2] in [("LazyLMDataLoader", 2), ("LazySortedDL", 2)]
        for other in others:
            for part in ("before", "valid losses", "weights", "after", "valid items"):
                assert other[name][part] == result[part], (name, part)


def test_validation_equals_one_process(launched, alone):
    for rank in launched[1]:
        for name in ("lm", "classifier", "short lm", "short"):
            assert rank[name]["before"] == pytest.approx(alone[name]["before"], rel=1e-5)
            assert rank[name]["streamed"] == pytest.approx(alone[name]["streamed"], rel=1e-5)
        for ours, expected in zip(rank["classifier"]["preds"], alone["classifier"]["preds"], strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-5)


def test_the_ranks_rows_are_those_of_one_wide_loader(launched):
    folder, ranks = launched
    dl = LazyTextDataLoaders.from_store(TokenStore(folder / "ids"), seed=1, bs=2 * len(ranks), seq_len=7).train
    dl.seed = ranks[0]["lm"]["after"][2]
    for epoch in range(2):
        steps = zip(*(rank["lm"]["batches"][epoch] for rank in ranks), strict=True)
        assert [sum(step, []) for step in steps] == [x.tolist() for x, _ in dl]


@pytest.mark.parametrize("name, n_steps", [("short lm", 3), ("short", 1)])
def test_each_rank_takes_epoch_batches_steps_of_its_own(launched, name, n_steps):
    epochs = [epoch for rank in launched[1] for epoch in rank[name]["batches"]]
    rows = [tuple(i for i in row if i != 1) for epoch in epochs for batch in epoch for row in batch]
    assert {len(epoch) for epoch in epochs} == {n_steps} and len(set(rows)) == len(rows)


def test_the_classifiers_ranks_get_different_texts(launched):
    ranks = launched[1]
    epochs = [[rank["classifier"]["batches"][epoch] for rank in ranks] for epoch in range(2)]
    for batches in epochs:
        texts = [tuple(i for i in row if i != 1) for own in batches for batch in own for row in batch]
        assert {len(own) for own in batches} == {10 // len(ranks)} and len(set(texts)) == len(texts)
    assert epochs[0] != epochs[1]
