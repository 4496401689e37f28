"""Data in each form that people have it in, and the chunks that are cut from it."""

import csv
import gzip
import itertools
import json

import datasets
import pandas
import pytest
import torch
import transformers
from checkpoints import write_text
from gguf_models import write_model
from toolkit import run_python

import lowp_sycl as lp
from lowp_sycl import nn
from lowp_sycl.jobs import chunks
from lowp_sycl.jobs.chunks import Chunker
from lowp_sycl.jobs.data import Corpus

TEXTS = ['Ünïcode, "quoted"; and\nover two lines.', "NA", "007", "The last one."]
CHAT = [{"role": "user", "content": "Hi {there}"}, {"role": "assistant", "content": 'Say "é"\n'}]
RENDERED = '<|im_start|>user\nHi {there}<|im_end|>\n<|im_start|>assistant\nSay "é"\n<|im_end|>\n'
END = "<|endoftext|>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokens are bytes, and it has a chat template."""
    return write_model(tmp_path_factory.mktemp("data") / "model.gguf")


def chunker_of(model, length=1):
    return Chunker(model, transformers.LlamaConfig(max_position_embeddings=length))


@pytest.fixture(scope="module")
def read(model):
    chunker = chunker_of(model)

    def read(data, *columns):
        ids = chunker.leading(Corpus(data, list(columns), "train"), None).flatten()
        return chunker.tokenizer.decode(ids).split(END)

    return read


def write_csv(path, rows, encoding="utf-8", **dialect):
    with open(path, "w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_jsonl(path, rows, encoding="utf-8"):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding)
    return path


ROWS = [{"id": k, "text": text, "source": "web"} for k, text in enumerate(TEXTS)]
CELLS = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
WRITERS = {
    "a.jsonl": lambda path: write_jsonl(path, ROWS),
    "bom.JSONL": lambda path: write_jsonl(path, ROWS, "utf-8-sig"),
    "wide.jsonl": lambda path: write_jsonl(path, ROWS, "utf-16"),
    "a.json": lambda path: path.write_text(json.dumps(ROWS, indent=1)),
    "strings.json": lambda path: path.write_text(json.dumps(TEXTS)),
    "a.jsonl.gz": lambda path: path.write_bytes(
        gzip.compress(write_jsonl(path, ROWS).read_bytes())
    ),
    "a [1].csv": lambda path: write_csv(path, CELLS),
    "excel.csv": lambda path: write_csv(path, CELLS, "utf-8-sig", delimiter=";"),
    "one.csv": lambda path: write_csv(path, [["review"], *zip(TEXTS)]),
    "a.tsv": lambda path: write_csv(path, CELLS, "utf-16", delimiter="\t"),
    "a.csv.zip": lambda path: pandas.DataFrame(ROWS).to_csv(path),
    "columns.json": lambda path: pandas.DataFrame(ROWS).to_json(path),
    "nested.json": lambda path: path.write_text(json.dumps({"version": "1", "data": ROWS})),
    "a.parquet": lambda path: pandas.DataFrame(ROWS).to_parquet(path),
    "saved": lambda path: datasets.Dataset.from_list(ROWS).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_tables(read, tmp_path, name, capfd):
    WRITERS[name](tmp_path / name)
    capfd.readouterr()
    assert read(str(tmp_path / name)) == TEXTS and capfd.readouterr() == ("", "")


def test_a_table_whose_other_columns_change_far_down(read, tmp_path):
    rows = [{"id": k, "text": "a"} for k in range(3000)]
    rows.append({"id": "last", "text": "12", "more": [{"x": 1}]})
    write_csv(tmp_path / "a.csv", [["id", "text"], *([row["id"], row["text"]] for row in rows)])
    for path in tmp_path / "a.csv", write_jsonl(tmp_path / "a.jsonl", rows):
        assert read(path) == [row["text"] for row in rows]


def test_pythons_own(read):
    frame, table = pandas.DataFrame(ROWS), datasets.Dataset.from_list(ROWS)
    for data in TEXTS, iter(TEXTS), ROWS, frame, frame["text"], table, table["text"]:
        assert read(data) == TEXTS
    assert read([None, "a", "", float("nan"), "b"]) == ["a", "b"]


def test_a_folder(read, tmp_path):
    (tmp_path / "deep" / ".git").mkdir(parents=True)
    (tmp_path / "deep" / ".git" / "config").write_text("hidden")
    (tmp_path / "a.txt").write_text("first\r\nline", "utf-16")
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"second"))
    (tmp_path / "c.png").write_bytes(b"\x89PNG\0\0")
    (tmp_path / "README.md").write_text("about the data")
    write_jsonl(tmp_path / "deep" / "rows.jsonl", ROWS)
    assert read(tmp_path) == ["first\nline", "second", *TEXTS]
    assert read([tmp_path / "deep", tmp_path / "b.txt.gz"]) == [*TEXTS, "second"]
    assert "c.png" in Corpus(tmp_path, [], "train").notices[0]


def test_chats_go_through_the_template(read, tmp_path):
    speakers = {"user": "human", "assistant": "gpt"}
    shared = [{"from": speakers[m["role"]], "value": m["content"]} for m in CHAT]
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
    pandas.DataFrame([{"messages": CHAT}]).to_parquet(tmp_path / "a.parquet")
    for data in (
        [CHAT],
        CHAT,
        [in_parts],
        write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Hi", "messages": CHAT}]),
        write_jsonl(tmp_path / "b.jsonl", [{"id": "x", "conversations": shared}]),
        write_jsonl(tmp_path / "c.jsonl", [CHAT]),
        write_jsonl(tmp_path / "a.json", [[CHAT]]),
        write_csv(tmp_path / "b.csv", [["chat"], [repr(CHAT)]]),
        write_csv(tmp_path / "a.csv", [["chat"], [json.dumps(CHAT)]]),
        tmp_path / "a.parquet",
        pandas.read_parquet(tmp_path / "a.parquet"),
    ):
        assert read(data) == [RENDERED], data
    assert read([{"prompt": CHAT[:1], "answer": CHAT[1:]}], "prompt", "answer") == [RENDERED]
    assert read(write_jsonl(tmp_path / "d.jsonl", [CHAT, CHAT])) == [RENDERED] * 2


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_messages_may_differ_in_their_keys(read, tmp_path, suffix):
    parts = [{"type": "image", "url": "a"}, {"type": "text", "text": CHAT[0]["content"]}]
    chats = [[CHAT[0] | {"name": "A"}, CHAT[1]], [CHAT[0] | {"content": parts}, CHAT[1]]]
    rows = [{"messages": chat} for chat in (*chats, [*CHAT, {"role": "user"}])]
    path = write_jsonl(tmp_path / f"a{suffix}", [rows] if suffix == ".json" else rows)
    assert "".join(read(path)) == 3 * RENDERED + "<|im_start|>user\n<|im_end|>\n"


@pytest.mark.parametrize("title", ["My reviews", "# Exported today\n# 9 rows\n"])
def test_a_line_above_the_header_is_named(read, tmp_path, title):
    (path := tmp_path / "a.csv").write_text(f"{title}\nid,text\n" + '1,"Good, and cheap"\n' * 9)
    with pytest.raises(lp.LowpValueError, match="lines above the header"):
        read(path)


@pytest.mark.parametrize("form", ["lines", "list", "indented", "one after another", "parquet"])
def test_a_file_of_chats_is_read_exactly(tmp_path, form):
    def row(key, answer, number):
        tool = {"function": {"parameters": {"properties": {key: {"type": "number"}}}}}
        call = {"function": {"arguments": {key: number}}}
        parts = answer if form == "parquet" else [{"type": "text", "text": answer}]
        messages = [{"role": "user", "content": x} for x in (parts, answer)]
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        return {"messages": messages, "tools": [tool]}

    def documents(data):
        return list(Corpus(data, [], "").sources[0])

    rows, path = [row("a", "42", 0.3), row("b", '"Hi"', 1e-12), row("c", "null", 0.7)], "a.json"
    texts = {
        "lines": "\n\n".join(map(json.dumps, rows)),
        "list": json.dumps(rows),
        "indented": json.dumps(rows, indent=1),
        "one after another": "".join(json.dumps(row, indent=1) for row in rows),
    }
    if form in texts:
        (tmp_path / path).write_text(texts[form])
    else:
        pandas.DataFrame(rows).to_parquet(tmp_path / (path := "a.parquet"))
    assert documents(tmp_path / path) == documents(rows)
    assert [m["content"] for m in documents(tmp_path / path)[1].chat] == ['"Hi"', '"Hi"', ""]


def test_half_an_emoji(read, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "Cut \ud83d"}))
    assert read(tmp_path / "a.jsonl") == ["Cut ?"]


def test_separators_in_one_column_and_excels_own_line(read, tmp_path):
    texts = [f"Row {k}; and more" for k in range(9)]
    assert read(write_csv(tmp_path / "a.csv", [["text"], *zip(texts)])) == texts
    (tmp_path / "b.csv").write_text("sep=|\r\nid|text\r\n1|One, two\r\n")
    assert read(tmp_path / "b.csv") == ["One, two"]


def test_tools_and_a_system_prompt(model):
    chunker, tools = chunker_of(model), [{"type": "function", "function": {"name": "add"}}]
    chunker.tokenizer.chat_template = (
        "{{ tools[0].function.name }}{% for m in messages %} {{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.arguments.a }}{% endfor %}{% endfor %}"
    )
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"a": 7}'}}]}
    row = {"system": "Be brief.", "tools": json.dumps(tools), "messages": [CHAT[0], call]}
    ids = chunker.leading(Corpus([row], [], ""), None).flatten()
    assert chunker.tokenizer.decode(ids) == "add Be brief. Hi {there} 7"


def test_tables_that_are_not_quoted(read, tmp_path):
    (path := tmp_path / "a.csv").write_text("text\r\nOne, two\r\nThree\r\n")
    assert read(path) == ["One, two", "Three"]
    path.write_text("id,text\n1,One, two\n2,Three\n")
    with pytest.raises(lp.LowpValueError, match="row 2 has more cells"):
        read(path)
    (path := tmp_path / "a.tsv").write_text('id\ttext\n1\t"One\n2\tTwo\n')
    assert read(path) == ['"One', "Two"]


def test_a_guess_and_unused_rows_are_told(model, read):
    assert read([{"id": "doc-1", "text": ["One.", "Two."]}] * 2) == ["One.\nTwo."] * 2
    with pytest.raises(lp.LowpValueError, match="which column"):
        read([{"source": "common_crawl", "input_ids": [1, 2]}] * 2)
    corpus = Corpus([{"id": "a", "body": "One two"}, {"id": "b"}, {"id": "c"}], [], "")
    chunker_of(model).leading(corpus, None)
    assert corpus.notices == [
        "the data: the column 'body' is taken for the text",
        "the data: 2 rows without 'body' went unused",
    ]


def test_an_unclear_column_is_asked_for(read, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "Why?", "answer": "So.", "votes": 3}])
    for columns in (), ("Answer",):
        with pytest.raises(lp.LowpValueError, match=r"a.jsonl.* 'question', 'answer', 'votes'"):
            read(path, *columns)
    assert read(path, "question", "answer") == ["Why?\n\nSo."]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "a.jsonl cannot be read.* line 2"),
        ("a.parquet", b"PAR1", "a.parquet cannot be read"),
        ("a.csv", b"text\ncaf\xe9", "save it as UTF-8"),
        ("a.docx", b"PK\3\4\0\0", "is no text"),
        ("a.jsonl", b"", "has 0 tokens"),
    ],
)
def test_bad_files(read, tmp_path, name, content, words, capfd):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(lp.LowpValueError, match=words):
        read(tmp_path / name)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "data",
    [
        b"a",
        3,
        {"train": []},
        [[1, 2]],
        torch.ones(2, 3),
        "no/such.txt",
        "",
        [__file__],
        "Some words. " * 99,
    ],
)
def test_bad_arguments(read, data):
    with pytest.raises(lp.LowpError):
        read(data)


def test_a_data_set_on_the_hub(read, monkeypatch):
    asked = []

    def load_dataset(name, subset, split, streaming):
        asked.append((name, subset, split, streaming))
        endless = {own: itertools.repeat({"text": own * 999}) for own in ("test", "train")}
        return endless[split] if split else endless

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(chunks, "MOST_CHARACTERS", 9999)
    assert read("owner/name")[0] == "train" * 999
    assert read("owner/name:en:test")[0] == "test" * 999
    assert asked == [("owner/name", None, None, True), ("owner/name", "en", "test", True)]


def test_a_long_text_has_the_tokens_of_the_whole(model, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_TOKENIZED_CHARACTERS", 4096)
    (path := tmp_path / "text").write_text(text := "he he\n  she " * 9000 + "x" * 5000 + "\n")
    found = chunker_of(model, 100).leading(Corpus(path, [], ""), None).flatten().tolist()
    expected = nn.load_tokenizer(model)(text).input_ids
    assert found == expected[: len(expected) // 100 * 100]


def test_chunks_come_from_all_over_and_from_each_source(model, tmp_path):
    (tmp_path / "long").write_text("".join(letter * 99999 for letter in "abcd"))
    (tmp_path / "short").write_text("z" * 4500)
    chunker, paths = chunker_of(model, 256), [tmp_path / "long", tmp_path / "short"]
    found = [chunker.spread(Corpus(paths, [], ""), 32, seed) for seed in (0, 0, 1)]
    letters = chunker.tokenizer.decode(found[0][:, 9])
    assert (
        len(set(letters) & set("abcd")) > 1
        and 13 <= letters.count("z") <= 18
        and len(letters) == 32
    )
    assert torch.equal(found[0], found[1]) and not torch.equal(found[0], found[2])


def test_memory_follows_the_chunks(home, tmp_path):
    write_text(tmp_path / "text", 999)
    (tmp_path / "text").write_text((tmp_path / "text").read_text() * 5400)
    script = """if True:
        import pathlib, resource, sys, transformers
        from lowp_sycl.jobs import chunks, data
        chunker = chunks.Chunker(pathlib.Path(sys.argv[1]), transformers.LlamaConfig())
        before = resource.getrusage(0).ru_maxrss
        chunker.spread(data.Corpus(sys.argv[2], [], ""), 1, 0)
        chunker.leading(data.Corpus(sys.argv[2], [], ""), 1)
        print(resource.getrusage(0).ru_maxrss - before)
    """
    done = run_python("-c", script, home / "model", tmp_path / "text")
    assert (tmp_path / "text").stat().st_size > 20e6 and int(done.stdout) < 100 << 10
