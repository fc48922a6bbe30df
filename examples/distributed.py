"""Train a language model on several ranks, and write its per-token losses as one result.

One rank for each GPU:
    torchrun --nproc-per-node gpu examples/distributed.py FOLDER
Two ranks on the CPU:
    ACCELERATE_USE_CPU=true torchrun --nproc-per-node 2 examples/distributed.py FOLDER

FOLDER holds .txt files; `make demo` leaves some in demo_output/texts. It needs the `distributed` extra.
"""

import sys

from fastai.distributed import *
from fastai.text.all import *

from fastai_memsafe.all import *


def main() -> None:
    # One rank builds the store while the others wait for it. All get the same split.
    dls = LazyTextDataLoaders.from_folder(sys.argv[1], is_lm=True, valid_pct=0.1, max_vocab=4000, bs=16)
    config = dict(awd_lstm_lm_config, emb_sz=64, n_hid=64, n_layers=1)
    learn = language_model_learner(dls, AWD_LSTM, config, pretrained=False, metrics=accuracy, cbs=MemoryGuard())

    with learn.distrib_ctx(sync_bn=False):
        learn.fit_one_cycle(2, 2e-2)
        # Each rank predicts its own rows, and every rank gets the whole result.
        scores, saved = learn.get_preds_streamed(
            reducer=[ReduceMetrics(accuracy, Perplexity()), ToDisk("demo_output/losses", fields=["token_losses"])]
        )

    if rank_distrib() == 0:
        print(scores, saved)
    teardown_distrib()


if __name__ == "__main__":
    main()
