"""A tiny Llama that calls tools, with a chat template that behaves like Qwen's.

It is not trained: its weights are set so that each token leads to the next one of a script. It
calls get_weather for Paris. Once a degree sign is anywhere in its prompt, as in `WEATHER`, it says
`ANSWER` or, if it has to call something, prefers final_result. So its answer shows that the result
of its call has reached it.
"""

from itertools import pairwise

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\nYou may call these functions:\n' }}
  {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}{{ '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\n' + (message.content or '') }}
  {%- for call in message.tool_calls or [] %}
    {%- if message.content or not loop.first %}{{ '\n' }}{% endif %}
    {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
  {%- endfor %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
WEATHER, ANSWER = "21°C", "It is warm."

_END, _NAMING = "<|im_end|>", '\n{"name": "'
_CALL = ["<tool_call>", _NAMING, "get_weather", '", "arguments": ', '{"city":', '"Paris"}', "}\n"]
_FIRST_CHOICES = [
    *pairwise(["\n", *_CALL, "</tool_call>", _END]),
    *pairwise(["It is", " warm.", _END]),
    ("final_result", '", "arguments": '),
]
_SECOND_CHOICES = [("\n", "It is"), (_NAMING, "final_result")]
"""The degree sign makes these the first."""
_TAGS = ("<tool_call>", "</tool_call>")
_HIDDEN, _HEAD = 32, 16
_OTHER, _DEGREE, _KNOWS = 29, 30, 31
"""Dimensions: of a token outside the script, of the degree sign, and of having seen that sign."""


def _spelled(text):
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return whole.pre_tokenize_str(text)[0][0]


def calling_tokenizer(template=TEMPLATE, special=False):
    """With `special`, the tags of a call are special tokens, which decoding usually skips."""
    words = [_spelled(word) for word, _ in _FIRST_CHOICES if word not in ("\n", *_TAGS)]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words, "zz"]
    # llama.cpp wants at least one merge.
    bpe = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("z", "z")]))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=_END)
    tags = [AddedToken(tag, special=special) for tag in _TAGS]
    tokenizer.add_tokens([AddedToken("<|im_start|>", special=True), *tags])
    tokenizer.chat_template = template
    return tokenizer


def save_calling_model(folder, template=TEMPLATE, special=False):
    tokenizer = calling_tokenizer(template, special)
    tokenizer.save_pretrained(folder)
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=_HIDDEN,
        intermediate_size=_HIDDEN,
        num_hidden_layers=1,
        num_attention_heads=_HIDDEN // _HEAD,
        max_position_embeddings=4096,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7},
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        _write_script(model, lambda word: tokenizer.convert_tokens_to_ids(_spelled(word)))
        model.model.embed_tokens.weight[tokenizer.encode("°")[-1]] = torch.eye(_HIDDEN)[_DEGREE]
    model.save_pretrained(folder)
    return str(folder)


def _write_script(model, token):
    for matrix in (one for one in model.parameters() if one.ndim == 2):
        matrix.zero_()
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    attention = model.model.layers[0].self_attn
    embeddings[:, _OTHER], head[token(_END), _OTHER] = 1, 5
    places = {word: place for place, (word, _) in enumerate(_FIRST_CHOICES)}
    for word, following in _FIRST_CHOICES:
        embeddings[token(word)] = torch.eye(_HIDDEN)[places[word]]
        head[token(following), places[word]] = 50
    # Under tool_choice "required", llama.cpp allows a text before the call, but no end.
    head[token("<tool_call>"), places[" warm."]] = 30
    slowest = _HEAD // 2 - 1  # Positions hardly turn this dimension of a head.
    for word, following in _SECOND_CHOICES:
        head[token(following), [places[word], _KNOWS]] = torch.tensor([40.0, 20.0])
        attention.q_proj.weight[slowest, places[word]] = 2
    attention.k_proj.weight[slowest, _DEGREE] = 2
    attention.v_proj.weight[0, _DEGREE] = _HIDDEN**-0.5
    attention.o_proj.weight[_KNOWS, 0] = 1
