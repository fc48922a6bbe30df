"""What a job may use under cgroup version 1 and under Slurm, on made-up system files."""

import os
import subprocess
import sys

import pytest

from fastai_memsafe.base.limits import Limit, Machine
from fastai_memsafe.base.sizes import GB, KB

MEMINFO = f"MemTotal: {512 * GB // KB} kB\nMemAvailable: {400 * GB // KB} kB\n"
V1 = {"proc/self/cgroup": "4:memory:/\n", "proc/self/mountinfo": "1 0 0:1 / /cg rw - cgroup cgroup rw,memory\n"}
V2 = {"proc/self/cgroup": "0::/\n", "proc/self/mountinfo": "1 0 0:1 / /cg rw - cgroup2 cgroup rw\n"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM_") or name.endswith("WORLD_SIZE")]:
        monkeypatch.delenv(name)

    def make(files, affinity=64, **environment):
        for name, text in ({"proc/meminfo": MEMINFO} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(affinity), raising=False)
        return Machine(tmp_path)

    return make


@pytest.mark.parametrize("reclaimable, limit", [(20, 8), (1, 6)])
def test_version_1s_kernel_memory_is_free_as_far_as_the_kernel_can_reclaim_any(machine, reclaimable, limit):
    files = {
        "proc/meminfo": f"{MEMINFO}SReclaimable: {reclaimable * GB // KB} kB\n",
        "cg/memory.limit_in_bytes": 8 * GB,
        "cg/memory.usage_in_bytes": 7 * GB,
        "cg/memory.kmem.usage_in_bytes": 3 * GB,
    }
    assert machine(V1 | files).budget(held=4 * GB).limit == (limit * GB, "container")


@pytest.mark.parametrize(
    "environment",
    [
        {"SLURM_MEM_PER_NODE": 16384},
        {"SLURM_MEM_PER_CPU": 2048, "SLURM_CPUS_ON_NODE": 8},
        {"SLURM_MEM_PER_GPU": 8192, "SLURM_GPUS_ON_NODE": 2},
        {"SLURM_MEM_PER_NODE": 65536, "SLURM_STEP_TASKS_PER_NODE": 4},
    ],
)
def test_slurms_memory_is_seen_where_a_container_hides_the_jobs_group(machine, environment):
    budget = machine(V2 | {"cg/memory.max": "max\n"}, **environment).budget(held=GB)
    assert budget.limit == budget.firm == Limit(16 * GB, "slurm")
    assert str(budget.limit).startswith("the Slurm job's 16")


@pytest.mark.parametrize("value", [0, "", "16G"])
def test_all_of_a_nodes_memory_or_an_odd_value_is_no_limit(machine, value):
    assert machine(V2, SLURM_MEM_PER_NODE=value).budget(held=0).limit == (400 * GB, "machine")


def test_a_request_that_no_visible_group_enforces_is_not_firm(machine):
    budget = machine(V2 | {"proc/self/cgroup": "0::/slurm/job_1\n"}, SLURM_MEM_PER_NODE=1024).budget(held=0)
    assert (budget.limit, budget.firm) == ((GB, "machine"), None)


def test_a_visible_limit_outranks_the_request(machine):
    assert machine(V2 | {"cg/memory.max": 2 * GB}, SLURM_MEM_PER_NODE=1024).budget(0).limit == (2 * GB, "container")


@pytest.mark.parametrize(
    "environment, ranks",
    [
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x3),2", "SLURM_NODEID": 2}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x3),2", "SLURM_NODEID": 3}, 2),
        ({"SLURM_NTASKS_PER_NODE": 4, "WORLD_SIZE": 8}, 4),
        ({"SLURM_NTASKS_PER_NODE": 4}, 1),  # a batch script that runs one process
        ({"SLURM_NTASKS_PER_NODE": 4, "SLURM_STEP_TASKS_PER_NODE": 1}, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "LOCAL_WORLD_SIZE": 8}, 8),  # torchrun under srun
    ],
)
def test_the_tasks_on_a_node_share_what_is_free(machine, environment, ranks):
    job = machine(V2 | {"cg/memory.max": 32 * GB, "cg/memory.current": 16 * GB}, **environment)
    assert job.budget(held=4 * GB).limit.size == 4 * GB + 16 * GB // ranks


@pytest.mark.parametrize("affinity", [4, 16, 64])
def test_a_task_has_its_share_of_the_cores_however_it_is_bound(machine, affinity):
    assert machine(V2, affinity, SLURM_CPUS_ON_NODE=16, SLURM_STEP_TASKS_PER_NODE=4).cores == 4


def test_reading_the_limits_does_not_import_torch():
    code = "import sys, fastai_memsafe.base.limits; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
