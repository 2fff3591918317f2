import pytest
from tokenizers import Tokenizer, models, normalizers, trainers

from vlmbatch.models.encoders.trimmed_tokenizer import trimmed_tokenizer

TEXTS = ["a photo of a cat", "the other cathedral, at that hat", "aaaaaaa", "<pad> 猫 <b> é", ""]


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_a_trimmed_tokenizer_gives_the_tokens_of_the_whole_one(tmp_path, byte_fallback):
    whole = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=byte_fallback))
    whole.normalizer = normalizers.Replace(" ", "▁")
    special = ["<pad>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    whole.train_from_iterator(TEXTS[:3], trainers.BpeTrainer(special_tokens=special, show_progress=False))
    whole.add_tokens(["<b>"])
    whole.save(str(file := tmp_path / "tokenizer.json"))
    for text in [*TEXTS, "that photo of the cat"]:
        trimmed = trimmed_tokenizer(file, str(file), text)
        assert trimmed.encode(text).ids == whole.encode(text).ids
        assert trimmed.get_vocab_size() < whole.get_vocab_size()


def test_a_tokenizer_that_rewrites_texts_is_not_trimmed(tmp_path):
    whole = Tokenizer(models.BPE())
    whole.normalizer = normalizers.NFKC()
    whole.save(str(file := tmp_path / "tokenizer.json"))
    assert trimmed_tokenizer(file, str(file), "a cat") is None
