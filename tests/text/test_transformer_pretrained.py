"""Fine-tuned heads, sentence-transformers' settings, peft, and folders that transformers loads."""

import json
from copy import deepcopy

import peft
import pytest
import torch
import transformers
from fastai.text.all import load_learner
from torch.nn.functional import normalize
from torch.testing import assert_close
from transformer_samples import END, bert, bert_tokenizer, gpt_tokenizer, learner, llama, loaders, reviews

from fastai_memsafe.all import LazyTransformerDataLoaders

TEXT = "w1 w40 w3"


def fine_tuned(folder, *names):
    bert("ForSequenceClassification", id2label=dict(enumerate(names))).save_pretrained(folder)
    bert_tokenizer().save_pretrained(folder)
    return folder


def pipeline_scores(folder, text=TEXT):
    found = transformers.pipeline("text-classification", str(folder), device="cpu")(text, top_k=None)
    return {entry["label"].lower(): entry["score"] for entry in found}


def our_scores(learn, text=TEXT):
    return dict(zip(learn.dls.vocab[1], learn.predict(text)[2].tolist(), strict=True))


@pytest.mark.parametrize("names", [("pos", "neg"), ("POS", "NEG"), ("neg", "pos")])
def test_a_heads_classes_are_matched_by_name(names, tmp_path):
    folder = fine_tuned(tmp_path / "model", *names)
    for model in (folder, transformers.AutoModelForSequenceClassification.from_pretrained(folder)):
        learn = learner(loaders("classify"), model)
        assert our_scores(learn) == pytest.approx(pipeline_scores(folder))
    learn.fit(1, 1e-2)
    assert our_scores(learn) == pytest.approx(pipeline_scores(learn.save_pretrained(tmp_path / "trained")))


def test_numbered_labels_are_a_heads_outputs(tmp_path):
    learn = learner(loaders("classify", df=reviews().assign(label=[0, 1] * 30)), fine_tuned(tmp_path, "pos", "neg"))
    assert our_scores(learn)[0] == pytest.approx(pipeline_scores(tmp_path)["pos"])


def test_a_head_with_other_classes_is_refused_and_the_remedies_work(tmp_path):
    with pytest.raises(ValueError, match=r"\['good', 'bad'\].*id2label"):
        learner(loaders("classify"), two := fine_tuned(tmp_path / "two", "good", "bad"))
    renamed = transformers.AutoModelForSequenceClassification.from_pretrained(two, id2label={0: "pos", 1: "neg"})
    assert our_scores(learner(loaders("classify"), renamed))["pos"] == pytest.approx(pipeline_scores(two)["good"])
    with pytest.raises(ValueError, match=r"vocab=\['pos', 'mixed', 'neg'\]"):
        learner(loaders("classify"), three := fine_tuned(tmp_path / "three", "pos", "mixed", "neg"))
    learn = learner(loaders("classify", vocab=["pos", "mixed", "neg"]), three)
    assert our_scores(learn) == pytest.approx(pipeline_scores(three))
    assert learner(loaders("classify"), fine_tuned(tmp_path / "new", "a", "b", "c")).hf_model.num_labels == 2


@pytest.mark.parametrize("names", [("neg", "mixed", "pos"), ("LABEL_0", "LABEL_1", "LABEL_2")])
def test_a_head_is_not_replaced_for_some_of_its_numbers(names, tmp_path):
    folder, df = fine_tuned(tmp_path, *names), reviews().assign(label=[0, 1] * 30)
    with pytest.raises(ValueError, match=r"vocab=list\(range\(3\)\).*num_labels=2"):
        learner(loaders("classify", df=df), folder)
    kept = learner(loaders("classify", df=df, vocab=list(range(3))), folder)
    assert our_scores(kept)[2] == pytest.approx(pipeline_scores(folder)[names[2].lower()])
    new = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=2, ignore_mismatched_sizes=True
    )
    assert len(our_scores(learner(loaders("classify", df=df), new))) == 2


def test_a_saved_classifier_truncates_as_it_was_trained(tmp_path):
    learn, text = learner(loaders("classify", max_len=6)), " ".join([TEXT] * 8)
    classify = transformers.pipeline("text-classification", str(learn.save_pretrained(tmp_path)), device="cpu")
    found = {entry["label"]: entry["score"] for entry in classify(text, top_k=None, truncation=True)}
    assert found == pytest.approx(our_scores(learn, text))


def test_saved_language_models_load_in_a_pipeline_and_here(tmp_path):
    causal, masked = learner(loaders("causal")), learner(loaders("masked"))
    continuing = transformers.pipeline("text-generation", str(causal.save_pretrained(tmp_path / "gpt")), device="cpu")
    [found] = continuing(TEXT, max_new_tokens=3, do_sample=False)
    assert found["generated_text"].replace(" ", "") == causal.predict(TEXT, max_new_tokens=3).replace(" ", "")
    filling = transformers.pipeline("fill-mask", str(folder := masked.save_pretrained(tmp_path / "bert")), device="cpu")
    assert filling("w1 [MASK]")[0]["sequence"] == masked.predict("w1 [MASK]")
    assert learner(loaders("masked", folder), folder).validate() == masked.validate()


def test_a_folder_without_a_tokenizer_is_refused_before_the_corpus_is_stored(tmp_path):
    bert().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="unknown token"):
        loaders("masked", tmp_path, store=tmp_path / "store")
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("task", ["causal", "classify"])
def test_a_peft_model_trains_only_its_adapter_and_is_saved_whole(task, tmp_path):
    head, kind = ("ForCausalLM", "CAUSAL_LM") if task == "causal" else ("ForSequenceClassification", "SEQ_CLS")
    llama(head=head).save_pretrained(tmp_path / "base")
    gpt_tokenizer().save_pretrained(tmp_path / "base")
    base = getattr(transformers, f"Llama{head}").from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(deepcopy(base), peft.LoraConfig(r=2, target_modules=["q_proj"], task_type=kind))
    learn = learner(dls := loaders(task, gpt_tokenizer(), path=tmp_path), model)
    before = learn.validate()[0]
    learn.fine_tune(1, 1e-2)
    assert torch.equal(model.get_input_embeddings().weight, base.get_input_embeddings().weight)
    folder, trained = learn.save_pretrained(tmp_path / "saved"), learn.validate()[0]
    assert before != trained == pytest.approx(learner(dls, folder).validate()[0])
    learn.export()
    assert repr(load_learner(tmp_path / "export.pkl").predict(TEXT)) == repr(learn.predict(TEXT))
    if task == "classify":
        assert our_scores(learn) == pytest.approx(pipeline_scores(folder))
        return
    continuing = transformers.pipeline("text-generation", str(folder), device="cpu")
    [found] = continuing(TEXT, max_new_tokens=3, do_sample=False, eos_token_id=END)
    assert found["generated_text"].replace(" ", "") == learn.predict(TEXT, max_new_tokens=3).replace(" ", "")
    with pytest.raises(ValueError, match="PeftModel.from_pretrained.*is_trainable=True"):
        learner(dls, folder).fit(1)
    learner(dls, peft.PeftModel.from_pretrained(base, folder, is_trainable=True)).fit(1)


def test_an_adapter_and_a_full_model_do_not_share_a_folder(tmp_path):
    adapted = peft.get_peft_model(llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    learners = [learner(loaders("causal"), model) for model in (llama(), adapted)]
    for name, (first, second) in {"full": learners, "adapter": learners[::-1]}.items():
        folder = first.save_pretrained(first.save_pretrained(tmp_path / name))
        before = {file: file.read_bytes() for file in folder.iterdir()}
        with pytest.raises(FileExistsError, match="another folder"):
            second.save_pretrained(folder)
        assert {file: file.read_bytes() for file in folder.iterdir()} == before


@pytest.fixture
def sentence_model(tmp_path):
    "A folder whose settings ask for 8 tokens, lower case, a prompt that is not pooled, and vectors cut to 6 numbers."
    bert("Model").save_pretrained(folder := tmp_path / "model")
    bert_tokenizer().save_pretrained(folder)
    steps = [("Transformer", ""), ("Pooling", "1"), ("Normalize", "2")]
    prompts = {"prompts": {"query": "w8 w9 "}, "default_prompt_name": "query"}
    files = {
        "modules.json": [{"type": f"sentence_transformers.models.{name}", "path": path} for name, path in steps],
        "1/config.json": {"pooling_mode_mean_tokens": True, "include_prompt": False},
        "sentence_bert_config.json": {"max_seq_length": 8, "do_lower_case": True},
        "config_sentence_transformers.json": prompts | {"truncate_dim": 6},
    }
    (folder / "1").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


@torch.no_grad()
def test_vectors_follow_all_of_a_sentence_transformers_models_settings(sentence_model, tmp_path):
    df = reviews(6).assign(text=lambda df: df.text.str.upper())
    rows = (bert_tokenizer()(f"w8 w9 {text.lower()}", truncation=True, max_length=8).input_ids for text in df.text)
    states = [bert("Model")(torch.tensor([row])).last_hidden_state for row in rows]
    expected = torch.cat([normalize(row[:, 3:].mean(1))[:, :6] for row in states])
    learn = learner(loaders("embed", sentence_model, df, max_len=None), sentence_model)
    assert_close(learn.get_preds()[0], expected)
    assert_close(learn.predict(df.text[2]), expected[2])
    saved = learn.save_pretrained(tmp_path / "saved")
    assert_close(learner(loaders("embed", saved, df, max_len=None), saved).get_preds()[0], expected)
    assert loaders("embed", sentence_model, df, prompt="").valid_ds[0][0][1] != 14


def test_loaders_that_lack_a_sentence_models_settings_are_refused(sentence_model):
    store = loaders("embed").store
    with pytest.raises(ValueError, match="lower case"):
        learner(LazyTransformerDataLoaders.from_store(store, task="embed", bs=4), sentence_model)
