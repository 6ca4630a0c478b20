"""Damaged and oversized files, and forked processes."""

import io
import json
import lzma
import sys
import zipfile
import zlib

import hypothesis
import pytest
from hypothesis import strategies as st

from keras_bert_blocks import load_tflite
from tests.helpers import FIXTURES, run_python

SOURCE = FIXTURES / "format_1" / "classifier.tflite"
CONTENT = SOURCE.read_bytes()
with zipfile.ZipFile(SOURCE) as archive:
    SETTINGS, TOKENIZER = archive.read("bert_blocks.json"), archive.read("tokenizer.json.xz")
RECORD = json.loads(SETTINGS)
GRAPH = CONTENT[: RECORD["graph_size"]]
NESTED = b"[" * 200_000 + b"]" * 200_000


def repacked(graph=GRAPH, settings=None, packed=TOKENIZER, compression=0, **changes):
    """A file whose checksums are all right."""
    record = {**RECORD, "graph_size": len(graph), "graph_crc32": zlib.crc32(graph), **changes}
    file = io.BytesIO()
    file.write(graph)
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr("bert_blocks.json", settings or json.dumps(record))
        archive.writestr("tokenizer.json.xz", packed)
    return file.getvalue()


def with_normalizer(normalizer):
    spec = {**json.loads(lzma.decompress(TOKENIZER)), "normalizer": normalizer}
    return lzma.compress(json.dumps(spec).encode())


SPOILT = {
    "nested settings": {"settings": NESTED},
    "settings not in UTF-8": {"settings": b'{"task": "\xff"}'},
    "settings in a list": {"settings": b"[1]"},
    "nested tokenizer": {"packed": lzma.compress(NESTED)},
    "tokenizer not xz": {"packed": b"plain" * 9},
    "tokenizer cut short": {"packed": TOKENIZER[:-30]},
    "tokenizer that panics": {
        "packed": with_normalizer({"type": "Precompiled", "precompiled_charsmap": "AAAA"})
    },
    "compressed archive": {"compression": zipfile.ZIP_DEFLATED},
    "half a graph": {"graph": GRAPH[: len(GRAPH) // 2]},
    "huge length": {"max_length": 10**12, "longest_input": 10**12},
    "longer than the graph": {"max_length": 10**9},
    "huge vocabulary": {"vocabulary_size": 10**30},
    "labels as a count": {"labels": 10**12},
    "task in a list": {"task": ["classification"]},
    "options in a list": {"options": [1]},
    "text settings for a graph that takes ids": {"max_bytes": 768, "template": {"start": 1}},
}


@pytest.mark.parametrize("name", SPOILT)
def test_a_spoilt_part_is_refused(name, tmp_path):
    (tmp_path / "bad.tflite").write_bytes(repacked(**SPOILT[name]))
    with pytest.raises(ValueError, match=r"bad\.tflite is damaged"):
        load_tflite(tmp_path / "bad.tflite")


@hypothesis.settings(max_examples=200)
@hypothesis.given(st.integers(len(GRAPH), len(CONTENT) - 1), st.integers(0, 255))
def test_a_changed_byte_is_refused_or_harmless(tmp_path_factory, place, byte):
    path = tmp_path_factory.getbasetemp() / "changed.tflite"
    path.write_bytes(CONTENT[:place] + bytes([byte]) + CONTENT[place + 1 :])
    try:
        loaded = load_tflite(path)
    except ValueError as error:
        assert "changed.tflite" in str(error)
    else:
        assert loaded.classify("the film was good").score == pytest.approx(0.6871, abs=0.01)


CAPPED = """
import resource, signal, sys
from keras_bert_blocks import load_tflite
load_tflite(sys.argv[1], threads=1).classify("good")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 200 * 2**20,) * 2)
signal.alarm(20)
for path in sys.argv[2:]:
    try:
        print(load_tflite(path, threads=1).classify("the film was good").label)
    except ValueError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cap is set through /proc")
def test_huge_contents_cost_little_memory_or_time(tmp_path):
    spaces = lzma.compress(b" " * 2**26, preset=0)
    sizes = dict.fromkeys(["max_length", "longest_input", "vocabulary_size"], 2**31 - 1)
    (tmp_path / "bomb").write_bytes(repacked(packed=spaces * 64))  # 4 GiB.
    (tmp_path / "sizes").write_bytes(repacked(**sizes))
    with (tmp_path / "video").open("wb") as file:
        file.truncate(2**32)
    paths = [tmp_path / name for name in ("bomb", "sizes", "video")]
    lines = run_python("-c", CAPPED, SOURCE, *paths).stdout.splitlines()
    assert "its tokenizer expands to over 14 MiB" in lines[0]  # 4, and 16 times the file.
    assert lines[1] == "positive"
    assert "not a TFLite file" in lines[2]


FORKED = """
import gc, os, signal, sys, threading
from keras_bert_blocks import load_tflite
used, unused = (load_tflite(sys.argv[1], threads=4) for _ in range(2))
texts = ["the film was very good " * 6] * 64
expected = used.predict(texts)
unused.predict(texts)

def keep_busy():  # So that forks find the locks taken.
    while not done.is_set():
        used.predict(texts[:8])
        load_tflite(sys.argv[1])

done = threading.Event()
thread = threading.Thread(target=keep_busy)
thread.start()
for _ in range(3):
    if not (child := os.fork()):
        signal.alarm(30)
        same = (used.predict(texts) == expected).all()
        del used, unused
        gc.collect()
        os._exit(0 if same else 1)
    print(os.waitpid(child, 0)[1], flush=True)
done.set()
thread.join()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
def test_a_file_works_in_a_forked_process(exported):
    path = exported("classification", hidden_dim=256, intermediate_dim=512)[1].path
    assert run_python("-c", FORKED, path).stdout.split() == ["0"] * 3
