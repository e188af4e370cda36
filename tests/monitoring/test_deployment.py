"""The deployment files, run with the real tools wherever that needs no Docker engine."""

import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sysconfig
import urllib.parse
import urllib.request
from pathlib import Path

import psutil
import pytest
import redis
import yaml
from celery import Celery

from jitney.config import load_worker
from support.celery_rig import Flower
from support.programs import needs
from support.rig import ROOT, SCRIPTED
from support.scraping import HTTP, get, metric
from support.servers import PROGRAM, free_port
from support.waiting import until

DEPLOY = ROOT / "deploy"


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def compose(*files, **variables):
    flags = [part for file in ("docker-compose.yml", *files) for part in ("--file", ROOT / file)]
    command = [
        "docker-compose",
        *flags,
        "--env-file",
        os.devnull,
        "--profile",
        "*",
        "config",
        "--format",
        "json",
    ]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@needs("docker-compose")
def test_the_compose_files_are_valid_and_safe():
    services = compose("deploy/compose.gpu.yml", HANDLERS="a=m:f b=m:g")
    for name, service in services.items():
        assert service["healthcheck"]["test"], name
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+", service["image"])
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}
        assert all(
            os.path.exists(v["source"]) for v in service.get("volumes", []) if v["type"] == "bind"
        )
    workers = services["workers"]
    assert workers["command"] == ["jitney", "worker", "a=m:f", "b=m:g"]
    assert workers["depends_on"].keys() == {"redis"}
    assert not {"ports", "container_name"} & workers.keys(), "either would stop --scale"
    assert workers["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def settings_of(command, environment, monkeypatch):
    """What a worker makes of a container's command and environment."""
    for name, value in environment.items():
        monkeypatch.setenv(name, value or "")
    handlers = list(itertools.takewhile(lambda part: part[0] != "-", command[2:]))
    rest = command[2 + len(handlers) :]
    flags = {
        flag[2:].replace("-", "_"): value for flag, value in zip(rest[::2], rest[1::2], strict=True)
    }
    if "option" in flags:
        flags["options"] = [flags.pop("option")]
    return load_worker(handlers, flags)


@needs("docker-compose")
@pytest.mark.parametrize(
    ("variables", "dtypes"),
    [
        ({}, {"embed": None}),
        ({"JITNEY_DTYPE": "bfloat16"}, {"embed": "bfloat16"}),
        ({"HANDLERS": "generate own=m:f"}, {"generate": None, "own": None}),
        ({"HANDLERS": "a=embed", "JITNEY_DTYPE": "float16"}, {"a": "float16"}),
    ],
)
def test_the_gpu_compose_file_requires_every_gpu_but_no_dtype(variables, dtypes, monkeypatch):
    workers = compose("deploy/compose.gpu.yml", HF_TOKEN="secret", **variables)["workers"]
    config = settings_of(workers["command"], workers["environment"], monkeypatch)
    assert (config.settings.require_gpu, config.unknown_variables) == (True, [])
    assert {name: queue.dtype for name, queue in config.queues.items()} == dtypes
    assert not any(queue.instances or queue.options for queue in config.queues.values())
    assert workers["environment"]["HF_TOKEN"] == "secret"


@needs("docker-compose")
def test_the_vllm_compose_file_starts_its_model_on_loopback_on_every_gpu(monkeypatch):
    files = "deploy/compose.gpu.yml", "deploy/compose.vllm.yml"
    workers = compose(*files, JITNEY_MODEL="own/model")["workers"]
    config = settings_of(workers["command"], workers["environment"], monkeypatch)
    chat = config.queues["chat"]
    assert chat.options == {"command": "vllm serve own/model --host 127.0.0.1 --port {port}"}
    assert (chat.model, chat.needs_device, config.settings.require_gpu) == ("own/model", True, True)


def manifest():
    return list(yaml.safe_load_all((DEPLOY / "kubernetes/jitney.yml").read_text()))


def mount_secret(pod, folder, **secret):
    """Lay out the pod's Secret as the kubelet does. Returns its container's variables."""
    (container,), (volume,) = pod["containers"], [one for one in pod["volumes"] if "secret" in one]
    (mount,) = [one for one in container["volumeMounts"] if one["name"] == volume["name"]]
    assert volume["secret"]["secretName"] == "jitney"
    (folder / "..2026_01_01").mkdir(parents=True)
    (folder / "..data").symlink_to("..2026_01_01")
    for item in volume["secret"]["items"]:
        (folder / "..data" / item["path"]).write_text(secret[item["key"].replace("-", "_")])
        (folder / item["path"]).symlink_to(f"..data/{item['path']}")
    values = {one["name"]: one.get("value", "") for one in container["env"]}
    return {name: value.replace(mount["mountPath"], str(folder)) for name, value in values.items()}


@pytest.mark.parametrize("deployment", [0, 1], ids=["workers", "exporter"])
def test_the_kubernetes_pods_find_redis_through_their_mounted_secret(rig, deployment):
    pod = manifest()[deployment]["spec"]["template"]["spec"]
    variables = mount_secret(pod, rig.folder / "secrets", redis_url=rig.url)
    assert "JITNEY_REDIS_URL" not in variables
    rig.queue("known").submit("x")
    done = rig.cli("status", "--json", JITNEY_REDIS_URL="", **variables)
    assert json.loads(done.stdout)["queues"]["known"]["waiting"] == 1


def test_the_kubernetes_workers_require_their_gpu_in_half_precision(monkeypatch, tmp_path):
    workers, *_ = manifest()
    (container,) = workers["spec"]["template"]["spec"]["containers"]
    variables = {one["name"]: one for one in container["env"]}
    values = mount_secret(workers["spec"]["template"]["spec"], tmp_path, redis_url="redis://r")
    config = settings_of(container["command"], values, monkeypatch)
    assert (config.settings.require_gpu, config.unknown_variables) == (True, [])
    assert (config.queues["embed"].dtype, config.queues["embed"].instances) == (None, ())
    assert variables["HF_TOKEN"]["valueFrom"]["secretKeyRef"]["optional"] is True


def test_the_kubernetes_workers_update_with_no_spare_gpu():
    workers, *_ = manifest()
    assert workers["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}


@pytest.mark.parametrize("deployment", [0, 1], ids=["workers", "exporter"])
def test_every_kubernetes_container_has_requests(deployment):
    (container,) = manifest()[deployment]["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["requests"].keys() == {"cpu", "memory"}


def test_the_kubernetes_workers_keep_models_in_a_volume_that_all_of_them_share():
    workers, _, claim, _ = manifest()
    pod = workers["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    (cache,) = [one["value"] for one in container["env"] if one["name"] == "HF_HOME"]
    (name,) = [one["name"] for one in container["volumeMounts"] if one["mountPath"] == cache]
    (volume,) = [one for one in pod["volumes"] if one["name"] == name]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]


def redis_command(service, port):
    """Its entrypoint and command, without the image's own script, which only changes the user."""
    shell, script, _ = service["entrypoint"]
    (source,) = [one["source"] for one in service["volumes"] if one["target"] == script]
    flags = [*service["command"][1:], "--bind", "127.0.0.1", "--port", str(port)]
    return [shell, source, PROGRAM, *flags]


@contextlib.contextmanager
def compose_redis(service, port, **variables):
    """The Redis service, once its own health check passes."""
    environment = os.environ | service["environment"] | variables
    environment["PATH"] = f"{Path(PROGRAM).parent}{os.pathsep}{os.environ['PATH']}"
    check = service["healthcheck"]["test"][1].replace("$$", "$")
    check = check.replace("redis-cli", f"{Path(PROGRAM).name.replace('server', 'cli')} -p {port}")

    def is_healthy():
        assert process.poll() is None
        done = subprocess.run(["sh", "-c", check], env=environment, capture_output=True)
        return done.returncode == 0

    with running(redis_command(service, port), env=environment) as process:
        until(is_healthy)
        yield process


def maxmemory_of_compose(cgroup_files, **variables):
    for name, text in cgroup_files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"{text}\n")
    service, port = compose(**variables)["redis"], free_port()
    with compose_redis(service, port, CGROUP_ROOT="."), redis.Redis("127.0.0.1", port) as client:
        return client.info("memory")["maxmemory"]


@needs("docker-compose")
@pytest.mark.parametrize(
    "files", [{}, {"memory.max": "max"}, {"memory/memory.limit_in_bytes": 9223372036854771712}]
)
def test_the_compose_redis_may_use_half_of_the_host(files):
    assert maxmemory_of_compose(files) == psutil.virtual_memory().total // 2


@needs("docker-compose")
@pytest.mark.parametrize("file", ["memory.max", "memory/memory.limit_in_bytes"])
def test_the_compose_redis_may_use_half_of_a_smaller_container(file):
    assert maxmemory_of_compose({file: 2**28}) == 2**27


@needs("docker-compose")
def test_a_variable_sets_the_maxmemory_of_the_compose_redis():
    assert maxmemory_of_compose({}, REDIS_MAXMEMORY="64mb") == 2**26


@needs("docker-compose")
def test_with_a_password_the_compose_redis_refuses_those_who_lack_it():
    service, port = compose(REDIS_PASSWORD="hunter2")["redis"], free_port()
    with compose_redis(service, port) as process, redis.Redis("127.0.0.1", port) as stranger:
        assert "hunter2" not in " ".join(psutil.Process(process.pid).cmdline())
        with pytest.raises(redis.AuthenticationError):
            stranger.ping()


@needs("docker-compose")
@pytest.mark.parametrize("password", ["a/b", "a%41", "a b", "--save"])
def test_a_password_that_would_be_misread_stops_the_compose_redis(password):
    service = compose(REDIS_PASSWORD=password)["redis"]
    options = {"env": os.environ | service["environment"], "capture_output": True, "timeout": 60}
    done = subprocess.run(redis_command(service, free_port()), **options)
    assert (done.returncode, done.stderr[:21]) == (1, b"error: REDIS_PASSWORD")


@needs("docker-compose")
def test_with_no_password_the_compose_urls_have_no_login():
    assert compose()["workers"]["environment"]["JITNEY_REDIS_URL"] == "redis://redis:6379/0"


def test_the_tests_get_the_version_of_redis_that_compose_deploys(tmp_path):
    image = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["redis"]["image"]
    (tmp_path / "micromamba").symlink_to(shutil.which("echo"))
    for program in ("sed", "dirname"):
        (tmp_path / program).symlink_to(shutil.which(program))
    command = [shutil.which("sh"), ROOT / "scripts/get-redis.sh"]
    asked = subprocess.check_output(command, env={"PATH": tmp_path}, text=True).split()[-1]
    assert image == f"redis:{asked.removeprefix('redis-server=')}-alpine"


@needs("docker-compose")
def test_each_service_runs_natively_to_a_served_task(rig):
    services = compose(JITNEY_API_KEY="key", REDIS_PASSWORD="hunter2")
    ports = {name: free_port() for name in ("redis", "workers", "exporter", "gateway", "flower")}
    address = f"127.0.0.1:{ports['redis']}"
    url = f"redis://:hunter2@{address}/0"

    def here(name, text):
        """Loopback and a free port stand in for the container's network."""
        text = text.replace("redis:6379", address).replace("0.0.0.0", "127.0.0.1")
        return re.sub(r"\b(9464|8000|5555)\b", str(ports[name]), text)

    def is_healthy(name):
        check = [here(name, part) for part in services[name]["healthcheck"]["test"][1:]]
        return subprocess.run(check, env=base, capture_output=True).returncode == 0

    base = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    with contextlib.ExitStack() as stack:
        stack.enter_context(compose_redis(services["redis"], ports["redis"]))
        for name in ports.keys() - {"redis"}:
            own = {
                key: here(name, value)
                for key, value in services[name]["environment"].items()
                if value
            }
            command = [here(name, part) for part in services[name]["command"]]
            stack.enter_context(running(command, env=base | own))
        # Flower misses the events that are sent before it listens.
        until(lambda: Flower(ports["flower"]).workers(), 200)

        with Celery(broker=url, backend=url, set_as_current=False) as app:
            sent = app.send_task("embed", args=["hello"], queue="embed")
            vector, task_id = sent.get(200), sent.id
            del sent
        for name in ports.keys() - {"redis"}:
            until(lambda name=name: is_healthy(name), what=f"{name} to be healthy")
        request = urllib.request.Request(
            f"http://127.0.0.1:{ports['gateway']}/v1/embeddings",
            json.dumps({"model": "embed", "input": "hello"}).encode(),
            {"Authorization": "Bearer key", "Content-Type": "application/json"},
        )
        with HTTP.open(request) as response:
            assert json.load(response)["data"][0]["embedding"] == pytest.approx(vector, abs=1e-6)
        assert len(vector) == 384
        until(lambda: metric(ports["exporter"], "queue_instances", queue="embed") == 1)
        until(lambda: "SUCCESS" in get(ports["flower"], f"/task/{task_id}")[1])


@needs("prometheus")
def test_prometheus_scrapes_a_busy_worker_and_every_query_has_data(rig):
    worker_port, port = free_port(), free_port()
    rig.worker(SCRIPTED, "spell=support.handlers:spell", metrics_port=worker_port)
    config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    discovery = config["scrape_configs"][0]["dns_sd_configs"][0]
    assert (discovery["names"], discovery["port"]) == (["workers"], 9464)
    config["scrape_configs"] = [
        {"job_name": "jitney", "static_configs": [{"targets": [f"127.0.0.1:{worker_port}"]}]}
    ]
    config["global"]["scrape_interval"], config["rule_files"] = "1s", [str(DEPLOY / "alerts.yml")]
    (rig.folder / "prometheus.yml").write_text(yaml.safe_dump(config))

    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    (group,) = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"]
    *_, scaler = manifest()
    queries = {target["expr"] for panel in panels for target in panel["targets"]}
    # An alert has data only while it fires, so ask for what it compares.
    rules = [rule["expr"].removeprefix("absent") for rule in group["rules"]]
    queries |= {rule.replace(" > ", " > bool ") for rule in rules}
    queries.add(scaler["spec"]["triggers"][0]["metadata"]["query"].replace("embed", "q"))

    def results(query):
        status, body = get(port, "/api/v1/query?" + urllib.parse.urlencode({"query": query}))
        return json.loads(body)["data"]["result"] if status == 200 else []

    def load_and_ask():
        assert list(queue.map(list("abc" * 50))) == list("ABC" * 50)
        assert list(spell.submit("a b", stream=True).stream()) == ["A", "B"]
        return results("rate(jitney_time_to_first_token_seconds_count[1m]) > 0")

    queue, spell = rig.queue(), rig.queue("spell")
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    flags.append("--scrape.discovery-reload-interval=100ms")  # Or the first scrape waits 5 s.
    with running(["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]):
        until(load_and_ask)
        until(lambda: results("jitney_queue_arrivals_per_second and jitney_queue_done_per_second"))
        assert [query for query in queries if not results(query)] == []
    subprocess.run(["promtool", "check", "config", DEPLOY / "prometheus.yml"], check=True)
    exposed = get(worker_port, "/metrics")[1]
    subprocess.run(["promtool", "check", "metrics"], input=exposed.encode(), check=True)
