"""Small tokenizers, two-layer models and texts for the transformer tests."""

import random

import pandas as pd
import torch
import transformers
from fastai.callback.fp16 import MixedPrecision
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from fastai_memsafe.all import LazyTransformerDataLoaders, transformer_learner

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<|endoftext|>"]
WORDS = [*SPECIAL, *(f"w{i}" for i in range(60))]
PAD, UNK, CLS, SEP, MASK, END = range(6)


def _backend(words=WORDS):
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return backend


def gpt_tokenizer(words=WORDS, **settings):
    "Like GPT-2's, it has an end token that it does not add, and no padding token."
    settings = {"eos_token": "<|endoftext|>", "model_max_length": 32, **settings}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=_backend(words), **settings)


def bert_tokenizer(**settings):
    backend = _backend()
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", CLS), ("[SEP]", SEP)]
    )
    names = dict(zip(["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"], SPECIAL, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=32, **names | settings)


def gpt(head="LMHeadModel", **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(bos_token_id=END, eos_token_id=END, initializer_range=0.2, **sizes | settings)
    return getattr(transformers, f"GPT2{head}")(config).eval()


def bert(head="ForMaskedLM", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(WORDS), "max_position_embeddings": 32, "initializer_range": 0.2}
    return getattr(transformers, f"Bert{head}")(transformers.BertConfig(**sizes | settings)).eval()


def llama(family="Llama", head="ForCausalLM", **settings):
    "A model of Llama's family, or of another that takes the same sizes."
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "vocab_size": len(WORDS), "initializer_range": 0.2}
    config = getattr(transformers, f"{family}Config")(bos_token_id=END, eos_token_id=END, **sizes | settings)
    return getattr(transformers, f"{family}{head}")(config).eval()


class HalfOnCpu(MixedPrecision):
    "fastai's callback, with its loss scaler, on the CPU."

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def before_fit(self):
        super().before_fit()
        self.autocast = torch.autocast("cpu", self.dtype)
        self.learn.scaler = torch.amp.GradScaler("cpu", 1024.0)


def reviews(n=60, longest=40, seed=0):
    "Texts of all lengths, an empty one among them. The positive ones use the upper half of the words."
    draw = random.Random(seed)
    lens = [0 if i == 7 else draw.randint(1, longest) for i in range(n)]
    texts = [" ".join(f"w{draw.randrange(30) + 30 * (i % 2)}" for _ in range(size)) for i, size in enumerate(lens)]
    return pd.DataFrame({"text": texts, "label": [["neg", "pos"][i % 2] for i in range(n)]})


def loaders(task, tok=None, df=None, **kwargs):
    tok = (gpt_tokenizer() if task == "causal" else bert_tokenizer()) if tok is None else tok
    split = {} if task == "embed" else {"seed": 1, "valid_pct": 0.25}
    kwargs = {"bs": 4, "max_len": 16, "n_workers": 0, **split, **kwargs}
    return LazyTransformerDataLoaders.from_df(reviews() if df is None else df, tok, task=task, **kwargs)


def learner(dls, model=None, **kwargs):
    heads = {"masked": "ForMaskedLM", "classify": "ForSequenceClassification", "embed": "Model"}
    if model is None:
        model = gpt() if dls.task.name == "causal" else bert(heads[dls.task.name])
    learn = transformer_learner(dls, model, **kwargs)
    learn.create_mbar = False
    learn.remove_cbs([cb for cb in learn.cbs if cb.name == "progress"])
    return learn


def texts_of(dataset, df):
    "The texts of `dataset`'s documents, in its order."
    return [df.text[origin.number] for origin in getattr(dataset, "documents", dataset).items]


def as_lists(dl):
    return [[inputs["input_ids"].tolist(), *(y.tolist() for y in targets)] for inputs, *targets in dl]
