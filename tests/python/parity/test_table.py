"""`headrace.Table` and `RowAdam`, against PyTorch's own operations."""

import copy
import importlib
import io
import pickle
import random
import runpy
import threading
from pathlib import Path

import headrace
import numpy as np
import pytest
import torch
from headrace import InputError, RowAdam, Table
from helpers.support import ROOT
from safetensors.torch import load_file, save_file

TYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.uint8]
SMALL = "190KiB"


def values(shape, dtype=torch.float32):
    """Small whole numbers, which add up exactly in any order and any type."""
    return torch.randint(0, 4, shape).to(dtype)


def table_of(rows, home, folder):
    if home in ("ram", "scratch"):
        return Table(rows, ram=SMALL if home == "scratch" else None, disk=folder)
    path = folder / f"rows.{home}"
    if home == "npy" and rows.dtype != torch.bfloat16:
        np.save(path, rows.numpy())
    else:
        save_file({"x": rows}, path)
    return Table(path, ram=SMALL, disk=folder)


@pytest.fixture
def device(request):
    return "cuda" if request.config.getoption("--device").startswith("cuda") else "cpu"


@pytest.mark.any_device
@pytest.mark.parametrize("home", ["ram", "scratch", "npy", "safetensors"])
@pytest.mark.parametrize("dtype", TYPES)
def test_gather_and_scatter_equal_index_select_and_index_add(home, dtype, device, tmp_path):
    dice = random.Random(f"{home}{dtype}")
    torch.manual_seed(dice.randrange(1000))
    for row_shape in [(), (dice.choice([3, 33, 127]),), (3, dice.choice([11, 343]))]:
        count = 2**20 // (torch.Size(row_shape).numel() * dtype.itemsize + 2)
        expected = values((count, *row_shape), dtype)
        table = table_of(expected.clone(), home, tmp_path)
        files = {path: path.read_bytes() for path in tmp_path.glob("rows.*")}
        assert (table.stats()["disk_bytes"] == 0) == (home == "ram")
        for _ in range(6):
            indices = torch.randint(dice.choice([40, count]), (dice.choice([0, 1, 70, 300]),))
            table.prefetch(indices[::2])
            rows = table[indices.to(device)]
            assert rows.device.type == device
            assert torch.equal(rows.cpu(), expected.index_select(0, indices))
            terms = values(rows.shape, dtype)
            table.index_add_(0, indices.to(device), terms.to(device))
            expected.index_add_(0, indices, terms)
            distinct = torch.randperm(count)[:50]
            table[distinct] = expected[distinct] = values((50, *row_shape), dtype)
        assert torch.equal(table[:], expected)
        assert files == {path: path.read_bytes() for path in files}


def test_it_is_indexed_as_a_tensor_is():
    rows = torch.randn(50, 4, 3)
    table = Table(rows)
    grid = torch.randint(-50, 50, (2, 5))
    keys = [3, -1, [4, 4, 0], [], np.array([1, 2]), grid, grid.int(), rows[:, 0, 0] > 0]
    keys += [slice(5, 40, 7), slice(60, 70), (grid, 1), (slice(None), ..., 2), (7, slice(1, 3))]
    for key in keys:
        assert torch.equal(table[key], rows[key]), key
    assert torch.equal(torch.index_select(table, 0, grid[0] % 50), rows[grid[0]])
    assert torch.equal(torch.stack(list(table)), rows)
    assert (table.shape, table.dtype, len(table), table.dim()) == (rows.shape, rows.dtype, 50, 3)
    table[[1, 1, 2]] = torch.tensor([5.0, 6.0, 7.0]).view(3, 1, 1)
    assert table[1:3, 0, 0].tolist() == [6, 7]
    assert rows[1, 0, 0] != 6


@pytest.mark.parametrize("ram", [None, SMALL])
def test_an_index_out_of_range_is_named_and_changes_nothing(ram, tmp_path):
    rows = values((5000, 16))
    table = Table(rows, ram=ram, disk=tmp_path)
    indices = torch.tensor([0, 5000, 1])
    for use in (
        lambda: table[indices],
        lambda: table.prefetch(indices),
        lambda: table.index_add_(0, indices, torch.ones(3, 16)),
        lambda: table.index_copy_(0, indices, torch.ones(3, 16)),
    ):
        with pytest.raises(IndexError, match=r"index 5000 \(at position 1\) .* of 5000 rows"):
            use()
    assert torch.equal(table[:], rows)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda table: table[torch.tensor([0.5])], "must be integers, not float32"),
        (lambda table: table[torch.ones(3, dtype=torch.bool)], r"mask of shape \[3\] for 9 rows"),
        (
            lambda table: torch.nn.functional.embedding(torch.tensor([0, -1]), table),
            "-1 .* negative",
        ),
        (lambda table: table.index_select(0, torch.tensor([-1])), "-1 .* negative"),
        (lambda table: table.index_add_(0, torch.tensor([-1]), torch.ones(1, 4)), "-1 .* negative"),
        (lambda table: table[..., 0], "rows first"),
        (np.from_dlpack, "needs a whole tensor"),
        (lambda table: table.requires_grad_(), "RowAdam trains it"),
        (lambda table: torch.optim.Adam([table]).step(), "RowAdam trains it"),
        (lambda table: torch.nn.utils.clip_grad_norm_([table], 1), "no grad to clip"),
        (lambda table: table.append(torch.ones(1, 4)), "Give it a capacity"),
        (lambda table: table.clone(capacity=20).append(torch.ones(4)), r"such as \[1, 4\] for one"),
        (lambda table: table.save("no/such/rows.npy"), "no/such: no such folder"),
        (lambda _: Table.zeros(5, np.float32), "expected sizes and a torch.dtype"),
        (lambda table: table + 1, "needs a whole tensor"),
        (lambda table: table.index_select(1, torch.tensor([0])), "along dimension 0"),
        (lambda table: table.index_add_(0, torch.tensor([0]), torch.ones(1, 5)), r"\[1, 4\], got"),
        (lambda table: table.to(torch.float16), "keeps its type"),
        (lambda table: table.save("rows.txt"), ".npy or .safetensors"),
        (lambda _: Table(torch.ones(10**5, 8), ram="1KiB"), r'smallest that works is ram="\d+KiB"'),
        (lambda _: Table(torch.ones(4), ram="lots"), "ram: "),
        (lambda _: Table(torch.ones(4), capacity=2), "capacity of 2"),
        (lambda _: Table(torch.tensor(1.0)), "at least one dimension"),
        (lambda _: Table(["a"]), "expected numbers"),
        (lambda _: Table("missing.npy"), "missing.npy: No such file"),
        (lambda _: RowAdam(Table(torch.ones(2, 2).half())), "float32 Table"),
    ],
)
def test_misuse_gets_a_message(use, message):
    with pytest.raises(InputError, match=message):
        use(Table(torch.ones(9, 4)))


@pytest.mark.parametrize("ending", ["npy", "safetensors"])
def test_a_file_that_is_cut_anywhere_is_refused(ending, tmp_path):
    path = tmp_path / f"rows.{ending}"
    table_of(values((100, 7)), ending, tmp_path)
    whole = path.read_bytes()
    for size in (0, 3, 9, 40, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=f"rows.{ending}: .*(truncated|cut short)"):
            Table(path)


@pytest.mark.parametrize(("old", "new"), [(b"\x01\x00v", b"\x01\x00f"), (b"(100,", b"(1o0,")])
def test_a_damaged_header_is_refused_and_gives_no_other_rows(old, new, tmp_path):
    np.save(path := tmp_path / "rows.npy", np.zeros((100, 7)))
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match="header is damaged"):
        Table(path)


def test_a_file_that_shrinks_later_is_an_error_and_not_zeros(tmp_path):
    table = table_of(values((5000, 64)), "npy", tmp_path)
    with (tmp_path / "rows.npy").open("r+b") as file:
        file.truncate(100_000)
    with pytest.raises(headrace.Error, match=r"rows\.npy.* has changed while it was in use"):
        table[4999]


def test_files_as_numpy_writes_them_open(tmp_path):
    array = np.arange(3000 * 30, dtype=np.float64).reshape(3000, 5, 6)
    path = tmp_path / "rows.npy"
    for saved, version in [
        (np.asfortranarray(array), (1, 0)),
        (array, (2, 0)),
        (array > 7, (3, 0)),
    ]:
        with path.open("wb") as file:
            np.lib.format.write_array(file, saved, version)
        for ram in (None, SMALL):
            assert np.array_equal(Table(path, ram=ram, disk=tmp_path)[:].numpy(), saved)
    for saved, message in [(array.astype(">f4"), "big-endian"), (np.array(["a"]), "plain number")]:
        np.save(path, saved)
        with pytest.raises(InputError, match=message):
            Table(path)
    save_file({"a": torch.ones(2), "b": torch.zeros(3)}, tmp_path / "two.safetensors")
    assert len(Table(tmp_path / "two.safetensors", name="b")) == 3
    with pytest.raises(InputError, match="one of: a, b"):
        Table(tmp_path / "two.safetensors")


@pytest.mark.parametrize("ram", [None, SMALL])
def test_a_ring_keeps_the_newest_rows_and_saves_them_in_order(ram, tmp_path):
    table = Table.zeros((0, 33), capacity=3000, ram=ram, disk=tmp_path)
    everything = torch.randn(9000, 33)
    done = 0
    for count in (1, 1500, 0, 1600, 3500, 2399):
        places = table.append(everything[done : done + count])
        done += count
        assert len(table) == min(done, 3000) == torch.numel(table) // 33 == table.nbytes // 132
        assert torch.equal(table[places[-3000:]], everything[done - min(count, 3000) : done])
    table.append(everything[:7])
    table.save(tmp_path / "ring.npy")
    table.save(tmp_path / "ring.safetensors")
    newest = torch.cat([everything[6007:], everything[:7]])
    assert np.array_equal(np.load(tmp_path / "ring.npy"), newest.numpy())
    assert torch.equal(load_file(tmp_path / "ring.safetensors")["rows"], newest)


def test_hot_rows_outlast_a_scan_and_neighbours_are_read_together(tmp_path):
    np.save(tmp_path / "rows.npy", np.zeros((40_000, 128), np.float32))
    table = Table(tmp_path / "rows.npy", ram="2MiB")
    hot = torch.randperm(40_000)[:1500]
    for _ in range(3):
        table[hot]
    before = table.stats()
    for first in range(0, 40_000, 1000):
        table[first : first + 1000]
    scanned = table.stats()
    assert scanned["transfers"] - before["transfers"] < 400
    table[hot]
    assert table.stats()["misses"] == scanned["misses"]


def test_prefetched_rows_are_hits(tmp_path):
    table = table_of(values((5000, 64)), "npy", tmp_path)
    indices = torch.randperm(5000)[:100]
    table.prefetch(indices)
    table.flush()
    assert table.stats()["misses"] == 100
    table[indices]
    assert (table.stats()["hits"], table.stats()["misses"]) == (100, 100)


@pytest.mark.parametrize("ram", [None, SMALL])
def test_row_adam_follows_sparse_adam_across_a_saved_state(ram, tmp_path):
    torch.manual_seed(0)
    reference = torch.nn.Embedding(3000, 21, sparse=True)
    table = Table(reference.weight, ram=ram, disk=tmp_path)
    theirs = torch.optim.SparseAdam(reference.parameters(), lr=0.05)
    ours = RowAdam(table, lr=0.05, ram=ram, disk=tmp_path)
    for step in range(10):
        lookups = [torch.randint(200 * step + 50, shape) for shape in [(30, 4), (500,)]]
        for optimizer, weight in [(theirs, reference.weight), (ours, table)]:
            optimizer.zero_grad()
            for indices in lookups:
                torch.nn.functional.embedding(indices, weight, sparse=True).sin().sum().backward()
            optimizer.step()
        if step == 4:
            state = ours.state_dict()
            if ram is None:
                torch.save(state, stored := io.BytesIO())
            else:
                ours.state[table]["moments"].save(tmp_path / "moments.npy")
                state["state"][0]["moments"] = Table(tmp_path / "moments.npy", ram)
                torch.save(state, stored := io.BytesIO())
            ours = RowAdam(table, ram=SMALL, disk=tmp_path)
            ours.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=False))
            assert ours.state[table]["moments"].stats()["disk_bytes"] > 0
    torch.testing.assert_close(table[:], reference.weight, atol=2e-5, rtol=0)


def test_threads_share_a_table_on_disk(tmp_path):
    table = Table.zeros((4000, 40), ram=SMALL, disk=tmp_path)
    batches = torch.randint(4000, (4, 20, 200))

    def work(own):
        for indices in own:
            table.prefetch(indices)
            table.index_add_(0, indices, torch.ones(200, 40))

    threads = [threading.Thread(target=work, args=(own,)) for own in batches]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.equal(table[:, 39], batches.flatten().bincount(minlength=4000).float())


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("home", ["ram", "scratch", "npy"])
def test_workers_of_a_data_loader_read_it_and_copies_are_their_own(home, tmp_path):
    rows = values((3000, 32))
    table = table_of(rows, home, tmp_path)
    dataset = torch.utils.data.TensorDataset(table)
    batches = torch.arange(3000).split(700)
    loader = torch.utils.data.DataLoader(dataset, None, sampler=batches, num_workers=2)
    assert torch.equal(torch.cat([part for (part,) in loader]), rows)
    other = copy.deepcopy(table)
    table[0] = 9
    assert torch.equal(other[:], rows)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_a_lasting_worker_gets_no_mixture_of_old_and_new_rows(tmp_path):
    table = table_of(values((3000, 32)), "npy", tmp_path)
    dataset, batches = torch.utils.data.TensorDataset(table), [torch.arange(3000)]
    loader = torch.utils.data.DataLoader(
        dataset, None, sampler=batches, num_workers=1, persistent_workers=True
    )
    assert len(list(loader)) == 1
    table[:] = 1
    table.flush()
    with pytest.raises(InputError, match="has changed since the worker started"):
        list(loader)


@pytest.mark.parametrize("change", [Path.unlink, lambda path: np.save(path, np.ones((4, 2)))])
def test_a_pickle_has_the_rows_whatever_has_become_of_the_file(change, tmp_path):
    np.save(tmp_path / "rows.npy", np.zeros((3, 2)))
    table = Table(tmp_path / "rows.npy")
    change(tmp_path / "rows.npy")
    assert torch.equal(pickle.loads(pickle.dumps(table))[:], table[:])


@pytest.mark.parametrize("count", [0, 3, 5, 7, 13])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda table: pickle.loads(pickle.dumps(table))])
def test_a_copy_of_a_ring_goes_on_where_it_was(count, copied):
    ring = Table.zeros((0, 2), capacity=5)
    ring.append(torch.rand(count, 2))
    other = copied(ring)
    assert other.append(torch.ones(1, 2)) == ring.append(torch.ones(1, 2)) == count % 5
    assert torch.equal(other[:], ring[:])


def test_index_select_works_after_pyg_has_replaced_it():
    importlib.import_module("torch_geometric")
    rows, indices = values((9, 4)), torch.tensor([8, 0, 8])
    assert torch.equal(torch.index_select(Table(rows), 0, indices), rows[indices])


def test_the_pyg_example_prints_what_it_does_without_its_two_lines(tmp_path, capsys):
    example = ROOT / "examples/pyg_table.py"
    lines = example.read_text().splitlines(keepends=True)
    plain = [line for line in lines if "# Changed" not in line]
    assert len(lines) - len(plain) == 2
    (tmp_path / "plain.py").write_text("".join(plain))
    runpy.run_path(str(tmp_path / "plain.py"))
    expected = capsys.readouterr().out
    data = runpy.run_path(str(example))["data"]
    assert capsys.readouterr().out == expected
    assert data.x.stats()["read_bytes"] > data.x.stats()["disk_bytes"] > 0
    nodes = torch.arange(0, 900, 3)
    assert torch.equal(data.subgraph(nodes).x, data.x[nodes])
