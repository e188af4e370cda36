"""A secret in a pydantic model reaches the handler, and nobody else unless its model says so."""

import datetime as dt
import json

import pydantic
import pytest
from pydantic import BaseModel, SecretStr

from jitney import TaskFailed, testing
from jitney.base.values import codec
from jitney.bridge.previews import preview
from jitney.client.core.encoding import encode_input

SECRETS = {
    "text": (SecretStr, "hunter2"),
    "bytes": (pydantic.SecretBytes, b"\xff\xfe"),
    "date": (pydantic.Secret[dt.date], dt.date(2024, 5, 1)),
    "nested": (dict[str, list[SecretStr | None]], {"keys": ["hunter2", None]}),
}


class Login(BaseModel):
    user: str = "ann"
    word: SecretStr = SecretStr("hunter2")


@pytest.mark.parametrize("strict", [False, True], ids=["lax", "strict"])
@pytest.mark.parametrize(("kind", "value"), SECRETS.values(), ids=SECRETS)
def test_a_handler_gets_the_secret_of_an_input(kind, value, strict):
    outer = pydantic.create_model("Outer", value=kind, __config__={"strict": strict})
    sent = outer.model_validate({"value": value}, strict=False)

    def handler(models: list[outer]):
        return [model == sent for model in models]

    assert testing.run(handler, [sent]) == [True]


def test_flower_shows_asterisks():
    assert preview(encode_input(Login()), "msgpack") == "{'user': 'ann', 'word': '**********'}"


def test_a_dead_letter_shows_asterisks_and_keeps_the_secret_for_its_retry(rig):
    (rig.folder / "logins.py").write_text(
        "import os, jitney\n"
        "def check(logins):\n"
        "    if not os.path.exists('up'):\n"
        "        raise jitney.Retry('down')\n"
        "    return [login['word'] == 'hunter2' for login in logins]\n"
    )
    rig.worker("q=logins:check", max_attempts=1)
    task = rig.queue().submit(Login())
    with pytest.raises(TaskFailed, match="down"):
        task.result(60)
    listed = rig.cli("dead", "list", "q").stdout
    assert ("**********" in listed, "hunter2" in listed) == (True, False)

    (rig.folder / "up").touch()
    new_id = json.loads(rig.cli("dead", "retry", "q").stdout)["new_id"]
    assert rig.queue().task(new_id).result(60) is True


@pytest.mark.parametrize("name", ["msgpack", "json", codec.WITH_TIMES])
def test_no_encoding_of_an_output_takes_a_secret(name):
    with pytest.raises(codec.CodecError, match=r"secret is not sent in an output.*exclude=True"):
        codec.encode({"logins": [Login()]}, name)


def test_an_output_with_a_secret_fails_its_task():
    (failure,) = testing.run(lambda _: [Login()], [0])
    assert (failure.code, "hunter2" in str(failure)) == ("invalid_output", False)


def test_a_serializer_reveals_a_secret_in_an_output():
    class Revealing(Login):
        @pydantic.field_serializer("word")
        def reveal(self, word):
            return word.get_secret_value()

    assert testing.run(lambda _: [Revealing()], [0]) == [{"user": "ann", "word": "hunter2"}]
