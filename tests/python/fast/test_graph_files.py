"""A graph's files, as people save them and as they go wrong."""

import csv
import gzip
import itertools
import random
import re

import headrace
import numpy as np
import pytest
import xlsxwriter
from headrace import InputError
from helpers.graphs import graph_result, make_graph, write_table
from helpers.support import run_cli

QUICK = {"steps": 3, "hidden": 8, "save_every": 0}


def cells_of(path):
    return [line.split(",") for line in path.read_text().splitlines()]


def each_table(change):
    def apply(folder):
        for path in list(folder.glob("*.csv")):
            text = change(path.read_text())
            path.write_bytes(text if isinstance(text, bytes) else text.encode())

    return apply


def shuffled_and_doubled(text):
    header, *rows = text.splitlines(keepends=True)
    return header + "".join(random.Random(0).sample(rows, len(rows))) + "\n" + text


def as_packed_tsv(folder):
    for path in list(folder.glob("*.csv")):
        path.with_suffix(".tsv.gz").write_bytes(
            gzip.compress(path.read_bytes().replace(b",", b"\t"))
        )
        path.unlink()


def as_workbooks(folder):
    for path in list(folder.glob("*.csv")):
        with xlsxwriter.Workbook(path.with_suffix(".xlsx"), {"strings_to_numbers": True}) as book:
            sheet = book.add_worksheet()
            for number, row in enumerate([["Exported graph"], [], *cells_of(path)]):
                sheet.write_row(number, 0, row)
        path.unlink()


def as_columns_of_doubles(folder):
    np.save(folder / "features.npy", np.load(folder / "features.npy").astype(float, order="F"))


SAVINGS = {
    "excel": each_table(
        lambda text: text.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig")
    ),
    "utf-16": each_table(lambda text: text.encode("utf-16")),
    "quoted": each_table(lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text)),
    "spaced": each_table(lambda text: text.replace(",", " , ").upper().rstrip()),
    "floats": each_table(lambda text: re.sub(r"\d+", r"\g<0>.0", text)),
    "savetxt": each_table(lambda t: "# " + re.sub(r"\d+", lambda n: f"{int(n[0]):.18e}", t)),
    "pandas": each_table(lambda t: "".join(f"{i or ''},{x}\n" for i, x in enumerate(t.split()))),
    "reversed": each_table(
        lambda t: "".join(",".join(x.split(",")[::-1]) + "\n" for x in t.split())
    ),
    "other names": each_table(
        lambda t: t.replace("source,target", "src,dst").replace("valid", "val")
    ),
    "no header": each_table(lambda text: text.split("\n", 1)[1]),
    "title": each_table(lambda text: "Exported graph\n\n" + text),
    "joined": each_table(shuffled_and_doubled),
    "tsv.gz": as_packed_tsv,
    "xlsx": as_workbooks,
    "fortran": as_columns_of_doubles,
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    headrace.graph.train(make_graph(folder / "graph", nodes=60), out=folder / "run", **QUICK)
    return folder / "run"


@pytest.fixture
def graph(tmp_path):
    return make_graph(tmp_path / "graph", nodes=60)


@pytest.mark.parametrize("saving", SAVINGS)
def test_files_as_people_save_them_give_the_same_result(saving, graph, clean, tmp_path):
    SAVINGS[saving](graph)
    headrace.graph.train(graph, out=tmp_path / "run", **QUICK)
    assert graph_result(tmp_path / "run") == graph_result(clean)


@pytest.mark.parametrize("listed_in", ["nodes.csv", "labels.csv"])
def test_names_stay_text_and_give_what_numbers_do(listed_in, graph, clean, tmp_path):
    names = [f'=Zoë "{(7 * node) % 60}",\n節' for node in range(60)]
    labels = {int(node): rest for node, *rest in cells_of(graph / "labels.csv")[1:]}
    tables = {
        "edges.csv": [
            [names[int(end)] for end in row] for row in cells_of(graph / "edges.csv")[1:]
        ],
        "labels.csv": [[name, *labels.get(node, ["", ""])] for node, name in enumerate(names)],
    }
    tables["edges.csv"].insert(0, ["source", "target"])
    tables["labels.csv"].insert(0, ["node", "label", "split"])
    if listed_in == "nodes.csv":
        tables["nodes.csv"] = [["node"], *([name] for name in names)]
        tables["labels.csv"][1:] = tables["labels.csv"][:0:-1]
    for name, rows in tables.items():
        with (graph / name).open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    headrace.graph.train(graph, out=tmp_path / "run", **QUICK)
    assert graph_result(tmp_path / "run", ["embeddings.npy"]) == graph_result(
        clean, ["embeddings.npy"]
    )
    with (tmp_path / "run/predictions.csv").open(newline="") as file:
        assert [row["node"] for row in csv.DictReader(file)] == [f"'{name}" for name in names]


def test_predictions_hold_no_formula_and_can_be_read_as_labels(tmp_path):
    guarded = ["=1+1", "@SUM(1)", "+A1", "-2+3", "-inf", "\uff1d1+1"]
    plain = ["-5", "-0.25", "-", "'tis", "a=b", "Zoë"]
    names = guarded + plain
    edges = "".join(f"{a},{b}\n" for a, b in itertools.pairwise(names))
    (tmp_path / "edges.csv").write_text(f"source,target\n{edges}", "gb18030")
    (tmp_path / "labels.csv").write_text(
        "node,label,split\nZoë,=2+2,train\n=1+1,-1,train\n", "gb18030"
    )
    headrace.graph.train(tmp_path, out=tmp_path / "first", encoding="gb18030", **QUICK)
    rows = cells_of(tmp_path / "first/predictions.csv")[1:]
    assert {row[0] for row in rows} == {*plain, *(f"'{name}" for name in guarded)}
    assert {row[1] for row in rows} | {row[3] for row in rows} == {"'=2+2", "-1", ""}
    (tmp_path / "labels.csv").write_text(
        (tmp_path / "first/predictions.csv").read_text(), "gb18030"
    )
    headrace.graph.train(tmp_path, out=tmp_path / "second", encoding="gb18030", **QUICK)
    assert graph_result(tmp_path / "second") == graph_result(tmp_path / "first")


def test_without_features_the_nodes_are_those_of_the_edges_and_labels_are_shared_out(tmp_path):
    ids = [10**15, 9, "b", 10, "a", *(f"n{index}" for index in range(35))]
    write_table(tmp_path / "edges.csv", "source,target", itertools.pairwise(ids))
    write_table(
        tmp_path / "labels.csv", "node,label", [(n, "xy"[i % 2]) for i, n in enumerate(ids)]
    )
    summary = headrace.graph.train(tmp_path, out=tmp_path / "run", **QUICK)
    assert [summary[f"{split}_nodes"] for split in ("train", "valid", "test")] == [32, 4, 4]
    rows = cells_of(tmp_path / "run/predictions.csv")[1:]
    assert [row[0] for row in rows[:5]] == ["9", "10", str(10**15), "a", "b"]


def appended(name, line):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes() + line)


def replaced(name, text):
    return lambda folder: (folder / name).write_text(text)


def without_features(change):
    return lambda folder: ((folder / "features.npy").unlink(), change(folder))


def counted_from_one(folder):
    write_table(folder / "edges.csv", "source,target", [(n, n + 1) for n in range(1, 60)])
    write_table(folder / "labels.csv", "node,label", [(n, n % 2) for n in range(60, 0, -1)])


def cut_features(folder):
    (folder / "features.npy").write_bytes((folder / "features.npy").read_bytes()[:-1])


def with_nan(folder):
    np.save(folder / "features.npy", np.where(np.arange(60) == 41, np.nan, 0))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (appended("edges.csv", b"3,60\n"), r'edges.csv:362: unknown node "60".*nodes 0 to 59'),
        (appended("edges.csv", b"-1,3\n"), r'edges.csv:362: unknown node "-1"'),
        (appended("edges.csv", b"3,ann\n"), r'unknown node "ann".*\n.*nodes.csv'),
        (appended("edges.csv", b"3"), "edges.csv:362: the target is empty"),
        (appended("edges.csv", b"3,4,5\n"), "edges.csv:362: 3 cells"),
        (appended("edges.csv", b'3,"4\n'), "edges.csv:362: a quoted cell"),
        (appended("edges.csv", b"3,\xff\n"), r"^[^:]*edges.csv:362: not UTF-8.*\n.*--encoding"),
        (appended("edges.csv", b"3," + b"4" * 5000), "edges.csv:362: .*limit of 4096"),
        (appended("labels.csv", b"99,1,train\n"), r'labels.csv:50: unknown node "99"'),
        (without_features(appended("labels.csv", b"x,1,test\n")), r'50: unknown node "x": no edge'),
        (
            appended("labels.csv", b"0,2,train\n"),
            'labels.csv:50: node "0" already has another label',
        ),
        (without_features(appended("edges.csv", b"3,NA\n")), '362: "NA" stands for a missing node'),
        (counted_from_one, r'unknown node "60".*\n.*other ids'),
        (appended("labels.csv", b"4,2,trian\n"), 'labels.csv:50: unknown split "trian"'),
        (replaced("labels.csv", "node,label,split\n0,a,test\n1,b,test"), "no node has both"),
        (replaced("labels.csv", "node,label\n0,a\n1,a"), 'every label is "a"'),
        (replaced("labels.csv", ""), "labels.csv: the file is empty"),
        (replaced("edges.csv", "source,target\n"), "edges.csv: the file has only a header"),
        (replaced("edges.csv", "0,1,2\n"), 'edges.csv:1: no column is named "source"'),
        (replaced("nodes.csv", "node\n0\n1\n0\n"), 'nodes.csv:4: node "0" is listed twice'),
        (replaced("nodes.csv", "node\n0\n1\n"), "nodes.csv lists 2 nodes, but .* has 60 rows"),
        (without_features(replaced("nodes.csv", "node\n0\n")), "edges.csv:2: .* not in nodes.csv"),
        (without_features(replaced("features.csv", "1,2")), "features are read from features.npy"),
        (lambda folder: (folder / "edges.csv").unlink(), "it has no edges.csv"),
        (cut_features, "features.npy: truncated"),
        (with_nan, "features.npy: row 41 holds NaN"),
    ],
)
def test_bad_files_are_named_and_leave_nothing_behind(damage, message, graph, tmp_path):
    damage(graph)
    with pytest.raises(InputError, match=message):
        headrace.graph.train(graph, out=tmp_path / "run", **QUICK)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (appended("edges.csv", b"3,4"), "edges.csv: its last line has no ending"),
        (appended("labels.csv", b"4,n/a,test\n"), 'labels taken as missing: 1 of "n/a"'),
        (appended("labels.csv", b"4,#REF!,test\n"), 'single label: 1, such as "#REF!"'),
        (appended("labels.csv", b"4,-1,test\n9,-1,test\n"), "the label -1 is a class"),
        (without_features(replaced("x.npy", "")), "x.npy is not used"),
    ],
)
def test_what_is_often_a_mistake_gets_a_note(change, note, graph, tmp_path, capsys):
    headrace.graph.train(graph, out=tmp_path / "before", **QUICK)
    assert note not in capsys.readouterr().err
    change(graph)
    headrace.graph.train(graph, out=tmp_path / "after", **QUICK)
    assert note in capsys.readouterr().err


def test_an_accent_is_the_same_however_it_is_composed(tmp_path):
    (tmp_path / "edges.csv").write_text("source,target\nZo\u00eb,a\nZoe\u0308,b\n", "utf-8")
    (tmp_path / "labels.csv").write_text("node,label\nZoe\u0308,x\na,y\n", "utf-8")
    assert headrace.graph.train(tmp_path, out=tmp_path / "run", **QUICK)["nodes"] == 3


def test_a_finished_run_says_how_to_get_back_a_lost_result(graph, clean, tmp_path):
    run = tmp_path / "run"
    headrace.graph.train(graph, out=run, **QUICK)
    (run / "predictions.csv").unlink()
    with pytest.raises(InputError, match=r"the file is gone\n.*Move .*model away"):
        headrace.graph.train(graph, out=run, **QUICK)
    (run / "model").rename(tmp_path / "model")
    headrace.graph.train(graph, out=run, **QUICK)
    assert graph_result(run) == graph_result(clean)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--heads", 2], "sage has no heads"),
        (["--full-graph", "--fanout", 3], "samples nothing"),
        (["--disk-size", 0], "smallest budget that works is --disk-size"),
    ],
)
def test_impossible_options_end_with_status_two(flags, message, graph, tmp_path):
    result = run_cli("graph", "train", graph, "--out", tmp_path / "run", *flags)
    assert (result.returncode, result.stderr.count("error: ")) == (2, 1)
    assert message in result.stderr
