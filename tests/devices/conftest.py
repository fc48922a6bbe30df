"""Tests with the model on a device: CUDA if there is one, and otherwise the stand-in of second_device.cpp.

A device cannot be taken out of a process again, so `make test` runs this folder in a process of its own.
The stand-in has no autocast, convolutions or LSTMs.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

SOURCE = Path(__file__).with_name("second_device.cpp")


def build():
    version = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library, home = Path(tempfile.gettempdir(), f"memsafe-device-{version}.so"), Path(torch.__file__).parent
    if not library.exists():
        draft = library.with_suffix(f".{os.getpid()}")
        links = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(
            ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", SOURCE, *links, "-o", draft], check=True
        )
        draft.replace(library)
    return library


@pytest.fixture(scope="session")
def stand_in():
    "The loaded library of the stand-in; `None` where there is CUDA."
    if torch.cuda.is_available():
        return None
    if sys.platform != "linux":
        pytest.skip("the stand-in for a GPU builds only on Linux")
    try:
        library = ctypes.CDLL(str(build()))
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"the stand-in for a GPU needs g++ and torch's headers: {error}")
    torch.utils.rename_privateuse1_backend("second")
    answers = {"is_available": True, "is_initialized": True, "_is_in_bad_fork": False, "current_device": 0}
    answers |= {"device_count": 1, "manual_seed_all": None, "set_device": None, "device": nullcontext()}
    answers |= {"get_amp_supported_dtype": [torch.float16, torch.bfloat16]}
    module = SimpleNamespace(**{name: lambda *_, answer=answer: answer for name, answer in answers.items()})
    torch._register_device_module("second", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.__future__.set_swap_module_params_on_conversion(True)  # or moving a model would untie its weights
    return library


@pytest.fixture
def device(stand_in):
    "Pass it to the loaders, and fastai moves the model there."
    return torch.device("cuda" if stand_in is None else "second", 0)


@pytest.fixture
def counters(stand_in):
    "The `.value` of `bytes_to_host` and of `pinned_buffers`, counted from the start of the test."
    if stand_in is None:
        pytest.skip("only the stand-in counts its copies")
    found = {name: ctypes.c_int64.in_dll(stand_in, name) for name in ("bytes_to_host", "pinned_buffers")}
    for counter in found.values():
        counter.value = 0
    return SimpleNamespace(**found)
