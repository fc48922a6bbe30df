"""A language model's head and loss, a chunk at a time, against the model's own logits."""

from copy import deepcopy

import peft
import pytest
import torch
import transformers
from fastai.text.all import (
    Callback,
    CancelFitException,
    CrossEntropyLossFlat,
    GradientAccumulation,
    MixedPrecision,
    Perplexity,
    accuracy,
    set_seed,
    to_detach,
    top_k_accuracy,
)
from text_samples import Steps, steps_taken
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformer_samples import WORDS, HalfOnCpu, bert, gpt, learner, llama, loaders, reviews

from fastai_memsafe.all import Checkpoints, MemoryGuard, ReduceMetrics
from fastai_memsafe.text.transformer.deferred_logits import LogitSource

NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


def quiet_bert():
    return bert(hidden_dropout_prob=0, attention_probs_dropout_prob=0)


def lora(model, **settings):
    settings = {"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM", "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


class FirstStep(Callback):
    "Keeps the batches and the gradient of a fit's first step, and ends it there."

    order = 100

    def before_fit(self):
        self.batches = []

    def after_loss(self):
        self.batches.append((self.x, self.y, self.loss.item()))

    def before_step(self):
        self.gradient = gradient_of(self.learn.hf_model)
        raise CancelFitException


def gradient_of(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def first_step(dls, model, *cbs, **kwargs):
    learner(dls, deepcopy(model), **kwargs).fit(1, cbs=[*cbs, step := FirstStep()])
    return step


@pytest.fixture
def computed(monkeypatch):
    "The shapes of the whole logits that are computed."
    shapes, compute = [], LogitSource.compute
    monkeypatch.setattr(LogitSource, "compute", lambda source: shapes.append(source.hidden.shape) or compute(source))
    return shapes


MODELS = {
    "gpt": lambda: gpt(**NO_DROPOUT),
    "bert": quiet_bert,
    "capped": lambda: llama("Gemma2", final_logit_softcapping=0.7, head_dim=8),
    "scaled": lambda: llama("Cohere", logit_scale=3.0),
    "divided": lambda: llama("Granite", logits_scaling=8.0),
    "lora": lambda: lora(llama()),
    "lora and head": lambda: lora(llama(), modules_to_save=["lm_head"]),
    "prompt tuning": lambda: peft.get_peft_model(
        llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_gradient_are_those_of_the_whole_logits(name, computed):
    model = MODELS[name]()
    step = first_step(loaders("masked" if name == "bert" else "causal", bs=40), model)
    [(inputs, targets, loss)] = step.batches
    expected = cross_entropy(model(**inputs).logits[:, -16:].flatten(0, 1), targets.flatten())
    expected.backward()
    assert not computed and loss == pytest.approx(expected.item(), rel=1e-5)
    assert_close(step.gradient, gradient_of(model), rtol=1e-4, atol=1e-6)


def test_a_head_of_another_form_gets_its_whole_logits():
    class Shifted(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.logits = output.logits + self.shift
            return output

    fixed, learned = Shifted(llama().config), Shifted(llama().config)
    fixed.shift, learned.shift = torch.arange(len(WORDS)) / 10, torch.nn.Parameter(torch.zeros(len(WORDS)))
    for model in (fixed, learned, lora(llama(), target_modules=["lm_head"])):
        with pytest.warns(UserWarning, match="holds all its logits"):
            [(inputs, targets, loss)] = first_step(loaders("causal"), model).batches
        assert loss == pytest.approx(cross_entropy(model(**inputs).logits.flatten(0, 1), targets.flatten()).item())


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_gives_the_gradient_of_the_plain_loss(dtype, computed):
    def gradient(**kwargs):
        set_seed(0)
        return first_step(loaders("causal", bs=20), gpt(**NO_DROPOUT), HalfOnCpu(dtype), **kwargs).gradient

    ours, plain = gradient(), gradient(loss_func=CrossEntropyLossFlat())
    assert not computed and 0 < (ours - plain).norm() < 4 * torch.finfo(dtype).eps * plain.norm()


@pytest.mark.parametrize("task", ["causal", "masked"])
def test_accuracy_perplexity_and_streamed_losses_need_no_logits(task, computed):
    def results(**kwargs):
        set_seed(0)
        learn = learner(loaders(task), metrics=[Perplexity(), accuracy], **kwargs)
        learn.recorder.train_metrics = True
        learn.fit(1, 1e-2)
        losses, scores = learn.get_preds_streamed(reducer=[lambda b: b.token_losses, ReduceMetrics(accuracy)])
        return torch.tensor([*learn.recorder.values[0], scores["accuracy"]]), losses

    assert_close(results(), results(loss_func=CrossEntropyLossFlat()), rtol=1e-3, atol=1e-3)
    assert not computed


def test_the_guard_and_checkpoints_need_no_logits(tmp_path, computed):
    learn = learner(loaders("causal", path=tmp_path, bs=16), cbs=[MemoryGuard(), Checkpoints(every=2)])
    learn.fit(1)
    assert not computed and learn.recorder.values


def test_a_users_code_gets_the_logits_of_the_batch():
    class Reader(Callback):
        order = MixedPrecision.order + 1

        def before_batch(self):
            self.expected = self.model(self.x).detach()

        def after_batch(self):  # in training, the weights have changed by now
            assert_close(to_detach(self.pred) + 0, self.expected)

    def results(**kwargs):
        set_seed(0)
        penalty = Callback(after_loss=lambda cb: setattr(cb.learn, "loss_grad", cb.loss_grad + cb.pred.pow(2).mean()))
        cooling = Callback(after_pred=lambda cb: cb.pred.mul_(0.5))
        learn = learner(loaders("causal", bs=16), gpt(**NO_DROPOUT), metrics=top_k_accuracy, **kwargs)
        for cb in (Reader(), penalty, cooling):
            learn.fit(1, 1e-2, cbs=cb)
        return torch.tensor(learn.recorder.values[0]), learn.get_preds()[0].as_subclass(torch.Tensor)

    assert_close(results(), results(loss_func=CrossEntropyLossFlat()), rtol=1e-3, atol=1e-3)


def test_a_hook_on_the_last_layer_gets_its_output():
    learn = learner(loaders("causal"))
    streamed = learn.get_preds_streamed(layer="hf_model.lm_head", reducer=lambda batch: batch.preds)
    assert_close(streamed, torch.cat([learn.model(inputs) for inputs, _ in learn.dls.valid]))


def test_a_gradient_that_would_be_lost_is_refused():
    class Total(torch.autograd.Function):
        forward = staticmethod(lambda ctx, logits: logits.sum())
        backward = staticmethod(lambda ctx, outer: outer.expand(4, 16, len(WORDS)))

    def adding(prepare):
        return Callback(after_loss=lambda cb: setattr(cb.learn, "loss_grad", Total.apply(prepare(cb.pred))))

    with pytest.raises(RuntimeError, match="clone"):
        first_step(loaders("causal"), gpt(), adding(lambda pred: pred))
    assert first_step(loaders("causal"), gpt(), adding(torch.clone)).gradient.any()


def test_accumulated_batches_give_the_gradient_of_one_large_batch():
    large, small = (
        first_step(loaders("masked", bs=bs, dl_kwargs=[{"seed": 1}, {}]), quiet_bert(), GradientAccumulation(12))
        for bs in (12, 2)
    )
    assert len({int((targets != -100).sum()) for _, targets, _ in small.batches}) > 1
    assert_close(small.gradient, large.gradient)


def test_a_fit_resumes_in_the_middle_of_an_accumulation(tmp_path, monkeypatch, capsys):
    def fit(folder):
        set_seed(1)
        learn = learner(loaders("masked", path=tmp_path), cbs=[GradientAccumulation(16), Checkpoints(folder, every=1)])
        learn.fit(1, 1e-2, cbs=Steps())
        return [p.tolist() for p in learn.model.parameters()]

    monkeypatch.setenv("STOP_AT", "0.5")
    with pytest.raises(KeyboardInterrupt):
        fit("stopped")
    monkeypatch.delenv("STOP_AT")
    capsys.readouterr()
    resumed = fit("stopped")
    assert steps_taken(capsys)[0] == "0.5" and resumed == fit("whole")


@pytest.mark.parametrize("task", ["causal", "classify"])
@pytest.mark.parametrize("adapted", [False, True])
def test_a_bfloat16_model_takes_steps_that_its_own_type_would_lose(task, adapted):
    model = llama(head="ForCausalLM" if task == "causal" else "ForSequenceClassification").bfloat16()
    model = lora(model, task_type="CAUSAL_LM" if task == "causal" else "SEQ_CLS") if adapted else model
    trained = {name: p.float().clone() for name, p in model.named_parameters() if p.requires_grad}
    learn = learner(loaders(task, df=reviews(16)), model)
    learn.fit(1, 1e-6)
    assert all(
        (model.get_parameter(name) != old).float().mean() > 0.9 for name, old in trained.items() if "_proj" in name
    )
    assert (model.get_input_embeddings().weight.dtype == torch.bfloat16) == adapted and learn.predict("w1 w2")
