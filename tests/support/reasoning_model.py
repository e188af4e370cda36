"""A tiny Qwen3 that reasons, with a chat template that behaves like Qwen3's.

Its weights are set so that each token leads to the next one of `SCRIPT`. So it reasons "hm." and
then answers "OK!", and a prompt that ends partway through the script gets the rest of it.
"""

from itertools import pairwise

import torch
from tokenizers import AddedToken
from transformers import AutoConfig, AutoModelForCausalLM

from .tiny_models import END, SIZES, byte_tokenizer

SCRIPT = ["@", "<think>", "\n", "h", "m", ".", " ", "</think>", "\n\n", "O", "K", "!", "<end>"]
TURNS = (
    "{% for message in messages %}{% if message.role in ['system', 'user', 'assistant'] %}"
    "{{ message.role }}: {% if message.reasoning_content %}({{ message.reasoning_content }})"
    "{% endif %}{{ message.content }};{% endif %}{% endfor %}"
)
SWITCHED = TURNS + r"@{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"
OPENED = TURNS + r"{{ '@<think>\n' }}"


def save_reasoning_model(folder, template=SWITCHED, special=False, **generation_config):
    """With `special`, the marks are special tokens, which decoding usually skips."""
    tokenizer = byte_tokenizer()
    marks = [AddedToken(mark, special=special) for mark in ("<think>", "</think>")]
    tokenizer.add_tokens([*marks, "\n\n"])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)

    sizes = SIZES | {"vocab_size": len(tokenizer), "head_dim": 16, "pad_token_id": None}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **sizes))
    embeddings, head = model.get_input_embeddings().weight.data, model.lm_head.weight.data
    head *= 0.1
    for place, (token, following) in enumerate(pairwise(map(tokenizer.encode, SCRIPT))):
        embeddings[token, place] = 1000  # Far more than the layers add.
        head[following, place] = 5
    model.generation_config.update(eos_token_id=END, **generation_config)
    model.save_pretrained(folder)
    return str(folder)
