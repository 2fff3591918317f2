from vlmbatch.tasks.accuracy import Accuracy


def lines(*pairs):
    accuracy = Accuracy()
    for truth, predicted in pairs:
        accuracy.add(truth, predicted)
    return accuracy.lines()


def test_the_most_confused_pairs_come_first():
    assert lines(("cat", "cat"), ("bird", None), ("dog", "cat"), ("dog", "cat"), ("", "cat")) == [
        "Accuracy: 25.0% (1 of 4; 1 without a true label left out)",
        "Most confused (true -> predicted):",
        "  dog -> cat: 2",
        "  bird -> (none): 1",
    ]


def test_a_truth_counts_however_its_column_spells_it():
    pairs = [
        (" Golf_ball", "golf ball"),
        (1.0, "1"),
        (0, "0"),
        (True, "true"),
        ('["a", "b"]', "b"),
        ("a, b", "a, b"),
    ]
    assert lines(*pairs) == ["Accuracy: 100.0% (6 of 6)"]


def test_several_labels_are_compared_as_sets():
    assert lines(("b; a", ["a", "b"]), (["a"], ["a", "c"]), ([], []), ("[]", []), ("['a', 'b']", ["c"]))[
        :2
    ] == [
        "Accuracy: 60.0% (3 of 5)",
        "Of single labels: precision 60.0%, recall 60.0%",
    ]


def test_no_truth_is_not_an_accuracy_of_zero():
    assert lines((None, "cat"), (float("nan"), "cat")) == ["Accuracy: no row has a true label."]
