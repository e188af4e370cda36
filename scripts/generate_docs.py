"""Writes the generated parts of docs/settings.md and docs/reference.md, from the code.

A part stands between `<!-- generated: NAME -->` and `<!-- end -->`. All else is written by hand.
"""

import inspect
import re
import sys
from functools import cache
from pathlib import Path

import griffe
import typer.main

import jitney
from jitney import testing
from jitney.base.options import GIVEN_TYPES, RULES
from jitney.broker.estimates import Estimate
from jitney.broker.jobs import JobStatus
from jitney.cli.main import _app
from jitney.config import ClientSettings, GatewaySettings, QueueSettings, Settings

DOCS = Path(__file__).resolve().parent.parent / "docs"
PAGES = (DOCS / "settings.md", DOCS / "reference.md")

_PART = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_GROUPS = (ClientSettings, Settings, QueueSettings, GatewaySettings)
_CODE = re.compile(r"--\w[\w-]*|''|[^\s,(]*[_=*/{][^\s,]*(?<![.:;'])(?<!'s)|\b\w+:\w[\w:,]*\w")
"""What a plain help text shows as code: flags, and words with a sign, such as max_loaded."""
_UNITS = (("_bytes", 2**30, "GiB"), ("_bytes", 2**20, "MiB"), ("_s", 86400, "days"))


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def marked_up(text):
    """Plain text as Markdown. What is in a code span already stays as it is."""
    pieces = text.split("`")
    pieces[::2] = [_CODE.sub(r"`\g<0>`", piece) for piece in pieces[::2]]
    return "`".join(pieces)


def shown_default(name, value):
    if isinstance(value, bool):
        return "on" if value else "off"
    if not isinstance(value, int | float):
        return f"`{value}`" if value else "none"
    for suffix, size, unit in _UNITS:
        if name.endswith(suffix) and value >= size:
            return f"{value / size:g} {unit}"
    return f"{value:,}"


def settings_table(group):
    rows = []
    for name in inspect.get_annotations(group):  # Without the inherited ones.
        field = group.model_fields[name]
        summary, _, more = field.description.partition("\n\n")
        summary, _, default = " ".join(summary.split()).partition(" Default: ")
        default = marked_up(default.rstrip(".")) or shown_default(name, field.default)
        rows.append([f"`{name}`", default, f"{marked_up(summary)} {more}"])
    return table(["setting", "default", "meaning"], rows)


@cache
def commands():
    """Each command that does something, by its words, as in `jitney job submit`."""

    def below(words, command):
        for name, one in command.commands.items():
            is_group = hasattr(one, "commands")
            yield from below(f"{words} {name}", one) if is_group else [(f"{words} {name}", one)]

    return dict(below("jitney", typer.main.get_command(_app(""))))


def commands_table():
    rows = [
        [f"[`{words}`](#{words.replace(' ', '-')})", marked_up(one.help.partition("\n\n")[0])]
        for words, one in commands().items()
    ]
    return table(["command", "what it does"], rows)


def is_setting(parameter):
    """Whether a flag has the name and the meaning of a setting, which is then described once."""
    fields = [group.model_fields.get(parameter.name) for group in _GROUPS]
    sentences = tuple(" ".join(one.description.split()).split(". ")[0] for one in fields if one)
    return parameter.name == "redis_url" or (parameter.help or "").startswith(sentences)


def command_section(words, command):
    usage, rows, settings = [words], [], []
    for one in command.params:
        about = marked_up(one.help or "")
        if one.param_type_name == "argument":
            name = (one.metavar or one.name.upper()).strip(" .")
            name = re.sub(r"^\[(\w+)[ .]*\]$", r"\1", name) + (" ..." if one.nargs < 0 else "")
            usage.append(name if one.required else f"[{name}]")
            rows += [[f"`{name}`", about]] if about else []
        elif one.hidden:
            continue
        elif is_setting(one):
            settings.append(f"`{one.opts[0]}`")
        else:
            if choices := one.type_descriptor.choices:
                about += f" It is one of {', '.join(f'`{choice}`' for choice in choices)}."
            value = one.metavar or "VALUE"
            names = [name if one.is_flag else f"{name} {value}" for name in one.opts]
            if one.required:
                usage.append(names[0])
            elif one.default not in (None, False):
                about += f" Default: `{one.opts[0] if one.is_flag else one.default}`."
            rows.append([", ".join(f"`{name}`" for name in names + one.secondary_opts), about])
    parts = [f"### {words}", f"`{' '.join(usage)}`", marked_up(command.help)]
    if rows:
        parts.append(table(["argument or flag", "meaning"], rows))
    if words == "jitney worker":
        parts.append(
            "Each setting of [a worker](#for-a-worker) or [a queue](#for-a-queue) is a flag."
        )
    elif settings and settings != ["`--redis-url`"]:
        parts.append(f"It takes these settings as flags: {', '.join(settings)}.")
    return "\n\n".join(parts)


@cache
def source_of(thing):
    """A class or function as griffe reads it, which keeps annotations as they are written."""
    file = Path(sys.modules[thing.__module__].__file__)
    return griffe.visit(thing.__module__, file, file.read_text())[thing.__name__]


def signature(name, function):
    text = function.signature(return_type=function.name != "__init__", name=name)
    return "`" + re.sub(r"(?<=\()self(, )?", "", text) + "`"


def class_section(cls):
    """A class, with each of its public members that has a docstring."""
    own = [source_of(one) for one in reversed(cls.__mro__) if one.__module__.startswith("jitney")]
    members = {name: member for one in own for name, member in one.members.items()}
    parts = [f"## {cls.__name__}", inspect.getdoc(cls)]
    if cls is jitney.Queue:  # Only a queue is built by its user.
        parts += [signature("Queue", members["__init__"]), members["__init__"].docstring.value]
    if cls.__name__.startswith("Async"):  # Its docstring points to its blocking twin.
        members = {}
    for name, member in members.items():
        if member.docstring and not name.startswith("_"):
            shown = (
                signature(name, member) if member.is_function else f"`{name}: {member.annotation}`"
            )
            parts += [f"### {cls.__name__}.{name}", shown, member.docstring.value]
    return "\n\n".join(parts)


def dict_section(cls):
    keys = source_of(cls).attributes.items()
    rows = [[f"`{name}`", f"`{one.annotation}`", one.docstring.value] for name, one in keys]
    head = ["key", "type", "meaning"]
    return f"## {cls.__name__}\n\n{inspect.getdoc(cls)}\n\n{table(head, rows)}"


def function_section(function):
    name = f"testing.{function.__name__}"
    return f"### {name}\n\n{signature(name, source_of(function))}\n\n{inspect.getdoc(function)}"


def options_table():
    rows = [
        [f"`{name}`", "yes" if RULES[name].in_jobs else "no", marked_up(RULES[name].about)]
        for name in GIVEN_TYPES
    ]
    return table(["option", "for jobs", "meaning"], rows)


def errors_table(errors):
    rows = [[f"`{one.__name__}`", f"`{one.__base__.__name__}`", one.__doc__] for one in errors]
    return table(["error", "derives from", "meaning"], rows)


def parts():
    """The text of each generated part, by its name."""
    public = [getattr(jitney, name) for name in jitney.__all__]
    errors = sorted(
        (one for one in public if issubclass(one, Exception)),
        key=lambda one: one is not jitney.JitneyError,
    )
    first = [jitney.Queue, jitney.Task, jitney.Job]
    classes = first + [getattr(jitney, f"Async{one.__name__}") for one in first]
    assert {*classes, *errors} == {*public}, "give the new public name a place in the reference"
    joined = "\n\n".join
    return {group.__name__: settings_table(group) for group in _GROUPS} | {
        "commands": joined(
            [commands_table(), *(command_section(*one) for one in commands().items())]
        ),
        "classes": joined(
            [*map(class_section, classes), *map(dict_section, (JobStatus, Estimate))]
        ),
        "options": options_table(),
        "errors": errors_table(errors),
        "testing": joined(function_section(getattr(testing, name)) for name in testing.__all__),
    }


def up_to_date(page):
    """The page's text, with its generated parts as the code has them."""
    texts = parts()
    return _PART.sub(lambda found: f"{found[1]}\n{texts[found[2]]}\n\n{found[3]}", page.read_text())


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(up_to_date(page))
