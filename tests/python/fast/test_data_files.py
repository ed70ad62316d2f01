"""Every container gives the same rows, however it was saved, and names what it cannot read."""

import csv
import gzip
import io
import json
import os
import random
import subprocess
import sys
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from headrace._engine import resident_bytes
from headrace.data import json_rows, sources
from headrace.data.forms import understand
from headrace.data.rows import read_rows
from headrace.errors import InputError
from headrace.options.training import TrainOptions
from helpers.support import run_cli, write_rows

ROWS = [
    {"prompt": "Two, and two?", "completion": 'Four; "exactly".'},
    {"prompt": "Café ou thé?", "completion": " Thé.\nMerci."},
    {"prompt": "一加一？", "completion": "2"},  # noqa: RUF001
]


def table(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows, **options):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data, **options)
    return data.getvalue()


TEXTS = {
    "lines.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "spread.jsonl": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "list.json": lambda rows: json.dumps(rows, indent=1),
    "one-line.json": json.dumps,
    "commas.csv": table,
    "semicolons.CSV": lambda rows: table(rows, delimiter=";"),
    "quoted.csv": lambda rows: table(rows, quoting=csv.QUOTE_ALL),
    "tabs.tsv": lambda rows: table(rows, delimiter="\t"),
}
SAVES = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: f"\n\n{text}\n \n".encode(),
    "capitals": lambda text: text.replace("prompt", "Prompt").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, content, **options):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [row.fields for row in read_rows([Path(name)], TrainOptions(**options))]

    return run


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("name", TEXTS)
def test_every_container_gives_the_same_rows(name, save, read):
    assert read(name + ".gz" * (save == "gzip"), SAVES[save](TEXTS[name](ROWS))) == ROWS


def test_parquet_gives_the_same_rows_in_groups_and_gzipped(read):
    assert read("d.parquet", parquet(ROWS, row_group_size=2)) == ROWS
    assert read("d.parquet.gz", gzip.compress(parquet(ROWS))) == ROWS


def test_parquet_does_not_lend_one_row_the_keys_of_another(read):
    rows = [
        {"tools": [{"name": "f", "parameters": {"city": {"type": "string"}}}]},
        {"tools": [{"name": "g", "parameters": {"day": {"type": "number"}}}], "more": None},
    ]
    assert read("d.parquet", parquet(rows)) == [{"tools": row["tools"]} for row in rows]


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_parquet_is_read_however_its_pages_are_written(version, compression, read):
    rows = [{"id": 205 * i, "input_ids": [i] * (i % 3), "label": i / 8} for i in range(300)]
    pages = {"data_page_size": 99, "write_batch_size": 9, "write_page_checksum": True}
    content = parquet(rows, data_page_version=version, compression=compression, **pages)
    assert read("d.parquet", content) == rows
    assert read("d.parquet", parquet([{"unused": 1}] * 2)) == [{}, {}]


def test_damaged_parquet_gives_rows_or_a_message_and_never_a_crash(read):
    generator, whole, refused = random.Random(0), parquet(ROWS), 0
    for _ in range(200):
        at = generator.randrange(300)  # Among its pages.
        try:
            read("d.parquet", whole[:at] + generator.randbytes(1) + whole[at + 1 :])
        except InputError:
            refused += 1
    assert 0 < refused < 200


def test_parquet_never_decodes_a_column_that_is_not_used(read):
    rows = [row | {"scan": b"x" * 99, "context": "y"} for row in ROWS]
    content = bytearray(parquet(rows))
    group = pyarrow.parquet.read_metadata(io.BytesIO(content)).row_group(0)
    for chunk in (group.column(2), group.column(3)):
        start, size = chunk.dictionary_page_offset, chunk.total_compressed_size
        content[start : start + size] = b"\xff" * size
    assert read("d.parquet", content, columns="context=") == ROWS
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        read("d.parquet", content, columns="context=scan")


def test_parquet_tells_that_a_row_has_a_video_without_decoding_it(read):
    rows = [{"text": "a", "video": None}, {"text": "b", "video": {"bytes": b"x" * 2**23}}]
    content = parquet(rows, row_group_size=1)
    bare, pictured = read("d.parquet", content, ram=resident_bytes() + 2**24)
    assert bare == {"text": "a"}
    with pytest.raises(InputError, match='this row has "video"'):
        understand(pictured)


def test_parquet_is_weighed_by_its_pages_and_not_by_its_row_groups(read):
    rows = [{"text": f"{i} " + "word " * 4000} for i in range(1000)]
    plain = {"use_dictionary": False, "compression": "zstd", "write_batch_size": 8}
    small, whole = (parquet(rows, data_page_size=size, **plain) for size in (2**18, 2**30))
    Path("d.parquet").write_bytes(small)
    options = TrainOptions(ram=resident_bytes() + 2**24)
    assert sum(1 for _ in read_rows([Path("d.parquet")], options)) == 1000
    with pytest.raises(InputError, match=r'pages of "text", of 20,0.* cannot be read within --ram'):
        read("d.parquet", whole, ram=options.ram)


@pytest.mark.parametrize("name", TEXTS)
def test_another_encoding_gives_the_right_text_or_a_message_that_names_the_flag(name, read):
    rows = [{"prompt": "Café – “déjà vu”?", "completion": "5 €"}]  # noqa: RUF001
    text = TEXTS[name](rows)
    if not text.isascii():
        with pytest.raises(InputError, match=r"not UTF-8.*\n.*--encoding cp1252"):
            read(name, text.encode("cp1252"))
    # A byte-order mark wins, so files of both kinds can be read together.
    for saved in ("cp1252", "utf-8-sig", "utf-16", "utf-32"):
        assert read(name, text.encode(saved), encoding="Windows-1252") == rows


def test_an_encoding_is_never_guessed(read):
    assert read("d.txt", "一二".encode("utf-16-be"), encoding="utf-16-be") == [{"text": "一二"}]
    with pytest.raises(InputError, match="--encoding"):
        read("d.txt", "One, two".encode("utf-16-le"))
    with pytest.raises(InputError, match=r"d.txt:2: not CP1252"):
        read("d.txt", b"a\n\x81", encoding="cp1252")
    for name in ("ansi", "base64"):
        with pytest.raises(InputError, match="--encoding: expected an encoding such as cp1252"):
            TrainOptions(encoding=name)


def test_our_own_predictions_lose_the_apostrophes_that_guard_them_and_other_text_does_not(read):
    row = {"node": "'=1+1", "prediction": "'tis", "confidence": "1", "label": "-1", "split": "test"}
    assert read("d.csv", table([row])) == [row | {"node": "=1+1"}]
    assert read("d.csv", "text\n'=' is a sign\n") == [{"text": "'=' is a sign"}]


@pytest.mark.parametrize("seed", range(20))
def test_any_text_survives_any_container_and_any_block_size(seed, read, monkeypatch):
    generator = random.Random(seed)
    monkeypatch.setattr(json_rows, "BLOCK_CHARACTERS", generator.randint(1, 40))
    bits = [*",;\"\\{}[] '|é字🙂", "\n\n", "true", "prompt", "1e5"]

    def text():
        return "".join(generator.choices(bits, k=generator.randint(0, 12))) + "x"

    rows = [{"prompt": text(), "completion": text()} for _ in range(generator.randint(1, 70))]
    for name, write in TEXTS.items():
        assert read(name, write(rows)) == rows, name


@pytest.mark.parametrize("name", ["lines.jsonl", "list.json", "commas.csv"])
def test_damage_gives_rows_or_a_message_and_never_a_crash(name, read):
    generator, refused = random.Random(0), 0
    chat = [{"from": "human", "value": "Q"}, {"from": "function_call", "value": '{"name": "f"}'}]
    rows = [{"conversations": chat, "chosen": chat[1], "rejected": "B", "tools": [{"name": "f"}]}]
    whole = TEXTS[name](rows * 2).encode()
    for _ in range(200):
        at = generator.randrange(len(whole))
        damaged = whole[:at] + bytes([generator.choice(b'",[{\n\xff0')]) + whole[at + 2 :]
        try:
            list(map(understand, read(name, damaged)))
        except InputError:
            refused += 1
    assert 0 < refused < 200


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("d.csv", "Our data\nExported,today\n\nprompt,completion\nA b?,c\n", {}),
        ("d.csv", "sep=;\nprompt;completion\nA b?;c\n", {}),
        ("d.csv", ',Prompt ,COMPLETION,\n0,"A b?",c,\n,,,\n,Prompt ,COMPLETION,\n', {}),
        ("d.csv", 'prompt, completion\nA b?, "c"\n', {}),
        ("d.tsv", "A b?\tc\n", {}),
        ("d.csv", "A title\nA b?;c\n", {}),
        ("d.tsv", "7\tc\tA b?\n", {"columns": "prompt=3,completion=2,1="}),
        ("d.csv", "Liste\nFrage;Antwort\nA b?;c\n", {"columns": "prompt=Frage,completion=antwort"}),
        ("d.json", '{"prompt": "c", "q": "A b?"}', {"columns": "prompt=q,completion=prompt"}),
        ("d.json", '{"prompt": "A b?", "a": {"B": "c"}}', {"columns": "completion=a.b,a="}),
    ],
)
def test_headers_titles_and_other_names(name, text, options, read):
    assert read(name, text, **options) == [{"prompt": "A b?", "completion": "c"}]


def test_quotes_and_commas_that_nobody_escaped_are_text(read):
    assert read("d.tsv", 'prompt\tcompletion\n"Hi," I said\t5" nail\n') == [
        {"prompt": '"Hi," I said', "completion": '5" nail'}
    ]
    assert read("d.csv", 'text\nOne, two\n"Three, four"\n') == [
        {"text": "One, two"},
        {"text": "Three, four"},
    ]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_cell_may_hold_messages_or_sentences(spell, read):
    row = {"prompt": [{"role": "user", "content": "It's?"}], "completion": '["a", "b"]'}
    assert read("d.csv", table([row | {"prompt": spell(row["prompt"])}])) == [row]
    row = {"source": ["One.", "Two."], "target": ["A", "B"]}
    assert read("d.csv", table([{key: spell(value) for key, value in row.items()}])) == [row]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.json", '[\n{"a": 1},\n{"a":\n}]', "d.json:3: invalid JSON: Expecting value at line 4"),
        ("d.json", '[{"a": 1},\n{"a": 1}', "d.json:2: the JSON list does not end"),
        ("d.json", '["text"]', "d.json:1: expected a JSON object"),
        ("d.json", '{"Text": "a", "text": "b"}', "d.json:1: some keys differ only in case"),
        ("d.json", '{"a": "' + "x" * 2**25 + '"}', "d.json:1: over the limit"),
        ("d.json.gz", gzip.compress(b'{"a": 1}', mtime=0)[:-9], "d.json.gz:1: cannot be read"),
        ("d.csv", "prompt,output\na,b\na,b,c\n", "d.csv:3: 3 cells, but the table has 2"),
        ("d.csv", 'prompt,output\na,"b\nc,d\n', "d.csv:2: a quoted cell does not end"),
        ("d.csv", "text,Text\na,b\n", 'd.csv:1: two columns are named "text"'),
        ("d.csv", "text\na\ncaf\xe9\n".encode("cp1252"), "d.csv:3: not UTF-8"),
        ("d.csv", "prompt,output\n", "d.csv: the file is empty, or has only a header"),
        ("d.csv", "", "d.csv: the file is empty"),
        ("d.tsv", "1\tA b?\tc\n", "d.tsv:1: no header names the columns"),
        ("d.tsv", 'prompt\toutput\n"a\tb\nc"\td\n', "d.tsv:2: this may be one quoted row, or 2"),
        ("d.txt", '{"messages": []}\n', "d.txt:1: this looks like rows"),
        ("d.txt", "Prompt\tOutput\na\tb\n", "d.txt:1: this looks like rows"),
        ("d.ods", b"PK\x03\x04\x14\0", "d.ods: this is not text, but a zip archive"),
        ("d.xls", b"\xd0\xcf\x11\xe0\xa1", "d.xls: this is not text, but an .xls workbook"),
        ("d.csv", parquet(ROWS), "d.csv: this is not text, but Parquet"),
        ("d.parquet", parquet(ROWS)[:-20], "d.parquet:1: cannot be read as Parquet"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_what_cannot_be_read_is_named(name, content, message, read):
    with pytest.raises(InputError) as refusal:
        read(name, content)
    assert str(refusal.value).startswith(message)


@pytest.mark.parametrize(
    ("name", "write"), [("d.csv", table), ("d.json", json.dumps), ("d.parquet", parquet)]
)
def test_a_slip_in_columns_is_named_before_the_first_row(name, write, read):
    read(
        name,
        write([{"What was the question?": "a", "Agent Reply": "b", "context": "c"}]),
        columns="text=agent reply",
    )
    for columns, message in {
        "completion=Agent Rply": 'has no column "agent rply"\n  Did you mean "agent reply"?\n  '
        'It has: "what was the question?", "agent reply", "context".',
        "text=agent reply,contxt=": '"contxt" is an unknown name\n  Did you mean "context"?',
        "sytem=agent reply": '"sytem" is an unknown name\n  Did you mean "system"?',
    }.items():
        with pytest.raises(InputError) as refusal:
            next(read_rows([Path(name)], TrainOptions(columns=columns)))
        assert message in str(refusal.value)


def test_a_name_of_columns_may_be_in_any_row(read):
    rows = [{"text": "a"}] * 200 + [{"Body": "b"}]
    assert read("d.json", json.dumps(rows), columns="text=body,label=")[-1] == {"text": "b"}


def test_wrong_columns_are_refused(read):
    with pytest.raises(InputError, match="comes second: prompt=frage"):
        read("d.csv", table(ROWS), columns="Frage=prompt")
    with pytest.raises(InputError, match=r'from its keys \["en", "fr"\]'):
        understand(read("d.csv", "en,fr\nThe cat.,Le chat.\n")[0])


def test_a_row_that_ram_cannot_hold_is_refused_before_it_is_parsed(read):
    with pytest.raises(InputError, match=r"d.jsonl:2: a row of .* cannot be read within --ram"):
        read("d.jsonl", '{"a": 1}\n{"a": [' + "[]," * 10**5 + "oops", ram="64MiB")


@pytest.mark.parametrize("name", [*TEXTS, "prose.txt"])
def test_ten_times_the_rows_take_no_more_memory(name, tmp_path):
    def peak(count):
        rows = [{"prompt": f"Row {i}?", "completion": "word " * 100} for i in range(count)]
        path = tmp_path / f"{name}.gz"
        path.write_bytes(gzip.compress(TEXTS.get(name, str)(rows).encode(), 1))
        tracemalloc.start()
        try:
            assert sum(1 for _ in read_rows([path], TrainOptions()))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3000) < 1.2 * peak(300) + 2**17


def test_a_folder_gives_its_files_of_one_split_in_order(tmp_path):
    for name in ("b.jsonl", "a_train.jsonl", "valid.jsonl", ".hidden.jsonl", "README.txt"):
        write_rows(tmp_path / name, [{"text": name}])

    def texts(*data):
        return [row.fields["text"] for row in read_rows(data, TrainOptions())]

    assert texts(tmp_path) == ["a_train.jsonl", "b.jsonl"]
    assert texts(Path(f"{tmp_path}:valid"), tmp_path / "b.jsonl") == ["valid.jsonl", "b.jsonl"]
    with pytest.raises(InputError, match='no split "test"'):
        texts(Path(f"{tmp_path}:test"))
    for slip in ("nowhere/train.jsonl", "train"):
        with pytest.raises(InputError, match=f"^{slip}: no such file$"):
            texts(Path(slip))


def test_no_file_that_datasets_or_people_hold_out_is_trained_on(tmp_path):
    from datasets.data_files import SPLIT_KEYWORDS

    words = [*SPLIT_KEYWORDS["validation"], *SPLIT_KEYWORDS["test"]]
    held = [form.format(word) for word in words for form in ("{}", "qa-{}2")]
    held += ["held_out", "Held-Out", "holdout", "testset", "myTestRows"]
    trained = ["contest", "devices", "interval", "test_then_train", "threshold_output"]
    for name in held + trained:
        write_rows(tmp_path / f"{name}.jsonl", [{"text": name}])
    assert [row.fields["text"] for row in read_rows([tmp_path], TrainOptions())] == trained
    for name in trained:
        (tmp_path / f"{name}.jsonl").unlink()
    for name in held:
        (tmp_path / f"{name}.jsonl").rename(tmp_path / f"{name}.test.jsonl")
    with pytest.raises(InputError, match='there is no split "train"'):
        next(read_rows([tmp_path], TrainOptions()))


def test_the_file_of_eval_data_is_never_trained_on_by_any_name(tmp_path):
    (folder := tmp_path / "data").mkdir()
    kept, held = (write_rows(folder / f"{name}.jsonl", [{"text": name}]) for name in "ab")
    (link := tmp_path / "link.jsonl").symlink_to(held)
    (hard := tmp_path / "hard.jsonl").hardlink_to(held)
    for name in (held, link, hard):
        (row,) = read_rows([folder], TrainOptions(eval_data=name))
        assert row.fields == {"text": "a"}
        assert row.file.notes == [f"not trained on, as --eval-data holds it out: {held}"]
    for data, name in [([kept, held], held), ([link], held), ([folder], folder)]:
        with pytest.raises(InputError, match="this is held out by --eval-data"):
            next(read_rows(data, TrainOptions(eval_data=name)))
    (row,) = read_rows([held], TrainOptions(eval_data=held))
    assert row.file.notes == ["it is --eval-data too, so that loss is not a held-out one"]


@pytest.mark.parametrize(
    ("card", "train"),
    [
        ("*.json", ["a.json"]),
        ("data/*", ["data/b.json"]),
        ("data/**/*.json", ["data/b.json", "data/old/c.json"]),
        (
            [{"split": "train", "path": "data/**"}, {"split": "test", "path": "*/*/c.*"}],
            ["data/b.json"],
        ),
    ],
)
def test_a_cards_star_stays_in_its_folder_and_what_it_holds_out_is_not_trained(card, train):
    names = ["a.json", "data/b.json", "data/old/c.json"]
    assert sources._declared_splits({"data_files": card}, names)["train"] == train


def test_shards_name_their_split():
    splits = {name: [f"data/{name}-00000-of-00001.parquet"] for name in ("train", "challenge")}
    assert sources._declared_splits({}, [names[0] for names in splits.values()]) == splits


def test_only_their_containers_import_pyarrow_and_openpyxl(tiny, token_rows):
    script = "import headrace.cli as c, sys; c.main(sys.argv[1:]); "
    script += "print('pyarrow' in sys.modules or 'openpyxl' in sys.modules)"
    words = [sys.executable, "-c", script, "data", tiny, token_rows]
    assert subprocess.run(words, capture_output=True, text=True).stdout.endswith("\nFalse\n")


def ids(*values):
    return [{"input_ids": [value, value]} for value in values]


HUB = {
    "org/carded": {
        "main/train-0.parquet": parquet(ids(1)),
        "main/train-1.parquet": parquet(ids(2)),
        "main/held.parquet": parquet(ids(3)),
        "other/rows.json": json.dumps(ids(4)).encode(),
    },
    "org/bare": {
        "dataset_infos.json": b"{}",
        "data/train.csv": table(ids(5)).encode(),
        "data/test.jsonl.gz": gzip.compress(json.dumps(ids(6)[0]).encode()),
    },
}
MAIN = [{"split": "train", "path": "main/train-*"}, {"split": "test", "path": ["main/held.*"]}]
CARD = {
    "configs": [
        {"config_name": "main", "data_files": MAIN},
        {"config_name": "other", "data_dir": "other"},
    ]
}


class Hub(BaseHTTPRequestHandler):
    """A stand-in for the two requests that the Hub's client makes."""

    def do_HEAD(self):
        repo, _, name = self.path.partition("datasets/")[2].partition(f"/resolve/{'a' * 40}/")
        siblings = [{"rfilename": file} for file in HUB.get(repo, {})]
        info = {"id": repo, "sha": "a" * 40, "siblings": siblings}
        info |= {"cardData": CARD} if repo == "org/carded" else {}
        body = HUB[repo][name] if name else json.dumps(info).encode()
        self.send_response(200 if repo in HUB else 404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{abs(hash(body))}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


def test_hub_data_sets_by_subset_and_split(tiny, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        environment = os.environ | hub | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        names = "carded/main carded/main:test carded/other bare bare:test".split()  # noqa: SIM905
        whole, unsure, absent = (
            run_cli("data", tiny, *(f"org/{name}" for name in data), "--json", env=environment)
            for data in (names, ["carded"], ["absent"])
        )
        server.shutdown()
    firsts = [json.loads(line)["input_ids"][0] for line in whole.stdout.splitlines()]
    assert firsts == [1, 2, 3, 4, 5, 6], whole.stderr
    assert "choose a subset\n  Write ORG/NAME/SUBSET, with one of: main, other." in unsure.stderr
    assert "org/absent: no such file, and no such data set" in absent.stderr
