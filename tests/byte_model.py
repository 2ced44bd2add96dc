"""A tiny model with a tokenizer: a token for each byte, and two special ones."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCAB_SIZE = 258
BOS, EOS = 256, 257
CHAT_TEMPLATE = (
    "{% if messages[0].role == 'assistant' %}{{ raise_exception('the user speaks first') }}"
    "{% endif %}<s>{{ motto }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def create_byte_tokenizer():
    """Return a tokenizer in which token i is byte i."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    backend = Tokenizer(models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def write_byte_model(directory):
    from tests.tiny_models import write_target

    write_target(directory, vocab_size=VOCAB_SIZE, eos_token_id=EOS)
    create_byte_tokenizer().save_pretrained(directory)
    return directory


def generate_reference_greedy(reference, prompt, count):
    """Return transformers' greedy tokens, ignoring EOS, and each position's logprobs."""
    import torch

    tokens, rows = list(prompt), []
    with torch.no_grad():
        for _ in range(count):
            rows.append(reference(torch.tensor([tokens])).logits[0, -1].log_softmax(-1))
            tokens.append(int(rows[-1].argmax()))
    return tokens[len(prompt) :], rows
