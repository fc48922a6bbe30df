"""How many tokenizing workers start, and what happens when they are killed or interrupted."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from fastcore.basics import defaults

from fastai_memsafe.all import TokenStore
from fastai_memsafe.base import limits, parallel
from fastai_memsafe.base.parallel import default_workers, ordered_map
from fastai_memsafe.base.sizes import GB, MB
from fastai_memsafe.cli import main


@pytest.mark.posix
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


@pytest.mark.posix
def test_a_task_that_kills_two_workers_raises():
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="killed.*n_workers"):
        list(ordered_map(lambda n: n != 3 or os.kill(os.getpid(), signal.SIGKILL), range(8), n_workers=2))
    assert not multiprocessing.active_children()


@pytest.mark.posix
def test_an_error_in_a_worker_keeps_its_type_and_shows_its_stack():
    def look_up(key):
        return {0: 0}[key]

    with pytest.raises(KeyError) as raised:
        list(ordered_map(look_up, range(3), n_workers=2))
    assert "in look_up" in str(raised.value.__cause__)


@pytest.mark.posix
def test_ctrl_c_twice_ends_a_build_with_no_orphan_and_it_carries_on(tmp_path):
    lines = (" ".join(f"w{i // 10}x{j}," for j in range(200)) for i in range(1000))  # new words keep each worker busy
    (tmp_path / "a.txt").write_text("\n".join(lines))
    arguments = ["tokenize", str(tmp_path / "a.txt"), str(tmp_path / "store"), "--n-workers", "2"]
    code = "import signal as s; s.signal(2, s.default_int_handler); import fastai_memsafe.cli as c; exit(c.main())"
    job = subprocess.Popen([sys.executable, "-c", code, *arguments], start_new_session=True)
    while len(workers := psutil.Process(job.pid).children()) < 2 or not (tmp_path / "store").exists():
        assert job.poll() is None
        time.sleep(0.02)
    while min(sum(worker.cpu_times()[:2]) for worker in workers) < 0.03:  # Python drops a Ctrl-C that comes as it forks
        time.sleep(0.01)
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


@pytest.mark.parametrize(
    "quota, memory, expected",
    [("max", "max", 96), (200_000, "max", 2), (250_000, "max", 3), (50_000, "max", 1), ("max", GB, 4), ("max", MB, 1)],
)
def test_the_workers_follow_the_containers_cores_and_memory(tmp_path, monkeypatch, quota, memory, expected):
    (tmp_path / "proc/self").mkdir(parents=True)
    files = {
        "proc/self/cgroup": "0::/\n",
        "proc/self/mountinfo": "1 0 0:1 / / ro - cgroup2 cgroup rw\n",
        "proc/meminfo": "MemTotal: 500000000 kB\nMemAvailable: 400000000 kB\n",
        "cpu.max": f"{quota} 100000",
        "memory.max": str(memory),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(96), raising=False)
    monkeypatch.setattr(defaults, "cpus", 96)
    monkeypatch.setattr(parallel, "Machine", lambda: limits.Machine(tmp_path))
    monkeypatch.setattr(parallel, "start_method", lambda: "fork")
    if sys.platform != "win32":
        assert default_workers() == expected
    monkeypatch.setattr(sys, "platform", "win32")
    assert default_workers() == min(expected, 61)


@pytest.mark.posix
def test_workers_go_on_past_a_slow_task(tmp_path):
    def wait_for_the_last(n):
        (tmp_path / str(n)).touch()
        deadline = time.monotonic() + 60
        while n == 0 and not (tmp_path / "9").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return n or (tmp_path / "9").exists()

    assert list(ordered_map(wait_for_the_last, range(10), n_workers=2, ahead=5)) == [True, *range(1, 10)]


UNGUARDED = """
import filelock
from fastai_memsafe.base import parallel

parallel.start_method = lambda: "spawn"
parallel.check_main_guard()
with filelock.FileLock("lock"):
    list(parallel.ordered_map(abs, range(4), n_workers=1))
"""


def test_a_script_without_a_main_guard_gets_the_usual_message(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    environment = os.environ | {"PYTHONPATH": str(Path(parallel.__file__).parents[2])}
    job = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert job.returncode == 1 and "finished its bootstrapping phase" in job.stderr
    assert 'under `if __name__ == "__main__":`' in job.stderr.splitlines()[-1]
