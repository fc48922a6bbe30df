"""Train a small language model on a folder of texts, in memory that does not depend on the folder's size.

Usage: python examples/demo.py [FOLDER]      Without a folder it uses Python's language reference.
"""

import sys
from pydoc_data.topics import topics

from fastai.text.all import *

from fastai_memsafe.all import *

OUTPUT = Path("demo_output")


def language_reference() -> Path:
    folder = OUTPUT / "texts"
    if not folder.exists():
        folder.mkdir()
        for name, text in topics.items():
            (folder / f"{name}.txt").write_text(text, encoding="utf-8")
    return folder


def main() -> None:
    OUTPUT.mkdir(exist_ok=True)
    path = Path(sys.argv[1]) if len(sys.argv) > 1 else language_reference()
    set_seed(0)

    # 1. Tokenize into a store on disk. The next run reuses it.
    dls = LazyTextDataLoaders.from_folder(path, is_lm=True, valid_pct=0.1, max_vocab=4000, bs=32, seq_len=40)
    print(dls.store)

    # 2. Train from the store, while the guard watches memory and workers.
    config = dict(awd_lstm_lm_config, emb_sz=96, n_hid=128, n_layers=2)
    learn = language_model_learner(
        dls, AWD_LSTM, config, drop_mult=0.2, pretrained=False, metrics=accuracy, cbs=MemoryGuard()
    )
    learn.fit_one_cycle(min(max(1000 // len(dls.train), 2), 6), 2e-2)
    print(learn.predict("The", n_words=30, temperature=0.7, no_bar=True))

    # 3. Score every validation token, without ever holding more than a batch of predictions.
    print(learn.get_preds_streamed(reducer=ReduceMetrics(accuracy, Perplexity())))

    # 4. See where the memory went.
    print(learn.memory_guard.report())
    learn.memory_guard.plot().savefig(OUTPUT / "memory.png")
    print(f"The memory chart is in {OUTPUT / 'memory.png'}")


if __name__ == "__main__":
    main()
