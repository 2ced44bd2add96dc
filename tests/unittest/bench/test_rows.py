import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trtllm_dyndraft.bench.data import rows
from trtllm_dyndraft.bench.data.rows import read_rows

PROMPTS = ["Héllo, world", 'Say "hi";\nthen stop']
FILE_VARIANTS = {
    "plain.csv": 'id,prompt\n1,"Héllo, world"\n2,"Say ""hi"";\nthen stop"\n',
    "windows.csv": '\ufeffid,prompt\r\n1,"Héllo, world"\r\n2,"Say ""hi"";\r\nthen stop"\r\n',
    "european.CSV": 'sep=;\nID; Prompt \n1;Héllo, world\n;\n\n2;"Say ""hi"";\nthen stop";\n',
    "titled.tsv": 'My prompts\t\n\nid\tPROMPT\n1\tHéllo, world\n2\t"Say ""hi"";\nthen stop"',
    "title_is_column.csv": 'Prompt\nid,prompt\n1,"Héllo, world"\n2,"Say ""hi"";\nthen stop"',
    "padded_title.csv": 'Prompt;\n;\nid;prompt\n1;Héllo, world\n2;"Say ""hi"";\nthen stop"',
    "titled_column.csv": 'Prompt\n\nprompt\n"Héllo, world"\n"Say ""hi"";\nthen stop"',
    "one_column.csv": 'prompt\nHéllo, world\n"Say ""hi"";\nthen stop"\n',
    "lines.jsonl": "".join(json.dumps({"prompt": p}) + "\n" for p in PROMPTS),
    "windows.jsonl": "\ufeff" + "\r\n\r\n".join(json.dumps({"Prompt": p}) for p in PROMPTS),
    "array.json": json.dumps([{"prompt": p} for p in PROMPTS], indent=2, ensure_ascii=False),
    "strings.json": json.dumps(PROMPTS),
}


def read_prompt_rows(path):
    return list(read_rows(path, ["prompt"]))


@pytest.mark.parametrize("is_gzipped", [False, True])
@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_give_the_same_rows(tmp_path, name, is_gzipped):
    data, path = FILE_VARIANTS[name].encode(), tmp_path / (name + ".gz" * is_gzipped)
    path.write_bytes(gzip.compress(data) if is_gzipped else data)
    assert [row["prompt"] for row in read_prompt_rows(path)] == PROMPTS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}\n', "line 3: this row"),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt": "b', "line 3: the file is truncated inside"),
        ("a.json", b'[\n{"prompt": "a"},\n', "line 3: the file is truncated"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": ', "line 2: the file is truncated inside"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "\xc3', "line 2: the file is truncated inside"),
        ("a.csv", b"prompt\na\n\xe9t\xe9\n", "line 3: the text is not UTF-8"),
        ("a.csv", b"Prompt\nDraft 2\nid,prompt\n1,a\n", "line 1 and line 3 could each be"),
        ("a.csv", b"Prompt,v2\n\nid,prompt\n1,a\n", "line 1 and line 3 could each be"),
        ("a.jsonl", b'{"prompt": "a", "Prompt": "b"}', "line 1: two columns are named prompt"),
        ("a.json", b'[["a", "and then"]]', "line 1: this row is a bare list"),
        ("a.jsonl", b'["a", "and then"]\n["b"]\n', "line 2: this row is a bare list"),
        ("a.csv", b'id,prompt\n1,"two\nlines"\n2,a,b\n', "line 4: 3 cells under 2 columns"),
        ("a.csv", b'id,prompt\n1,a\n2,"open\n3,c\n', "line 3: .*quotes"),
        ("a.csv", b"prompt,Prompt\na,b\n", "line 1: two columns are named prompt"),
        ("a.csv", b"id,text\n1,a\n", "no header line names a column prompt"),
        ("a.csv", "prompt\né\n".encode("utf-16"), "save it as UTF-8"),
        ("a.csv.gz", gzip.compress(b"prompt\na\n")[:-6], "line 3: truncated or corrupt gzip"),
        ("a.xlsx", b"PK", "must end in .json"),
    ],
)
def test_an_invalid_file_is_reported_with_its_line(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_prompt_rows(tmp_path / name)


def test_a_cell_that_equals_another_column_name_is_not_a_header(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,kind\na,question\nb,prompt\n")
    assert [row["prompt"] for row in read_rows(path, ["prompt", "question"])] == ["a", "b"]


def test_a_column_name_inside_a_quoted_cell_is_not_a_header(tmp_path):
    (path := tmp_path / "a.csv").write_text('prompt\n"id,prompt"\n"Parse:\nid,prompt\n1,a"\n')
    prompts = [row["prompt"] for row in read_prompt_rows(path)]
    assert prompts == ["id,prompt", "Parse:\nid,prompt\n1,a"]


values = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.text('a "\\\n[],é\U0001f600'),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=60)
@given(st.lists(values, max_size=6), st.integers(1, 40), st.sampled_from([None, 1]), st.booleans())
def test_json_rows_do_not_depend_on_chunk_size(tmp_path_factory, items, chunk, indent, escape):
    records = [{"prompt": item} for item in items]
    text = json.dumps(records, indent=indent, ensure_ascii=escape)
    path = tmp_path_factory.getbasetemp() / "chunks.json"
    path.write_text(text, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "CHUNK_CHARS", chunk)
        actual = read_prompt_rows(path)
    assert actual == records
    if indent:
        starts = [n for n, line in enumerate(text.split("\n"), 1) if line == " {"]
        assert [row.location for row in actual] == [f"{path}, line {n}" for n in starts]
