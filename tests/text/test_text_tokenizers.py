"""Every fast route gives the ids of the tokenizer itself."""

import pickle
import random
import re
import string
import sys
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise, product

import pytest
import tokenizers
from fastai.text.core import SpacyTokenizer, TokenizeWithRules, lowercase
from fastai.text.data import make_vocab
from spacy.lang.char_classes import LIST_UNITS
from text_samples import paragraphs
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from fastai_memsafe.all import TokenStore
from fastai_memsafe.text.store_tokenizer import StoreTokenizer
from fastai_memsafe.text.tokenizers import fast_spacy, gigatoken_route, safe_cuts, subword_cache, vocab, word_cache
from fastai_memsafe.text.tokenizers.encoders import make_encoder
from fastai_memsafe.text.tokenizers.interface import OPT_OUT, RouteDiffers

SPACY = SpacyTokenizer()
SPACES = [*" " * 12, "  ", "\n", "\n\n", " \n ", "\t", "\r\n", "\xa0", "\x1c", "\x85", "\u2003", "\u3000"]
REPEATS = [*"aaab3_A", "aa", "aaa", "333", "xxrep", "xxbos", "xxwrep", "a a a", "b b", "a.", "é", "/", ".", "-"]
SYMBOLS = [*":;()-_.'=<>*^38oOdDpx/\\#|@", ":)", "):", ":-", "e.g.", "p.m", "..", "'s", "n't"]
HTML = [
    "&amp;",
    "amp;",
    "&",
    "lt;",
    "&#10;",
    "&#32",
    "nbsp;",
    "<br",
    "/>",
    "<br />",
    "#39;",
    "#146;",
    "#36;",
    "quot;",
    "<unk>",
    "@.@",
    "@-@",
    "\\n",
    '\\"',
    "...",
]
WORDS = [
    "don't",
    "U.S.",
    "5km",
    "a-b",
    "I'M",
    "The",
    "cannot",
    "US$",
    "http://a.b/c",
    "u:p@a-b.co",
    "EE.",
    "UU.",
    "z.B.",
]
UNICODE = [
    *"ΣσİßǅÉ😀🎉中。가ー’“—…°²£\x00\x01\x7f\xad\u0301\u0323\u200b\u200d\u0378\u061d\u0898\ufffd\U0001fae8",
    "ΟΣ",
    "x" * 49,
]
ALPHABETS = {
    "repeats": REPEATS,
    "symbols": SYMBOLS,
    "html": HTML + REPEATS,
    "all": REPEATS + SYMBOLS + HTML + WORDS + UNICODE,
}


def awkward(parts, n_texts, seed=0):
    "Each text draws on a few of `parts`, so that they repeat and meet in every order."
    rng = random.Random(seed)
    for _ in range(n_texts):
        chosen = rng.sample(parts, rng.randint(1, 5))
        spaced = rng.choice([0, 0.3, 0.9])
        yield "".join(
            rng.choice(SPACES) * (rng.random() < spaced) + rng.choice(chosen) for _ in range(rng.randrange(14))
        ) + rng.choice(["", "", *SPACES[-12:]])


def docs(encoded):
    ids = encoded.ids.tolist()
    tokens = ids if encoded.words is None else [encoded.words[i] for i in ids]
    assert sum(encoded.lens) == len(tokens)
    return [tokens[start:stop] for start, stop in pairwise([0, *accumulate(encoded.lens)])]


def assert_same(texts, got, expected):
    assert [(text, a, b) for text, a, b in zip(texts, got, expected, strict=True) if a != list(b)][:1] == []


@pytest.mark.parametrize("alphabet", ALPHABETS)
def test_the_word_cache_gives_stock_tokens(alphabet, monkeypatch):
    monkeypatch.setattr(word_cache, "MAX_ENTRIES", 3000)
    monkeypatch.setattr(fast_spacy, "MAX_RUNS", 500)
    encoder = make_encoder(SPACY)
    assert encoder.route == "word cache"
    for seed in range(4):
        texts = list(awkward(ALPHABETS[alphabet], 500, seed))
        encoded = encoder(texts)
        assert_same(texts, docs(encoded), TokenizeWithRules(SPACY)(texts))
        assert list(dict.fromkeys(encoded.ids.tolist())) == list(range(len(encoded.words)))  # this order breaks ties


@pytest.mark.parametrize(
    "text",
    [
        "a a a b b b",
        "a a a  b b b",
        "333 3",
        "x a:) )",
        "xxbos xxbos",
        "a\n/b",
        "a\xa0 \n b",
        "a a a. )",
        "b\x01",
        "\xa0",
    ],
)
def test_words_that_affect_their_neighbours(text):
    assert docs(make_encoder(SPACY)([text, text])) == [list(next(TokenizeWithRules(SPACY)([text])))] * 2


@pytest.mark.parametrize("rules", [[], [lowercase]])
def test_other_rules_take_the_plain_route(rules):
    encoder = make_encoder(SPACY, rules)
    texts = [*awkward(ALPHABETS["all"], 700), *awkward(SYMBOLS, 700), "(" + "." * 99 + "a" * 40 + "." * 70 + ")"]
    assert encoder.route == "plain" and encoder.splitter
    assert_same(texts, docs(encoder(texts)), TokenizeWithRules(SPACY, rules)(texts))


def test_the_shortcuts_for_english_agree_with_spacy():
    rng = random.Random(0)
    parts = [*string.printable[:94], *LIST_UNITS, *"555....", "'s", "''", "``", "US$", "..", "word", "°c"]
    runs = ["".join(rng.choices(parts, k=rng.randint(1, 4))) for _ in range(6000)]
    runs += [f"{before}5{unit}" for unit in LIST_UNITS for before in ("", "abc")]
    assert_same(runs, map(make_encoder(SPACY).splitter, runs), SPACY(runs))


def with_own_patterns():
    tok = SpacyTokenizer(special_toks=["<a b>", "x-d"])
    tokenizer = tok.pipe.__self__.tokenizer
    tokenizer.suffix_search = re.compile(r"(?:ab)+$|x[^x]*\)$|\.$").search
    tokenizer.infix_finditer = re.compile(r"(?<=a)(?=b)|-").finditer
    return tok


@pytest.mark.parametrize("make", [lambda: SpacyTokenizer("es"), lambda: SpacyTokenizer("de"), with_own_patterns])
def test_other_languages_and_patterns(make):
    tok = make()
    texts = [
        *awkward(ALPHABETS["all"], 500),
        *awkward(["<a", "b>", "ee.", "uu.", "ab", "x", "-d", ")", "12", "m."], 500),
    ]
    texts.append("ax" + "yz" * 50 + ")")
    encoder = make_encoder(tok)
    assert encoder.route == "word cache"
    assert_same(texts, docs(encoder(texts)), TokenizeWithRules(tok)(texts))


def test_a_splitter_that_differs_from_spacy_is_not_used(monkeypatch):
    monkeypatch.setattr(fast_spacy.SpacySplitter, "join_specials", lambda self, tokens, spaced: tokens)
    encoder = make_encoder(SPACY)
    with pytest.warns(UserWarning, match="does not match this version of spaCy"):
        assert encoder.route == "plain"
    assert docs(encoder(["ok:)"])) == [["xxbos", "ok", ":)"]]


@pytest.mark.parametrize("unit", ["😀🎉", "([", ":)", "a:b", "AB", "'s"])
def test_a_long_run_has_stock_tokens_and_is_searched_only_near_its_ends(unit):
    encoder = make_encoder(SPACY)
    texts = [unit * 150, f"{unit * 150}z{unit * 99}"]
    assert_same(texts, docs(encoder(texts)), TokenizeWithRules(SPACY)(texts))

    class Counting:
        searched = 0

        def __getattr__(self, name):
            return getattr(SPACY.pipe.__self__.tokenizer, name)

        def find_suffix(self, text):
            self.searched += len(text)
            return SPACY.pipe.__self__.tokenizer.find_suffix(text)

    encoder.splitter.tokenizer = counting = Counting()
    encoder([unit * 1000 + "z)"])
    assert counting.searched < 50 * len(unit) * 1000


def test_text_without_spaces_does_not_pile_up(monkeypatch):
    monkeypatch.setattr(word_cache, "MAX_BYTES", 50_000)
    encoder, rng = make_encoder(SPACY), random.Random(0)
    letters = [chr(0x4E00 + i) for i in range(3000)]
    encoder(["warm"])
    tracemalloc.start()
    for _ in range(30):
        encoder(["".join(rng.choices(letters, k=1000)) for _ in range(5)])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    empty = encoder._fast_route.number.slots.nbytes + encoder._fast_route.table.meet.nbytes
    assert held - empty < 300_000  # the pieces and their tokens come to 750 KB


@pytest.mark.parametrize("limit", [{}, {"MAX_WORDS_IN_MEMORY": 20}, {"MAX_CHARACTERS_IN_MEMORY": 50}])
def test_the_vocabulary_is_fastais_wherever_it_is_counted(tmp_path, monkeypatch, limit):
    for name, value in limit.items():
        monkeypatch.setattr(vocab, name, value)
    rng = random.Random(0)
    chunks = [Counter(f"w{rng.randrange(200)}" for _ in range(size)) for size in [40, 0, 3, 0] * 10]
    spilled = []

    def watched():
        for chunk in chunks:
            spilled.append((tmp_path / "counts").exists())
            yield chunk.items()

    assert vocab.count_vocab(watched(), tmp_path / "counts", 2, 60) == make_vocab(sum(chunks, Counter()), 2, 60)
    assert any(spilled) == bool(limit) and not any(tmp_path.iterdir())


def byte_level(split=None, normalizer=None, **options):
    tok = tokenizers.Tokenizer(models.BPE(**options))
    tok.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split is None)
    if split:
        first = pre_tokenizers.Split(tokenizers.Regex(split), "isolated")
        tok.pre_tokenizer = pre_tokenizers.Sequence([first, tok.pre_tokenizer])
    if normalizer:
        tok.normalizer = normalizer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    return train(tok, trainers.BpeTrainer, ["<s>", "</s>"], initial_alphabet=alphabet)


def roberta():
    tok = byte_level()
    tok.add_special_tokens([tokenizers.AddedToken("<mask>", lstrip=True, special=True)])
    tok.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0), add_prefix_space=False)
    return tok


def digits_first():
    tok = byte_level()
    tok.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), tok.pre_tokenizer])
    return tok


def with_added(tok, word):
    tok.add_tokens([tokenizers.AddedToken(word, normalized=False)])
    return tok


def bert(lowercase, **options):
    tok = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tok.normalizer = normalizers.BertNormalizer(lowercase=lowercase, **options)
    tok.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tok.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return train(tok, trainers.WordPieceTrainer, ["[PAD]", "[UNK]", "[CLS]", "[SEP]"])


def train(tok, trainer, special_tokens, **options):
    texts = [*paragraphs(30), *awkward(ALPHABETS["all"], 300, seed=9)]
    tok.train_from_iterator(
        texts, trainer(vocab_size=900, special_tokens=special_tokens, show_progress=False, **options)
    )
    return tok


KINDS = {
    "gpt2": ("gigatoken", byte_level),
    "roberta": ("gigatoken", roberta),
    "llama 3": ("gigatoken", lambda: byte_level(safe_cuts.LLAMA_3_SPLIT, ignore_merges=True)),
    "qwen 2": ("gigatoken", lambda: byte_level(safe_cuts.QWEN_2_SPLIT, normalizers.NFC())),
    "uncased bert": ("word cache", lambda: bert(lowercase=True)),
    "cased bert": ("word cache", lambda: bert(lowercase=False)),
    "bert that keeps chinese words": ("word cache", lambda: bert(lowercase=True, handle_chinese_chars=False)),
    "bert with an added word": ("word cache", lambda: with_added(bert(lowercase=True), "the")),
    "digits first": ("word cache", digits_first),
    "lowercased bpe": ("plain", lambda: byte_level(normalizer=normalizers.Lowercase())),
}
ADDED = ["<s>", "</s>", "<mask>", "[SEP]", "[sep]", "<|endoftext|>", "##", "'LL", "12345"]


def long_and_unspaced():
    rng = random.Random(0)
    yield "\t".join(rng.choices(["kernel", "memory", "language", "yesterday"], k=12_000))
    yield "\n".join("".join(rng.choices("我们在中国的大学生，。", k=rng.randint(50, 200))) for _ in range(280))
    yield "".join(rng.choices("acgt", k=9000)) + " " * 9000 + "-" * 7000 + "a " + "我" * 7000


def assert_parity(tok, route, monkeypatch):
    "Both for `route` and, where that is gigatoken, for the word cache that stands in for it."
    rng = random.Random(0)
    anywhere = [chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)])) for _ in range(300)]
    characters = [*string.printable, *SPACES, *UNICODE, "'s", "'re", "٣", "\u0338", "\u1680", "\u180e", "䷀", "я"]
    texts = [*awkward(ALPHABETS["all"] + ADDED, 1200), *awkward(UNICODE + anywhere, 600), *awkward(characters, 1200)]
    texts += paragraphs(20)
    long_texts = list(long_and_unspaced())
    expected = [tok.encode(text).ids for text in texts + long_texts]
    encoder = make_encoder(tok)
    assert encoder.route == route
    assert_same(texts + long_texts, docs(encoder(texts + long_texts)), expected)
    if route == "gigatoken":
        monkeypatch.setattr(gigatoken_route, "STRETCH", 3)
        assert_same(texts, docs(encoder(texts)), expected[: len(texts)])
        cache = subword_cache.SubwordCache(tok, safe_cuts.kind_of(tok), str)
        assert_same(texts + long_texts, docs(cache(texts + long_texts)), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_fast_routes_give_the_tokenizers_ids(kind, monkeypatch):
    route, make = KINDS[kind]
    assert_parity(make(), route, monkeypatch)


@pytest.mark.parametrize("kind", [kind for kind, (route, _) in KINDS.items() if route != "plain"])
def test_a_safe_cut_leaves_the_tokenizers_words_as_they_are(kind):
    "Unlike the ids of a small vocabulary, the words show every wrong cut."
    tok = KINDS[kind][1]()
    cuts = safe_cuts.kind_of(tok)

    def words(text):
        normalized = tok.normalizer.normalize_str(text) if tok.normalizer else text
        return [word for word, _ in tok.pre_tokenizer.pre_tokenize_str(normalized)]

    for text in map("".join, product("s1.' \n\x0c\xa0\u2003中", repeat=4)):
        data = text.encode()
        is_cut = safe_cuts.safe_cuts(data, cuts)
        if cuts == "bert":
            is_cut |= safe_cuts.bert_cuts(data, tok.normalizer.handle_chinese_chars)
        pieces = [data[start:stop].decode() for start, stop in pairwise([0, *is_cut.nonzero()[0], len(data)])]
        assert [word for piece in pieces for word in words(piece)] == words(text), pieces


def real_tokenizer(name):
    try:
        return AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip("The Hugging Face hub cannot be reached.")


@pytest.mark.hub
@pytest.mark.parametrize(
    "name, route",
    [
        ("distilbert/distilgpt2", "gigatoken"),
        ("distilbert/distilbert-base-uncased", "word cache"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "word cache"),
    ],
)
def test_fast_routes_give_the_ids_of_real_tokenizers(name, route, monkeypatch):
    assert_parity(real_tokenizer(name).backend_tokenizer, route, monkeypatch)


def test_gigatoken_never_sees_a_long_text(monkeypatch):
    load, sizes = gigatoken_route.load_gigatoken, []

    def load_watched(definition):
        encode = load(definition)
        return lambda text: sizes.append(len(text)) or encode(text)

    monkeypatch.setattr(gigatoken_route, "load_gigatoken", load_watched)
    make_encoder(byte_level())(list(long_and_unspaced()))
    assert gigatoken_route.STRETCH <= max(sizes) <= 2 * gigatoken_route.STRETCH and sum(sizes) > 120_000


def unigram_whose_copy_differs():
    "Its scores tie within their last bit, which `tokenizers` does not always read back from JSON."
    rng = random.Random(0)
    while True:
        a, b = -rng.uniform(1, 9), -rng.uniform(1, 9)
        tok = tokenizers.Tokenizer(models.Unigram([("<unk>", 0.0), ("a", a), ("b", b), ("ab", a + b)], 0, False))
        if tokenizers.Tokenizer.from_str(tok.to_str()).encode("ab").ids != tok.encode("ab").ids:
            return tok, "ab"


@pytest.mark.parametrize(
    "make",
    [
        unigram_whose_copy_differs,
        pytest.param(lambda: (real_tokenizer("google-t5/t5-small"), "Title\n-------"), marks=pytest.mark.hub),
    ],
)
def test_every_copy_of_a_unigram_tokenizer_breaks_ties_as_it_does(make, tmp_path):
    tok, text = make()
    expected = getattr(tok, "backend_tokenizer", tok).encode(text).ids
    assert docs(pickle.loads(pickle.dumps(make_encoder(tok)))([text])) == [expected]
    store = TokenStore.from_texts([text], tmp_path, tok, key="v1", n_workers=0)
    assert store[0].tolist() == expected
    for coder in (StoreTokenizer(store), pickle.loads(pickle.dumps(StoreTokenizer(store)))):
        assert coder.encode(text).tolist() == expected


def test_a_store_that_a_rounded_copy_filled_is_not_reused(tmp_path):
    tok, text = unigram_whose_copy_differs()
    TokenStore.from_texts([text], tmp_path, tokenizers.Tokenizer.from_str(tok.to_str()), key="v1", n_workers=0)
    with pytest.raises(FileExistsError, match="different tokenizer"):
        TokenStore.from_texts([text], tmp_path, tok, key="v1", n_workers=0)


def test_an_added_word_that_is_normalized_keeps_the_plain_route():
    tok = bert(lowercase=True)
    tok.add_tokens(["covid"])
    assert make_encoder(tok).route == "plain"


def wrong_on(word, monkeypatch):
    load = gigatoken_route.load_gigatoken

    def load_wrong(definition):
        encode = load(definition)
        return lambda text: encode(text.replace(word, "?"))

    monkeypatch.setattr(gigatoken_route, "load_gigatoken", load_wrong)


@pytest.mark.parametrize("cause", ["RouteDiffers", "ModuleNotFoundError"])
def test_gigatoken_says_once_that_it_is_missing_or_fails_a_probe(cause, monkeypatch):
    tok = byte_level()
    if cause == "RouteDiffers":
        wrong_on("snake_case", monkeypatch)  # which a probe holds
    else:
        monkeypatch.setitem(sys.modules, "gigatoken", None)
    encoder = make_encoder(tok)
    with pytest.warns(UserWarning, match=f"gigatoken cannot be used.*{cause}") as said:
        assert encoder.route == pickle.loads(pickle.dumps(encoder)).route == "word cache"
    assert len(said) == 1 and docs(encoder(["snake_case"])) == [tok.encode("snake_case").ids]


def test_a_difference_in_a_sample_raises_and_both_remedies_work(monkeypatch):
    tok, texts = byte_level(), ["a zebra crossing"]
    wrong_on("zebra", monkeypatch)
    encoder = make_encoder(tok)
    with pytest.raises(RouteDiffers, match=f"gigatoken.*zebra.*{OPT_OUT}=1"):
        encoder(texts)
    encoder.use_plain_route()
    monkeypatch.setenv(OPT_OUT, "1")
    opted_out = make_encoder(tok)
    assert opted_out.route == "plain"
    monkeypatch.delenv(OPT_OUT)
    for plain in (encoder, pickle.loads(pickle.dumps(encoder)), opted_out):
        assert docs(plain(texts)) == [tok.encode(texts[0]).ids]


@pytest.mark.parametrize("make", [lambda: SPACY, byte_level, lambda: bert(lowercase=True)])
def test_an_encoder_pickles_without_its_cache_and_serves_threads(make, monkeypatch):
    monkeypatch.setattr(word_cache, "MAX_ENTRIES", 100)
    monkeypatch.setattr(subword_cache, "MAX_PIECES", 100)
    monkeypatch.setattr(gigatoken_route, "MAX_GROWTH", -(2**40))
    encoder = make_encoder(make())
    chunks = [list(awkward(ALPHABETS["all"], 100, seed)) for seed in range(8)]
    expected = [docs(encoder(chunk)) for chunk in chunks]
    copy = pickle.loads(pickle.dumps(encoder))
    with ThreadPoolExecutor(4) as pool:
        assert list(map(docs, pool.map(copy, chunks))) == expected
    assert copy.route == encoder.route != "plain"


@pytest.mark.parametrize("split", [False, True])
def test_a_store_keeps_the_tokenizers_settings(tmp_path, split):
    options = {"eos_token": "</s>", "padding_side": "left", "model_max_length": 77, "split_special_tokens": split}
    tok, text = PreTrainedTokenizerFast(tokenizer_object=byte_level(), **options), "a </s> b"
    expected = tok(text)["input_ids"]
    assert (1 in expected) != split
    assert docs(pickle.loads(pickle.dumps(make_encoder(tok)))([text])) == [expected]
    store = TokenStore.from_texts([text], tmp_path, tok, key="v1")
    assert store[0].tolist() == expected
    for coder in (StoreTokenizer(store), pickle.loads(pickle.dumps(StoreTokenizer(store)))):
        assert coder.encode(text).tolist() == expected
        settings = coder.hugging_face.settings
        assert [settings[name] for name in ("eos_token_id", "padding_side", "model_max_length")] == [1, "left", 77]
    other = PreTrainedTokenizerFast(
        tokenizer_object=tok.backend_tokenizer, **options | {"split_special_tokens": not split}
    )
    with pytest.raises(FileExistsError, match="different tokenizer"):
        TokenStore.from_texts([text], tmp_path, other, key="v1")
