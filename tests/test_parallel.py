"""Tokenizing workers that are killed or interrupted."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from fastai_memsafe.all import TokenStore
from fastai_memsafe.base.parallel import ordered_map
from fastai_memsafe.cli import main


def test_a_worker_that_is_killed_while_it_answers_is_replaced():
    results = []
    with pytest.warns(UserWarning, match="a worker was killed"):
        for result in ordered_map(lambda n: bytes([n]) * 2**22, range(8), n_workers=2):  # more than a pipe holds
            results.append(result)
            if len(results) == 1:
                time.sleep(0.3)
                for worker in multiprocessing.active_children():
                    worker.kill()
    assert results == [bytes([n]) * 2**22 for n in range(8)] and not multiprocessing.active_children()


def test_a_task_that_kills_two_workers_raises():
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="killed.*n_workers"):
        list(ordered_map(lambda n: n != 3 or os.kill(os.getpid(), signal.SIGKILL), range(8), n_workers=2))
    assert not multiprocessing.active_children()


def test_an_error_in_a_worker_keeps_its_type_and_shows_its_stack():
    def look_up(key):
        return {0: 0}[key]

    with pytest.raises(KeyError) as raised:
        list(ordered_map(look_up, range(3), n_workers=2))
    assert "in look_up" in str(raised.value.__cause__)


def test_ctrl_c_twice_ends_a_build_with_no_orphan_and_it_carries_on(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{' '.join(f'w{i % 9}x{j},' for j in range(200))}\n" for i in range(1000)))
    arguments = ["tokenize", str(tmp_path / "a.txt"), str(tmp_path / "store"), "--n-workers", "2"]
    code = "import signal as s; s.signal(2, s.default_int_handler); import fastai_memsafe.cli as c; exit(c.main())"
    job = subprocess.Popen([sys.executable, "-c", code, *arguments], start_new_session=True)
    while len(workers := psutil.Process(job.pid).children()) < 2 or not (tmp_path / "store").exists():
        assert job.poll() is None
        time.sleep(0.02)
    for _ in range(2):
        os.killpg(job.pid, signal.SIGINT)
        time.sleep(0.01)
    assert job.wait(60) in (130, -signal.SIGINT)
    assert all(worker.status() == "zombie" for worker in psutil.wait_procs(workers, 10)[1])
    assert main(arguments) == 0 and len(TokenStore(tmp_path / "store")) == 1000


def test_the_command_spells_options_as_flags_and_leaves_paths_alone(tmp_path, capsys):
    file = tmp_path / "format=v2" / "errors=1.jsonl"
    file.parent.mkdir()
    file.write_text("{broken\n")
    assert main(["tokenize", str(file), str(tmp_path / "store")]) == 1
    said = capsys.readouterr().err
    assert str(file) in said and "--errors skip" in said
