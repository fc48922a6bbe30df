"""The jobs that made the unfinished fixtures. Their code is part of what was fingerprinted, so leave it as it is."""

import torch
from fastai.basics import CrossEntropyLossFlat, DataLoader, DataLoaders, Datasets, Learner, TfmdDL, Transform
from fastai.text.all import BaseTokenizer

TEXTS = [f"Text {i} has {'many ' * (i % 5)}words" for i in range(40)]


def shout(text):
    return text.upper()


TOKENIZING = {"tok": BaseTokenizer(), "rules": [shout], "min_freq": 1, "n_workers": 0, "key": "texts"}


def halve(logits):
    return logits / 2


def features(i):
    return torch.tensor([i / 8, 1 - i / 4])


def parity(i):
    return torch.tensor(i % 2)


class Shift(Transform):
    def encodes(self, x: torch.Tensor):
        return x + 1 if x.is_floating_point() else x


def counted(model):
    "Weights that need no random numbers."
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).view_as(parameter) % 7 / 8
    return model


def learner(model):
    return Learner(DataLoaders(DataLoader([]), DataLoader([])), counted(model), loss_func=CrossEntropyLossFlat())


def prediction_jobs(store):
    "By name, a learner and the arguments of `get_preds_streamed`."
    from fastai_memsafe.all import LazyLMDataLoader

    rows = [(features(i), parity(i)) for i in range(20)]
    transformed = TfmdDL(Datasets(list(range(20)), [[features], [parity]]), bs=4, after_batch=[Shift()], num_workers=0)
    n_words = len(store.vocab)
    return {
        "fastai": (learner(torch.nn.Linear(2, 2)), {"dl": transformed, "act": halve}),
        "pytorch": (learner(torch.nn.Linear(2, 2)), {"dl": torch.utils.data.DataLoader(rows, batch_size=4)}),
        "text": (learner(torch.nn.Embedding(n_words, n_words)), {"dl": LazyLMDataLoader(store, bs=2, seq_len=3)}),
    }
