"""An .xlsx file gives the rows of the CSV that Excel would save of it, inside --ram."""

import csv
import io
import random
import re
import tracemalloc
import zipfile
from datetime import date, datetime, time, timedelta
from pathlib import Path

import openpyxl
import pytest
import xlsxwriter
from headrace._engine import resident_bytes
from headrace.data.data_file import DataFile
from headrace.data.rows import read_rows
from headrace.errors import InputError
from headrace.infer.batch.inputs import read_file
from headrace.infer.batch.template import Template
from headrace.options.training import TrainOptions

SHEET = "xl/worksheets/sheet1.xml"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name="d.xlsx", **options):
    return [row.fields for row in read_rows([Path(name)], TrainOptions(**options))]


def write(options=None, **sheets):
    """By another library than the one that reads it."""
    with xlsxwriter.Workbook("d.xlsx", {"strings_to_formulas": False, **(options or {})}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
            if name == "hidden":
                sheet.hide()


def change_part(name, change):
    with zipfile.ZipFile(io.BytesIO(Path("d.xlsx").read_bytes())) as old:
        parts = {each: old.read(each) for each in old.namelist()}
    with zipfile.ZipFile("d.xlsx", "w", zipfile.ZIP_DEFLATED) as new:
        for each, content in parts.items():
            new.writestr(each, change(content) if each == name else content)


@pytest.mark.parametrize("seed", range(10))
def test_any_table_gives_the_rows_of_its_csv(seed):
    generator = random.Random(seed)
    bits = [*",;\"<&='é字🙂 \n\t\x07", "\r\n", "_x000D_", "ax005F_", "007"]

    def cell():
        return "".join(generator.choices(bits, k=generator.randint(0, 5)))

    rows = [["Our tickets"], [], ["", "Prompt", "Completion"], ["", "first", "row"]]
    rows += [["", cell(), cell()] for _ in range(60)] + [[], ["", "a", "b", "", "an aside"]]
    write({"constant_memory": seed % 2}, Tickets=rows)  # With shared strings, and with inline ones.
    with Path("d.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(row + [""] * (5 - len(row)) for row in rows)
    assert read() == read("d.csv")


SHOWN = [
    (42, "General", "42"),
    (0.1 + 0.2, "General", "0.3"),
    (123456789012345, "General", "123456789012345"),
    (True, "General", "TRUE"),
    (501, "00000", "00501"),
    (2.675, "0.00", "2.68"),
    (0.125, "0%", "13%"),
    (-1234.5, '"$"#,##0.00', "-$1,234.50"),
    (-1234.5, "#,##0_);[Red](#,##0)", "(1,235)"),
    (1234.5, "#,##0.0#\\ [$€-407]", "1,234.5 €"),
    (5551234567, "(000) 000-0000", "(555) 123-4567"),
    (1234567, '0.0,,"M"', "1.2M"),
    (0.5, "# ?/?", "0.5"),
    (date(2026, 3, 4), 14, "3/4/2026"),
    (datetime(2026, 3, 4, 9, 5), 22, "3/4/2026 9:05"),
    (datetime(2026, 3, 4, 9, 5, 7), "yyyy\\-mm\\-dd hh:mm:ss", "2026-03-04 09:05:07"),
    (date(2026, 3, 4), "[$-409]dddd, mmm d;@", "Wednesday, Mar 4"),
    (date(2026, 3, 4), 'yyyy"年"m"月"d"日"', "2026年3月4日"),
    (date(2026, 3, 4), 31, "2026-03-04"),
    (time(0, 30), "h:mm AM/PM", "12:30 AM"),
    (timedelta(hours=26, seconds=5), "[h]:mm:ss", "26:00:05"),
]


@pytest.mark.parametrize("from_1904", [False, True])
def test_numbers_and_dates_are_read_as_they_are_shown(from_1904):
    with xlsxwriter.Workbook("d.xlsx", {"date_1904": from_1904}) as book:
        sheet = book.add_worksheet()
        sheet.write(0, 0, "text")
        for number, (value, code, _) in enumerate(SHOWN, 1):
            sheet.write(number, 0, value, book.add_format({"num_format": code}))
    # Excel leaves the codes of its built-in formats out.
    change_part("xl/styles.xml", lambda xml: re.sub(rb'<numFmt numFmtId="31".*?/>', b"", xml))
    assert [row["text"] for row in read()] == [text for *_, text in SHOWN]


def test_formulas_merged_cells_and_rich_text_give_what_is_shown():
    with xlsxwriter.Workbook("d.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.merge_range("A1:B1", "A title")
        sheet.write_row("A2", ["prompt", "completion"])
        sheet.write_rich_string("A3", "One ", book.add_format({"bold": True}), "and one?")
        sheet.write_formula("B3", "=1+1", value=2)
        sheet.merge_range("A4:A5", "Both")
        sheet.write_formula("B4", '="a"&"b"', value="ab")
        sheet.write_formula("B5", "=1/0", value="#DIV/0!")
    change_part(SHEET, lambda xml: xml.replace(b'ref="A1:B5"', b'ref="A1"'))  # A wrong size.
    assert read() == [
        {"prompt": "One and one?", "completion": "2"},
        {"prompt": "Both", "completion": "ab"},
        {"completion": "#DIV/0!"},
    ]


def test_a_formula_that_was_never_computed_is_refused():
    book = openpyxl.Workbook()
    book.active.append(["prompt", "completion"])
    book.active.append(["One and one?", "=1+1"])
    book.save("d.xlsx")
    with pytest.raises(InputError, match=r"d.xlsx:2: the formula in B2 has never been computed"):
        read()


def test_of_several_sheets_with_data_one_must_be_named():
    write(Empty=[], Train=[["text"], ["a"]], hidden=[["text"], ["h"]])
    assert read() == [{"text": "a"}]
    write(Train=[["text"], ["a"]], Test=[["text"], ["b"]])
    assert read("d.xlsx:test") == [{"text": "b"}]
    assert read("d.xlsx:Train", eval_data="d.xlsx:Test") == [{"text": "a"}]
    with pytest.raises(InputError, match="held out by --eval-data"):
        read("d.xlsx:Test", eval_data="d.xlsx:test")
    with pytest.raises(InputError, match=r'several sheets.*\n.*d.xlsx:SHEET.*"Train", "Test"'):
        read()
    with pytest.raises(InputError, match='there is no sheet "Tran"'):
        read("d.xlsx:Tran")


def test_a_folder_gives_a_workbook_but_not_beside_the_csv_that_was_saved_of_it():
    write(Sheet=[["text"], ["a"]])
    Path("~$d.xlsx").write_bytes(b"Excel's lock")
    assert read(".") == [{"text": "a"}]
    Path("d.csv").write_text("text\nb\n")
    assert read(".") == [{"text": "b"}]


def test_a_zip_bomb_and_text_that_ram_cannot_hold_are_refused_before_they_are_unpacked():
    write(Sheet=[["text"], ["a"]])
    change_part("xl/sharedStrings.xml", lambda xml: xml + b" " * 2**23)
    with pytest.raises(InputError, match=r"its text of 8,3.* cannot be read within --ram"):
        read(ram=resident_bytes() + 2**23)
    change_part("xl/styles.xml", lambda xml: xml + b" " * 2**25)
    with pytest.raises(InputError, match=r"styles.xml unpacks to over the limit of 200 times"):
        read()


def test_a_row_that_outgrows_ram_is_refused_as_it_grows(monkeypatch):
    write(Sheet=[["text"], ["a"]])
    change_part(SHEET, lambda xml: xml.replace(b"</row>", b"<c/>" * 2**20 + b"</row>"))
    monkeypatch.setattr(
        "headrace.data.data_file.resident_bytes", lambda: tracemalloc.get_traced_memory()[0]
    )
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"sheet1.xml cannot be read within --ram"):
            read(ram="2MiB")
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_damage_gives_rows_or_a_message_and_never_a_crash():
    generator, refused = random.Random(0), 0
    write(Sheet=[["prompt", "completion"], ["a", 1.5], [True, "b"]])
    whole = Path("d.xlsx").read_bytes()

    def damage(content):
        at = generator.randrange(len(content))
        return content[:at] + bytes([generator.choice(b'9A"<-')]) + content[at + 1 :]

    for part in [SHEET, SHEET, "xl/sharedStrings.xml", "xl/styles.xml", "xl/workbook.xml"] * 10:
        Path("d.xlsx").write_bytes(whole)
        change_part(part, damage)
        try:
            read()
        except InputError:
            refused += 1
    assert 0 < refused < 50
    Path("d.xlsx").write_bytes(whole[:-30])
    with pytest.raises(InputError, match=r"d.xlsx:1: cannot be read as .xlsx"):
        read()


def test_batch_fills_its_template_from_a_sheet():
    write(Sheet=[["Our tickets"], ["No.", "Ticket text"], [7, "a"]])
    template = Template("{No.}: {Ticket text}")
    file = DataFile(Path("d.xlsx"), "d.xlsx", TrainOptions())
    file.template_columns = frozenset(template.columns)
    assert list(map(template.fill, read_file(file))) == ["7: a"]
