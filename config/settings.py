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
    """Settings that are read together. The docstring of a field is the help of its flag."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class ClientSettings(_Group):
    """What producers and workers both need."""

    redis_url: str = Field(default="redis://127.0.0.1:6379/0", repr=False)
    """Where Redis is: redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://."""
    redis_retry_s: Amount = 10
    """How long a client's call is retried once Redis is unreachable."""
    redis_outage_s: Amount = 60
    """How long a waiting caller, or a stopping worker with results in hand, sits out an outage."""
    min_replicas: Annotated[int, Field(ge=0)] = 0
    """Replicas that must have a task before submit returns."""
    celery: bool = False
    """Take Celery messages, and appear in Flower."""
    celery_broker_url: str | None = Field(default=None, repr=False)
    """Celery's broker, a Redis. Default: Celery's own setting, else redis_url."""
    secrets_dir: Path | None = None
    """A folder of files named jitney_SETTING, each with that setting's value."""


class Settings(ClientSettings):
    """What holds for a whole worker."""

    embedded_redis: bool = False
    """Start a persistent Redis at redis_url, which is on loopback or a Unix socket."""
    allow_volatile_redis: bool = False
    """Serve on a Redis that can lose accepted tasks, by a restart or by evicting keys."""
    data_dir: Path = Path(".jitney")
    """Where the embedded Redis keeps its files."""
    name: Annotated[str, AfterValidator(check_name)] = Field(
        default_factory=lambda: f"{socket.gethostname()}-{os.getpid()}"
    )
    """The worker's name. Default: host and process id."""
    lease_s: Annotated[float, Field(ge=0.2, le=1e6)] = 10
    """A worker that is silent for this long is dead."""
    require_gpu: bool = False
    """Stop the start if a queue that names no instances would fall back to cpu."""
    device_resources: Amounts = {}
    """What each device offers, as NAME=AMOUNT. Default: the largest single demand."""
    max_loaded: Count | None = None
    """The most loaded instances on one device. With it, queues load when they have work."""
    max_swap_wait_s: Amount = 30
    """The longest that a busy queue keeps one with waiting tasks off a device."""
    reload: bool = False
    """For development: reload a handler when its source changes."""
    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Serve /metrics, /healthz and /readyz on this port."""
    metrics_host: str = "127.0.0.1"
    """The address that they are served on."""
    celery_result_backend: str | None = Field(default=None, repr=False)
    """Celery's result backend, a Redis. Default: Celery's own setting, else redis_url."""
    celery_app: str | None = None
    """With celery: your Celery app, as module:attribute, for its servers, routes and errbacks."""
    celery_task_events: bool = True
    """With celery: tell Flower of each task. Worker events are always sent."""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(lower)] = (
        "info"
    )
    """debug, info, warning or error."""
    log_format: Annotated[Literal["auto", "json", "console"], BeforeValidator(lower)] = "auto"
    """json, console, or auto: console on a terminal."""


class QueueSettings(_Group):
    """What may differ from queue to queue."""

    handler: str = ""
    """module:attribute, or a built-in's name."""
    instances: Annotated[tuple[str, ...], BeforeValidator(parse_devices)] = ()
    """Devices, separated by commas; one may repeat. Default: each visible GPU, else cpu."""
    model: str | None = None
    """Passed to the handler's constructor."""
    model_version: Annotated[Version | None, BeforeValidator(number_as_text)] = None
    """What results say that they came from. Default: derived from a built-in's files."""
    mixed_versions: Annotated[Literal["refuse", "allow"] | None, BeforeValidator(lower)] = None
    """refuse or allow two model versions at once. Default: refuse for embed, rerank."""
    idle_unload_s: Positive | None = None
    """Instances end after this long without work, and return with the next task."""
    options: Annotated[dict[str, Any], BeforeValidator(table)] = Field(default={}, repr=False)
    """KEY=VALUE, passed to the handler's constructor. VALUE is JSON, or else text."""
    max_batch_size: Count = 32
    """The most that the sizes in a batch add up to. On GPUs: 256 for embed, 64 for rerank."""
    batch_wait_timeout_ms: Amount = 0
    """How long the oldest task may wait for its batch to fill."""
    latency_target_ms: Positive | None = None
    """The 95th percentile of latency to aim at for the highest priority in use."""
    preferred_batch_sizes: Annotated[tuple[Count, ...], BeforeValidator(items)] = ()
    """Sizes that leave at once, separated by commas."""
    concurrency: Annotated[Count, Field(le=MAX_CONCURRENCY)] = 1
    """The batches that one instance of an async def handler runs at once."""
    preprocess: str | None = None
    """A function of one input: module:function, or a method of the handler's class."""
    postprocess: str | None = None
    """A function of one output, named likewise."""
    hook_threads: Annotated[Count, Field(le=1024)] = 4
    """How many calls of preprocess and postprocess run at once in an instance."""
    max_queue_size: Count = 1_000_000
    """Admitted tasks that have not started; more are refused."""
    max_tenant_share: Annotated[float, Field(gt=0, le=1)] = 1
    """The part of max_queue_size that one tenant may fill."""
    tenant_weights: Amounts = {}
    """TENANT=WEIGHT; a tenant that is not named has weight 1."""
    rate_limit: Positive | None = None
    """The most size that starts each second, over all workers."""
    tenant_rate_limits: Amounts = {}
    """TENANT=RATE, the same for one tenant. The tenant * stands for each other one."""
    tenant_token_budgets: Annotated[dict[str, Tokens], BeforeValidator(table)] = {}
    """TENANT=TOKENS that it may use in a period, prompts included. * is each other tenant."""
    tenant_device_budgets_s: Annotated[dict[str, Amount], BeforeValidator(table)] = {}
    """TENANT=SECONDS of device time that it may use in a period. * is each other tenant."""
    budget_period: Annotated[Literal["month", "day"], BeforeValidator(lower)] = "month"
    """month or day, in UTC."""
    resources: Amounts = {}
    """What one batch holds on its device, as NAME=AMOUNT."""
    weight: Positive = 1
    """This queue's share of the turns, when queues wait for the same resources."""
    celery_tasks: Annotated[tuple[str, ...], BeforeValidator(items)] = ()
    """With celery: the task names that this queue's handler stands for, separated by commas."""
    max_attempts: Count = Field(default_factory=lambda own: traits_of(own["handler"]).max_attempts)
    """How often a task may crash or raise Retry. Default: 3; for webhook, 3 days' worth."""
    retry_backoff_s: Amount = 1
    """The longest wait before a second attempt; it doubles with each further one."""
    batch_timeout_s: Positive = 600
    """An instance that spends this long in one call of its handler is replaced."""
    load_timeout_s: Positive = 3600
    """A load of the handler that takes longer has failed."""
    result_ttl_s: Positive = 3600
    """How long results and ids are kept."""
    cache_ttl_s: Annotated[Positive, Field(le=1e9)] | None = None
    """How long a successful result answers for an equal input. Default: no cache."""
    max_cache_bytes: Annotated[Count, Field(ge=1024)] = 256 * 2**20
    """The room in Redis for such results."""
    dead_ttl_s: Positive = 7 * 24 * 3600
    """How long dead letters are kept."""
    max_dead_bytes: Annotated[int, Field(ge=0, le=2**53)] = 256 * 2**20
    """The room for dead letters, which are failed tasks with their inputs. 0 keeps none."""
    usage_ttl_s: Positive = 400 * _DAY_S
    """How long a day's totals by tenant are kept after that day."""
    job_ttl_s: Positive = _JOB_TTL_S
    """How long a job is kept after it ends."""
    max_job_bytes: Count = 2**30
    """The most that a job's encoded inputs add up to, and also its outputs."""
    max_tenant_job_bytes: Count = 8 * 2**30
    """The most that one tenant's jobs store together. Jobs without a tenant have no such cap."""
    max_input_bytes: Annotated[Count, Field(le=MAX_INPUT_BYTES)] = 16 * 2**20
    """The largest encoded input."""
    max_output_bytes: Annotated[Count, Field(le=500 * 2**20)] = 64 * 2**20
    """The largest encoded output."""
    dtype: Annotated[Dtype | None, BeforeValidator(lower)] = None
    """Built-in models: float32, bfloat16, float16, int8 on a CPU, or auto to suit the device."""
    max_num_tokens: Count = 2048
    """generate: the most tokens that one step computes."""
    capacity_policy: Annotated[
        Literal["guaranteed_no_evict", "max_utilization", "static_batch"], BeforeValidator(lower)
    ] = "guaranteed_no_evict"
    """generate: guaranteed_no_evict, max_utilization or static_batch."""
    enable_block_reuse: bool = True
    """generate: keep computed blocks, for later prompts that start the same way."""
    enable_prefix_aware_scheduling: bool = True
    """generate: hold back duplicate prefixes, and charge no cached token to a step's budget."""
    tokens_per_block: Annotated[Count, Field(le=4096)] = 16
    """generate: the tokens in one block of the cache."""
    max_cache_tokens: Count | None = None
    """generate: a cap on the cache. Default: what the device's free memory allows."""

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
    """The bearer token. A key is required unless the gateway listens on loopback."""
    tenant_keys: Annotated[dict[str, _Keys], BeforeValidator(table_of_texts)] = Field(
        default={}, repr=False
    )
    """TENANT=KEY: bearer tokens that each act as one tenant, at no more than normal priority."""
    max_body_bytes: Count = 32 * 2**20
    """The largest request body."""
    max_connections: Count = 10_000
    """A request on a connection past so many gets a 503."""
    job_ttl_s: Positive = _JOB_TTL_S
    """How long an uploaded file is kept."""
    max_tenant_file_bytes: Count = 2 * 2**30
    """The most that one tenant's uploaded files store together."""
    redis_retry_s: Amount = 2
    """Shorter than a client's, since a request holds a thread while it is retried."""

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
