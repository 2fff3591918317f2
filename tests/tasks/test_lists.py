import pytest

from vlmbatch.errors import UsageError, VlmbatchError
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
        ("a.xlsx", "PK\3\4\0\0\0", "not a text file"),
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


def test_a_question_may_begin_with_a_placeholder(tmp_path):
    assert read_questions(saved(tmp_path, "q.txt", "{title}: true?\n")) == ["{title}: true?"]


def test_a_file_without_questions_is_an_error(tmp_path):
    with pytest.raises(UsageError, match=r"q\.txt has no questions"):
        read_questions(saved(tmp_path, "q.txt", "\n"))
