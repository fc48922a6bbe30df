"""A stopped and resumed run ends as one that was never stopped, in real processes."""

import multiprocessing.forkserver
import os
import random
import signal
from contextlib import suppress

import checkpoint_jobs as jobs
import psutil
import pytest
import torch
from checkpoint_jobs import At, Checkpoints, forked, outcome, run, send, toy

pytestmark = pytest.mark.linux


@pytest.mark.parametrize("job", [jobs.vision, jobs.tabular, jobs.language_model, jobs.stock_language_model])
def test_kills_and_another_worker_count_change_nothing(job, tmp_path):
    expected = run(job, tmp_path / "whole")
    steps = random.Random(0)
    first = At(steps.randint(8, 11), send("SIGKILL"))
    assert run(job, tmp_path / "cut", first) == -signal.SIGKILL
    assert run(job, tmp_path / "cut", At(steps.randint(3, 5), send("SIGKILL")), workers=2) == -signal.SIGKILL
    assert run(job, tmp_path / "cut", workers=1) == expected
    assert run(job, tmp_path / "cut", At(1, send("SIGKILL"))) == expected  # all is skipped


def test_ranks_save_and_resume_together(tmp_path):
    expected = run(jobs.on_ranks, tmp_path / "whole")
    on_rank_1 = At(5, lambda: torch.distributed.get_rank() and send("SIGTERM")())
    assert run(jobs.on_ranks, tmp_path / "cut", on_rank_1, every="1h") == -signal.SIGTERM
    assert run(jobs.on_ranks, tmp_path / "cut", At(4, send("SIGKILL"))) == -signal.SIGKILL
    assert run(jobs.on_ranks, tmp_path / "cut", At(9, send("SIGKILL"))) == expected
    assert run(jobs.on_ranks, tmp_path / "cut", At(1, send("SIGKILL"))) == expected  # all is skipped


def toy_run(path, at, every="1h", **options):
    def script():
        learn = toy(path, Checkpoints(every=every), at, **options)
        learn.fine_tune(2, 0.01)
        return outcome(learn), at.counts[True]

    return forked(script)


@pytest.mark.parametrize("workers", [0, 2])
def test_without_random_item_transforms_the_result_is_that_of_stock_fastai(tmp_path, workers):
    stock = toy(tmp_path, workers=workers)
    stock.fine_tune(2, 0.01)
    assert toy_run(tmp_path, At(), workers=workers)[0] == outcome(stock)


@pytest.mark.parametrize(
    ("stop", "every", "left"),
    [
        (At(8, send("SIGTERM")), "1h", 10),
        (At(6, send("SIGTERM")), "1h", 12),  # in the last batch of a fit
        (At(3, send("SIGTERM"), training=False), "1h", 6),
        (At(4, send("SIGKILL"), training=False), 100, 6),
        (At(4, lambda: int("a metric fails"), training=False), "1h", 6),
        (At(15, send("SIGINT")), "1h", 3),
        (At(12, send("SIGKILL")), 4, 8),
        (At(3, send("SIGKILL")), "1h", 18),
    ],
)
def test_no_saved_batch_is_trained_again(tmp_path, stop, every, left):
    expected, _ = toy_run(tmp_path / "whole", At(), after_item=jobs.noise)
    ending = toy_run(tmp_path, stop, every, after_item=jobs.noise)
    assert ending in (-signal.SIGTERM, -signal.SIGKILL) or isinstance(ending, KeyboardInterrupt | ValueError)
    assert toy_run(tmp_path, At(), after_item=jobs.noise) == (expected, left)


def test_an_unseeded_script_carries_on_with_its_first_numbers(tmp_path):
    expected, _ = toy_run(tmp_path / "whole", At(), seed=jobs.UNSEEDED)
    toy_run(tmp_path, At(3, send("SIGTERM")), seed=jobs.UNSEEDED)
    assert toy_run(tmp_path, At(), seed=jobs.UNSEEDED + 1) == (expected, 15)


def test_sigusr1_saves_and_goes_on(tmp_path):
    def script():
        toy(tmp_path, Checkpoints(), At(2, send("SIGUSR1")), At(5, send("SIGKILL"))).fine_tune(2, 0.01)

    assert forked(script) == -signal.SIGKILL
    assert toy_run(tmp_path, At())[1] == 16


def test_sigterm_does_not_wait_for_a_stalled_loader(tmp_path):
    def stall(item):
        if (tmp_path / "stalled").exists():
            signal.raise_signal(signal.SIGTERM)
            signal.pause()
        return item

    expected, _ = toy_run(tmp_path / "whole", At())
    assert toy_run(tmp_path, At(2, (tmp_path / "stalled").touch), after_item=stall) == -signal.SIGTERM
    (tmp_path / "stalled").unlink()
    assert toy_run(tmp_path, At(), after_item=stall) == (expected, 16)


def test_the_scripts_own_handler_is_called_after_the_save(tmp_path):
    def script():
        calls = []
        signal.signal(signal.SIGTERM, handler := lambda *_: calls.append(learn.train_iter))
        learn = toy(tmp_path, Checkpoints(), At(2, send("SIGTERM")))
        learn.fit(1)
        return calls, signal.getsignal(signal.SIGTERM) is handler

    assert forked(script) == ([2], True)


def test_a_kill_during_a_save_leaves_the_last_checkpoint_and_no_litter(tmp_path):
    def die_in_the_next_save():
        os.fsync = lambda descriptor: send("SIGKILL")()

    expected, _ = toy_run(tmp_path / "whole", At())
    assert toy_run(tmp_path, At(3, die_in_the_next_save), every=2) == -signal.SIGKILL
    assert len(list((tmp_path / "checkpoints").glob(".fit*"))) == 1
    assert toy_run(tmp_path, At()) == (expected, 16)
    assert not list((tmp_path / "checkpoints").glob(".fit*"))


def test_a_full_disk_stops_nothing_and_leaves_the_last_checkpoint(tmp_path):
    import resource

    def script():
        fill = At(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)))
        with pytest.warns(UserWarning, match="cannot write to .*File too large"):
            learn = toy(tmp_path, Checkpoints(every=2), fill)
            learn.fine_tune(2, 0.01)
        return outcome(learn)

    expected, _ = toy_run(tmp_path / "whole", At())
    assert forked(script) == expected
    assert toy_run(tmp_path, At()) == (expected, 16)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_pytorch_loader_is_read_again_up_to_the_batch(tmp_path, workers):
    options = {"loader": torch.utils.data.DataLoader, "workers": workers}
    expected, _ = toy_run(tmp_path / "whole", At(), **options)
    toy_run(tmp_path, At(15, send("SIGTERM")), **options)
    assert toy_run(tmp_path, At(), **options) == (expected, 3)


def to_all_processes(name):
    "As Slurm does. `forked` has made this job a group of its own. It returns once the workers have had the signal."

    def action():
        workers = psutil.Process().children(recursive=True)
        os.killpg(0, getattr(signal, name))
        for worker in workers if name == "SIGTERM" else ():
            with suppress(ChildProcessError):
                os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)

    return action


@pytest.mark.parametrize("loader", [jobs.fa.DataLoader, torch.utils.data.DataLoader])
def test_sigterm_to_the_workers_too_saves_the_fit(tmp_path, loader):
    options = {"loader": loader, "workers": 1}
    assert toy_run(tmp_path, At(8, to_all_processes("SIGTERM")), **options) == -signal.SIGTERM
    assert toy_run(tmp_path, At(), **options)[1] == 10


def test_sigusr1_to_a_fork_server_and_its_workers_ends_nothing(tmp_path):
    def script():
        multiprocessing.forkserver._forkserver.__init__()  # or it would take pytest's server for its own
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([])
        context.Process(target=int).start()  # a server from before the fit
        multiprocessing.active_children()[0].join()
        learn = toy(tmp_path, Checkpoints(), at := At(1, to_all_processes("SIGUSR1")))
        rows = torch.utils.data.TensorDataset(torch.ones(80, 4), torch.zeros(80, dtype=torch.long))
        options = {"shuffle": True, "num_workers": 1, "multiprocessing_context": context}
        learn.dls.train = torch.utils.data.DataLoader(rows, 8, **options)
        learn.fit(1)
        return at.counts[True]

    assert forked(script) == 10
