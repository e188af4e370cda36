"""All that a chat says reaches the prompt, or the request is refused."""

import pytest

from jitney.models.generation.chat.template import ChatTemplate
from support.reasoning_model import TURNS
from support.tiny_models import byte_tokenizer

USER = {"role": "user", "content": "Hi"}


def chat(messages, template=TURNS, tokenizer=None, /, **variables):
    tokenizer = tokenizer or byte_tokenizer()
    tokenizer.chat_template = template
    return ChatTemplate(tokenizer, next_token=lambda _: tokenizer.eos_token_id).render(
        messages, variables, None
    )


def test_a_variable_reaches_the_template():
    assert chat([USER], "{{ day }} " + TURNS, day="Monday").text == "Monday user: Hi;"


@pytest.mark.parametrize("name", ["dya", "content", "messages", "tools", "chat_template"])
def test_a_variable_that_the_template_lacks_or_that_is_not_the_requests_is_refused(name):
    with pytest.raises(ValueError, match=f"chat_template_kwargs has '{name}'"):
        chat([USER], "{{ day }}{{ tools }}{{ chat_template }}" + TURNS, **{name: "x"})


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_earlier_reasoning_reaches_the_template(key):
    reply = {"role": "assistant", "content": "OK", key: "hm"}
    assert chat([USER, reply]).text == "user: Hi;assistant: (hm)OK;"


def test_a_message_that_the_template_would_leave_out_is_refused():
    with pytest.raises(ValueError, match="would leave out message 1, whose role is 'human'"):
        chat([USER, USER | {"role": "human"}])


SYSTEMS = [{"role": "system", "content": text} for text in "ab"]
LATER_SYSTEM = "{% for message in messages %}{% if message.role == 'system' and not loop.first %}"
SHOWN = "{% else %}{{ message.content }};{% endif %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (LATER_SYSTEM + SHOWN, "a\n\nb;Hi;"),
        (LATER_SYSTEM + "{{ raise_exception('Only one.') }}" + SHOWN, "a\n\nb;Hi;"),
        (TURNS, "system: a;system: b;user: Hi;"),
    ],
    ids=["drops_one", "refuses_one", "takes_both"],
)
def test_system_messages_are_joined_if_the_template_takes_only_one(template, prompt):
    assert chat([*SYSTEMS, USER], template).text == prompt


def test_a_refusal_counts_messages_as_they_were_sent():
    with pytest.raises(ValueError, match="would leave out message 3, whose role is 'system'"):
        chat([*SYSTEMS, USER, SYSTEMS[0]], LATER_SYSTEM + SHOWN)


def test_a_template_may_change_a_text():
    assert chat([USER], "{{ messages[0].content | upper | tojson }}").text == '"HI"'


def test_a_key_that_the_template_does_not_read_is_refused():
    with pytest.raises(ValueError, match="message 0 has the key 'images'"):
        chat([USER | {"images": ["cat.jpg"]}])


def test_a_name_goes_before_the_text_if_the_template_has_no_place_for_it():
    assert chat([USER | {"name": "driver"}]).text == "user: driver: Hi;"


def test_a_name_that_the_template_shows_is_not_repeated():
    assert chat([USER | {"name": "driver"}], "{{ messages[0].name }} " + TURNS).text == (
        "driver user: Hi;"
    )


@pytest.mark.parametrize(
    ("names", "prompt"),
    [("aa", "assistant: OK;assistant: OK;"), ("ab", "assistant: a: OK;assistant: b: OK;")],
)
def test_assistants_are_named_only_if_there_are_several(names, prompt):
    assert (
        chat([{"role": "assistant", "content": "OK", "name": one} for one in names]).text == prompt
    )


def test_a_tokeniser_that_keeps_typed_control_tokens_as_text_does_so():
    tokenizer = byte_tokenizer()
    tokenizer.sanitize_control_tokens = True
    tokens = chat([USER | {"content": "<end>"}], TURNS + "<end>", tokenizer).tokenize()
    assert tokens.count(tokenizer.eos_token_id) == 1


def test_a_broken_template_fails_the_chat_and_not_the_load():
    with pytest.raises(ValueError, match="chat template refused the messages"):
        chat([USER], "{% if %}")
