"""Files for `--each` and `--each-line`, as people and spreadsheets save them."""

import pytest

from stower.common.api import sweeps
from stower.common.api.sweeps import Sweep, read_csv, read_lines
from stower.common.errors import StowerError

CLEAN = Sweep(["LR", "seed"], [["1e-4", "007"], ["0,5", "=A1"]])


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8", newline="\n"):
        (tmp_path / "f").write_text(text, encoding, newline=newline)
        return tmp_path / "f"

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_encoding_and_line_end(saved, encoding, newline):
    assert read_csv(saved('LR,seed\n1e-4,007\n"0,5",=A1\n', encoding, newline)) == CLEAN
    assert read_lines(saved('a, "b" \n\n é', encoding, newline)).rows == [['a, "b" '], [" é"]]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("LR;seed\n1e-4;007\n0,5;=A1", id="semicolons"),
        pytest.param("LR\tseed\n1e-4\t007\n0,5\t=A1", id="tabs"),
        pytest.param("LR|seed\n1e-4|007\n0,5|=A1", id="bars"),
        pytest.param("sep=|\nLR|seed\n1e-4|007\n0,5|=A1", id="a named delimiter"),
        pytest.param("\n;\nLR;seed\n\n1e-4;007\n;\n0,5;=A1\n;\n", id="empty rows"),
        pytest.param(";LR;;seed;;\n;1e-4;;007;;\n;0,5;;=A1", id="empty columns"),
        pytest.param('"LR","seed"\n"1e-4","007"\n"0,5","=A1"', id="quotes"),
        pytest.param('LR  , seed\n1e-4, 007 \n "0,5", =A1', id="lined up"),
        pytest.param("Run 2, with 3 seeds;\nby Ann;\nLR;seed\n1e-4;007\n0,5;=A1", id="titles"),
        pytest.param("Sweep\n\nLR;seed\n1e-4;007\n0,5;=A1", id="a title of one word"),
    ],
)
def test_a_file_reads_like_a_clean_one(saved, text):
    assert read_csv(saved(text))._replace(notes=()) == CLEAN


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('A,B\n" x ","say ""hi""\nagain"\n', [[" x ", 'say "hi"\nagain']]),
        ('A,B\n,5" disk\n', [["", '5" disk']]),
        ("A\nsmall\n\nlarge one\n", [["small"], ["large one"]]),
        ("A\nls;\ncat x | wc -l\n", [["ls;"], ["cat x | wc -l"]]),
        ("A,B\n1,echo 'a';'b'|c\n", [["1", "echo 'a';'b'|c"]]),
        ("OP,N\nmin,1\nsum,7\n", [["min", "1"], ["sum", "7"]]),
        ('A,B\n02/03/26,"1,200"\n', [["02/03/26", "1,200"]]),
        ("A;\n0,5;\n", [["0,5"]]),
        ("A,B\nx;y;z,1\n", [["x;y;z", "1"]]),
    ],
)
def test_values_stay_as_they_are(saved, text, rows):
    sweep = read_csv(saved(text))
    assert (sweep.rows, sweep.notes) == (rows, ())


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("Our sweep\nA,B,C\na,1,x\nb,2,y\n", "line 1: left out 'Our sweep' as a title"),
        ("# By Ann, March\nA,B,C\na,1,x\nb,2,y\n", "line 1: left out '# By Ann March' as a"),
        ("A,B,C\na,1,x\nb,2,y\nTotal,3,\n", "line 4: left out 'Total 3' as a row of totals"),
        ("```\nA,B,C\na,1,x\nb,2,y\n```\n", "line 1: left out '```' as markup, and 1 more"),
    ],
)
def test_no_line_is_left_out_silently(saved, text, note):
    columns, rows, notes = read_csv(saved(text))
    assert (columns, rows) == (["A", "B", "C"], [["a", "1", "x"], ["b", "2", "y"]])
    assert note in " ".join(notes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n\n", "is empty"),
        ("A,B\n", "no rows"),
        ('A,B\n1,2\n"3,4\n5,6\n', "line 3: a quote is not closed"),
        ("A,B\n1,2\n3\n", "line 3: it has 1 cell and the header 2"),
        ("A,B\n0,5,2\n", "line 2: cell 3 has a value, and no name"),
        (",A,B\n0,1,2\n", "line 2: cell 1 has a value, and no name"),
        ("A\n0,5\n", "line 2: the header names one column"),
        ("learning rate\n\nsmall\nlarge\n", "line 1: 'learning rate' cannot be"),
        ("# A,B\nx,y\nz,w\n", "line 1: '# A' cannot be"),
        ("Sizes,,Times\nA,B,C\n1,2,3\n", "line 2: .* If this line is the header, delete line 1"),
        ("A,B\n-,GB\n1,2\n", "line 2: '- GB' may be a row of units"),
        ("OP,N\nmin,1\nmax,2\nsum,3\n", "line 4: 'sum 3' may be a row of totals"),
        ("A,B,C\na,1,x\nb,2,y\nTotal,4,\n", "line 4: 'Total 4' may be a row of totals"),
        ("A\nx,y\nz,w\n", "line 2: it has 2 values, and line 1 names one column"),
        ("A,B,A\n1,2,3\n", "line 1: two columns are named A"),
        ("learning rate,B\nx,y\n", "line 1: 'learning rate' cannot be .* write learning_rate"),
        ("0.1,32\n0.2,64\n", "is the header missing"),
        ("STOWER_INDEX\n1\n", "Stower's own"),
        ("A,B\n1,2\nA,B\n3,4\n", "line 3: it repeats the header"),
        ("A\n1\0\n", "line 2: a variable cannot hold a NUL"),
        ("A\n" + "x" * 70_000, "line 2: the limit is 65536 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_an_ambiguous_file_is_refused_with_its_line(saved, text, cause):
    with pytest.raises(StowerError, match=cause):
        read_csv(saved(text))


def test_reading_stops_at_a_limit(saved, monkeypatch):
    monkeypatch.setattr(sweeps, "LARGEST_ARRAY", 3)
    assert len(read_lines(saved("a\n" * 3)).rows) == 3
    with pytest.raises(StowerError, match="line 4: the limit is 3 members"):
        read_lines(saved("a\n" * 9))
    monkeypatch.setattr(sweeps, "MOST_CHARACTERS", 5)
    with pytest.raises(StowerError, match="line 3: the limit is 5 characters"):
        read_csv(saved("A\n1\n2\n"))
