"""`Options` defines the task options. Whatever else names them must agree with it."""

import json
import re
from typing import Literal, get_type_hints

import pytest
import typer.main

from jitney.base.options import (
    ALIASES,
    GIVEN_TYPES,
    RULES,
    BulkOptions,
    JobOptions,
    Options,
    TaskOptions,
    decode_options,
    encode_options,
    read_options,
)
from jitney.cli.main import _app
from jitney.gateway.task_shapes import NewTask, NewTasks
from support.manual import PAGES

SPELLINGS = GIVEN_TYPES | {alias: GIVEN_TYPES[name] for alias, name in ALIASES.items()}
KEYWORDS = {
    name: list[str] | tuple[str, ...] | None if given == list[str] | None else given
    for name, given in SPELLINGS.items()
} | {"priority": Literal[RULES["priority"].choices] | None}
OF_JOBS = {name for name, rule in RULES.items() if rule.in_jobs}


def test_type_checkers_know_each_keyword_of_submit_many():
    assert get_type_hints(BulkOptions) == KEYWORDS


def test_type_checkers_know_each_keyword_of_submit():
    assert get_type_hints(TaskOptions) == KEYWORDS | {"id": str | None}


def test_type_checkers_know_each_keyword_of_a_job():
    assert get_type_hints(JobOptions) == {name: KEYWORDS[name] for name in OF_JOBS}


def test_the_wire_protocol_has_a_row_for_each_option():
    section = PAGES["wire-protocol.md"].read_text().split("## Tasks")[1].split("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (`.+?) \|", section, re.M))
    assert set(re.findall(r"`(\w+)`", first_cells)) == {"input", "id", *RULES, *ALIASES}


def test_the_page_on_jobs_names_the_options_of_a_job():
    (sentence,) = re.findall(r"A job takes the options [^.]*", PAGES["jobs.md"].read_text())
    assert set(re.findall(r"`(\w+)`", sentence)) == OF_JOBS


@pytest.mark.parametrize(("shape", "own"), [(NewTask, {"input", "id"}), (NewTasks, {"inputs"})])
def test_the_gateway_describes_each_option(shape, own):
    fields = shape.model_json_schema()["properties"]
    assert {name for name in fields.keys() - own if fields[name]["description"]} == {*SPELLINGS}


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("tenant", {"type": "string"}),
        ("priority", {"type": "string", "enum": ["high", "normal", "low"]}),
        ("size", {"type": "integer"}),
        ("delay", {"type": "number"}),
        ("streaming", {"type": "boolean"}),
        ("then", {"type": "array", "items": {"type": "string"}, "maxItems": 8}),
    ],
)
def test_the_gateway_gives_an_option_its_json_type(name, schema):
    assert NewTask.model_json_schema()["properties"][name]["anyOf"] == [schema, {"type": "null"}]


def test_submit_has_a_flag_for_each_option():
    command = typer.main.get_command(_app("submit")).commands["submit"]
    flags = {one.opts[0] for one in command.params if one.opts[0].startswith("--")}
    wanted = {"--" + name.replace("_", "-") for name in GIVEN_TYPES}
    assert flags - {"--id", "--redis-url", "--timeout"} == wanted


def test_the_flags_of_submit_reach_the_task(rig):
    flags = "--priority=low --tenant=t --size=2 --batch-key=k --reply-to=me --result-ttl=90"
    flags += " --stream --then=b --then=c --notify=n"
    rig.cli("submit", "q", "1", "--id=a", "--timeout=0", *flags.split())
    assert json.loads(rig.cli("task", "show", "q", "a").stdout)["options"] == {
        "codec": "msgpack",
        "priority": "low",
        "tenant": "t",
        "size": 2,
        "batch_key": "k",
        "reply_to": "me",
        "result_ttl": 90,
        "stream": True,
        "then": ["b", "c"],
        "notify": "n",
    }


def test_a_reply_name_keeps_a_space_that_is_not_ascii(rig):
    rig.queue().submit(1, reply_to="me\u3000").cancel()
    assert [result["status"] for result in rig.results(1, "me\u3000")] == ["cancelled"]


def test_stored_options_are_read_back_as_they_were():
    options = read_options([("then", '["b", "c"]'), ("tenant", "é"), ("ttl", "0")])
    assert decode_options(encode_options(options)) == Options(then=("b", "c"), tenant="é", ttl=0)
