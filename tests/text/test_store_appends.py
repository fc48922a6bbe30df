"""After an append the store has each of the source's rows once, as it is now; or the append is refused."""

import gzip
import json
import os
import pickle
import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from fastai.text.all import BaseTokenizer, ColSplitter
from text_samples import words

from fastai_memsafe.all import LazyTextDataLoaders, TokenStore
from fastai_memsafe.cli import main
from fastai_memsafe.sources.decoding import TextReader
from fastai_memsafe.sources.frames import FrameSource
from fastai_memsafe.store import cache
from fastai_memsafe.text.store.build import obtain_tokens
from fastai_memsafe.text.store.request import TokenRequest
from fastai_memsafe.text.text_columns import TextColumns
from fastai_memsafe.text.tokenizers.interface import Encoder

FIXTURES = Path(__file__).parents[1] / "fixtures"
VOCAB = ["xxunk", "xxpad", *"0123456789"]
OPTIONS = {"tok_tfm": BaseTokenizer(), "rules": [], "text_vocab": VOCAB, "n_workers": 0, "bs": 2, "seed": 1}


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(numbers, **changed):
    df = pd.DataFrame({"text": [" ".join(str(n)) for n in numbers], "label": [n % 2 for n in numbers]})
    for column, (row, value) in changed.items():
        df.loc[row, column] = value
    return df


def write(name, numbers, **changed):
    Path(name).parent.mkdir(exist_ok=True)
    table(numbers, **changed).to_json(name, orient="records", lines=True)


def append(source, **options):
    factory = LazyTextDataLoaders.from_files if isinstance(source, str) else LazyTextDataLoaders.from_df
    store = factory(source, **{**OPTIONS, "store": "store", "append": True, **options}).store
    store.verify()
    return [int("".join(doc)) for doc in words(store)]


@pytest.mark.parametrize(
    "numbers, new",
    [
        ([205, 204, *range(100)], [205, 204]),
        ([*range(50), 777, *range(50, 100)], [777]),
        ([*range(99, -1, -1), 3, 100], [3, 100]),
        ([500, 7, 501, 40, 502], [500, 7, 501, 40, 502]),
        ([7], [7]),
        (range(100), []),
    ],
    ids=["at the top", "in the middle", "reordered, with a repeat", "only new, with repeats", "one repeat", "none"],
)
@pytest.mark.parametrize("kind", ["frame", "file"])
def test_new_rows_are_found_anywhere(kind, numbers, new):
    append(table(range(100))) if kind == "frame" else (write("a.jsonl", range(100)), append("a.jsonl"))
    write("b.jsonl", numbers)
    for _ in range(2):
        how = "new" if kind == "frame" and len(numbers) < 100 else True
        assert append(table(numbers) if kind == "frame" else "b.jsonl", append=how) == [*range(100), *new]


@pytest.mark.parametrize("changed", [{"text": (5, "9 9 9")}, {"label": (5, 0)}])
@pytest.mark.parametrize("name", ["a.jsonl", "renamed.jsonl", None])
def test_a_changed_row_is_refused_by_its_line(name, changed):
    write("a.jsonl", range(100))
    append("a.jsonl")
    write(name or "unused.jsonl", range(110), **changed)
    with pytest.raises(ValueError, match=r"but 1 of those .*: a.jsonl, line 6\. .*overwrite=True"):
        append(name or table(range(110), **changed))
    assert len(TokenStore("store")) == 100
    assert len(append(name or table(range(110), **changed), append=False, overwrite=True)) == 110


@pytest.mark.parametrize(
    "numbers", [range(1, 101), range(90, 300), range(0, 100, 5)], ids=["first gone", "overlap", "sample"]
)
def test_a_table_with_only_some_old_rows_is_refused(numbers):
    append(table(range(100)))
    with pytest.raises(ValueError, match="changed, relabelled or removed"):
        append(table(numbers))


def test_a_table_whose_texts_were_mostly_edited_is_refused():
    append(table(range(90)))
    with pytest.raises(ValueError, match="60 of those"):
        append(table([n + 1000 * (n % 3) for n in range(90)]))


@pytest.mark.parametrize("name_col", [None, "id"])
@pytest.mark.parametrize("n_kept", [0, 6])
def test_a_table_whose_texts_were_all_cleaned_is_refused(name_col, n_kept):
    append(table(range(90)).assign(id=range(90)), name_col=name_col)
    cleaned = table([n + 1000 * (n >= n_kept) for n in range(80)]).assign(id=range(80))
    with pytest.raises(ValueError, match=f"lacks {90 - n_kept} of the rows.*append='new'.*overwrite=True"):
        append(cleaned, name_col=name_col)
    assert len(TokenStore("store")) == 90
    assert len(append(cleaned, name_col=name_col, append="new")) == 170
    assert len(append(cleaned, name_col=name_col, append=False, overwrite=True)) == 80


def test_added_rows_are_not_blamed_on_the_columns():
    append(table(range(20)))
    with pytest.raises(FileExistsError, match=r"a different source\. .*append=True"):
        append(table(range(30)), append=False)


def test_rows_with_new_names_are_new():
    append(table(range(20)).assign(id=range(20)), name_col="id")
    assert append(table(range(20, 40)).assign(id=range(20, 40)), name_col="id") == list(range(40))


def test_a_text_that_was_moved_and_edited_is_refused(capsys):
    for n in range(10):
        Path(f"in/{n % 2}/{n}.txt").mk_write(str(n))
    command = ["tokenize", "in", "store", "--n-workers", "0"]
    assert main([*command, "--append"]) == 0
    os.remove("in/0/6.txt")
    Path("in/1/6.txt").write_text("6 !")
    assert main([*command, "--append"]) != 0 and len(TokenStore("store")) == 10
    said = capsys.readouterr().err
    assert "0/6.txt" in said and "--append-new" in said
    assert main([*command, "--append-new"]) == 0 and len(TokenStore("store")) == 11


def test_a_row_that_changes_its_side_is_refused():
    df = table(range(20)).assign(held=[True, True, False, False] * 5)
    append(df, valid_col="held")
    df.loc[3, "held"] = True
    with pytest.raises(ValueError, match="1 of those"):
        append(df, valid_col="held")


def test_files_are_renamed_compressed_converted_rotated_merged_and_split():
    def compress():
        Path("in/b.jsonl.gz").write_bytes(gzip.compress(Path("in/b.jsonl").read_bytes()))
        os.remove("in/b.jsonl")

    def replace(**files):
        shutil.rmtree("in")
        for name, numbers in files.items():
            write(f"in/{name}.jsonl", numbers)

    write("in/a.jsonl", range(30))
    write("in/b.jsonl", range(30, 60))
    steps = [
        (lambda: None, 60),
        (lambda: os.rename("in/a.jsonl", "in/c.jsonl"), 60),
        (compress, 60),
        (lambda: (table(range(30)).to_csv("in/c.csv", index=False), os.remove("in/c.jsonl")), 60),
        (lambda: write("in/today.jsonl", range(60, 70)), 70),
        (lambda: (os.rename("in/today.jsonl", "in/d.jsonl"), write("in/today.jsonl", range(70, 80))), 80),
        (lambda: (os.rename("in/today.jsonl", "in/e.jsonl"), write("in/today.jsonl", range(80, 90))), 90),
        (lambda: replace(merged=range(95)), 95),
        (lambda: replace(even=range(0, 100, 2), odd=range(1, 100, 2)), 100),
        (lambda: write("in/even.jsonl", range(0, 102, 2)), 101),
    ]
    for step, n_rows in steps:
        step()
        assert Counter(append("in/*")) == Counter(range(n_rows))


def test_files_that_have_swapped_some_rows_are_still_known():
    write("in/a.jsonl", range(20))
    write("in/b.jsonl", range(20, 40))
    append("in/*")
    write("in/a.jsonl", [*range(15), *range(35, 40)])
    for more in ([], [40], [40, 41]):
        write("in/b.jsonl", [*range(15, 35), *more])
        assert Counter(append("in/*")) == Counter([*range(40), *more])


def test_a_new_file_with_the_rows_of_another_in_the_source_stays():
    write("in/a.jsonl", range(30))
    append("in/*")
    write("in/b.jsonl", range(30))
    assert append("in/*") == [*range(30), *range(30)]


def test_texts_in_a_folder_may_be_renamed_but_not_relabelled():
    def load():
        return LazyTextDataLoaders.from_folder("in", valid_pct=0.2, store="store", append=True, **OPTIONS).store

    for n in range(10):
        Path(f"in/{n % 2}/{n}.txt").mk_write(str(n))
    load()
    os.rename("in/0/2.txt", "in/0/two.txt")
    Path("in/0/again.txt").write_text("4")
    assert sorted(words(load())) == sorted([[str(n)] for n in [*range(10), 4]])
    os.rename("in/0/6.txt", "in/1/6.txt")
    with pytest.raises(ValueError, match="0/6.txt"):
        load()


def test_an_append_writes_only_its_own_rows_and_spares_a_linked_copy():
    append(table(range(20)).assign(held=[True, True, False, False] * 5), valid_col="held")
    before = {path: path.stat().st_mtime_ns for path in Path("store").glob("*.npy")}
    append(table(range(20, 30)).assign(held=True), valid_col="held", append="new")
    shutil.copytree("store", "copy", copy_function=os.link)
    sizes = {path.name: path.stat().st_size for path in Path("copy").glob("*.tail")}
    assert append(table(range(30, 40)).assign(held=False), valid_col="held", append="new") == list(range(40))
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert sizes == {name: Path("copy", name).stat().st_size for name in sizes} and len(TokenStore("copy")) == 30
    dls = pickle.loads(pickle.dumps(LazyTextDataLoaders.from_store("store", bs=2)))
    assert [origin.number for origin in dls.valid.items] == [n for n in range(30) if n % 4 < 2 or n >= 20]


def test_a_splitter_never_gets_rows_that_are_not_the_stores():
    def frame(numbers):
        return table(numbers).assign(is_valid=[n < 5 for n in numbers])

    append(frame(range(20)), splitter=ColSplitter())
    assert append(frame(range(25)), splitter=ColSplitter()) == list(range(25))
    with pytest.raises(ValueError, match="splitter.*valid_col="):
        append(frame(range(29, -1, -1)), splitter=ColSplitter())


def test_info_names_what_was_appended(capsys):
    write("a.jsonl", range(20))
    write("b.jsonl", range(20, 40))
    append("a.jsonl")
    append("b.jsonl")
    capsys.readouterr()
    main(["info", "store"])
    facts = {line[:16].strip(): Path(line[16:]).name for line in capsys.readouterr().out.splitlines()}
    assert (facts["source"], facts["last appended"], facts["documents"]) == ("a.jsonl", "b.jsonl", "40")


def test_a_grown_store_is_never_lost_in_the_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cache, "fastai_path", lambda _: tmp_path)
    write("in/a.jsonl", range(20))
    path = LazyTextDataLoaders.from_files("in/*", **OPTIONS).store.path
    with pytest.raises(ValueError, match=f"needs store=.*{path.name}"):
        append("in/*", store=None)
    write("b.jsonl", range(20, 40))
    append("b.jsonl", store=path)
    with pytest.raises(FileExistsError, match="append=True and store=.*drops any appended rows"):
        LazyTextDataLoaders.from_files("in/*", **OPTIONS)
    os.utime(path, (1, 1))
    assert main(["cache", "prune", "--all"]) == 0 and "nowhere else" in capsys.readouterr().out
    assert len(TokenStore(path)) == 40


def test_extra_values_stay_with_their_documents():
    class Counting(Encoder):
        def __call__(self, texts):
            return super().__call__(texts)._replace(extras={"sizes": [[len(text)] for text in texts]})

    def load(numbers, name_col="id"):
        df = table(numbers).assign(id=[f"row {n}" for n in numbers])
        source = FrameSource(df, TextColumns("text", name_col=name_col), TextReader())
        return TokenStore(
            obtain_tokens(TokenRequest(source, Counting(BaseTokenizer(), []), VOCAB), "store", False, True)
        )

    assert load([1, 20]).manifest["version"] == 3
    store = load([300, 1, 20])
    assert {name: list(column) for name, column in store.extras.items()} == {
        "name": ["row 1", "row 20", "row 300"],
        "sizes": [[1], [3], [5]],
    }
    with pytest.raises(ValueError, match="same name_col="):
        load([4], name_col=None)


@pytest.mark.parametrize("fixture", ["store_v1", "store_v2"])
def test_a_released_store_knows_its_rows_by_their_tokens(fixture):
    old = TokenStore(shutil.copytree(FIXTURES / fixture, "store"))
    held = old.split[1].read(0, len(old.split[1]))
    texts = [" ".join(doc[1:]) for doc in words(old)]
    rows = [{"text": text, "stars": old.label(i), "held": i in held} for i, text in enumerate(texts)]

    def append_rows(rows):
        Path("moved.jsonl").write_text("\n".join(map(json.dumps, rows)))
        options = {"label_col": "stars", "valid_col": "held", "is_lm": True, "bs": 2, "seq_len": 2, "n_workers": 0}
        return LazyTextDataLoaders.from_files("moved.jsonl", store="store", append=True, **options).store

    with pytest.raises(ValueError, match="1 of those.*reviews.csv, line"):
        append_rows([{**rows[0], "stars": 2}, *rows[1:]])
    store = append_rows([{"text": "a film", "stars": 5, "held": False}, *rows])
    store.verify()
    assert words(store) == [*words(old), ["xxbos", "a", "film"]]
