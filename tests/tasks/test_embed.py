import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from vlmbatch.errors import UsageError
from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.caption import Caption
from vlmbatch.tasks.classify import Classify
from vlmbatch.tasks.embed import Embed


def vectors(records):
    return np.array([record["embedding"] for record in records])


@pytest.mark.parametrize("pool", ["vision", "mean", "last"])
def test_each_row_gets_a_vector_of_its_own_with_length_one(noise, run, row, pool):
    found = vectors(run(noise, Embed(pool), [row("cat"), row("horse"), row("cat", "horse")]))
    (field,) = Embed(pool).fields(noise.prompter)
    assert field == pa.field("embedding", pa.list_(pa.float32(), found.shape[1]))
    assert np.linalg.norm(found, axis=1) == pytest.approx(1, abs=1e-6)
    assert len(np.unique(found.round(4), axis=0)) == 3
    assert vectors(run(noise, Embed(pool), [row("horse")]))[0] == pytest.approx(found[1], abs=1e-5)


@pytest.mark.parametrize("pool", ["mean", "last"])
def test_the_language_model_reads_the_rows_text(noise, run, row, pool):
    rows = [row("cat", title="a"), row("cat", title="{image9}"), row(title="a"), row("cat", title="a", n=1)]
    for task in (Embed(pool, text_column="Title"), Embed(pool, prompt="Say {title}")):
        found = vectors(run(noise, task, rows))
        assert np.abs(found[1:3] - found[0]).max(axis=1).min() > 1e-3
        assert found[3] == pytest.approx(found[0], abs=1e-5)
        assert list(task.used_cells(rows[3]).values()) == ["a"]


def test_a_row_with_nothing_to_embed_is_an_error(noise, run, row):
    assert run(noise, Embed(), [row(text="a")])[0]["error_kind"] == "unsupported"
    records = run(noise, Embed("mean"), [row(text=" "), row(text="a")])
    assert [record["error_kind"] for record in records] == ["manifest", None]


@pytest.mark.parametrize(
    "task",
    [
        Caption(max_tokens=2, embeddings=True),
        Ask(["A?", "B?"], max_tokens=2, embeddings=True),
        Classify(["a", "b"], text_column="title", embeddings=True),
    ],
    ids=lambda task: task.name,
)
def test_other_tasks_add_the_same_vector_at_no_second_encoding(noise, run, row, task):
    image, encoder = Image.effect_noise((40, 40), 60).convert("RGB"), noise.service.engine.encoder
    run(noise, task, [row("cat")])  # the first row also prepares the task
    before = encoder.tiles
    found = vectors(run(noise, task, [row(image, title="a")]))
    assert encoder.tiles - before == 1
    assert found == pytest.approx(vectors(run(noise, Embed(), [row(image)])), abs=1e-6)


def test_wrong_options_are_refused(noise):
    with pytest.raises(UsageError, match="--pool mean"):
        Embed(text_column="title").fields(noise.prompter)
    with pytest.raises(UsageError, match="--pool must be one of"):
        Embed("max")
    with pytest.raises(UsageError, match="no column 'title'; its columns are id, name"):
        Embed("mean", text_column="title").check_columns(["id", "name"])


def test_a_dual_encoder_embeds_images_texts_and_both(dual, run, row):
    rows = [row("cat", text="A cat"), row(text="A cat"), row(text="a  cat"), row(text="a dog"), row(text=" ")]
    image, text, same, other, empty = (one["embedding"] for one in run(dual, Embed(), rows))
    assert image == run(dual, Embed(), [row("cat")])[0]["embedding"]
    assert text == same != other and empty is None and np.linalg.norm(text) == pytest.approx(1)
    (both,) = run(dual, Embed(prompt="a {animal}"), [row("cat", animal="cat")])
    assert both["embedding"] == pytest.approx(
        np.add(image, text) / np.linalg.norm(np.add(image, text)), abs=1e-6
    )
    with pytest.raises(UsageError, match="needs a vision-language model"):
        Embed("mean").fields(dual.prompter)


@pytest.mark.parametrize("words", [40, 300])
def test_a_dual_encoder_reads_every_part_of_a_long_text(dual, run, row, words):
    texts = [" ".join(["cat"] * at + ["dog"] + ["cat"] * (words - at)) for at in (0, words // 2, words)]
    texts.append("cat " * words + "cat")
    assert not dual.prompter.reads_whole(texts[0])
    found = vectors(run(dual, Embed(), [row(text=text) for text in texts]))
    assert np.linalg.norm(found, axis=1) == pytest.approx(1)
    assert np.abs(found[:3] - found[3]).max(axis=1).min() > 1e-6
    (record,) = run(dual, Classify(texts[2:]), [row("cat")])
    assert record["score"] > 0.5  # labels that differ only in their last word


def test_an_endless_text_fails_alone(dual, run, row):
    records = run(dual, Embed(), [row(text="cat " * 30_000), row(text="cat")])
    assert [record["error_kind"] for record in records] == ["too_large", None]
