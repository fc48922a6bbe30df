"""Limits and readings, on made-up /proc and cgroup trees and on real processes."""

import ctypes
import multiprocessing
import os
import signal
import struct
import time
from functools import partial
from itertools import count, repeat
from types import SimpleNamespace

import psutil
import pytest
import torch
from memory_learners import ballast, write_tree

from fastai_memsafe.base.limits import Limit, Machine
from fastai_memsafe.base.sizes import GB, KB, MB
from fastai_memsafe.base.workers import Worker, end_workers
from fastai_memsafe.memory.measure.processes import LinuxProbe, MacProbe, Probe, Reading, make_probe

HOST = {"proc/meminfo": f"MemTotal: {64 * GB // KB} kB\nMemAvailable: {40 * GB // KB} kB\n"}
V2 = HOST | {
    "proc/self/cgroup": "0::/pod/job\n",
    "proc/self/mountinfo": "1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:9 / /cg rw shared:4 - cgroup2 cgroup2 rw\n",
}


def v1(group, visible="/"):
    mounts = (f"2 1 0:9 {visible} /cg/{name} rw - cgroup cgroup rw,{name}\n" for name in ("memory", "cpu,cpuacct"))
    groups = f"4:memory:{group}\n3:cpu,cpuacct:{group}\n0::/\n"
    return HOST | {"proc/self/cgroup": groups, "proc/self/mountinfo": "".join(mounts)}


def group(folder, **files):
    return {f"cg/{folder}/{name.replace('_', '.', 1)}": f"{value}\n" for name, value in files.items()}


TREES = {
    "no cgroup": (HOST, Limit(41 * GB, "machine")),
    "v2 without a limit": (V2 | group("pod/job", memory_max="max", memory_current=GB), Limit(41 * GB, "machine")),
    "v2 with file cache": (
        V2
        | group("pod/job", memory_max=8 * GB, memory_current=8 * GB)
        | group("pod/job", memory_stat=f"anon {GB}\nactive_file {3 * GB}\ninactive_file {4 * GB}"),
        Limit(8 * GB, "container"),
    ),
    "v2 shared with another program": (
        V2 | group("pod/job", memory_max=8 * GB, memory_current=3 * GB),
        Limit(6 * GB, "container"),
    ),
    "v2 throttled": (
        V2 | group("pod/job", memory_max="max", memory_high=5 * GB, memory_current=GB),
        Limit(5 * GB, "container"),
    ),
    "v2 under a tighter ancestor": (
        V2
        | group("pod/job", memory_max=8 * GB, memory_current=GB)
        | group("pod", memory_max=10 * GB, memory_current=7 * GB),
        Limit(4 * GB, "container"),
    ),
    "v2 on a busy host": (V2 | group("pod/job", memory_max=60 * GB, memory_current=GB), Limit(41 * GB, "machine")),
    "v1 without a limit": (
        v1("/") | group("memory", memory_limit_in_bytes=2**63 - 4096, memory_usage_in_bytes=GB),
        Limit(41 * GB, "machine"),
    ),
    "v1 in Docker, which mounts the group itself": (
        v1("/docker/abc", visible="/docker/abc")
        | group("memory", memory_limit_in_bytes=2 * GB, memory_usage_in_bytes=GB),
        Limit(2 * GB, "container"),
    ),
    "v1 in a SLURM step": (
        v1("/slurm/job_7/step_0")
        | group("memory/slurm/job_7/step_0", memory_limit_in_bytes=2**63 - 4096, memory_usage_in_bytes=GB)
        | group("memory/slurm/job_7", memory_limit_in_bytes=16 * GB, memory_usage_in_bytes=9 * GB)
        | group("memory/slurm/job_7", memory_stat=f"inactive_file 0\ntotal_inactive_file {6 * GB}"),
        Limit(14 * GB, "container"),
    ),
    "v1 under a hidden ancestor": (
        v1("/") | group("memory", memory_usage_in_bytes=GB, memory_stat=f"hierarchical_memory_limit {3 * GB}"),
        Limit(3 * GB, "container"),
    ),
}


@pytest.mark.parametrize("name", TREES)
def test_the_limit_of_a_job_that_holds_one_gigabyte(tmp_path, name):
    files, expected = TREES[name]
    assert Machine(write_tree(tmp_path, files)).budget(held=GB).limit == expected


def test_only_a_given_limit_or_the_containers_is_firm(tmp_path):
    machine = Machine(write_tree(tmp_path / "host", HOST))
    assert machine.budget(GB).firm is None
    assert machine.budget(GB, given=50 * GB)[:2] == (Limit(41 * GB, "machine"), Limit(50 * GB, "given"))
    contained = Machine(write_tree(tmp_path / "pod", TREES["v2 throttled"][0]))
    assert contained.budget(GB, given=50 * GB).firm == Limit(5 * GB, "container")


def test_the_limit_falls_when_another_program_grows(tmp_path):
    machine = Machine(write_tree(tmp_path, HOST))
    write_tree(tmp_path, {"proc/meminfo": HOST["proc/meminfo"].replace(str(40 * GB // KB), str(GB // KB))})
    assert machine.budget(GB).limit.size == 2 * GB


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(32), raising=False)


@pytest.mark.parametrize(
    "files, cores",
    [
        (V2 | group("pod/job", cpu_max="max 100000"), 32),
        (V2 | group("pod/job", cpu_max="800000 100000") | group("pod", cpu_max="250000 100000"), 2.5),
        (v1("/") | group("cpu,cpuacct", cpu_cfs_quota_us=-1, cpu_cfs_period_us=100000), 32),
        (v1("/job") | group("cpu,cpuacct/job", cpu_cfs_quota_us=200000, cpu_cfs_period_us=50000), 4),
    ],
)
def test_the_cores_respect_a_quota(tmp_path, many_cores, files, cores):
    assert Machine(write_tree(tmp_path, files)).cores == cores


def test_local_ranks_share_what_is_free(tmp_path, many_cores, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    host = Machine(write_tree(tmp_path / "host", HOST))
    assert (host.cores, host.budget(GB).limit.size) == (8, 11 * GB)
    pod = Machine(write_tree(tmp_path / "pod", V2 | group("pod/job", memory_max=12 * GB, memory_current=4 * GB)))
    assert pod.budget(GB).limit.size == 3 * GB


def test_without_proc_psutil_takes_over(tmp_path):
    limit = Machine(tmp_path).budget(held=0).limit
    assert limit.source == "machine" and 0 < limit.size <= psutil.virtual_memory().total
    assert type(make_probe(tmp_path)) is Probe


def process(pid, anonymous, pss, children=""):
    "A process with these megabytes, beside a gigabyte of mapped files."
    sizes = {"RssAnon": anonymous, "Anonymous": anonymous, "Pss_Anon": pss, "RssShmem": 0, "Pss_Shmem": 0}
    text = "".join(f"{name}:\t{mb * KB} kB\n" for name, mb in (sizes | {"RssFile": 1024, "Pss_File": 1024}).items())
    return {f"{pid}/status": text, f"{pid}/smaps_rollup": text, f"{pid}/task/{pid}/children": children}


@pytest.mark.posix
def test_a_reading_tells_copied_allocated_and_queued_memory_apart(tmp_path):
    probe = LinuxProbe(1, write_tree(tmp_path, process(1, 900, 300, "2 3 4") | process(2, 900, 300)))
    write_tree(tmp_path, process(3, 900, 300))  # and number 4 has ended
    assert probe.read() == Reading(900 * MB)

    write_tree(tmp_path, process(2, 900, 400) | process(3, 950, 350) | {"shm/torch_1": "x" * MB, "shm/torch_2": "x"})
    for pid, fd, name in [(2, 5, "torch_1"), (2, 6, "torch_1"), (3, 5, "torch_2"), (1, 5, "torch_2")]:
        (tmp_path / f"{pid}/fd").mkdir(exist_ok=True)
        (tmp_path / f"{pid}/fd/{fd}").symlink_to(tmp_path / "shm" / name)
    assert probe.read() == Reading(900 * MB, workers=151 * MB, queued=MB, copied=100 * MB, open_files=1)


def serve(source):
    values = source()
    worker = Worker(lambda _: next(values))
    worker.send()
    worker.wait(60)
    return worker


@pytest.mark.parametrize("probe_type", [Probe, pytest.param(LinuxProbe, marks=pytest.mark.linux)])
@pytest.mark.posix
def test_a_real_workers_memory_counts_but_not_what_it_shares(probe_type):
    def take_memory():
        kept = ballast(100)
        yield from repeat(len(kept))

    probe = probe_type(os.getpid())
    before, worker = probe.read(), serve(take_memory)
    added = probe.read().workers - before.workers
    end_workers([worker])
    assert 100 * MB < added < 140 * MB < before.main


@pytest.mark.linux
def test_real_copying_and_queued_batches_are_seen():
    def touch(objects):
        yield 0
        yield sum(map(len, objects)), torch.zeros(5 * MB)

    objects = [bytes(400) + b"%d" % i for i in range(200_000)]
    probe, worker = make_probe(), serve(partial(touch, objects))
    worker.receive()
    before = probe.read()
    worker.send()
    worker.wait(60)
    after = probe.read()
    end_workers([worker])
    assert after.copied - before.copied > 70 * MB
    assert after.queued - before.queued == 20 * MB


@pytest.mark.linux
def test_the_workers_of_a_forked_job_are_seen():
    def job():
        worker = serve(lambda: map(len, repeat(ballast(100))))
        seen.value = make_probe().read().workers
        end_workers([worker])

    fork = multiprocessing.get_context("fork")
    seen = fork.Value("q")
    process = fork.Process(target=job)
    process.start()
    process.join()
    assert 100 * MB < seen.value < 140 * MB


def test_a_worker_that_was_not_forked_copies_nothing(tmp_path):
    commands = {"1/cmdline": "python train.py", "2/cmdline": "python -c from multiprocessing.spawn import spawn_main"}
    probe = LinuxProbe(1, write_tree(tmp_path, process(1, 900, 900, "2") | process(2, 300, 300) | commands))
    assert probe.read() == Reading(900 * MB, workers=300 * MB)


@pytest.mark.linux
def test_where_every_page_is_called_private_a_worker_counts_with_its_growth(monkeypatch):
    monkeypatch.setattr(psutil.Process, "memory_full_info", lambda p: SimpleNamespace(uss=p.memory_info().rss))
    probe, kept = Probe(os.getpid()), []
    before, worker = probe.read(), Worker(lambda _: kept.append(ballast(100)))
    probe.counters([worker.pid])
    worker.send()
    worker.receive()
    added = probe.read().workers - before.workers
    end_workers([worker])
    assert 100 * MB < added < 160 * MB


def test_macos_is_asked_for_the_footprint(monkeypatch):
    def proc_pid_rusage(pid, version, usage):
        ctypes.memmove(usage, struct.pack("16x10Q", *range(10)), 96)  # `ri_phys_footprint` is the eighth number

    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    assert MacProbe(os.getpid()).read().main == 7


@pytest.mark.linux
def test_mapped_files_do_not_count(tmp_path):
    (tmp_path / "data").write_bytes(ballast(64))
    probe = make_probe()
    before, mapped = probe.read(), torch.from_file(str(tmp_path / "data"), size=64 * MB, dtype=torch.uint8)
    assert mapped.max() == ord("x")
    assert probe.read().main - before.main < 16 * MB


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def status(process):
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE


def pause_and_die(pipe):
    worker = serve(count)
    with worker.paused():
        eventually(lambda: status(psutil.Process(worker.pid)) == psutil.STATUS_STOPPED)
        pipe.send(worker.pid)
        pipe.recv()
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.linux
def test_a_paused_worker_does_not_outlast_its_parent():
    near, far = multiprocessing.Pipe()
    parent = multiprocessing.get_context("fork").Process(target=pause_and_die, args=(far,))
    parent.start()
    assert near.poll(60)
    worker = psutil.Process(near.recv())
    near.send("now")
    try:
        eventually(lambda: status(worker) == psutil.STATUS_ZOMBIE)
    finally:
        if status(worker) != psutil.STATUS_ZOMBIE:
            worker.kill()
        parent.join()


def test_a_process_whose_pages_cannot_be_listed_counts_by_its_resident_size(monkeypatch):
    def refuse(process):
        raise OSError(87, "Invalid parameter")

    monkeypatch.setattr(psutil.Process, "memory_full_info", refuse)
    assert Probe(os.getpid())._added_by(psutil.Process()) == pytest.approx(psutil.Process().memory_info().rss, 0.1)


@pytest.mark.linux
def test_a_fork_server_is_not_counted_as_a_worker():
    probe = make_probe()
    before = probe.read()
    worker = Worker(abs, multiprocessing.get_context("forkserver"))  # the server has imported torch
    try:
        worker.send(1)
        worker.receive()
        after = probe.read()
    finally:
        end_workers([worker])
    assert after.workers - before.workers < 60 * MB < 120 * MB < after.main - before.main
    assert probe.main() == pytest.approx(after.main, rel=0.05)
