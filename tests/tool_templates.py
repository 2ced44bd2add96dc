"""Minimal chat templates with the tool conventions of three model families."""

from tokenizers import AddedToken

from tests.byte_model import create_byte_tokenizer

_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
_LOOP = (
    "{% for m in messages %}<s>{{ m.role }}\n{% if m.role == 'tool' %}RESULT"
    "{% elif m.tool_calls %}CALLS{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def build_template(calls, result="{{ m.content }}"):
    return _TOOLS + _LOOP.replace("CALLS", calls).replace("RESULT", result)


TEMPLATES = {
    "qwen3": build_template(
        "{{ m.content }}{% for c in m.tool_calls %}\n\n<tool_call>\n"
        '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
        "</tool_call>{% endfor %}"
    ),
    "llama3": build_template(
        "{% if m.tool_calls | length != 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
        '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", '
        '"parameters": {{ f.arguments | tojson }}}'
    ),
    "mistral": build_template(
        "[TOOL_CALLS] [{% for c in m.tool_calls %}{{ (c.function | tojson)[:-1] }}"
        "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
        ', "id": "{{ c.id }}"}{{ "]" if loop.last else ", " }}{% endfor %}',
        "{% if m.tool_call_id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
        "{{ m.tool_call_id }}{{ m.content }}",
    ),
}


def create_tool_tokenizer():
    """Return the byte tokenizer with the tags of Qwen (added) and of Mistral (special)."""
    tokenizer = create_byte_tokenizer()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.add_tokens([AddedToken("[TOOL_CALLS]", special=True)], special_tokens=True)
    tokenizer.chat_template = TEMPLATES["qwen3"]
    return tokenizer
