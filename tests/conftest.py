import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import suppress

import psutil
import pytest
from hypothesis import settings

# Before fastai reads it, so that cached stores never land in the developer's own folder.
_home = tempfile.TemporaryDirectory()
os.environ["FASTAI_HOME"] = _home.name
os.environ["MPLBACKEND"] = "agg"

# A job that a shell starts in the background inherits an ignored Ctrl-C, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")
    if item.get_closest_marker("posix") and sys.platform == "win32":
        pytest.skip("needs fork, signals or POSIX paths")


if sys.platform == "linux":
    multiprocessing.set_forkserver_preload(["fastai_memsafe.all"])  # Python 3.14's workers then start at once


@pytest.fixture(autouse=True)
def _fork_where_marked(request):
    "Marked tests give closures and patches to their workers. The others keep the system's start method."
    default = multiprocessing.get_start_method()
    if request.node.get_closest_marker("posix") or request.node.get_closest_marker("linux"):
        multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(default, force=True)


@pytest.fixture(autouse=True)
def _no_fork_server(request):
    "An earlier test's fork server would count as memory of the workers. Python starts another when it needs one."
    if request.node.get_closest_marker("linux"):
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if "multiprocessing.forkserver" in " ".join(child.cmdline()):
                    child.kill()


@pytest.fixture(autouse=True)
def _forget_accelerate():
    "accelerate remembers that this process is no rank, and ranks that a later test forks would believe it."
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
