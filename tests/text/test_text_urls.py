"""Remote files, on servers of our own: patterns, changes, failures and secrets."""

import gc
import glob
import json
import os
import tempfile
import threading
import traceback
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
from test_text_sources import AS_IS, CSV, EXPECTED, FILES, FOLDER, JSONL, TEXTS, rows, save, source_of, texts, zipped

from fastai_memsafe.all import LazyTextDataLoaders
from fastai_memsafe.sources import remote
from fastai_memsafe.sources.locations import Listing, find_files
from fastai_memsafe.sources.urls import without_secrets

pytest.importorskip("aiohttp")
LM = {**AS_IS, "is_lm": True, "valid_pct": 0, "seq_len": 2}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        data = server.files.get(self.path) or server.files.get(self.path.partition("?")[0].rstrip("/"))
        failure = server.failures.get(len(server.requests))
        if data is None or isinstance(failure, int):
            return self.send_error(failure or 404)
        is_range = server.has_ranges and "Range" in self.headers
        first, _, last = self.headers["Range"][6:].partition("-") if is_range else (0, "", "")
        part = data[int(first) : int(last or len(data)) + 1]
        self.send_response(206 if is_range else 200)
        self.send_header("Content-Length", str(len(part)))
        self.send_header("Content-Type", "text/html" if data.startswith(b"<a") else "text/plain")
        if server.has_versions:
            self.send_header("ETag", str(zlib.crc32(data)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(part[: len(part) // 2] if failure == "cut" else part)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def web(monkeypatch):
    "A server of `files`. `failures` has a status, or 'cut', for the numbers of some requests."
    monkeypatch.setattr(remote, "WAITS", (0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.failures, server.requests = {}, {}, []
        server.has_ranges = server.has_versions = True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def memory(tmp_path):
    yield (top := f"memory://{tmp_path.name}")
    fsspec.filesystem("memory").rm(top, recursive=True)


def test_the_factories_read_urls(memory):
    fsspec.filesystem("memory").pipe({f"{memory}/rows/{name}": FILES[name] for name in ("a.jsonl.zst", "a.parquet")})
    fsspec.filesystem("memory").pipe({f"{memory}/texts/{name}": data for name, data in FOLDER.items()})
    dls = LazyTextDataLoaders.from_files(f"{memory}/rows/a.*", valid_files=f"{memory}/rows/a.parquet", **AS_IS)
    assert texts(dls.train_ds) == texts(dls.valid_ds) == TEXTS and str(dls.valid.items[0]) == "a.parquet, line 1"
    assert texts(LazyTextDataLoaders.from_folder(f"{memory}/texts", **AS_IS).valid_ds)[0] == "valid a 0"


NAMES = ["a.csv", "b.csv", ".c.csv", "2023/a.csv", "2024/a.csv", "2024/x/b.csv", "2025/a.txt", ".git/a.csv"]
PATTERNS = [
    "*.csv",
    "?.csv",
    ".*.csv",
    "202[34]/*.csv",
    "202[!3]/a.*",
    "202?/a.csv",
    "**/*.csv",
    "**",
    "*/x/*",
    "2024/**/b.csv",
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_means_what_it_does_to_glob(tmp_path, memory, pattern):
    for name in NAMES:
        save(tmp_path, name, "text")
        fsspec.filesystem("memory").pipe(f"{memory}/{name}", b"text")
    archive = save(tmp_path, ".zip", zipped(dict.fromkeys(NAMES, b"text")))
    found = (name for name in glob.glob(pattern, root_dir=tmp_path, recursive=True) if (tmp_path / name).is_file())
    expected = {Path(name).as_posix() for name in found}
    assert set(find_files([str(tmp_path / pattern)], Listing())) == {str(tmp_path / name) for name in expected}
    assert set(find_files([f"{memory}/{pattern}"], Listing())) == {f"{memory}/{name}" for name in expected}
    assert set(find_files([f"zip://{pattern}::{archive}"], Listing())) == {f"zip://{n}::{archive}" for n in expected}


def test_brackets_in_real_names(tmp_path, monkeypatch):
    monkeypatch.chdir(save(tmp_path, "run [1]/a[1].csv", CSV).parent)
    assert rows("a[1].csv") == rows("*.csv") == EXPECTED


@pytest.mark.parametrize("prefix", ["", "simplecache::"])
def test_a_changed_file_is_noticed(web, prefix):
    for text in ("old", "new"):
        web.files["/a.txt"] = f"{text}\n".encode() * 4
        assert texts(LazyTextDataLoaders.from_files(f"{prefix}{web.url}/a.txt", **LM).train_ds) == [text] * 4
        web.files["/a.zip"] = zipped({"a.txt": text})
        assert rows(f"zip://a.txt::{prefix}{web.url}/a.zip", ["text"]) == [(text,)]


def test_a_changed_file_in_a_folder_is_noticed(web):
    web.files["/texts"] = b'<a href="?C=N;O=D">Name</a>' + b"".join(b'<a href="%d.txt">x</a>' % i for i in range(4))
    for text in ("old", "new"):
        web.files |= {f"/texts/{i}.txt": text.encode() for i in range(4)}
        assert texts(LazyTextDataLoaders.from_folder(f"{web.url}/texts/", **LM).train_ds) == [text] * 4


def test_a_file_without_a_version_is_never_taken_for_unchanged(web):
    web.files["/a.txt"], web.has_versions = b"text", False
    first, second = source_of(f"{web.url}/a.txt"), source_of(f"{web.url}/a.txt")
    assert first.recipe() == second.recipe() and first.stamp != second.stamp


def test_reading_a_file_is_no_change():
    sftp = {"name": "a.csv", "size": 9, "type": "file", "uid": 0, "gid": 0, "time": 1, "mtime": 1}
    assert remote.version_of(sftp) == remote.version_of(sftp | {"time": 2}) != remote.version_of(sftp | {"mtime": 2})


@pytest.mark.parametrize("failure", [503, 429, "cut"])
@pytest.mark.parametrize("location", ["{}/a.jsonl", "simplecache::{}/a.jsonl", "{}/d/*.jsonl"])
def test_a_brief_failure_at_any_request_changes_nothing(web, location, failure):
    web.files |= {"/a.jsonl": JSONL, "/d/a.jsonl": JSONL, "/d": b'<a href="a.jsonl">x</a>'}
    url = location.format(web.url)
    calm = source_of(url).recipe(), rows(url)
    for number in range(1, len(web.requests) + 1):
        web.requests, web.failures = [], {number: failure, number + 1: failure}
        assert (source_of(url).recipe(), rows(url)) == calm


def test_a_large_file_goes_on_where_it_failed(web):
    web.files["/a.txt"] = b"".join(b"%d %s\n" % (i, b"x" * 2**18) for i in range(44))
    calm = rows(f"{web.url}/a.txt", ["text"])
    web.requests, web.failures = [], {len(web.requests): "cut"}
    assert rows(f"{web.url}/a.txt", ["text"]) == calm and len(calm) == 44


def test_a_lasting_failure_is_no_damaged_or_missing_file(web):
    web.files["/a.jsonl"], web.failures = JSONL, dict.fromkeys(range(2, 99), 503)
    with pytest.raises(ConnectionError, match="Cannot read .*a.jsonl .503"):
        LazyTextDataLoaders.from_files(f"{web.url}/a.jsonl", errors="skip", **LM)


def test_a_server_without_ranges(web, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    web.files["/a.txt"], web.has_ranges = (b"x" * 2**20 + b"\n") * 6, False
    with pytest.raises(ConnectionError, match="simplecache::"):
        rows(f"{web.url}/a.txt", ["text"], errors="skip")
    gc.disable()
    try:
        assert len(rows(f"simplecache::{web.url}/a.txt", ["text"])) == 6 and not os.listdir(tmp_path)
    finally:
        gc.enable()


def test_a_new_signature_is_the_same_file_and_is_not_stored(web, capsys, recwarn):
    web.files |= {"/a.jsonl": JSONL, "/cut.jsonl.gz": FILES["a.jsonl.gz"][:-9]}
    for signature in ("SECRET1", "SECRET2"):
        top = web.url.replace("//", f"//me:{signature}@")
        urls = [f"{top}{name}?X-Amz-Date={signature}&X-Amz-Signature={signature}" for name in web.files]
        store = LazyTextDataLoaders.from_files(urls, errors="skip", **LM).store
    output = capsys.readouterr().out
    assert output.count("Building") == 1 and len(store) == 6
    assert "SECRET" not in output + str([str(warning.message) for warning in recwarn])
    assert not [file for file in store.path.rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()]


@pytest.mark.parametrize("status, kind", [(404, FileNotFoundError), (403, PermissionError), (503, ConnectionError)])
@pytest.mark.parametrize("first", [1, 2, 3])
def test_no_error_shows_a_secret(web, status, kind, first):
    web.files["/a.jsonl"], web.failures = JSONL, dict.fromkeys(range(first, 99), status)
    url = f"{web.url.replace('//', '//me:SECRET@')}/a.jsonl?key=SECRET"
    with pytest.raises(kind, match="a.jsonl") as caught:
        rows(url)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_a_query_may_choose_the_file(web):
    web.files |= {"/get.txt?id=1&token=a": b"one", "/get.txt?id=2&token=a": b"two"}
    assert rows([web.url + path for path in reversed(web.files)], ["text"]) == [("one",), ("two",)]
    assert without_secrets("abfs://box@me.example/a.csv") == "abfs://box@me.example/a.csv"
    assert without_secrets("zip://a.csv::sftp://me:p@ss@host/a.zip") == "zip://a.csv::sftp://me@host/a.zip"


def test_a_folder_on_the_hub_is_listed_once(web, monkeypatch):
    pytest.importorskip("huggingface_hub")
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": web.url, "token": False})
    listing = [{"type": "file", "path": f"data/{i}.jsonl", "size": len(JSONL), "oid": f"{i:040}"} for i in range(5)]
    web.files |= {f"/datasets/some/corpus/resolve/main/{file['path']}": JSONL for file in listing}
    web.files["/api/datasets/some/corpus"] = b'{"id": "some/corpus"}'
    web.files["/api/datasets/some/corpus/tree/main/data"] = json.dumps(listing).encode()
    counts = []
    for _ in ("build", "reuse"):
        web.requests = []
        assert len(LazyTextDataLoaders.from_files("hf://datasets/some/corpus/data/*.jsonl", **LM).store) == 30
        counts.append(sum("/tree/" in path for path in web.requests))
    assert counts == [2, 1]  # a build looks again at its end, to see that nothing has changed


@pytest.fixture
def bucket(monkeypatch):
    "A function that puts a file into s3://corpus, on moto's server."
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    settings = {"ACCESS_KEY_ID": "made-up", "SECRET_ACCESS_KEY": "made-up", "EC2_METADATA_DISABLED": "true"}
    settings |= {"ENDPOINT_URL": endpoint, "DEFAULT_REGION": "us-east-1"}
    for name, value in (settings | dict.fromkeys(["CONFIG_FILE", "SHARED_CREDENTIALS_FILE"], os.devnull)).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
    backend.create_bucket("corpus", "us-east-1")
    yield lambda name, data: backend.put_object("corpus", name, data)
    server.stop()


@pytest.mark.posix
def test_s3_with_more_keys_than_one_answer_holds(bucket, capsys):
    for i in range(1050):
        bucket(f"rows/{i:04}.txt", b"row %d" % i)
    bucket("table/a.parquet", FILES["a.parquet"])
    assert len(list(source_of("s3://corpus/rows/*.txt").list_files())) == 1050

    def last_rows():
        files = ["s3://corpus/rows/104[89].txt", "s3://corpus/table/a.parquet"]
        return texts(LazyTextDataLoaders.from_files(files, **LM | {"n_workers": 2}).train_ds)

    assert sorted(last_rows()) == sorted(last_rows()) == sorted(["row 1048", "row 1049", *TEXTS])
    assert capsys.readouterr().out.count("Building") == 1
    bucket("rows/1049.txt", b"row 9999")
    assert "row 9999" in last_rows()
