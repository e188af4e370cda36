# `docker compose up workers` serves tasks; `docker compose up` adds the monitoring.
# docs/deployment.md explains the variables.
name: jitney

x-redis-url: &redis-url redis://${REDIS_PASSWORD:+:${REDIS_PASSWORD}@}redis:6379/0

x-jitney: &jitney
  build: .
  init: true
  restart: unless-stopped
  depends_on:
    redis:
      condition: service_healthy

services:
  redis:
    image: redis:8.8.0-alpine # scripts/get-redis.sh gets this version for the tests.
    entrypoint: [sh, /start-redis.sh, docker-entrypoint.sh] # It adds maxmemory and the password.
    command: redis-server --appendonly yes --appendfsync everysec --maxmemory-policy noeviction
    environment:
      REDIS_MAXMEMORY: ${REDIS_MAXMEMORY:-}
      REDIS_PASSWORD: ${REDIS_PASSWORD:-}
    restart: unless-stopped
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data", "./deploy/start-redis.sh:/start-redis.sh:ro"]
    healthcheck:
      test: REDISCLI_AUTH=$$REDIS_PASSWORD redis-cli ping 2>&1 | grep PONG
      interval: 2s
      start_period: 5m

  workers:
    <<: *jitney
    command: jitney worker ${HANDLERS:-embed}
    environment:
      JITNEY_REDIS_URL: *redis-url
      JITNEY_CELERY: "true"
      JITNEY_METRICS_HOST: 0.0.0.0
      JITNEY_METRICS_PORT: "9464"
      JITNEY_BATCH_WAIT_TIMEOUT_MS: ${JITNEY_BATCH_WAIT_TIMEOUT_MS:-5}
      JITNEY_MAX_BATCH_SIZE: ${JITNEY_MAX_BATCH_SIZE:-}
      JITNEY_MODEL: ${JITNEY_MODEL:-}
      JITNEY_DTYPE: ${JITNEY_DTYPE:-}
      HF_TOKEN: # For private and gated models, if set.
      OTEL_EXPORTER_OTLP_ENDPOINT: # Turns tracing on, if set.
    volumes:
      - ${HANDLERS_DIR:-./examples}:/app:ro
      - models:/models
    # A running batch may take batch_timeout_s, and its results redis_outage_s more.
    stop_grace_period: 11m
    healthcheck: &ready
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9464/readyz')"]
      interval: 10s
      start_period: 10m

  exporter:
    <<: *jitney
    command: jitney exporter
    environment:
      JITNEY_REDIS_URL: *redis-url
      JITNEY_CELERY: "true"
      JITNEY_METRICS_HOST: 0.0.0.0
      JITNEY_METRICS_PORT: "9464"
    healthcheck: *ready

  # It needs a key, so it starts only when named: JITNEY_API_KEY=... docker compose up gateway
  gateway:
    <<: *jitney
    profiles: [gateway]
    command: jitney gateway --host 0.0.0.0 --port 8000
    environment:
      JITNEY_REDIS_URL: *redis-url
      JITNEY_API_KEY: ${JITNEY_API_KEY:-}
      JITNEY_TENANT_KEYS: ${JITNEY_TENANT_KEYS:-}
      OTEL_EXPORTER_OTLP_ENDPOINT:
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s

  flower:
    <<: *jitney
    command: celery flower --address=0.0.0.0 --port=5555
    environment:
      CELERY_BROKER_URL: *redis-url
      CELERY_RESULT_BACKEND: *redis-url
      FLOWER_BASIC_AUTH: # USER:PASSWORD, if set; Flower's buttons work only behind a login.
    ports: ["127.0.0.1:5555:5555"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:5555/healthcheck')"]
      interval: 10s

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    depends_on: [exporter]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]
      interval: 10s

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    depends_on: [prometheus]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/jitney.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/jitney.yml:ro
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/jitney.yml:ro
      - ./deploy/grafana/dashboard.json:/etc/grafana/dashboards/jitney.json:ro
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]
      interval: 10s

volumes:
  models:
  prometheus:
  redis:
