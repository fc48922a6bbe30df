"""Real gloo processes in `distrib_ctx`, of which one has trouble."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from memory_learners import make_learner

pytestmark = pytest.mark.linux


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-W", "ignore", Path(__file__).with_name("memory_on_ranks.py"), folder]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "ACCELERATE_USE_CPU": "true"}
    subprocess.run(command, env=os.environ | settings | {"OMP_NUM_THREADS": "1"}, check=True, timeout=600)
    return folder


@pytest.fixture(params=[2, 3])
def job(request, jobs):
    "The job's folder, and each rank's results."
    folder = jobs / str(request.param)
    return folder, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(request.param)]


@pytest.mark.parametrize("trouble", ["lost worker", "inferred limit"])
def test_the_fit_equals_stock_on_every_rank(job, trouble):
    for rank in job[1]:
        assert rank[trouble]["fit"] == rank["stock"]["fit"]
        assert len(rank[trouble]["fit"][0]) == 2 * 12 // len(job[1])


def test_a_lazy_loaders_shard_goes_on_after_a_lost_worker(job):
    assert any("a worker was killed" in line for line in job[1][0]["text"]["said"])
    for rank in job[1]:
        assert rank["text"]["fit"] == rank["unguarded text"]["fit"]


def test_rank_0_speaks_and_logs_for_all(job):
    folder, (first, *others) = job
    news = f"rank {len(others)}: epoch 0, batch"
    assert sum(news in line and "a worker was killed" in line for line in first["lost worker"]["said"]) == 1
    assert not any(result["said"] or result["warned"] for rank in others for result in rank.values())
    assert [file.name for file in folder.glob("log-*")] == ["log-0.csv"]
    assert pd.read_csv(folder / "log-0.csv").note.str.contains(news).any()


def test_when_one_rank_has_to_stop_all_stop_at_the_same_batch(job):
    folder, ranks = job
    saved = make_learner(folder / "given").load("memory_guard")
    for result in (rank["given limit"] for rank in ranks):
        message, checkpoint_exists = result["error"]
        assert f"rank {len(ranks) - 1}: memory reached" in message and checkpoint_exists
        assert all(map(torch.equal, map(torch.tensor, result["fit"][1]), saved.model.parameters()))
    assert len({len(rank["given limit"]["fit"][0]) for rank in ranks}) == 1


def test_an_inferred_limit_on_one_rank_saves_and_warns_once(job):
    folder, ranks = job
    (warning,) = ranks[0]["inferred limit"]["warned"]
    assert f"rank {len(ranks) - 1}: memory reached" in warning
    assert (folder / "inferred/models/memory_guard.pth").exists()
