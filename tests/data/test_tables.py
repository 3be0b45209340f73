import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpkern.data.tables import read_table, write_csv

COLUMNS = {"path": ("file",), "label": (), "group": ("patient id", "slide")}
CLEAN = "path,label,group\na.png,NA,007\nb.png,1.0,7\n"
ROWS = [
    {"path": "a.png", "label": "NA", "group": "007"},
    {"path": "b.png", "label": "1.0", "group": "7"},
]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, COLUMNS, required=("path", "label"))

    return read


@given(
    above=st.sampled_from(["", "\n\n", "sep=;\n", "Study 4, final; v2\n,,\n", "Label\n"]),
    separator=st.sampled_from([",", ", ", ";", " ; ", "\t", "|"]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    header=st.sampled_from(["path,label,group", 'FILE,"Label",Patient_ID']),
    mark=st.sampled_from(["", "\ufeff"]),
)
def test_every_way_of_saving_gives_the_same_text(read, above, separator, end, header, mark):
    body = CLEAN.replace("path,label,group", header).replace(",", separator)
    assert read(mark + (above + body).replace("\n", end)) == ROWS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_excels_unicode_text(read, encoding):
    text = "\ufeff" + CLEAN.replace("NA", "bénin").replace(",", "\t").replace("\n", "\r\n")
    assert read(text.encode(encoding)) == [ROWS[0] | {"label": "bénin"}, ROWS[1]]


def test_a_note_may_have_several_lines(read):
    assert len(read('path,label,notes\na,b,"one,\ntwo"\nc,d,"three\n"')) == 2


def test_the_preferred_alias_wins_and_absent_columns_are_left_out(read):
    assert read("slide,label,patient ID,path\ns,x,p,a\n")[0]["group"] == "p"
    assert read("notes,label,path\nfine,x,a\n") == [{"path": "a", "label": "x"}]


def test_joined_files_and_short_rows(read):
    assert read(CLEAN + CLEAN + "c.png,x") == [
        *ROWS,
        *ROWS,
        {"path": "c.png", "label": "x", "group": ""},
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "no rows"),
        ("name;label\na;b\n", r"column named 'path' \(or file\); line 1 has \['name', 'label'\]"),
        ("path,label,Label\na,b,c\n", "two columns named 'label'"),
        ("title\n\npath,label\na,\n", "line 4: the cell for 'label' is empty"),
        ("path,label\na,b,c\n", "line 2: expected 2 cells, got 3"),
        ('path,label\na,"b\nc,d\n', "quote is left open"),
        ('path,label,notes\na,b,"5 cm\nc,d,\n', "quote is left open in '5 cm"),
        ("path,label\na,bénin\n".encode("cp1252"), r"not UTF-8 .*a,b\\xe9.*save it as 'CSV UTF-8'"),
        (CLEAN.encode("utf-16-le"), "not UTF-8 .*zero bytes.*save it as"),
    ],
)
def test_bad_tables_name_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_written_text_cannot_become_a_formula(tmp_path):
    path = tmp_path / "out.csv"
    write_csv(path, ["=name", "value"], [["=1+1", -1.5], [" @x", 2], ['a;=b,"c"', None]])
    assert list(csv.reader(path.read_text().splitlines())) == [
        ["'=name", "value"],
        ["'=1+1", "-1.5"],
        ["' @x", "2"],
        ['a;=b,"c"', ""],
    ]
