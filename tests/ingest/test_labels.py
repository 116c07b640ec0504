import datetime

import openpyxl
import pandas as pd
import pytest

from embryo_dist.config.shards import Grouping, SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.ingest.holdout import held_out
from embryo_dist.ingest.labels import sheets
from embryo_dist.ingest.labels import table as labels
from embryo_dist.ingest.labels.classes import group_grades
from embryo_dist.ingest.labels.table import read_labels
from tests.ingest.exports import build, contents, noise, save

EMBRYOS = ("007", "012", "120")
CLEAN = "embryo,patient,quality,age\n007,P1,good,35.5\n012,P1,poor,35.5\n120,P2,,41\n"
VARIANTS = {
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "spaced": CLEAN.replace(",", " , "),
    "headings": CLEAN.replace("embryo,patient,quality,age", "Embryo ID,PATIENT,Quality ,AGE"),
    "titles": "Embryo grades, 2023\nPatient,all\n\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", ",\n,,,,\n\n"),
    "lost zeros": CLEAN.replace("007", "7").replace("012", "12.0"),
    "kept zeros": CLEAN.replace("007", '="007"'),
    "file names": CLEAN.replace("embryo", "filename").replace(",P", ".png,P"),
    "spelling": CLEAN.replace("good", "Good ").replace("poor", "POOR").replace("41", "41.0"),
    "not done": CLEAN.replace(",,", ",ND,"),
    "formula error": CLEAN.replace(",,", ",#REF!,"),
    "typed loosely": CLEAN.replace("good", "good.").replace("41", "\uff14\uff11").replace("35.5", "3.55E+01"),
    "totals": CLEAN + "Total,,,112\n",
    "dash": CLEAN.replace(",,", ",-,"),
    "several rows": CLEAN.replace("good,35.5", ",35.5") + "007,p1,good,NA\n",
    "two pasted": CLEAN + CLEAN,
    "reordered": "age,quality,patient,embryo\n41,,P2,120\n35.5,poor,P1,012\n35.5,good,P1,007\n",
}


def read(path, embryos=EMBRYOS, **options):
    return read_labels(path, SourceOptions(images=".", **options), embryos)


def workbook(path, **pages):
    book = openpyxl.Workbook()
    for title, rows in pages.items():
        page = book.create_sheet(title)
        for row in rows:
            page.append(row)
    book.save(path)
    return path


def test_ordinary_variations_give_identical_shards(tmp_path):
    for embryo in EMBRYOS:
        save(tmp_path / f"frames/{embryo}.png", noise(embryo))
    tables = {name: save(tmp_path / f"{name}.csv", text) for name, text in VARIANTS.items()}
    rows = [[7, "P1", "Good", 35.5], [], ["012", "P1", "poor", "35,5"], [120, "P2", "#N/A", 41.0]]
    grades = [
        ["Grades"],
        [],
        [None, "Embryo", "Patient ID", "Quality", "Age"],
        *([None, *row] for row in rows),
    ]
    tables["excel"] = workbook(tmp_path / "t.xlsx", notes=[["Graded on day 5"]], grades=grades)
    clean = build(tmp_path / "clean", images=tmp_path / "frames", labels=save(tmp_path / "t.csv", CLEAN))
    assert (
        clean.samples.sort_values("embryo")[["embryo", "patient", "quality", "age"]].to_csv(index=False)
        == CLEAN
    )
    for name, table in tables.items():
        build(tmp_path / name, images=tmp_path / "frames", labels=table)
        assert contents(tmp_path / name) == contents(tmp_path / "clean"), name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CLEAN + "7,P1,poor,35.5\n".replace("7", "007"),
            r"Row 5 .* 007 a conflicting quality \(poor after good",
        ),
        (CLEAN.replace("41", "41,5"), "Row 4 .* more cells than the header"),
        (CLEAN.replace("age", "Quality"), "two columns called quality"),
        ("name,quality\nx,good\n", "no header with a column `embryo`"),
        (CLEAN.replace("012", ""), "Row 3 .* names no embryo"),
        (CLEAN.replace("good", '"good'), "Row 2 .* quotation mark"),
        (CLEAN.replace("poor", '"poor'), "Row 3 .* quotation mark"),
        (CLEAN.replace("age", "split"), "Row 2 .* the split '35.5'"),
        (CLEAN.replace("good", "très bon").encode("cp1252"), "not UTF-8"),
        ("embryo,patient\n", "no rows"),
    ],
)
def test_an_ambiguous_table_gets_its_cause_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / "t.csv", text))


def test_the_sheet_is_asked_for_when_two_could_be_meant(tmp_path):
    day = datetime.datetime(2023, 6, 30)
    path = workbook(tmp_path / "t.xlsx", old=[["embryo"], [7]], new=[["embryo", "date"], [12, day]])
    with pytest.raises(UserError, match=r"several sheets \(old, new\)"):
        read(path)
    assert read(path, sheet="new")["date"].to_dict() == {"012": "2023-06-30"}


def test_ids_that_differ_only_in_zeros_stay_apart_when_both_exist(tmp_path):
    path = save(tmp_path / "t.csv", "embryo,quality\n007,good\n7,poor\n")
    for embryos in (["007"], ["007", "7"]):
        assert read(path, embryos)["quality"].to_dict() == {"007": "good", "7": "poor"}


def test_a_vendor_sheet_is_matched_by_slide_and_well(tmp_path):
    path = save(tmp_path / "t.csv", "NHC,Name,Slide ID,Well,Embryo ID,X\n0042,Secret,S1,03,1,A\n")
    table = read(path, ["S1_3"], columns={"patient": "nhc"}, keep="x")
    assert table.to_dict("index") == {"S1_3": {"patient": "0042", "table x": "a"}}


def test_an_absurd_table_is_refused_with_the_limit(tmp_path, monkeypatch):
    with (tmp_path / "big.csv").open("wb") as sparse:
        sparse.truncate(sheets.MAX_BYTES + 1)
    with pytest.raises(UserError, match="limit of 200 MB"):
        read(tmp_path / "big.csv")
    with pytest.raises(UserError, match="limit of 1000 columns"):
        read(save(tmp_path / "wide.csv", "embryo," + ",".join(map(str, range(5000)))))
    monkeypatch.setattr(labels, "MAX_ROWS", 2)
    with pytest.raises(UserError, match="limit of 2 rows"):
        read(save(tmp_path / "long.csv", CLEAN))


def test_gardner_grades_map_to_classes(capsys):
    grades = pd.DataFrame({"grade": ["3aa", "5b-a", "4 ab", "1b-b-", "4cb", "morula", ""]})
    values = {"Good": ["[3-6][AB][AB]*", "[3-6][AB][+-][AB]*"], "no": "[1-6]*"}
    mapped = group_grades(grades, {"Quality": Grouping(column="Grade", values=values)})
    assert mapped["quality"].tolist() == ["good", "good", "good", "no", "no", "", ""]
    assert "morula" in capsys.readouterr().out


@pytest.mark.parametrize(
    "dates",
    [
        ["2023-02-01", "2023-06-13 10:00"],
        ["01/02/2023", "13/06/2023"],
        ["2/1/2023", "6/13/2023"],
        ["1 Feb 2023", "13 Jun 2023"],
        ["44958", "45090"],
    ],
)
def test_the_order_of_day_and_month_comes_from_the_whole_column(dates):
    metadata = pd.DataFrame({"day": dates, "split": ""})
    assert held_out(metadata, None, "day=2023-02-01").tolist() == [False, True]


def test_a_column_of_days_is_stored_in_one_form(tmp_path):
    table = read(save(tmp_path / "t.csv", "embryo,day,unclear\n7,13.06.2023,1/2/2023\n12,01.02.2023,\n"))
    assert table.values.tolist() == [["2023-06-13", "1/2/2023"], ["2023-02-01", ""]]


def test_dates_that_read_both_ways_are_refused():
    with pytest.raises(UserError, match="01/02/2023 could have the day or the month first"):
        held_out(pd.DataFrame({"date": ["01/02/2023", "05/05/2023"], "split": ""}), None, "2023-03-01")


@pytest.mark.parametrize(
    "doses",
    [
        ("1,250", "2,175.5"),
        ("1.250", "2.175,5"),
        ("1 250", "2 175,5"),
        ("1'250", "2'175.50"),
        ("1250", "2175,5"),
    ],
)
def test_marks_between_thousands_are_told_from_decimal_marks(tmp_path, doses):
    path = save(tmp_path / "t.csv", "embryo;dose\n7;{}\n12;{}\n".format(*doses))
    assert read(path)["dose"].tolist() == ["1250", "2175.5"]


@pytest.mark.parametrize(("usual", "other"), [".,", ",."])
def test_three_decimals_are_read_only_with_the_tables_own_mark(tmp_path, usual, other):
    table = f"embryo;age;dose\n7;35{usual}5;900\n12;41;1{{}}250\n"
    assert read(save(tmp_path / "t.csv", table.format(usual)))["dose"].tolist() == ["900", "1.25"]
    with pytest.raises(UserError, match=r"Row 3 .* has 1.250 for dose, which could be 1.2500 or 1250"):
        read(save(tmp_path / "t.csv", table.format(other)))


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    rows = [["embryo", "patient", "birth"], [7, "P1", "yes"], [12], [], [120, "P2"]]
    book = openpyxl.load_workbook(workbook(tmp_path / "t.xlsx", grades=rows))
    for span in ("B2:B4", "C2:C3"):
        book["grades"].merge_cells(span)
    book.save(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx").values.tolist() == [["P1", "yes"], ["P1", "yes"], ["P2", ""]]


@pytest.mark.parametrize(
    "text",
    [
        "ID,File,quality\n7,007_115.png,good\n12,012_115.png,poor\n",
        "Case_No,File,quality\n7,,good\n12,,poor\n",
        "Case_No,Embryo,quality\n7,1,good\n12,2,poor\n",
        "Grades of 2023\n\nSpecimen;quality\n7;good\n12;poor\n",
        "File,quality\nday5\\007_115.png,good\nday5/012_115.png,poor\n",
        "File Name,quality\n,on day five\n007,good\n012,poor\n",
    ],
)
def test_the_id_is_the_column_that_matches_the_images(tmp_path, text):
    table = read(save(tmp_path / "t.csv", text), ["007", "012"], pattern="{embryo}_{hpi}.png")
    assert table["quality"].to_dict() == {"007": "good", "012": "poor"}
    assert list(table) == ["quality"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("No,Embryo,quality\n1,E3,good\n2,E1,poor\n3,E2,poor\n", "either no or another column"),
        ("a,b,quality\n1,3,good\n3,2,poor\n2,1,poor\n", "either a or b"),
        ("embryo,quality\n,good\n2,good\n3,poor\n", "Row 2 .* names no embryo"),
    ],
)
def test_an_id_is_never_guessed(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / "t.csv", text), ["1", "2", "3"])


def test_a_row_number_does_not_outvote_an_id_with_a_typo(tmp_path):
    path = save(tmp_path / "t.csv", "No,Embryo,quality\n1,3,good\n2,1,poor\n3,22,fair\n")
    assert read(path, ["1", "2", "3"])["quality"].to_dict() == {"3": "good", "1": "poor", "22": "fair"}


def test_a_few_numbers_that_match_by_chance_are_not_the_id(tmp_path):
    rows = "".join(f"E{number},{30 + number}\n" for number in range(12))
    assert "E1" in read(save(tmp_path / "t.csv", f"embryo,age\n{rows}"), ["31", "32"]).index
