import pytest

from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.inputs import limits
from vlmbatch.tasks.labels import Label, as_labels, read_labels
from vlmbatch.tasks.lists import read_questions

PLAIN = [Label("café"), Label("cat toy")]
DESCRIBED = [Label("café", "tables, cups"), Label("cat toy")]
QUESTIONS = ["Red, or blue?", 'Does it say "é": yes?']


def saved(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return str(folder / name)


@pytest.mark.parametrize(
    ("name", "text", "labels"),
    [
        ("a.txt", "cat toy\r\n\r\n  café \r\n", PLAIN),
        ("a.txt", "# mine\ncafé\ncat  toy\ncafé", PLAIN),
        ("a.txt", "café, cat toy\n", PLAIN),
        ("a.txt", "café;cat toy;\n", PLAIN),
        ("a.txt", '"café",\n"cat toy",\n', PLAIN),
        ("a.txt", "Labels:\n- café\n- cat toy\n", PLAIN),
        ("a.md", "```\n1. café\n2. cat toy\n```", PLAIN),
        ("a.txt", '["café", "cat toy"]', PLAIN),
        ("a.json", '{"labels": ["café", "cat toy"]}', PLAIN),
        ("a.csv", "id,Label\n1,café\n2,cat toy\n,\n", PLAIN),
        ("a.csv", "café,\ncat toy,\n", PLAIN),
        ("a.txt", "café: tables, cups\ncat toy:\n", DESCRIBED),
        ("a.txt", "café\ttables, cups\ncat toy\n", DESCRIBED),
        ("a.csv", 'café,"tables, cups"\ncat toy,\n', DESCRIBED),
        ("a.csv", "café;tables, cups\ncat toy;\n", DESCRIBED),
        ("a.csv", "Our labels\n\nName;Description\ncafé;tables, cups\ncat toy;\n", DESCRIBED),
        ("a.csv", 'Labels\nname,description\ncafé, "tables, cups"\ncat toy\n', DESCRIBED),
        ("a.csv", 'name,description\ncafé,"tables, cups"\nname,description\ncat toy\n', DESCRIBED),
        ("a.json", '```json\n[\n  // mine\n  "café",\n  "cat toy"\n]\n```', PLAIN),
        ("a.json", '{"café": "tables, cups", "cat toy": null}', DESCRIBED),
        ("a.json", '[{"name": "café", "description": "tables, cups"}, "cat toy"]', DESCRIBED),
        ("a.txt", "16:9\n#tag\ntench, Tinca\n", [Label("#tag"), Label("16:9"), Label("tench, Tinca")]),
        ("a.txt", '"label"\nlogo\n', [Label("label"), Label("logo")]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_labels_are_read_as_people_save_them(name, text, labels, encoding, tmp_path):
    assert read_labels(saved(tmp_path, name, text, encoding)) == labels


@pytest.mark.parametrize(
    ("given", "labels"),
    [
        ("cat toy, café,", PLAIN),
        ('"café: tables, cups",cat toy', DESCRIBED),
        ("café: tables, cups\ncat toy\n", DESCRIBED),
        ("猫，犬", [Label("犬"), Label("猫")]),
        (["cat toy", "café: tables, cups"], DESCRIBED),
        ({"cat toy": None, "café": "tables, cups"}, DESCRIBED),
        (DESCRIBED, DESCRIBED),
        (["猫：ねこ", 1], [Label("1"), Label("猫", "ねこ")]),
    ],
)
def test_labels_are_given_without_a_file(given, labels):
    assert as_labels(given) == labels


def test_a_single_value_that_is_no_file_is_an_error():
    with pytest.raises(UsageError, match=r"no label file 'lables\.txt'"):
        read_labels("lables.txt")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "\n# none\n", "no labels in"),
        ("a.txt", "cat: a pet\ndog\ncat: a lion", "line 3: 'cat' is given twice"),
        ("a.txt", "cat\n: a pet", "line 2: a label has no name"),
        ("a.json", '["cat", ["dog"]]', "item 2"),
        ("a.json", '["cat" "dog"]', "line 1, column 8"),
        ("a.json", '[\n"cat",\n"dog",\n]', "not valid JSON"),
        ("a.jsonl", '"cat"\n\n{"label": dog}', "a.jsonl, line 3, column 11"),
        ("a.csv", "label,description\ncafé,tables, cups\n", "line 2: it has 3 cells and the header has 2"),
        ("a.csv", 'label,description\ncat,"a pet\ndog,a pet\n', "line 2: a quote is opened"),
        ("a.docx", "PK\3\4\0\0\0", "not a text file"),
        ("a.yaml", "path: .\ntrain: images\n", "no list under label"),
        ("a.yaml", "names: [cat\n", "not valid YAML"),
    ],
)
def test_a_bad_label_file_is_named_with_the_cause(name, text, cause, tmp_path):
    with pytest.raises(VlmbatchError, match=cause) as caught:
        read_labels(saved(tmp_path, name, text))
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.txt", '\ufeffRed, or blue?\r\n\r\nDoes it say "é": yes?\r\n'),
        ("q.txt", '# Mine\n1) Red, or blue?\n2) Does it say "é": yes?'),
        ("q.csv", '"Red, or blue?"\n"Does it say ""é"": yes?"\n'),
        ("q.csv", 'Question\nRed, or blue?\n"Does it say ""é"": yes?"\n'),
        ("q.csv", 'id;question\n1;Red, or blue?\n2;"Does it say ""é"": yes?"\n'),
        ("q.json", '["Red, or blue?", "Does it say \\"é\\": yes?"]'),
        ("q.jsonl", '{"question": "Red, or blue?"}\n{"question": "Does it say \\"é\\": yes?"}\n'),
    ],
)
def test_questions_are_read_as_people_save_them(name, text, tmp_path):
    assert read_questions(saved(tmp_path, name, text)) == QUESTIONS


def test_a_comma_in_a_single_column_is_kept_as_it_is(tmp_path):
    questions = ["Over 1,000 people?", 'Is it "red", or blue?']
    assert read_questions(saved(tmp_path, "q.csv", "\n".join(["question", *questions]))) == questions


def test_a_question_may_begin_with_a_placeholder(tmp_path):
    assert read_questions(saved(tmp_path, "q.txt", "{title}: true?\n")) == ["{title}: true?"]


def test_a_file_without_questions_is_an_error(tmp_path):
    with pytest.raises(UsageError, match=r"q\.txt has no questions"):
        read_questions(saved(tmp_path, "q.txt", "\n"))


@pytest.mark.parametrize("form", ["{}\n", "{},\n", "{}\r\n\r\n", "{},a part of it\n"])
def test_a_label_that_could_be_a_heading_hides_none_above_it(form, tmp_path):
    names = ["address", "date", "name", "signature", "total"]
    labels = read_labels(saved(tmp_path, "a.csv", "".join(map(form.format, names))))
    assert [label.name for label in labels] == names


@pytest.mark.parametrize(
    "text",
    [
        "path: .\ntrain: images\nnames:\n  0: circle\n  1: no\n",
        "train: [a, b]\nnc: 2\nnames: ['circle', 'no']  # as YOLOv5 writes them\n",
        "- circle\n- no\n",
        "circle:\nno:\n",
    ],
)
def test_yaml_gives_its_class_names(text, tmp_path):
    assert read_labels(saved(tmp_path, "data.yaml", text)) == [Label("circle"), Label("no")]


def test_shift_jis_is_recognised_with_a_note_and_can_be_named(tmp_path, caplog):
    path = saved(tmp_path, "a.txt", "猫\r\n犬\r\n", "cp932")
    assert read_labels(path, "shift_jis") == [Label("犬"), Label("猫")] and not caplog.messages
    assert read_labels(path) == [Label("犬"), Label("猫")] and "Shift-JIS (--encoding" in caplog.text


def test_one_name_is_one_label_even_beside_a_folder_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "car").mkdir()
    assert read_labels("car") == [Label("car")]
    assert read_labels("St. Bernard: a large dog") == [Label("St. Bernard", "a large dog")]
    for missing in ("labels", "lists/cars", tmp_path / "cars"):
        with pytest.raises(UsageError, match="no label file"):
            as_labels(missing)


def test_list_files_have_limits(tmp_path, monkeypatch):
    with open(tmp_path / "huge.txt", "wb") as file:
        file.truncate(3 * 2**30)
    with pytest.raises(VlmbatchError, match=r"huge\.txt is larger than the limit of 16 MiB"):
        read_labels(str(tmp_path / "huge.txt"))
    monkeypatch.setattr(limits, "LIST_ITEMS", 2)
    with pytest.raises(UsageError, match="limit of 2 items"):
        read_questions(saved(tmp_path, "q.txt", "a?\nb?\nc?\n"))
