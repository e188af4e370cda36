"""Every setting, once. Flags and their help are made from these fields."""

import os
import re
import socket
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ..base.names import KEY_TENANT, KEY_TENANT_RULE, check_name
from .built_ins import BUILT_INS, traits_of
from .values import (
    Amount,
    Amounts,
    Count,
    Positive,
    Tokens,
    Version,
    items,
    lower,
    number_as_text,
    parse_devices,
    table,
    table_of_texts,
)

MAX_INPUT_BYTES = 500 * 2**20
"""The highest max_input_bytes. Redis drops a connection that sends over 512 MiB in one piece."""

_DAY_S = 24 * 3600
_JOB_TTL_S = 7 * _DAY_S
MAX_CONCURRENCY = 1024
Dtype = Literal["auto", "float32", "bfloat16", "float16", "int8"]
_Keys = Annotated[tuple[str, ...], Field(min_length=1)]


class _Group(BaseModel):
    """Settings that are read together.

    The first paragraph of a field's docstring is the help of its flag, and may end in "Default:
    ...". The whole docstring goes into docs/settings.md, so later paragraphs may have Markdown.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class ClientSettings(_Group):
    """What producers and workers both need."""

    redis_url: str = Field(default="redis://127.0.0.1:6379/0", repr=False)
    """Where Redis is: redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://.

    Its password is never logged. See [Connecting](reliability.md#connecting).
    """
    redis_retry_s: Amount = 10
    """How long a client keeps retrying a call while Redis cannot be reached."""
    redis_outage_s: Amount = 60
    """How long a caller that waits for a result, or a stopping worker that still has results to
    store, waits for Redis to come back.
    """
    min_replicas: Annotated[int, Field(ge=0)] = 0
    """How many Redis replicas must have a task before submit returns."""
    celery: bool = False
    """Take Celery messages, and appear in Flower.

    With it, `jitney status` and the exporter also count the messages in [Celery's](celery.md)
    lists.
    """
    celery_broker_url: str | None = Field(default=None, repr=False)
    """The Redis that is Celery's broker. Default: Celery's own setting, else redis_url."""
    secrets_dir: Path | None = None
    """A folder of files named jitney_SETTING, each with that setting's value.

    See [Secret files](#secret-files).
    """


class Settings(ClientSettings):
    """What holds for a whole worker."""

    embedded_redis: bool = False
    """Start a persistent Redis at redis_url, which must be on loopback or a Unix socket.

    The worker runs the `redis-server` or `valkey-server` on `PATH`, and stops it at the end. It may
    use half of the host's or the container's memory. Every user of the host can reach loopback; to
    shut them out, put a password in `redis_url`, or use `unix:///PATH`.
    """
    allow_volatile_redis: bool = False
    """Serve on a Redis that can lose accepted tasks, by a restart or by evicting keys.

    See [Redis settings](reliability.md#redis-settings).
    """
    data_dir: Path = Path(".jitney")
    """The folder in which the embedded Redis keeps its files. Only its owner can read it."""
    name: Annotated[str, AfterValidator(check_name)] = Field(
        default_factory=lambda: f"{socket.gethostname()}-{os.getpid()}"
    )
    """The worker's name, which no other live worker may have. Default: host and process id.

    Each queue's instances are named `NAME/0`, `NAME/1` and so on.
    """
    lease_s: Annotated[float, Field(ge=0.2, le=1e6)] = 10
    """A worker that is silent for this long counts as dead, and its tasks return to the queue."""
    require_gpu: bool = False
    """Refuse to start if a queue that names no instances would fall back to the CPU.

    The error says [why the GPU cannot be used](gpu.md#when-the-gpu-cannot-be-used).
    """
    device_resources: Amounts = {}
    """What each device offers to the queues that share it, as NAME=AMOUNT. Default: the most that
    any one queue asks for.

    A queue asks with `resources`.
    """
    max_loaded: Count | None = None
    """The most instances that are loaded on one device at a time.

    With it, a queue's model [loads when the queue has work](models.md#five-models-on-one-gpu).
    """
    max_swap_wait_s: Amount = 30
    """With max_loaded: the longest that a busy queue keeps another, which has tasks waiting, off a
    device.
    """
    reload: bool = False
    """Reload a handler when its source changes. This is meant for development."""
    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Serve /metrics, /healthz and /readyz on this port.

    See [Monitoring](monitoring.md).
    """
    metrics_host: str = "127.0.0.1"
    """The address on which the metrics are served."""
    celery_result_backend: str | None = Field(default=None, repr=False)
    """The Redis that is Celery's result backend. Default: Celery's own setting, else redis_url."""
    celery_app: str | None = None
    """With celery: your Celery app, as module:attribute.

    A child process imports it, for its servers, settings, routes and error callbacks.
    """
    celery_task_events: bool = True
    """With celery: tell Flower of each task. Events about the worker are always sent."""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(lower)] = (
        "info"
    )
    """The least severe events that are logged: debug, info, warning or error."""
    log_format: Annotated[Literal["auto", "json", "console"], BeforeValidator(lower)] = "auto"
    """The log's format: json, console, or auto, which is console on a terminal and else json.

    Times are in UTC.
    """


class QueueSettings(_Group):
    """What may differ from queue to queue."""

    handler: str = ""
    """The handler, as module:attribute or a built-in's name. Default: the table's name.

    It can be set only in `jitney.toml`; on the command line it is an argument.
    """
    instances: Annotated[tuple[str, ...], BeforeValidator(parse_devices)] = ()
    """The device of each instance, separated by commas. Default: each visible NVIDIA GPU, else cpu.

    A device is `cpu`, `cuda:N`, `xpu:N` or `mps`. Name one twice to run two instances on it.
    """
    model: str | None = None
    """The model's name or folder, which is passed to the handler's constructor."""
    model_version: Annotated[Version | None, BeforeValidator(number_as_text)] = None
    """The version that results carry. Default: derived from a built-in's files, else none.

    It has up to 200 characters, with no spaces or braces. See [Versions](models.md#versions).
    """
    mixed_versions: Annotated[Literal["refuse", "allow"] | None, BeforeValidator(lower)] = None
    """Whether to refuse or allow two model versions that serve the queue at once. Default: refuse
    for embed and rerank, else allow.
    """
    idle_unload_s: Positive | None = None
    """Instances end after this long without work, and load again for the next task."""
    options: Annotated[dict[str, Any], BeforeValidator(table)] = Field(default={}, repr=False)
    """A further argument of the handler's constructor. VALUE is JSON, or else text.

    Its flag is `--option KEY=VALUE`, once for each. The pages of [`embed` and `rerank`](embed.md),
    [`generate`](generation.md), [`pipeline`](pipeline.md), [`proxy`](proxy.md) and
    [`webhook`](jobs.md#webhooks) list their options.
    """
    max_batch_size: Count = 32
    """The most tasks in a batch, where a task with a size counts that many times.

    On GPUs the default is 256 for `embed` and 64 for `rerank`.
    """
    batch_wait_timeout_ms: Amount = 0
    """How long the oldest task may wait for its batch to fill."""
    latency_target_ms: Positive | None = None
    """The 95th percentile of latency to aim at for the highest priority in use.

    The worker meets it by [shortening the batches](scheduling.md#a-latency-target) of lower
    priorities.
    """
    preferred_batch_sizes: Annotated[tuple[Count, ...], BeforeValidator(items)] = ()
    """Batch sizes that start without waiting for more tasks, separated by commas."""
    concurrency: Annotated[Count, Field(le=MAX_CONCURRENCY)] = 1
    """How many batches one instance of an async def handler runs at once, up to 1,024.

    A value above 1 is refused for any other handler, and together with `resources`.
    """
    preprocess: str | None = None
    """A function that prepares one input: module:function, or a method of the handler's class.

    It is not for `generate`. See [Handlers](handlers.md).
    """
    postprocess: str | None = None
    """A function that finishes one output, named in the same way as preprocess."""
    hook_threads: Annotated[Count, Field(le=1024)] = 4
    """How many calls of preprocess and postprocess run at once in an instance."""
    max_queue_size: Count = 1_000_000
    """The most tasks that have been admitted and have not started. Further ones are refused.

    Delayed tasks count, and so do those that a worker has taken but not started.
    """
    max_tenant_share: Annotated[float, Field(gt=0, le=1)] = 1
    """The part of max_queue_size that one tenant may fill."""
    tenant_weights: Amounts = {}
    """Each tenant's share of the device time, as TENANT=WEIGHT. Default: 1 each.

    See [Tenants](scheduling.md#tenants).
    """
    rate_limit: Positive | None = None
    """The most tasks that start each second, over all workers. A task counts as its size.

    See [Rate limits](scheduling.md#rate-limits).
    """
    tenant_rate_limits: Amounts = {}
    """A rate limit for each tenant, as TENANT=RATE. The name * stands for each other tenant."""
    tenant_token_budgets: Annotated[dict[str, Tokens], BeforeValidator(table)] = {}
    """The tokens that a tenant may use in a period, prompts included, as TENANT=TOKENS. The name *
    stands for each other tenant.

    It is only for `embed`, `rerank`, `generate` and `proxy`. See [Budgets](tenants.md#budgets).
    """
    tenant_device_budgets_s: Annotated[dict[str, Amount], BeforeValidator(table)] = {}
    """The device time that a tenant may use in a period, as TENANT=SECONDS. The name * stands for
    each other tenant.
    """
    budget_period: Annotated[Literal["month", "day"], BeforeValidator(lower)] = "month"
    """The period of the budgets: month or day, in UTC."""
    resources: Amounts = {}
    """What one batch holds on its device while it runs, as NAME=AMOUNT.

    Queues whose batches do not fit into `device_resources` together [take
    turns](scheduling.md#several-queues-on-one-device).
    """
    weight: Positive = 1
    """This queue's share of the turns, when queues wait for the same resources."""
    celery_tasks: Annotated[tuple[str, ...], BeforeValidator(items)] = ()
    """With celery: the task names that this queue's handler stands for, separated by commas.

    A queue that the app shares among several tasks, such as its default one, needs this.
    """
    max_attempts: Count = Field(default_factory=lambda own: traits_of(own["handler"]).max_attempts)
    """How many attempts a task gets if it crashes or raises Retry. Default: 3; for webhook 118,
    which last three days.
    """
    retry_backoff_s: Amount = 1
    """The longest wait after a task's first Retry. It doubles with each further one.

    It grows to at most 300 seconds, or 3,600 for `webhook`, and jitter takes off up to half.
    """
    batch_timeout_s: Positive = 600
    """An instance that spends this long in one call of its handler is replaced.

    An async handler's call is cancelled instead. `preprocess` counts towards the time once the
    batch has started, and `postprocess` gets as long again.
    """
    load_timeout_s: Positive = 3600
    """A load of the handler that takes longer than this has failed.

    Downloading the model counts. It holds for the first load, for `jitney scale` and `jitney
    reload`, and for an instance that replaces another.
    """
    result_ttl_s: Positive = 3600
    """How long a task's result and id are kept after it ends."""
    cache_ttl_s: Annotated[Positive, Field(le=1e9)] | None = None
    """How long a successful result also answers for an equal input. Default: no cache.

    See [The cache](cache.md).
    """
    max_cache_bytes: Annotated[Count, Field(ge=1024)] = 256 * 2**20
    """The room in Redis for cached results, at least 1,024."""
    dead_ttl_s: Positive = 7 * 24 * 3600
    """How long a failed task is kept with its input, as a dead letter.

    See [Failures](failures.md).
    """
    max_dead_bytes: Annotated[int, Field(ge=0, le=2**53)] = 256 * 2**20
    """The room in Redis for dead letters. With 0, none are kept."""
    usage_ttl_s: Positive = 400 * _DAY_S
    """How long the tenants' usage of a day is kept after that day."""
    job_ttl_s: Positive = _JOB_TTL_S
    """How long a job is kept after it ends."""
    max_job_bytes: Count = 2**30
    """The most that a job's encoded inputs may add up to. Its outputs may take as much again."""
    max_tenant_job_bytes: Count = 8 * 2**30
    """The most that one tenant's jobs may store in the queue. Jobs without a tenant are exempt."""
    max_input_bytes: Annotated[Count, Field(le=MAX_INPUT_BYTES)] = 16 * 2**20
    """The largest input, once it is encoded. It can be raised to 500 MiB."""
    max_output_bytes: Annotated[Count, Field(le=500 * 2**20)] = 64 * 2**20
    """The largest output, once it is encoded. It can be raised to 500 MiB.

    The chunks that a task streams may take as much again.
    """
    dtype: Annotated[Dtype | None, BeforeValidator(lower)] = None
    """The precision of a built-in model: float32, bfloat16, float16, or int8 on a CPU. Default:
    auto.

    `auto` means `float32` on a CPU. Elsewhere it means the model's own precision, or `float16` for
    [`embed` and `rerank`](embed.md). `--option dtype=...` does the same, and the two must not
    differ.
    """
    max_num_tokens: Count = 2048
    """For generate: the most tokens that one step computes."""
    capacity_policy: Annotated[
        Literal["guaranteed_no_evict", "max_utilization", "static_batch"], BeforeValidator(lower)
    ] = "guaranteed_no_evict"
    """For generate: guaranteed_no_evict, max_utilization or static_batch.

    It says when a sequence may start, and what happens when the cache is full. See [Text
    generation](generation.md).
    """
    enable_block_reuse: bool = True
    """For generate: keep computed blocks of the cache for later prompts that start the same way."""
    enable_prefix_aware_scheduling: bool = True
    """For generate: let a prompt wait for another that is computing the same start, and do not
    count cached tokens against max_num_tokens.
    """
    tokens_per_block: Annotated[Count, Field(le=4096)] = 16
    """For generate: the tokens in one block of the cache, up to 4,096."""
    max_cache_tokens: Count | None = None
    """For generate: the most tokens in the cache. Default: what the device's free memory allows."""

    @model_validator(mode="after")
    def _preferred_sizes_fit(self) -> Self:
        if (largest := max(self.preferred_batch_sizes, default=0)) > self.max_batch_size:
            raise ValueError(
                f"preferred_batch_sizes has {largest}, above max_batch_size {self.max_batch_size}"
            )
        return self

    @model_validator(mode="after")
    def _generation_takes_no_turns(self) -> Self:
        if self.generates and self.resources:
            raise ValueError(
                "resources does not apply to generate, which holds its memory all the time; "
                "cap that with max_cache_tokens"
            )
        return self

    @model_validator(mode="after")
    def _generation_needs_no_target(self) -> Self:
        if self.generates and self.latency_target_ms:
            raise ValueError(
                "latency_target_ms does not apply to generate, where a request of a higher "
                "priority takes the place of a running one at once"
            )
        return self

    @model_validator(mode="after")
    def _target_outlasts_the_wait(self) -> Self:
        if self.latency_target_ms and self.batch_wait_timeout_ms >= self.latency_target_ms:
            raise ValueError(
                "batch_wait_timeout_ms must be below latency_target_ms, "
                "since an urgent task may wait that long for its batch to fill"
            )
        return self

    @model_validator(mode="after")
    def _batches_can_overlap(self) -> Self:
        if self.generates and (self.has_hooks or self.concurrency > 1):
            raise ValueError(
                "preprocess, postprocess and concurrency do not apply to generate, "
                "which runs up to max_batch_size sequences token by token"
            )
        if self.unbatched and (self.concurrency > 1 or self.max_batch_size > MAX_CONCURRENCY):
            raise ValueError(
                f"{self.handler} runs max_batch_size tasks at once; set that, "
                f"to at most {MAX_CONCURRENCY}, and not concurrency"
            )
        if self.resources and self.batches_at_once > 1:
            raise ValueError(
                "resources gives an instance a turn for one batch, so it cannot go with "
                f"{self.batches_at_once} batches at once; drop one of the two"
            )
        return self

    @model_validator(mode="after")
    def _usage_outlasts_the_period(self) -> Self:
        has_budgets = self.tenant_token_budgets or self.tenant_device_budgets_s
        if has_budgets and self.budget_period == "month" and self.usage_ttl_s < 30 * _DAY_S:
            raise ValueError(
                "a month's budget is checked against the usage of all its days, "
                f"so usage_ttl_s must be at least {30 * _DAY_S}"
            )
        return self

    @model_validator(mode="after")
    def _one_dtype(self) -> Self:
        option = self.options.get("dtype", self.dtype)
        if self.handler in BUILT_INS and self.dtype not in (None, option):
            raise ValueError(f"dtype is {self.dtype}, but the option dtype differs; keep one")
        return self

    @property
    def built_in_options(self) -> dict[str, Any]:
        """The built-in handlers take dtype as a setting or as an option."""
        return self.options | ({"dtype": self.dtype} if self.dtype else {})

    @property
    def generates(self) -> bool:
        return traits_of(self.handler).generates

    @property
    def unbatched(self) -> bool:
        return traits_of(self.handler).unbatched

    @property
    def refuses_mixed_versions(self) -> bool:
        if self.mixed_versions:
            return self.mixed_versions == "refuse"
        return not traits_of(self.handler).outputs_mix

    @property
    def caches(self) -> bool:
        return bool(self.cache_ttl_s) and not traits_of(self.handler).has_effects

    @property
    def is_remote(self) -> bool:
        return traits_of(self.handler).remote

    @property
    def starts_server(self) -> bool:
        return self.is_remote and "command" in self.options

    @property
    def needs_device(self) -> bool:
        return self.starts_server or not self.is_remote

    @property
    def batches_at_once(self) -> int:
        return self.max_batch_size if self.unbatched else self.concurrency

    @property
    def has_hooks(self) -> bool:
        return bool(self.preprocess or self.postprocess)

    def to_json(self) -> str:
        """For model_validate_json, in an instance."""
        return self.model_dump_json(exclude_defaults=True)


class GatewaySettings(ClientSettings):
    """What only the HTTP gateway needs."""

    api_key: str | None = Field(default=None, repr=False)
    """The operator's bearer token. The gateway needs a key unless it listens on loopback.

    `JITNEY_API_KEY` or a secret file keeps it out of `ps`.
    """
    tenant_keys: Annotated[dict[str, _Keys], BeforeValidator(table_of_texts)] = Field(
        default={}, repr=False
    )
    """Bearer tokens that each act as one tenant, at no more than normal priority.

    They are written as `TENANT=KEY`, and `ui=A,ui=B` gives the tenant `ui` two keys. See
    [Keys](tenants.md#keys).
    """
    max_body_bytes: Count = 32 * 2**20
    """The largest request body."""
    max_connections: Count = 10_000
    """The most open connections. A request on a further one gets a 503."""
    job_ttl_s: Positive = _JOB_TTL_S
    """How long an uploaded file is kept."""
    max_tenant_file_bytes: Count = 2 * 2**30
    """The most that one tenant's uploaded files may take together."""
    redis_retry_s: Amount = 2
    """How long a request is retried while Redis cannot be reached."""

    @property
    def key_owners(self) -> list[tuple[str | None, str]]:
        """Each key with its tenant, or with None if it is the operator's."""
        operator = [] if self.api_key is None else [(None, self.api_key)]
        tenants = [(name, key) for name, keys in self.tenant_keys.items() for key in keys]
        return [*operator, *tenants]

    @model_validator(mode="after")
    def _keys_tell_callers_apart(self) -> Self:
        for tenant in self.tenant_keys:
            # The name is not quoted: in a pair written the wrong way round, it is the key.
            if not KEY_TENANT.fullmatch(tenant):
                raise ValueError(f"tenant_keys: a name must be {KEY_TENANT_RULE}")
        keys = [key for _, key in self.key_owners]
        if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
            raise ValueError("a key in api_key or tenant_keys is empty, or not plain ASCII text")
        if len(set(keys)) < len(keys):
            raise ValueError("the keys in api_key and tenant_keys must all differ")
        return self
