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
from headrace.data import json_rows
from headrace.data.forms import understand
from headrace.data.rows import read_rows
from headrace.errors import InputError
from headrace.options.training import TrainOptions
from support import run_cli, write_rows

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
        ("d.parquet", parquet(ROWS)[:-20], "d.parquet:1: cannot be read as Parquet"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_what_cannot_be_read_is_named(name, content, message, read):
    with pytest.raises(InputError) as refusal:
        read(name, content)
    assert str(refusal.value).startswith(message)


def test_wrong_columns_are_refused(read):
    with pytest.raises(InputError, match='has no column "antwort"'):
        read("d.csv", table(ROWS), columns="completion=Antwort")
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


def test_only_parquet_imports_pyarrow(tiny, token_rows):
    script = "import headrace.cli as c, sys; c.main(sys.argv[1:]); print('pyarrow' in sys.modules)"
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
