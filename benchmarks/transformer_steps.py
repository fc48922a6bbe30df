"""A language model's training step: memory and time, beside a plain PyTorch loop and the Hugging Face `Trainer`."""

import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from harness import Meter, publish, run_fresh, run_sections

from fastai_memsafe.all import LazyTransformerDataLoaders, TokenStore, transformer_learner

MAX_LEN = 256
N_STEPS = 3  # The first is not timed


class Job(NamedTuple):
    title: str
    task: str
    tok: str
    make_model: Callable[[], Any]
    bs: int


def small_gpt() -> Any:
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=128, n_layer=2, n_head=2))


def small_bert() -> Any:
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.BertForMaskedLM(transformers.BertConfig(**sizes))


def pretrained(name: str, lora: bool = False) -> Any:
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if lora else model


GPT, BERT, SMOL = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"


def plain_loop(model: Any, dls: Any, on_step: Callable) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-5)
    for inputs, target in dls.train:
        torch.nn.functional.cross_entropy(model(**inputs).logits.flatten(0, 1), target.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        on_step()


def trainer(model: Any, dls: Any, on_step: Callable) -> None:
    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            on_step()

    options = {"max_steps": N_STEPS, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(dls.path, per_device_train_batch_size=dls.train.bs, **options)
    transformers.Trainer(model, arguments, dls.collator, dls.train_ds, callbacks=[Timer()]).train()


def ours(model: Any, dls: Any, on_step: Callable) -> None:
    from fastai.callback.core import Callback

    learn = transformer_learner(dls, model, cbs=Callback(after_batch=lambda cb: on_step()))
    with learn.no_bar():
        learn.fit(1)


def measure(job: Job, route: Callable) -> tuple[float, float]:
    "The MB that training adds to the loaded model, and the seconds of a step."
    transformers.logging.set_verbosity_error()
    assert transformers.Trainer  # imported before the memory is read, for every route
    tok, model = transformers.AutoTokenizer.from_pretrained(job.tok), job.make_model().train()
    for p in model.parameters():
        p.data = p.data.clone()  # weights that are mapped from their file would count only once they are used
    text = np.random.default_rng(0).integers(1000, 30_000, N_STEPS * job.bs * MAX_LEN)
    times: list[float] = []
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        store = TokenStore.from_ids([text], Path(folder, "store"), tok.convert_ids_to_tokens(range(len(tok))))
        options = {"max_len": MAX_LEN, "bs": job.bs, "valid_pct": 0, "path": folder, "device": "cpu"}
        dls = LazyTransformerDataLoaders.from_store(store, tok, task=job.task, **options)
        with Meter() as meter:
            route(model, dls, lambda: times.append(time.perf_counter()))
    return meter.added_mb, median(np.diff(times))


def compare(table: str, *jobs: Job) -> None:
    rows = []
    for job in jobs:
        found = [run_fresh(measure, job, route).value for route in (plain_loop, trainer, ours)]
        rows.append(
            [f"{job.title}, {job.bs} × {MAX_LEN}", *(f"{mb:,.0f} MB, {seconds:.2f} s" for mb, seconds in found)]
        )
    publish(table, ["Model and batch", "A plain loop", "The `Trainer`", "`transformer_learner`"], rows)


def small() -> None:
    causal = Job("Causal, GPT-2's vocabulary", "causal", GPT, small_gpt, 16)
    compare("step-small", causal, Job("Masked, BERT's vocabulary", "masked", BERT, small_bert, 16))


def distilgpt2() -> None:
    compare("step-distilgpt2", Job("distilgpt2", "causal", GPT, partial(pretrained, GPT), 4))


def smollm2() -> None:
    compare("step-smollm2", Job("SmolLM2-135M with LoRA", "causal", SMOL, partial(pretrained, SMOL, lora=True), 4))


if __name__ == "__main__":
    run_sections(__doc__, small, distilgpt2, smollm2)
