"""`transformer_learner` on two-layer models, against plain transformers."""

import json
from copy import deepcopy

import pytest
import torch
import transformers
from fastai.text.all import (
    SGD,
    Callback,
    ClassificationInterpretation,
    Perplexity,
    RegressionBlock,
    accuracy,
    load_learner,
    set_seed,
)
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close
from transformer_samples import (
    END,
    WORDS,
    HalfOnCpu,
    bert,
    bert_tokenizer,
    gpt,
    gpt_tokenizer,
    learner,
    llama,
    loaders,
    reviews,
    texts_of,
)

from fastai_memsafe.all import MemoryGuard, ReduceMetrics, StreamedInterpretation
from fastai_memsafe.checkpoints.callback import Checkpoints

TASKS = ["causal", "masked", "classify", "embed"]


def one_by_one(model, tok, texts, output):
    with torch.no_grad():
        rows = (tok(text, truncation=True, max_length=16, return_tensors="pt").input_ids for text in texts)
        return torch.cat([output(model(ids if ids.numel() else torch.tensor([[END]]))) for ids in rows])


@pytest.mark.parametrize("task", ["causal", "masked"])
def test_the_loss_and_metrics_are_means_over_tokens_at_any_batch_size(task):
    dls = loaders(task)
    model = learner(dls).hf_model
    with torch.no_grad():
        items = list(dls.valid_ds)
        logits, targets = torch.cat([model(x[None]).logits[0] for x, _ in items]), torch.cat([y for _, y in items])
    loss, counted = cross_entropy(logits, targets), targets != -100
    expected = [loss, loss.exp(), (logits.argmax(1) == targets)[counted].float().mean()]
    for bs in (1, 5):
        learn = learner(loaders(task, bs=bs), model, metrics=[Perplexity(), accuracy])
        assert list(learn.validate()) == pytest.approx([float(value) for value in expected], rel=1e-5)
    streamed = learn.get_preds_streamed(reducer=ReduceMetrics(Perplexity(), accuracy))
    assert list(streamed.values()) == pytest.approx([float(value) for value in expected[1:]], rel=1e-5)
    rows = [cross_entropy(model(x[None]).logits[0], y).nan_to_num().item() for x, y in items]
    assert learn.get_preds(with_loss=True)[2].tolist() == pytest.approx(rows, rel=1e-4)
    assert learn.get_preds_streamed(reducer=lambda batch: batch.losses).tolist() == pytest.approx(rows, rel=1e-4)


@pytest.mark.parametrize("deferred", [True, False])
def test_a_mixture_of_experts_trains_with_its_router_loss(deferred):
    model = llama("Mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5)
    plain, batches = deepcopy(model), []
    learn = learner(loaders("causal", df=reviews(8)), model, opt_func=SGD)
    assert learn.wrapper.head
    learn.wrapper.head = learn.wrapper.head if deferred else None
    learn.fit(1, 0.1, cbs=Callback(after_step=lambda cb: batches.append((cb.x, cb.y, cb.loss.item()))))
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for inputs, targets, loss in batches:
        expected = plain(**inputs, labels=targets, shift_labels=targets).loss
        assert loss == pytest.approx(expected.item(), rel=1e-5)
        expected.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert batches
    assert_close(model.state_dict(), plain.state_dict())
    assert learn.predict("w1", max_new_tokens=3).startswith("w1")


def test_predict_refuses_what_it_would_ignore():
    learn = learner(loaders("causal"))
    for options in ({"max_length": 5}, {"num_return_sequences": 3, "do_sample": True}):
        with pytest.raises(TypeError, match=next(iter(options))):
            learn.predict("w1", **options)
    with pytest.raises(TypeError, match="one text"):
        learn.predict(["w1", "w2"])


def test_a_batch_with_nothing_hidden_does_not_spoil_the_weights():
    learn = learner(loaders("masked", mask_pct=0.005, bs=8))
    assert any((target == -100).all() for _, target in learn.dls.train)
    learn.dls.train.set_epoch(0)
    learn.fit(1)
    assert torch.stack(learn.recorder.losses).isfinite().all()
    assert all(p.isfinite().all() for p in learn.model.parameters())


@pytest.mark.parametrize("family", ["bert", "gpt", "left-padded gpt"])
def test_class_probabilities_are_those_of_each_text_alone(family):
    tok = bert_tokenizer() if family == "bert" else gpt_tokenizer(padding_side="left" if "left" in family else "right")
    model = (bert if family == "bert" else gpt)("ForSequenceClassification")
    learn = learner(loaders("classify", tok), model)
    texts = texts_of(learn.dls.valid_ds, reviews())
    expected = one_by_one(model, tok, [*texts, ""], lambda out: out.logits.softmax(1))
    assert_close(learn.get_preds()[0].as_subclass(torch.Tensor), expected[:-1])
    assert_close(learn.get_preds_streamed()[0], expected[:-1])
    assert_close(learn.get_preds_streamed(dl=learn.dls.test_dl([*texts, ""]))[0], expected)
    label, _, probabilities = learn.predict(texts[0])
    assert label == ["neg", "pos"][expected[0].argmax()] and probabilities.tolist() == pytest.approx(expected[0], 1e-5)
    inputs, _, targets = learn.get_preds(with_input=True)
    assert targets.tolist() == [y for _, y in learn.dls.valid_ds]
    kept = [ids[mask == 1].tolist() for ids, mask in zip(*inputs.values(), strict=True)]
    assert kept == [x.tolist() for x, _ in learn.dls.valid_ds]


@pytest.mark.parametrize(
    ("pool", "reduce"),
    [
        (None, lambda s: s.mean(1)),
        ("cls", lambda s: s[:, 0]),
        ("max", lambda s: s.amax(1)),
        ("last", lambda s: s[:, -1]),
    ],
)
def test_vectors_are_those_of_each_text_alone(pool, reduce):
    tok, model, df = bert_tokenizer(padding_side="left"), bert("Model"), reviews(12)
    learn = learner(loaders("embed", tok, df), model, pool=pool)
    expected = one_by_one(model, tok, df.text, lambda out: reduce(out.last_hidden_state))
    assert_close(learn.get_preds_streamed(reducer=lambda batch: batch.preds), expected)
    assert_close(learn.predict(df.text[3]), expected[3])


def test_pooling_follows_a_sentence_transformers_models_settings(tmp_path):
    tok, model, df = bert_tokenizer(), bert("Model"), reviews(5)
    model.save_pretrained(tmp_path)
    (tmp_path / "1").mkdir()
    (tmp_path / "1/config.json").write_text(json.dumps({"pooling_mode_cls_token": True}))

    def with_modules(*names):
        modules = [{"type": f"sentence_transformers.models.{name}", "path": str(i)} for i, name in enumerate(names)]
        (tmp_path / "modules.json").write_text(json.dumps(modules))
        return learner(loaders("embed", tok, df), tmp_path)

    expected = one_by_one(model, tok, df.text, lambda out: normalize(out.last_hidden_state[:, 0]))
    assert_close(with_modules("Transformer", "Pooling", "Normalize").get_preds()[0], expected)
    with pytest.raises(ValueError, match="Dense"):
        with_modules("Transformer", "Pooling", "Dense")


@pytest.mark.parametrize(
    ("labels", "options", "n_outputs"),
    [(["a;b", "c"], {"label_delim": ";"}, 3), ([0.5, 2.5], {"y_block": RegressionBlock}, 1)],
)
def test_several_labels_and_regression(labels, options, n_outputs, tmp_path):
    bert("Model").save_pretrained(tmp_path)
    learn = learner(loaders("classify", df=reviews().assign(label=labels * 30), **options), tmp_path)
    batch = learn.dls.collator([learn.dls.valid_ds[i] for i in range(len(learn.dls.valid_ds))])
    before = learn.validate()[0]
    assert before == pytest.approx(learn.hf_model(**batch).loss.item(), rel=1e-5)
    learn.fit(1, 1e-2)
    assert learn.validate()[0] < before and learn.predict("w1 w2")[2].shape == (n_outputs,)


def test_fine_tune_under_the_guard_learns_and_can_be_interpreted(tmp_path):
    model = bert("ForSequenceClassification", initializer_range=0.1)
    learn = learner(loaders("classify", df=reviews(120), path=tmp_path), model, metrics=accuracy, cbs=MemoryGuard())
    learn.freeze()
    assert model.classifier.weight.requires_grad and not model.bert.embeddings.word_embeddings.weight.requires_grad
    assert sum(map(len, learn.opt.param_lists)) == len(list(learn.model.parameters())) and len(learn.opt.hypers) == 4
    learn.lr_find(num_it=5, show_plot=False, suggest_funcs=None)
    learn.fine_tune(3, 1e-2, lr_mult=1)
    assert learn.recorder.values[-1][2] > 0.8
    stock, streamed = (kind.from_learner(learn) for kind in (ClassificationInterpretation, StreamedInterpretation))
    assert stock.confusion_matrix().tolist() == streamed.confusion_matrix().tolist()
    for interpretation in (stock, streamed):
        _, preds, targets, _, losses = interpretation[[5, 0, 3]]
        assert losses.tolist() == pytest.approx((-preds[[0, 1, 2], targets].log()).tolist(), abs=1e-5)
        interpretation.plot_top_losses(3)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_stopped_fit_resumes_to_the_same_weights(tmp_path):
    def stop(cb):
        if cb.epoch == 1 and cb.iter == 3:
            raise RuntimeError("stopped")

    def fit(folder, *cbs):
        set_seed(1)
        learn = learner(loaders("masked", bs=8, path=tmp_path), metrics=Perplexity(), cbs=Checkpoints(folder, every=2))
        with learn.added_cbs(cbs):
            learn.fit_one_cycle(2, 1e-2)
        return learn.recorder.values, [p.tolist() for p in learn.model.parameters()]

    with pytest.raises(RuntimeError, match="stopped"):
        fit("stopped", Callback(before_batch=stop))
    assert fit("stopped") == fit("whole")


def test_a_metric_that_is_added_to_a_finished_fit_is_a_mean_over_tokens(tmp_path, capsys):
    def last_row(folder, *metrics):
        set_seed(1)
        learn = learner(loaders("masked", bs=8, path=tmp_path), metrics=list(metrics), cbs=Checkpoints(folder))
        learn.fit(1)
        return list(learn.recorder.values[-1])

    last_row("run")
    assert last_row("run", Perplexity()) == last_row("fresh", Perplexity()) and "is skipped" in capsys.readouterr().out


@pytest.mark.parametrize("task", TASKS)
def test_showing_exporting_and_loading(task, tmp_path):
    learn = learner(loaders(task, path=tmp_path, store=tmp_path / "store"))
    samples = learn.dls.valid.show_batch(show=False)[2]
    assert samples[0][0].split()[1] in WORDS and not any("[PAD]" in sample[0] for sample in samples)
    learn.dls.show_batch()
    if task != "embed":
        learn.show_results(max_n=2)
    text = "w1 [MASK] w3" if task == "masked" else "w1 w2"
    expected = learn.predict(text)
    learn.export()
    assert b"tokens.npy" not in (data := (tmp_path / "export.pkl").read_bytes()) and b"TokenStore" not in data
    loaded = load_learner(tmp_path / "export.pkl")
    assert repr(loaded.predict(text)) == repr(expected)
    assert_close(*(each.get_preds(dl=each.dls.test_dl([text] * 3))[0] for each in (loaded, learn)))


def test_predict_continues_and_fills_as_the_model_does():
    tok, model = gpt_tokenizer(), gpt()
    whole = model.generate(**tok("w1 w2", return_tensors="pt"), max_new_tokens=5, pad_token_id=END)[0]
    assert learner(loaders("causal"), model).predict("w1 w2", max_new_tokens=5) == tok.decode(whole, True)
    tok, learn = bert_tokenizer(), learner(loaders("masked"))
    best = learn.hf_model(**tok("w1 [MASK] w3", return_tensors="pt")).logits[0, 2].argmax()
    assert learn.predict("w1 [MASK] w3") == f"w1 {WORDS[best]} w3"
    with pytest.raises(ValueError, match="nothing to fill"):
        learn.predict("w1")


@pytest.mark.parametrize(
    ("task", "model", "message"),
    [
        ("causal", lambda: gpt(n_positions=8), "beyond the model's 8 positions"),
        ("causal", lambda: gpt(vocab_size=20), "does not match"),
        ("causal", lambda: gpt("Model"), "no head"),
        ("causal", lambda: bert("LMHeadModel"), "sees later tokens"),
        ("masked", lambda: bert("ForSequenceClassification"), "no head"),
        ("classify", lambda: bert("ForSequenceClassification", num_labels=5), "num_labels=2"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(task, model, message):
    with pytest.raises(ValueError, match=message):
        learner(loaders(task), model())


def test_another_tokenizer_of_the_same_size_is_refused(tmp_path):
    gpt().save_pretrained(tmp_path)
    gpt_tokenizer([*WORDS[:6], *WORDS[:5:-1]]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="id 6 is 'w0' to it, but 'w59'"):
        learner(loaders("causal"), tmp_path)
    assert learner(loaders("causal", str(tmp_path)), tmp_path).validate()[0] > 0


@pytest.mark.parametrize("task", ["causal", "masked", "classify"])
def test_the_hugging_face_trainer_needs_no_glue(task, tmp_path):
    dls = loaders(task)
    options = {"num_train_epochs": 2, "learning_rate": 1e-2, "use_cpu": True, "save_strategy": "no", "report_to": []}
    arguments = transformers.TrainingArguments(tmp_path, disable_tqdm=True, **options)
    data = {"train_dataset": dls.train_ds, "eval_dataset": dls.valid_ds, "data_collator": dls.collator}
    trainer = transformers.Trainer(learner(dls).hf_model, arguments, **data)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("task", ["causal", "masked", "classify"])
def test_mixed_precision_trains_as_full_precision_does(task):
    losses = []
    for cbs in ([], [HalfOnCpu(torch.bfloat16)]):
        set_seed(0)
        learn = learner(loaders(task))
        learn.fit(1, 1e-3, cbs=cbs)
        losses.append([*map(float, learn.recorder.losses), learn.recorder.values[0][1]])
    assert losses[1] == pytest.approx(losses[0], rel=0.02) and losses[1] != losses[0]
