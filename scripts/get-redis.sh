#!/bin/sh
# Get a Redis server if PATH has none. A conda-forge build stays inside the checkout, so it is
# preferred to the system's package manager.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }

if has redis-server || has valkey-server; then
    exit 0
fi

# The tests run on the version that docker-compose.yml deploys.
version=$(sed -n 's/^ *image: redis:\([0-9.]*\).*/\1/p' "$(dirname "$0")/../docker-compose.yml")

for conda in micromamba mamba conda; do
    if has "$conda"; then
        echo "No Redis server is on PATH: installing conda-forge's into .tools/redis with $conda."
        exec "$conda" create --yes --quiet --prefix "$PWD/.tools/redis" \
            --override-channels --channel conda-forge "redis-server=$version"
    fi
done

if has apt-get; then
    echo "No Redis server is on PATH: installing the system's with apt-get, which may also start it."
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update --quiet
    exec $sudo apt-get install --yes --quiet redis-server
fi

if has brew; then
    echo "No Redis server is on PATH: installing one with Homebrew."
    exec brew install redis
fi

echo "error: put redis-server (7.0 or later) or valkey-server on PATH, and run this again" >&2
exit 1
