"""Train and predict with fastai on data that does not fit in RAM. The public names are in `fastai_memsafe.all`."""

__version__ = "0.2.0"

from .migrations import import_paths

import_paths.install()
