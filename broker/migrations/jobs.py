"""Moves jobs. Their index, their metadata and their kept bytes stay as they are."""

import json
from typing import Any

import msgspec
from msgspec.structs import replace

from ...base.options import encode_options
from .. import entries
from ..payloads import Payloads
from ..results import FINAL, read_fields
from . import layout_1
from .steps import Steps

_GROWTH = "migration_growth"
"""A field of a job until its head is moved: how much larger its pages so far have become."""
_VERSIONS = "migration_versions"
"""Another such field: a JSON list of the model versions of its outputs so far."""
_DROPPED = ("terms", "page_bytes", "offset", "owed", "portion_ticket")
_JOB_COST, _RUN_COST = 100, 8
"""A job that has changed may have rows admitted."""


def move_jobs(steps: Steps) -> None:
    for members in steps.fields("ZSCAN", b"jobs"):
        for member in members:
            name = b"job:" + member.partition(b" ")[0]
            encoded = steps.read("HGET", steps.key(name), "head")
            head = msgspec.msgpack.decode(encoded) if encoded else {}
            if "terms" in head:
                _move_pages(steps, name, head)
                _move_results(steps, name, head)
                _move_head(steps, name, head)


def collect_results(steps: Steps) -> None:
    """Store with their jobs the results that lay in the reply stream which all jobs shared.

    An entry had their fields. Then came the lengths, the first id and the outputs of neighbouring
    rows, or else an empty value and each row's id and output.
    """
    name = b"results:" + layout_1.JOBS_REPLY
    for page in steps.stream(name):
        for stream_id, (fields, lengths, *flat) in page:
            status = read_fields(fields)["status"]
            for row_id, joined in zip(flat[::2], flat[1::2], strict=True):
                if status in FINAL and (route := layout_1.job_route(row_id)):
                    outputs = layout_1.split_joined(lengths, joined) if lengths else [joined]
                    change = {"kind": "job_results", "status": status} | route
                    steps.add(change, (fields, *Payloads.of(outputs)), _RUN_COST)
            steps.write("XDEL", steps.key(name), stream_id)
            steps.may_commit()


def _move_pages(steps: Steps, name: bytes, head: dict[str, Any]) -> None:
    """A page had its first row's number, its rows' lengths and their inputs, a line each."""
    old, new = steps.key(name + b":inputs"), steps.key(name + b":entries")
    # The first page's rows before `offset` have been admitted.
    skipped = 0 if steps.read("HEXISTS", steps.key(name), _GROWTH) else head.get("offset", 0)
    while page := steps.read("LINDEX", old, 0):
        first, lengths, joined = page.split(b"\n", 2)
        row, encoded = int(first) + skipped, []
        for inputs in entries.split(layout_1.split_joined(lengths, joined)[skipped:]):
            encoded.append(Payloads.of(inputs).encode(b"%d" % row))
            row += len(inputs)
        steps.write("RPUSH", new, *encoded)
        steps.write("HINCRBY", steps.key(name), _GROWTH, sum(map(len, encoded)) - len(page))
        steps.write("LTRIM", old, 1, -1)
        _keep_expiry(steps, head, steps.key(name), new)
        steps.commit()
        skipped = 0


def _move_results(steps: Steps, name: bytes, head: dict[str, Any]) -> None:
    """A run had its count of rows, their fields, their lengths and their outputs, a line each."""
    key, versions = steps.key(name), _versions(steps, name)
    for page in steps.fields("HSCAN", name):
        for row in filter(bytes.isdigit, page):
            _, fields, lengths, joined = page[row].split(b"\n", 3)
            run = Payloads.of(layout_1.split_joined(lengths, joined)).encode(fields)
            steps.write("HSET", key, b"r" + row, run)
            steps.write("HDEL", key, row)
            result = layout_1.read_fields(fields)
            version = result.get("model_version", "")
            if result["status"] == "ok" and version not in versions:
                versions.append(version)
                steps.write("HSET", key, _VERSIONS, json.dumps(versions))
            _keep_expiry(steps, head, key)
            steps.may_commit()


def _move_head(steps: Steps, name: bytes, old: dict[str, Any]) -> None:
    growth = int(steps.read("HGET", steps.key(name), _GROWTH) or 0)
    options = layout_1.terms_of(old["terms"]).options
    of_job = replace(options, result_ttl=old["ttl_ms"] / 1000 if "ttl_ms" in old else None)
    head = {field: value for field, value in old.items() if field not in _DROPPED} | {
        "options_json": encode_options(of_job).decode(),
        "row_options_json": encode_options(replace(of_job, notify="")).decode(),
        "unfed_bytes": old["page_bytes"] + growth,
        "bytes": old["bytes"] + growth,
    }
    match _versions(steps, name):
        case [version] if version:  # Its other rows must match; see lib/jobs/versions.lua.
            head |= {"model_version": version, "versions": {"0": version}}
    if old["state"] == "running":
        steps.reached.update(options.then, filter(None, [options.notify]))
    steps.write("HDEL", steps.key(name), _GROWTH, _VERSIONS)
    steps.add({"kind": "job", "head": head, "counted_bytes": old["bytes"]}, (), _JOB_COST)
    steps.may_commit()


def _versions(steps: Steps, name: bytes) -> list[str]:
    return list(json.loads(steps.read("HGET", steps.key(name), _VERSIONS) or "[]"))


def _keep_expiry(steps: Steps, head: dict[str, Any], *keys: bytes) -> None:
    """A key that a step makes anew must not outlast its job."""
    for key in keys if "expires" in head else ():
        steps.write("PEXPIREAT", key, head["expires"])
