"""Chats, against `apply_chat_template` on templates that mark the assistant's tokens themselves."""

import json
import random
import re

import pandas as pd
import pytest
import torch
import transformers
from fastai.text.all import Perplexity, accuracy, load_learner
from tokenizers import ByteLevelBPETokenizer
from transformer_samples import as_lists, learner, llama

from fastai_memsafe.all import LazyTransformerDataLoaders, ToTable

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
TEMPLATES = {  # `«` and `»` stand around what the assistant is to say. Our loaders get the template without them.
    "chatml": "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}«{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>»{% else %}{{ m.content }}"
    "<|im_end|>{% endif %}{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "no header": "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} «{{ m.content | trim }}</s>»"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
    "drops old thoughts": "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}«"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>»{% else %}{{ m.content }}<|im_end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}",
    "plain": "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}« {{ m.content }}{{ '\n' }}»"
    "{% else %} {{ m.content }}{{ '\n' }}{% endif %}{% endfor %}{{ 'assistant:' * add_generation_prompt }}",
    "only headers": "{% for m in messages %}{{ '\n\n' + m.role }}:{% if m.role == 'assistant' %}« {{ m.content }}»"
    "{% else %} {{ m.content }}{% endif %}{% endfor %}{{ '\n\nassistant:' * add_generation_prompt }}",
    "one end": "{% for m in messages %}<{{ m.role }}><s>{% if m.role == 'assistant' %}«{{ m.content }};"
    "{{ eos_token * loop.last }}»{% else %}{{ m.content }};{% endif %}{% endfor %}"
    "{{ '<assistant><s>' * add_generation_prompt }}",
}
WORDS = [
    "the",
    "cat",
    "sat",
    "é",
    "中",
    "\n",
    "  ",
    "</think>",
    "[/INST] ",
    "<|im_start|>assistant\n",
    "<|im_end|>",
    "</s>",
]


def tokenizer(template="chatml", marked=False, **settings):
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(["the cat sat user assistant"] * 3, special_tokens=SPECIAL, show_progress=False)
    marks = {"«": "{% generation %}", "»": "{% endgeneration %}"}
    source = re.sub("[«»]", lambda found: marks[found[0]] * marked, TEMPLATES[template])
    names = {"bos_token": "<s>", "eos_token": "</s>", "model_max_length": 512}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, chat_template=source, **names | settings
    )


def chats(n=12, words=WORDS):
    draw = random.Random(0)
    roles = (["user", "assistant"] * draw.randint(1, 3) for _ in range(n))
    return [
        [{"role": role, "content": " ".join(draw.choices(words, k=draw.randint(1, 5)))} for role in chat]
        for chat in roles
    ]


def loaders(rows, tok=None, **kwargs):
    df = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame({"messages": rows})
    options = {"task": "chat", "bs": 3, "valid_pct": 0, "n_workers": 0} | kwargs
    return LazyTransformerDataLoaders.from_df(df, tok or tokenizer(), **options)


def rows_of(dataset):
    return sorted((ids.tolist(), targets.tolist()) for ids, targets in dataset)


def expected_rows(rows, template="chatml", max_len=512, side="right"):
    tok, found = tokenizer(template, marked=True), []
    for chat in rows:
        whole = tok.apply_chat_template(chat, return_dict=True, return_assistant_tokens_mask=True)
        kept = slice(max_len) if side == "right" else slice(-max_len, None)
        ids, mask = whole["input_ids"][kept], whole["assistant_masks"][kept]
        if any(mask[1:]):
            found.append((ids, [i if said else -100 for i, said in zip(ids[1:], mask[1:], strict=True)] + [-100]))
    return sorted(found)


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_targets_are_the_assistants_tokens_and_the_end_of_its_turn(template):
    dls = loaders(chats(), tokenizer(template))
    expected = expected_rows(chats(), template)
    assert rows_of(dls.train_ds) == rows_of(dls.test_dl(chats()).dataset) == expected
    batches = ((x["input_ids"], x["attention_mask"].bool(), y) for x, y in dls.train)
    assert (
        sorted((ids[m].tolist(), y[m].tolist()) for batch in batches for ids, m, y in zip(*batch, strict=True))
        == expected
    )


@pytest.mark.parametrize(("side", "max_len"), [("right", 14), ("left", 2)])
def test_a_row_that_truncation_leaves_without_a_target_is_left_out_and_counted(side, max_len, capsys):
    rows = [*chats(20), [{"role": "user", "content": "cat"}]]
    expected = expected_rows(rows, "drops old thoughts", max_len, side)
    dls = loaders(
        rows, tokenizer("drops old thoughts", truncation_side=side), max_len=max_len, valid_pct=0.3, seed=1, bs=1
    )
    assert sorted(rows_of(dls.train_ds) + rows_of(dls.valid_ds)) == expected
    assert f"{21 - len(expected)} of 21 chats" in capsys.readouterr().out


@pytest.mark.parametrize("layout", ["sharegpt.jsonl", "parts.json", "messages.parquet", "messages.csv"])
def test_layouts_and_files_give_the_same_rows(layout, tmp_path):
    names, rows, file = {"user": "human", "assistant": "gpt"}, chats(), tmp_path / layout
    if layout == "sharegpt.jsonl":
        cells = [[{"from": names[m["role"]], "value": m["content"]} for m in chat] for chat in rows]
        file.write_text("".join(json.dumps({"messages": cell}) + "\n" for cell in cells))
    elif layout == "parts.json":
        cells = [[m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat] for chat in rows]
        file.write_text(json.dumps([{"messages": cell} for cell in cells]))
    elif layout == "messages.parquet":
        pd.DataFrame({"messages": rows}).to_parquet(file)
    else:
        pd.DataFrame({"messages": map(json.dumps, rows)}).to_csv(file, index=False)
    options = {"task": "chat", "bs": 3, "valid_pct": 0}
    dls = LazyTransformerDataLoaders.from_files(
        file, tokenizer(), n_workers=2 * (layout == "sharegpt.jsonl"), **options
    )
    again = LazyTransformerDataLoaders.from_store(dls.store.path, **options)
    assert (
        rows_of(dls.train_ds) == rows_of(again.train_ds) == rows_of(again.test_dl(file).dataset) == expected_rows(rows)
    )


def test_of_a_prompt_and_its_completion_only_the_completion_is_learned():
    rows = chats()
    as_text = pd.DataFrame({"q": [chat[0]["content"] for chat in rows], "a": [chat[1]["content"] for chat in rows]})
    assert rows_of(loaders(as_text, text_col="q", label_col="a").train_ds) == expected_rows([c[:2] for c in rows])
    as_messages = pd.DataFrame({"prompt": [chat[:-1] for chat in rows], "completion": [chat[-1:] for chat in rows]})
    weighed = [[m | {"weight": int(m is chat[-1])} for m in chat] for chat in rows]
    found = rows_of(loaders(as_messages, label_col="completion").train_ds)
    assert found == rows_of(loaders(weighed).train_ds) != expected_rows(rows)


def test_tool_calls_are_learned_and_their_results_are_not():
    def chat(arguments):
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return [*chats()[0][:1], call, {"role": "tool", "content": "7"}, {"role": "assistant", "content": "cat"}]

    assert rows_of(loaders([chat('{"x": 1}')], bs=1).train_ds) == expected_rows([chat({"x": 1})])


@pytest.mark.parametrize("template", ["plain", "only headers", "one end"])
@pytest.mark.parametrize("role", ["user", "system", "tool"])
def test_a_turn_without_an_end_token_stops_before_the_next_message(template, role):
    chat = [*chats(1, ["cat"])[0], {"role": role, "content": "the\nassistant: sat"}]
    assert rows_of(loaders([chat], tokenizer(template), bs=1).train_ds) == expected_rows([chat], template)


def test_tools_and_calls_that_the_template_leaves_out_are_refused():
    question, answer = chats(1, ["cat"])[0][:2]
    call = {"name": "f", "arguments": "{}"}
    calling = [question, {"role": "assistant", "content": None, "tool_calls": [{"function": call}] * 2}]
    (first_only := tokenizer()).chat_template = tokenizer().chat_template.replace(
        "m.tool_calls or []", "(m.tool_calls or [])[:1]"
    )
    for tok in (tokenizer("no header"), first_only):
        with pytest.raises(ValueError, match="tool calls.*chat_template"):
            loaders([calling], tok, bs=1)
    assert len(loaders([calling], bs=1).train_ds) == 1
    with pytest.raises(ValueError, match="function_call.*tool_calls"):
        loaders([[question, answer | {"function_call": call}]], bs=1)
    df = pd.DataFrame({"messages": [calling], "tools": [[{"function": {"name": "f"}}]]})
    with pytest.raises(ValueError, match="does not write the tools"):
        loaders(df, text_col=["messages", "tools"], bs=1)
    (telling := tokenizer()).chat_template = "{{ tools | tojson if tools }}" + tokenizer().chat_template
    assert len(loaders(df, telling, text_col=["messages", "tools"], bs=1).train_ds) == 1


def test_ids_with_labels_give_the_rows_of_their_messages():
    expected = expected_rows(chats(), "drops old thoughts")
    df = pd.DataFrame({"ids": [[1, 1, *x, 1] for x, _ in expected], "labels": [[-100] * 3 + y for _, y in expected]})
    assert rows_of(loaders(df, ids_col="ids", label_col="labels").train_ds) == expected
    with pytest.raises(ValueError, match="which tokens are the assistant's"):
        loaders(df, ids_col="ids")


def test_short_epochs_go_through_every_chat_before_one_comes_again():
    whole, short = (
        loaders(chats(), seed=1, dl_kwargs=[{"seed": 1}, {}], **kw).train for kw in ({}, {"epoch_batches": 2})
    )
    assert as_lists(short) + as_lists(short) == as_lists(whole)


def test_a_store_of_chats_is_reused_and_appended_to_but_not_for_another_template(tmp_path):
    assert loaders(chats(6), store=tmp_path).store.id == loaders(chats(6), store=tmp_path).store.id
    assert rows_of(loaders(chats(9), store=tmp_path, append=True).train_ds) == expected_rows(chats(9))
    with pytest.raises(FileExistsError):
        loaders(chats(9), tokenizer("no header"), store=tmp_path)


def test_stores_of_chats_mix_by_weight(tmp_path):
    parts = chats(8), [*chats(3, ["cat"]), [{"role": "user", "content": "cat"}]]
    stores = [loaders(part, store=tmp_path / str(i)).store for i, part in enumerate(parts)]
    dls = LazyTransformerDataLoaders.from_store(stores, task="chat", weights=[1, 1], bs=2, valid_pct=0)
    assert rows_of(dls.train.dataset) == expected_rows([*parts[0], *parts[1]])
    assert all((targets != -100).any(1).all() for _, targets in dls.train)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("the cat", "is text.*label_col="),
        ([{"role": "asistant", "content": "cat"}], "no known role"),
        ([{"role": "user", "text": "cat"}], "no content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "not all text"),
    ],
)
def test_a_bad_chat_is_refused_by_its_row_or_skipped(cell, message):
    with pytest.raises(ValueError, match=f"4.*{message}"):
        loaders([*chats(4), cell])
    with pytest.warns(UserWarning):
        assert len(loaders([*chats(4), cell], errors="skip").train_ds) == 4


def test_a_tokenizer_without_a_usable_template_is_refused():
    for template, message in [(None, "no chat template"), ("{{ messages[-1].content }}", "turns apart")]:
        (tok := tokenizer()).chat_template = template
        with pytest.raises(ValueError, match=message):
            loaders(chats(), tok)


def test_a_learner_trains_answers_and_is_saved_with_its_template(tmp_path):
    tok, rows = (
        tokenizer(),
        [[{"role": "user", "content": q}, {"role": "assistant", "content": f"the {q}"}] for q in ("cat", "sat")],
    )
    df = pd.DataFrame({"messages": rows * 8, "id": [f"chat-{i}" for i in range(16)]})
    dls = loaders(df, tok, valid_pct=0.25, seed=1, name_col="id", path=tmp_path, num_workers=0)
    learn = learner(dls, llama(vocab_size=len(tok)), metrics=[Perplexity(), accuracy])
    assert learn.validate()[0] == pytest.approx(learn.hf_model(**dls.collator(list(dls.valid_ds))).loss.item())
    assert as_lists(dls.valid) == as_lists(dls.valid.new(num_workers=2))
    learn.fit(15, 2e-2)
    assert learn.predict("cat") == "the cat" and learn.predict(rows[1][:1]) == "the sat"
    table = pd.read_csv(
        learn.get_preds_streamed(
            reducer=ToTable(tmp_path / "losses.csv", lambda b: {"item": b.items, "loss": b.losses})
        )
    )
    assert table.item.tolist() == [f"chat-{origin.number}" for origin in dls.valid.items]
    dls.show_batch()
    learn.show_results(max_n=1)
    learn.export()
    assert load_learner(tmp_path / "export.pkl").predict("sat") == "the sat"
    answering = transformers.pipeline("text-generation", str(learn.save_pretrained(tmp_path / "saved")), device="cpu")
    with torch.no_grad():
        assert answering(rows[0][:1], do_sample=False)[0]["generated_text"][-1]["content"] == "the cat"


@pytest.mark.hub
def test_smollm2s_own_template():
    try:
        tok = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("The Hugging Face hub cannot be reached.")
    [chat] = chats(1, ["the", "cat", "é"])
    [(ids, targets)] = loaders([chat], tok, bs=1).train_ds
    assert ids.tolist() == tok.apply_chat_template(chat)["input_ids"]
    assert tok.decode(targets[targets >= 0]) == "".join(f"{m['content']}<|im_end|>" for m in chat[1::2])
