#!/bin/sh
# Runs the command of the compose file's Redis, and adds its maxmemory and its password.
# Without a maxmemory, Redis would grow until the kernel killed it, and never say redis_full.
set -eu

# Half of the memory: results go past the limit, and rewriting the append-only file takes a fork.
if [ -z "${REDIS_MAXMEMORY:-}" ]; then
    memory=$(($(awk '/^MemTotal:/ {print $2}' /proc/meminfo) * 1024))
    for file in memory.max memory/memory.limit_in_bytes; do
        limit=$(cat "${CGROUP_ROOT:-/sys/fs/cgroup}/$file" 2>/dev/null) || continue
        if [ "$limit" != max ] && [ "$limit" -lt "$memory" ]; then
            memory=$limit
        fi
    done
    REDIS_MAXMEMORY=$((memory / 2))
fi

case ${REDIS_PASSWORD:-} in
*[!A-Za-z0-9._~-]*)
    echo "error: REDIS_PASSWORD goes into URLs, so it may have only letters, digits and ._~-;" \
        "make one with: openssl rand -hex 24" >&2
    exit 1
    ;;
--*)
    echo "error: REDIS_PASSWORD cannot begin with --, which Redis would take for a flag" >&2
    exit 1
    ;;
esac

# Redis replaces its command line as it starts, so `ps` does not go on showing the password.
exec "$@" --maxmemory "$REDIS_MAXMEMORY" --requirepass "${REDIS_PASSWORD:-}"
