"""The manual's recipe for tagging and translating, on Hugging Face's own collators."""

import multiprocessing
import re
from pathlib import Path

import datasets
import fastai.basics
import pytest
import transformers
from transformer_samples import PAD, SEP, WORDS, bert, bert_tokenizer, reviews

import fastai_memsafe.all

MANUAL = Path(__file__).parents[2] / "nbs" / "reference" / "transformers.md"


@pytest.mark.posix
@pytest.mark.parametrize("task", ["tags", "translation"])
def test_the_recipe_trains_and_predicts_and_is_skipped_when_run_again(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    section = MANUAL.read_text(encoding="utf-8").partition("## Tag tokens")[2]
    code, tok = re.search("```python\n(.*?)```", section, re.DOTALL)[1], bert_tokenizer()
    rows = [dict(tok(text), labels=[i % 2 for i in tok(text).input_ids]) for text in reviews(40, longest=8).text]
    ds = {"train": datasets.Dataset.from_list(rows[:32]), "test": datasets.Dataset.from_list(rows[32:])}
    if task == "translation":
        code = code.replace("DataCollatorForTokenClassification(tok)", "DataCollatorForSeq2Seq(tok, model)")
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": len(WORDS)}
    config = transformers.T5Config(pad_token_id=PAD, decoder_start_token_id=PAD, eos_token_id=SEP, **sizes)

    def run():
        fastai.basics.set_seed(0)
        model = bert("ForTokenClassification") if task == "tags" else transformers.T5ForConditionalGeneration(config)
        collators = {name: getattr(transformers, name) for name in re.findall(r"DataCollator\w+", code)}
        model.register_forward_pre_hook(lambda module, args: modes.append(module.training))
        exec(code, vars(fastai.basics) | vars(fastai_memsafe.all) | collators | {"ds": ds, "tok": tok, "model": model})

    modes = []
    (first := multiprocessing.get_context("fork").Process(target=run)).start()
    first.join()
    saved = fastai_memsafe.all.load_preds("tags")
    assert [row[row != -100].tolist() for row in saved.targs] == [row["labels"] for row in rows[32:]]
    run()
    assert first.exitcode == 0 and sum(modes) < 6  # the batches of three epochs
