"""Chat templates written after the behaviour of seven families.

Each marks the assistant's part with « and », which `tokenizer_of` removes by default.
"""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_LAST_USER = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
)
_CALLS = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
_TOOLS = "{% if tools %}<|tools|>{{ tools | tojson }}\n{% endif %}"

TEMPLATES = {
    # Reasoning is kept only after the user's last turn, and results are the user's.
    "qwen3": _LAST_USER + _TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}"
    "<|start|>assistant\n«{% if loop.index0 > ns.last and m.reasoning_content %}<think>"
    "{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}" + _CALLS + "<|end|>»\n"
    "{% elif m.role == 'tool' %}<|start|>user\n<result>{{ m.content }}</result><|end|>\n"
    "{% else %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}",
    # The prompt opens a block of thought that the whole text lacks. There are no tools.
    "r1": "<s>{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}"
    "{% elif m.role == 'user' %}<|User|>{{ m.content }}{% elif m.role == 'assistant' %}"
    "<|Assistant|>«{{ m.content }}</s>»{% endif %}{% endfor %}"
    "{{ '<|Assistant|><think>\\n' if add_generation_prompt }}",
    # A call has an ending of its own, and results are written as JSON.
    "llama3": "<s>" + _TOOLS + "{% for m in messages %}<|head|>{{ m.role }}<|body|>\n\n"
    "{% if m.role == 'assistant' %}«{{ m.content | trim }}" + _CALLS + ""
    "{{ '<|eom|>' if m.tool_calls else '<|eot|>' }}»{% elif m.role == 'tool' %}"
    "{{ m.content | tojson }}<|eot|>{% else %}{{ m.content | trim }}<|eot|>{% endif %}{% endfor %}"
    "{{ '<|head|>assistant<|body|>\\n\\n' if add_generation_prompt }}",
    # A reply has no header, and the tools and the system's turn move to the user's last.
    "mistral": _LAST_USER + "<s>{% for m in messages %}{% if m.role == 'user' %}"
    "{% if loop.index0 == ns.last %}" + _TOOLS + "{% endif %}[INST]"
    "{% if loop.index0 == ns.last and messages[0].role == 'system' %}{{ messages[0].content }} "
    "{% endif %}{{ m.content }}[/INST]{% elif m.role == 'tool' %}[RESULT]{{ m.content }}, "
    "{{ m.tool_call_id }}[/RESULT]{% elif m.role == 'assistant' %}« {{ m.content }}"
    + _CALLS
    + "</s>»{% endif %}{% endfor %}",
    # It skips all roles but two, and its ending is not EOS.
    "gemma": "<s>{% for m in messages %}{% if m.role == 'user' %}<|turn|>user\n"
    "{{ m.content | trim }}"
    "<|over|>\n{% elif m.role == 'assistant' %}<|turn|>model\n«{{ m.content | trim }}<|over|>»\n"
    "{% endif %}{% endfor %}{{ '<|turn|>model\\n' if add_generation_prompt }}",
    # Channels, and three endings.
    "gpt_oss": _TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}<|start|>assistant«"
    "{% if m.thinking and loop.last %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "<|start|>assistant{% endif %}<|channel|>final<|message|>{{ m.content }}" + _CALLS + ""
    "{{ '<|call|>' if m.tool_calls else '<|return|>' if loop.last else '<|end|>' }}»"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}",
    # EOS follows the whole conversation, and is no part of a reply.
    "phi3": "{% for m in messages %}<|{{ m.role }}|>\n{{ '«' if m.role == 'assistant' }}"
    "{{ m.content }}<|end|>{{ '»' if m.role == 'assistant' }}\n{% endfor %}"
    "{{ '<|assistant|>\\n' if add_generation_prompt else '</s>' }}",
}


def tokenizer_of(template, marked=False):
    """A token for each byte, and for each of the template's tags."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.add_special_tokens(sorted(set(re.findall(r"<\|\w+\|>|\[/?[A-Z]+\]", template))))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = template if marked else re.sub("[«»]", "{{ '' }}", template)
    if "'«'" in template and not marked:
        tokenizer.chat_template = re.sub("[«»]", "", template)
    return tokenizer
