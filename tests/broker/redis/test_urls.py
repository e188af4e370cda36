"""Redis URLs, which are only parsed here, and never connected to."""

import re
import traceback
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitney import JitneyError
from jitney.bridge.servers import Server
from jitney.broker.redis.topology import Topology
from jitney.config import ConfigError

SECRET = re.compile("zq|907", re.IGNORECASE)
PASSWORDS = st.lists(st.sampled_from(["zq", "907", *"#/?@:&=,;[]%+ \\\té"]), max_size=8).map(
    "".join
)
PLACES = st.sampled_from(
    [
        "redis://user:{}@127.0.0.1:6379/0",
        "rediss://:{}@localhost",
        "redis://:{}@[::1]?db=1",
        "redis://localhost/0?password={}",
        "redis+cluster://:{}@127.0.0.1:1,127.0.0.1:2",
        "redis+sentinel://user:{}@127.0.0.1:1,127.0.0.1/mine/0",
        "redis+sentinel://127.0.0.1/mine?sentinel_password={}&db=1",
        "unix://:{}@/run/redis.sock",
    ]
)
OPTIONS = "db socket_timeout socket_read_size max_connections protocol retry connection_class host"
OPTIONS += " port path ssl_cert_reqs ssl_min_version ssl_include_verify_flags encoding_errors x"
PIECES = st.sampled_from(
    [*"#/?@:&=,[]%.-01²\0\udcff", "%00", "nan", "host", "x" * 5000, "1" * 5000]
    + [f"{mark}{name}=" for name in OPTIONS.split() for mark in "?&"]
)
SCHEMES = st.sampled_from(["redis", "rediss", "unix", "redis+sentinel", "redis+cluster", "x"])


def all_that_is_shown(url):
    shown = ""
    for read in (Topology, lambda url: Server("celery_broker_url", url, "")):
        try:
            shown += read(url).shown
        except (ConfigError, JitneyError) as error:
            assert len(str(error)) < 300  # noqa: PT017
            shown += "".join(traceback.format_exception(error.with_traceback(None)))
    return shown


@settings(max_examples=600)
@given(PLACES, PASSWORDS)
def test_a_password_is_never_shown_nor_taken_for_a_host(place, password):
    url = place.format(password)
    assert not SECRET.search(all_that_is_shown(url))
    try:
        options = Topology(url).options
    except ConfigError:
        return
    where = options.get("host") or options["path"]
    assert where in ("127.0.0.1", "localhost", "::1", "/run/redis.sock")


@given(PLACES, PASSWORDS.filter(bool))
def test_any_password_works_once_it_is_percent_encoded(place, password):
    parsed = Topology(place.format(quote(password, safe="")))
    assert password == (parsed.sentinel_login["password"] or parsed.options["password"])


@settings(max_examples=600)
@given(SCHEMES, st.lists(PIECES, max_size=7))
def test_any_text_is_read_or_briefly_refused(scheme, pieces):
    assert len(all_that_is_shown(f"{scheme}://{''.join(pieces)}")) < 10_000


@pytest.mark.parametrize(
    "url",
    [
        "redis://user:123#pw@127.0.0.1:6379/0",
        "redis://user:123?pw@127.0.0.1:6379/0",
        "redis://user:123?p=w@127.0.0.1:6379/0",
        "redis+sentinel://user:123/pw@127.0.0.1",
        "redis://127.0.0.1?password=p#w",
        "redis://127.0.0.1?password=p&w",
        "redis://127.0.0.1,password=pw",
        "unix://:p/w@/run/redis.sock",
    ],
)
def test_a_url_that_can_be_read_in_two_ways_is_refused(url):
    with pytest.raises(ConfigError, match="percent-encode"):
        Topology(url)


@pytest.mark.parametrize(
    "tail",
    ["?socket_timeout=nan", "?socket_timeout=0", "?credential_provider=x", "..b", "%00", "/²"],
)
def test_what_would_crash_or_mislead_on_connecting_is_refused(tail):
    with pytest.raises(ConfigError):
        Topology(f"redis://a{tail}")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://me:p@ss:w@localhost/2/", {"password": "p@ss:w", "host": "localhost", "db": 2}),
        ("redis://localhost?username=me@work&password=p@ss", {"password": "p@ss"}),
        (" REDIS://my_host:/\n", {"host": "my_host"}),
        ("redis://my_host:1#note", {"host": "my_host", "port": 1}),
        ("redis://", {}),
        ("redis://[fe80::1%25lo]:1?health_check_interval=5&", {"port": 1}),
        ("rediss://localhost?ssl_cert_reqs=none&ssl_ca_certs=a@b", {"ssl_ca_certs": "a@b"}),
        ("unix:///run/redis@1.sock?db=2", {"path": "/run/redis@1.sock", "db": 2}),
    ],
)
def test_a_url_with_one_reading_is_read(url, expected):
    assert expected.items() <= Topology(url).options.items()
