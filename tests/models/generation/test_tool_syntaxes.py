"""The syntax of calls is learnt from the chat template, and earlier calls are fitted to it.

The templates here are short ones that write calls as those of the named models do.
"""

import json

import pytest
from llguidance.hf import from_tokenizer
from tokenizers import AddedToken

from jitney.models.generation.chat.template import ChatTemplate
from jitney.models.generation.structured.grammars import regex_rule
from jitney.models.generation.structured.trial import build_matcher
from jitney.models.generation.tools.offer import read_offer
from jitney.models.generation.tools.planning import Planner
from jitney.models.generation.tools.reading import ParsedCalls
from support.reasoning_model import TURNS
from support.tiny_models import byte_tokenizer

USER = {"role": "user", "content": "Hi"}
SCHEMA = {"properties": {"code": {"type": "string"}, "times": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
AUTO = read_offer({"tools": TOOLS})
ARGUMENTS = {"code": "  é = 1", "times": 2}
MARKS = ["[TOOL_CALLS]", "[ARGS]", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_call_start|>"]
EACH = "{% for key, value in f.arguments.items() %}"
COMMA = "{{ '' if loop.last else ',' }}"
CALLS = {
    "hermes": '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ json }}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function={{ f.name }}>\n"
    + EACH
    + "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "glm": "<tool_call>{{ f.name }}\n"
    + EACH
    + "<arg_key>{{ key }}</arg_key>\n<arg_value>{{ value }}</arg_value>\n{% endfor %}</tool_call>",
    "mistral": "[TOOL_CALLS]{{ f.name }}[ARGS]{{ json }}",
    "gemma4": "<|tool_call>call:{{ f.name }}{{ '{' }}"
    + EACH
    + """{{ key }}:{{ '<|"|>' ~ value ~ '<|"|>' if value is string else value }}"""
    + COMMA
    + "{% endfor %}}<tool_call|>",
    "lfm2": "<|tool_call_start|>[{{ f.name }}("
    + EACH
    + "{{ key }}={{ value | tojson }}"
    + COMMA
    + "{% endfor %})]<|tool_call_end|>",
    "early_mistral": '[TOOL_CALLS][{"name": "{{ f.name }}", "arguments": {{ json }}, '
    '"id": "{{ call.id }}"}]',
    "llama3": '{"name": "{{ f.name }}", "parameters": {{ json }}}',
}
ONE_CALL_ONLY = ("early_mistral", "llama3")


def template_with(call):
    return (
        "{{ tools | tojson if tools }}{% for message in messages %}"
        "{{ message.role }}: {{ message.content }}{% for call in message.tool_calls or [] %}"
        "{% set f = call.function %}{% set json = f.arguments | tojson %}"
        + call
        + "{% endfor %}<end>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )


class Model:
    def __init__(self, template, response_template=None):
        self.tokenizer = tokenizer = byte_tokenizer()
        tokenizer.add_tokens([AddedToken(mark, special=True) for mark in MARKS])
        tokenizer.chat_template, tokenizer.response_template = template, response_template
        self.template = ChatTemplate(tokenizer, next_token=lambda _: tokenizer.eos_token_id)

    def prompt(self, messages, offer=AUTO):
        return self.template.render(messages, {}, None, offer).text

    def writing(self, *names, text=""):
        """The reply with which the template would make these calls."""
        whole = self.prompt([USER, asking(*names) | {"content": text}])
        return whole.split("assistant: ")[1].removesuffix("<end>")

    def read(self, reply, step=1, is_cut=False, offer=AUTO):
        reader = ParsedCalls(self.tokenizer, self.template.tools.syntax.fields, offer, ())
        shown = []
        for end in range(step, len(reply) + step, step):
            reader.read(reply[:end])
            shown.append(reader.text)
        reader.finish(is_cut)
        assert all(map(reader.text.startswith, shown))
        return reader.text, [(name, json.loads(arguments)) for name, arguments in reader.calls]


def asking(*names, arguments=ARGUMENTS):
    text = json.dumps(arguments)
    calls = [{"id": name * 9, "function": {"name": name, "arguments": text}} for name in names]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(name):
    return {"role": "tool", "tool_call_id": name * 9, "content": name.upper()}


@pytest.fixture(scope="module")
def hermes():
    return Model(template_with(CALLS["hermes"]))


@pytest.mark.parametrize("step", [1, 7, 1000])
@pytest.mark.parametrize("family", CALLS)
def test_the_calls_that_a_template_writes_are_read_back(family, step):
    model = Model(template_with(CALLS[family]))
    names, text = ("f", "") if family in ONE_CALL_ONLY else ("fg", "Let me see.")
    read = model.read(model.writing(*names, text=text), step)
    assert read == (text, [(name, ARGUMENTS) for name in names])


@pytest.mark.parametrize("family", CALLS)
def test_a_required_call_opens_as_the_models_own_and_is_read_back(family):
    model = Model(template_with(CALLS[family]))
    token_bytes, syntax = from_tokenizer(model.tokenizer), model.template.tools.syntax
    offer = read_offer({"tools": TOOLS, "tool_choice": "required"})
    grammar, new_reader = Planner(model.tokenizer, token_bytes, syntax).plan(offer, None)
    call = f'{syntax.frame.before}g{syntax.frame.between}{{"times":2}}'
    matcher, reader = build_matcher(token_bytes, grammar), new_reader(())
    assert matcher.consume_tokens(model.tokenizer.encode(call)), matcher.get_error()
    for end in range(len(call)):
        reader.read(call[: end + 1])
    assert (matcher.is_stopped(), reader.calls) == (True, [("g", '{"times":2}')])
    assert call[:10] == model.writing("g")[:10]


@pytest.mark.parametrize("family", CALLS)
@pytest.mark.parametrize("reply", ["1 <tool 2 [T\n", '{"name": "Ann", "age": 3}'])
def test_a_reply_without_a_call_is_text(family, reply):
    assert Model(template_with(CALLS[family])).read(reply) == (reply, [])


@pytest.mark.parametrize(
    "inside",
    [
        '{"name": "f", "arguments": {"code": }}',
        '{"name": "other", "arguments": {}}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "parameters": {"times": 1}}',
        '{"name": "f", "arguments": {"times": NaN}}',
        '{"name": "f", "arguments": {"code": "\\ud800"}}',
        "[" * 5000,
    ],
    ids=range(7),
)
def test_what_only_looks_like_a_call_is_kept_as_text(hermes, inside):
    broken = f"<tool_call>{inside}</tool_call> Done."
    assert hermes.read(hermes.writing("g") + broken, 3) == (broken, [("g", ARGUMENTS)])


def test_half_a_call_is_not_taken_for_one_with_fewer_arguments():
    model = Model(template_with(CALLS["qwen3_coder"]))
    half = model.writing("f").split("<parameter=times>")[0]
    assert model.read(half, is_cut=True) == (half, [])


def test_without_parallel_calls_the_first_ends_the_reply(hermes):
    offer = read_offer({"tools": TOOLS, "parallel_tool_calls": False})
    assert hermes.read(hermes.writing("f", "g") + "!", 1000, offer=offer) == (
        "",
        [("f", ARGUMENTS)],
    )


def test_a_checkpoints_own_response_template_reads_its_calls():
    function = {"name": "{name}", "arguments": "{content}"}
    calls = {"open_pattern": r"<do (?P<name>\w+)>", "close": "</do>", "content": "json"}
    fields = {"tool_calls": calls | {"repeats": True, "transform": {"function": function}}}
    declared = {"start_anchor": "assistant: ", "fields": fields}
    model = Model(template_with("<do {{ f.name }}>{{ json }}</do>"), declared)
    assert model.read(model.writing("f", text="So.")) == ("So.", [("f", ARGUMENTS)])


def test_auto_is_refused_if_calls_could_not_be_read():
    with pytest.raises(ValueError, match="syntax that is not known"):
        Model(template_with("<do {{ f.name }}>{{ json }}</do>")).prompt([USER])


def test_a_schema_is_refused_beside_calls_that_are_plain_json():
    model = Model(template_with(CALLS["llama3"]))
    with pytest.raises(ValueError, match="plain JSON"):
        Planner(model.tokenizer, None, model.template.tools.syntax).plan(AUTO, regex_rule("a"))


def test_results_are_shown_in_the_order_of_their_calls(hermes):
    prompt = hermes.prompt([USER, asking("f", "g"), result("g"), result("f")])
    assert prompt.endswith("tool: F<end>tool: G<end>assistant: ")


@pytest.mark.parametrize("joined", ["+", "~"])
def test_a_template_that_takes_arguments_as_text_gets_them_so(joined):
    model = Model(template_with("{{ f.name + ' ' " + joined + " f.arguments }}"))
    assert 'f {"times": 2}' in model.prompt([USER, asking("f", arguments={"times": 2})], None)


def test_a_template_that_only_describes_calls_gets_earlier_ones_as_it_describes_them():
    model = Model(
        "{{ tools | tojson }} Use <tool_call> tags. " + TURNS.replace("'user'", "'user', 'tool'")
    )
    written = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    assert f"assistant: {written};" in model.prompt([USER, asking("f", arguments={})])
    assert model.read(written) == ("", [("f", {})])


def test_a_template_without_tools_is_told_of_tools_calls_and_results_in_words():
    offer = read_offer({"tools": TOOLS[:1], "tool_choice": "required"})
    prompt = Model(TURNS).prompt([USER, asking("f", "g", arguments={}), result("f"), USER], offer)
    told, *rest = prompt.split("\n\n")
    assert json.dumps(SCHEMA) in told
    assert rest == ["Hi", "g({}) was called.", "f({}) returned: F", "Hi;"]


def test_a_chat_whose_tools_the_template_would_drop_is_refused():
    dropping = "{% set tools = none if messages | length > 3 else tools %}"
    model = Model(dropping + template_with(CALLS["hermes"]))
    with pytest.raises(ValueError, match="leave the tools out"):
        model.prompt([USER] * 4, read_offer({"tools": [TOOLS[0] | {"function": {"name": "find"}}]}))
