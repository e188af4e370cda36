"""The settings of a queue that its scripts apply, whoever calls them. Its workers store them."""

import json
import math
import zlib

import msgspec

from ..config import QueueSettings
from ..config.built_ins import BUILT_INS, traits_of

TENANT_TABLES = {
    "tenant_rate_limits": "rate",
    "tenant_weights": "weight",
    "tenant_token_budgets": "tokens",
    "tenant_device_budgets_s": "device",
}
"""The settings that name tenants, each with the word that its fields in Redis begin with."""


class Limits(msgspec.Struct, frozen=True, omit_defaults=True):
    """What Redis holds of a queue's settings. Scripts read it as `q.limits`, less its defaults."""

    max_queue_size: int
    max_tenant_share: float
    max_batch_size: int
    max_input_bytes: int
    max_job_bytes: int
    max_tenant_job_bytes: int
    max_dead_bytes: int
    max_attempts: int
    result_ttl_ms: int
    dead_ttl_ms: int
    job_ttl_ms: int
    usage_ttl_ms: int
    celery: bool = False
    built_in: str = ""
    """Empty for a user's own handler."""
    oversize_advice: str = ""
    weighted: bool = False
    rate_limit: float | bool = False
    """False if there is none."""
    tenant_rates: bool = False
    tenant_settings_crc: int = 0
    """The settings that name tenants are stored apart. This makes equal limits mean equal ones."""
    provisional: bool = False
    """They are those of a worker that is still loading."""
    refuses_mixed_versions: bool = False
    budget_period: str | None = None
    """None unless a tenant has a budget."""
    cache_ttl_ms: int = 0
    """This and the next are 0 if the cache is off."""
    max_cache_bytes: int = 0


def limits_of(settings: QueueSettings, celery: bool = False, provisional: bool = False) -> Limits:
    has_budgets = settings.tenant_token_budgets or settings.tenant_device_budgets_s
    return Limits(
        max_queue_size=settings.max_queue_size,
        max_tenant_share=settings.max_tenant_share,
        max_batch_size=settings.max_batch_size,
        max_input_bytes=settings.max_input_bytes,
        max_job_bytes=settings.max_job_bytes,
        max_tenant_job_bytes=settings.max_tenant_job_bytes,
        max_dead_bytes=settings.max_dead_bytes,
        max_attempts=settings.max_attempts,
        result_ttl_ms=round(settings.result_ttl_s * 1000),
        dead_ttl_ms=round(settings.dead_ttl_s * 1000),
        job_ttl_ms=round(settings.job_ttl_s * 1000),
        usage_ttl_ms=round(settings.usage_ttl_s * 1000),
        budget_period=settings.budget_period if has_budgets else None,
        celery=celery,
        built_in=settings.handler if settings.handler in BUILT_INS else "",
        oversize_advice=traits_of(settings.handler).oversize_advice,
        weighted=bool(settings.tenant_weights),
        rate_limit=settings.rate_limit or False,
        tenant_rates=bool(settings.tenant_rate_limits),
        tenant_settings_crc=zlib.crc32(encode_tenant_settings(settings)),
        provisional=provisional,
        refuses_mixed_versions=settings.refuses_mixed_versions,
        cache_ttl_ms=math.ceil(1000 * (settings.cache_ttl_s or 0)) if settings.caches else 0,
        max_cache_bytes=settings.max_cache_bytes if settings.caches else 0,
    )


def decode_limits(stored: bytes) -> Limits:
    return msgspec.json.decode(stored, type=Limits)


def encode_tenant_settings(settings: QueueSettings) -> bytes:
    """The fields and values of the hash `tenant_settings`, as a flat JSON list."""
    flat = [
        word
        for setting, start in TENANT_TABLES.items()
        for tenant, value in getattr(settings, setting).items()
        for word in (f"{start} {tenant}", str(value))
    ]
    return json.dumps(flat).encode()
