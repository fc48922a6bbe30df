"""`fastai-memsafe run`, on real scripts in fresh interpreters."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from fastai_memsafe.checkpoints import saver
from fastai_memsafe.checkpoints.callback import Checkpoints
from fastai_memsafe.checkpoints.finding import seeding
from fastai_memsafe.cli import runner, runner_job
from fastai_memsafe.cli.report_command import diagnose

WATCHER = """
import argparse, sys
from fastai_memsafe.cli import runner
parser = argparse.ArgumentParser()
runner.add_commands(parser.add_subparsers())
args = parser.parse_args()
status = args.run(args)
assert "torch" not in sys.modules
sys.exit(status)
"""
# A stand-in for a fit, which spares most of these tests the import of fastai. It counts the attempts.
ATTEMPT = """
import json, os, pathlib, signal, sys, time
print("attempt", flush=True)
with open("attempts", "a") as file:
    file.write("x")
attempt = os.path.getsize("attempts")
def make_progress():
    pathlib.Path(json.loads(sys.orig_argv[3])[-1], "progress").touch()
"""


def start(folder, code, *options, args=()):
    (folder / "train.py").write_text(textwrap.dedent(code))
    command = [sys.executable, "-c", WATCHER, "run", *options, "train.py", *args]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, text=True, start_new_session=True, **pipes)


def finish(watcher):
    out, err = watcher.communicate(timeout=600)
    return watcher.returncode, out, err


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "sys.exit('why')", "1 / 0", "def broken("])
def test_a_script_runs_as_under_python(tmp_path, ending):
    code = f"import sys\nprint(sys.argv, __name__, __file__, sys.path[0], dir(), 'torch' in sys.modules)\n{ending}"
    args = ["--limit", "x y", "--", "-h"]
    found = finish(start(tmp_path, code, args=args))
    plain = subprocess.run([sys.executable, "train.py", *args], cwd=tmp_path, capture_output=True, text=True)
    assert found == (plain.returncode, plain.stdout, plain.stderr)


def test_a_script_draws_the_same_numbers_for_the_same_folder(tmp_path):
    code = "import random, numpy; print(random.random(), numpy.random.rand(), hash('a'))"
    first, again, other = (finish(start(tmp_path, code, "--dir", name))[1].split() for name in "aab")
    assert first == again and not set(first[:2]) & set(other)


@pytest.mark.posix
@pytest.mark.parametrize(
    ("code", "options", "status", "attempts", "words"),
    [
        ("make_progress(); attempt < 3 and os.kill(os.getpid(), 9)", [], 0, 3, "the job was killed"),
        ("attempt < 3 and make_progress(); os.kill(os.getpid(), 9)", [], 137, 3, "saved no training"),
        ("make_progress(); raise MemoryError('full')", ["--restarts", "1"], 1, 2, "MemoryError: full"),
        ("make_progress(); 1 / 0", [], 1, 1, "ZeroDivisionError"),
        ("held = b'x' * 200_000_000; time.sleep(500)", ["--limit", "100MB"], 137, 1, "far more than --limit"),
    ],
)
def test_only_a_job_that_ran_out_of_memory_and_made_progress_starts_again(
    tmp_path, code, options, status, attempts, words
):
    found, out, err = finish(start(tmp_path, ATTEMPT + code, *options))
    assert (found, out.count("attempt")) == (status, attempts) and words in err


@pytest.mark.posix
@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", 130)])
def test_a_signal_to_the_runner_reaches_the_job_and_is_never_retried(tmp_path, name, status):
    # In short sleeps, since Python does not wake for a signal that comes just as it falls asleep.
    watcher = start(tmp_path, ATTEMPT + "make_progress(); print(flush=True)\nfor _ in range(5000): time.sleep(0.1)")
    assert watcher.stdout.readline() + watcher.stdout.readline() == "attempt\n\n"
    os.kill(watcher.pid, signal.SIGUSR1)
    os.kill(watcher.pid, getattr(signal, name))
    assert finish(watcher)[:2] == (status, "")


@pytest.mark.parametrize(
    ("options", "words"), [(["--every", "soon"], "is no interval"), (["--limit", "8"], "Add a unit")]
)
def test_bad_options_are_refused_before_the_script_runs(tmp_path, options, words):
    _, out, err = finish(start(tmp_path, "print('ran')", *options))
    assert not out and words in err


@pytest.mark.linux  # sizes its leak by Linux's figures
def test_an_unchanged_script_that_leaks_finishes_with_each_item_seen_once_an_epoch(tmp_path):
    code = """
        import os, time, psutil
        from fastai.basics import *

        KEPT = []

        class Leaks(Learner):
            def _step(self):
                super()._step()
                print("items", self.epoch, *self.x.int().flatten().tolist(), flush=True)
                memory = psutil.Process().memory_info()
                if self.train_iter == 6:
                    KEPT.append(b"x" * (750 * 2**20 - memory.rss + memory.shared))
                time.sleep(0.2 * len(KEPT))

        rows = [(tensor([float(i)]), tensor([0.0])) for i in range(50)]
        train, valid = ([rows[i] for i in split] for split in RandomSplitter()(rows))
        dls = DataLoaders(DataLoader(train, bs=2, shuffle=True), DataLoader(valid, bs=2))
        learn = Leaks(dls, nn.Linear(1, 1), MSELossFlat())
        learn.fit(2)
        print("callbacks", *learn.cbs)
    """
    status, out, err = finish(start(tmp_path, code, "--limit", "700MB"))
    assert status == 0 and err.count("starting it again") == 1 and "MemoryBudgetError" in err, err
    batches = [line.split()[1:] for line in out.splitlines() if line.startswith("items")]
    first, second = (sorted(item for epoch, *items in batches if epoch == name for item in items) for name in "01")
    assert first == second and len(first) == len(set(first)) == 40
    assert "Guard" not in out.splitlines()[-1] and (tmp_path / "train.memsafe" / "memory.csv").exists()


@pytest.mark.linux
@pytest.mark.parametrize(
    ("last_line", "words"),
    [
        (
            "learn.get_preds(dl=dls.valid.new(rows))",
            ["`get_preds` at train.py, line 7", "954 MB", "get_preds_streamed("],
        ),
        ("held = b'x' * 2**30; time.sleep(60)", ["after `fit` at train.py, line 6", "No fit or pass was running"]),
    ],
)
def test_a_kill_after_the_fit_is_reported_as_what_it_was_and_not_retried(tmp_path, last_line, words):
    code = f"""
        from fastai.basics import *
        rows = [(torch.ones(1), torch.zeros(1))] * 1000
        dls = DataLoaders.from_dsets(rows[:40], rows[:20], bs=20, num_workers=0)
        learn = Learner(dls, nn.Linear(1, 250_000), loss_func=lambda out, _: out.mean())
        learn.fit(1)
        {last_line}
    """
    status, _, err = finish(start(tmp_path, code, "--limit", "700MB"))
    assert status == 137 and "starting it again" not in err and words[0] in err, err
    report = " ".join(diagnose(tmp_path / "train.memsafe").split())
    assert all(part in report for part in words) and "no trouble" not in report, report


@pytest.mark.posix
def test_a_killed_search_goes_on_and_other_arguments_train_only_what_differs(tmp_path):
    code = """
        import os, secrets, sys
        from fastai.basics import *

        class KilledOnce(Callback):
            def after_step(self):
                print("step", flush=True)
                if os.path.exists("trial-0") and not os.path.exists("killed"):
                    Path("killed").touch()
                    os.kill(os.getpid(), 9)

        def fit(seed, lr):
            set_seed(seed)
            rows = DataLoader([(tensor([1.0]), tensor([0.0]))] * 2, bs=2)
            learn = Learner(DataLoaders(rows, rows), nn.Linear(1, 1), MSELossFlat(), cbs=KilledOnce())
            learn.fit(1, lr)
            print("weight", learn.model.weight.item())

        fit(0, 0.1)
        fit(int(sys.argv[1]), 0.1)
        while (trial := len(list(Path().glob("trial-*")))) < 2:
            fit(0, secrets.SystemRandom().random())
            Path(f"trial-{trial}").touch()
    """
    runs = [finish(start(tmp_path, code, args=[seed])) for seed in "12"]
    assert [(status, out.count("step")) for status, out, _ in runs] == [(0, 5), (0, 1)], runs
    first, second = (re.findall(r"weight (\S+)", out)[:2] for _, out, _ in runs)
    assert first[0] == second[0] and first[1] != second[1]


def test_adapt_reaches_the_scripts_own_checkpoints_too(tmp_path, monkeypatch):
    monkeypatch.setattr(seeding, "NOT_CHOSEN_SEEDS", set())
    monkeypatch.setattr(saver, "ON_PROGRESS", [])
    parser = argparse.ArgumentParser()
    runner.add_commands(parser.add_subparsers())
    attempt = runner._first_attempt(parser.parse_args(["run", "--adapt", "--dir", str(tmp_path), __file__]))
    callbacks, own = runner_job._Callbacks(runner_job.Attempt(*json.loads(attempt.to_json()))), Checkpoints()
    assert [cb.resume for cb in [*callbacks.checkpoints([]), *callbacks.checkpoints([own]), own]] == ["adapt"] * 2
