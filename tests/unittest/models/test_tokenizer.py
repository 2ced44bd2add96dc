"""The token ids are those of tokenizer.json, whatever tokenizer_class says."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from trtllm_dyndraft.models.tokenizer import load_tokenizer

TEXTS = ["one two\nsix", "  12345 cafe\u0301", "<s>one</s> two <unk>"]


def write_tokenizer(directory, tokenizer_class, is_byte_level=True):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    if is_byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {"tokenizer_class": tokenizer_class, "bos_token": "<s>", "eos_token": "</s>"}
    config["chat_template"] = "{{ bos_token }}{{ messages[0].content }}"
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


@pytest.mark.parametrize("is_byte_level", [True, False])
@pytest.mark.parametrize(
    "tokenizer_class", ["LlamaTokenizerFast", "LlamaTokenizer", "Qwen2Tokenizer", "GPT2Tokenizer"]
)
def test_ids_and_text_equal_tokenizer_json(llama, tokenizer_class, is_byte_level):
    expected = write_tokenizer(llama, tokenizer_class, is_byte_level)
    tokenizer = load_tokenizer(llama)
    assert (len(tokenizer), tokenizer.eos_token_id) == (expected.get_vocab_size(), 1)
    for text in TEXTS:
        token_ids = expected.encode(text).ids
        assert tokenizer.encode(text) == token_ids
        assert tokenizer.decode(token_ids, skip_special_tokens=True) == expected.decode(token_ids)
    messages = [{"role": "user", "content": "one"}]
    assert tokenizer.apply_chat_template(messages, tokenize=False) == "<s>one"


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("content", ['{"model": {', "[" * 200_000], ids=["truncated", "nested"])
def test_a_damaged_file_gives_a_one_line_error(llama, name, content):
    write_tokenizer(llama, "LlamaTokenizerFast")
    (llama / name).write_text(content)
    with pytest.raises(ValueError, match=rf"^.*{name}.*$"):
        load_tokenizer(llama)
