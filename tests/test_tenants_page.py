"""Follows docs/tenants.md as the operator of a shared service would."""

import json
from pathlib import Path

import httpx2

from jitney.config import load_worker
from support.manual import follow
from support.waiting import until


def test_the_page_on_a_shared_service(rig):
    rig.worker("embed=support.handlers:Scripted", "other=support.handlers:Scripted")
    with follow("tenants.md", rig, {"JITNEY_API_KEY=$OPERATOR_KEY ": ""}) as page:
        page.environment["JITNEY_API_KEY"] = "operator"
        _, listed = page.sh("jitney key create")
        made = json.loads(Path("acme.json").read_text())
        assert json.loads(listed)["id"] == made["id"]
        url, headers = f"http://127.0.0.1:{page.gateway_port}", {}
        headers["Authorization"] = f"Bearer {made['key']}"
        with httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as web:
            assert [one["id"] for one in web.get("/v1/models").json()["data"]] == ["embed"]

            assert web.post("/queues/embed/tasks?wait=60", json={"input": "a"}).status_code == 200

            page.environment["KEY_ID"] = made["id"]
            page.sh("jitney key revoke")
            until(lambda: web.get("/v1/models").status_code == 401)

        table, daily = page.sh("jitney usage")
        columns = page.text("prompt_tokens  ").splitlines()[0].split()
        assert table.split()[: len(columns) + 3] == [*columns, "embed", "acme", "1"]
        assert [*json.loads(daily)] == ["day", *columns]

        page.save("jitney.toml", "[queues.embed]")
        settings = load_worker(["embed"], {}).queues["embed"]
        assert settings.tenant_token_budgets == {"acme": 500_000_000, "*": 1_000_000}
