"""A real Redis Cluster on loopback."""

import itertools

from .servers import free_port
from .waiting import until


def cluster_node(rig, *config):
    bus = free_port()
    server = rig.server(
        "cluster-enabled yes", f"cluster-port {bus}", "cluster-node-timeout 2000", *config
    )
    server.ask = lambda *words: server.redis.execute_command("CLUSTER", *words)
    server.id, server.bus = server.ask("MYID"), bus
    return server


def form_cluster(everyone):
    """The first three share the slots."""
    for number, one in enumerate(everyone[:3]):
        one.ask("ADDSLOTSRANGE", 5462 * number, min(5462 * number + 5461, 16383))
        one.ask("SET-CONFIG-EPOCH", number + 1)
    for one, other in itertools.combinations(everyone, 2):
        one.ask("MEET", "127.0.0.1", other.port, other.bus)
    until(lambda: all(b"cluster_state:ok" in one.ask("INFO") for one in everyone))
