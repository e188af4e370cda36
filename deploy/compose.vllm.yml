# docker compose -f docker-compose.yml -f deploy/compose.gpu.yml -f deploy/compose.vllm.yml up workers
# The worker runs one vLLM on each GPU, behind the queue chat. This example has not been run.
services:
  workers:
    build:
      context: .
      # jitney gets an environment of its own, so it changes none of vLLM's packages.
      dockerfile_inline: |
        FROM vllm/vllm-openai:v0.33.0
        COPY . /src
        RUN uv venv /opt/jitney \
            && uv pip install --python /opt/jitney/bin/python \
                --constraint /src/requirements.txt "/src[celery,proxy,tracing]" \
            && ln -s /opt/jitney/bin/jitney /usr/local/bin/jitney
        ENV HF_HOME=/models
        WORKDIR /app
        ENTRYPOINT []
    command:
      - jitney
      - worker
      - chat=proxy
      - --option
      - command=vllm serve ${JITNEY_MODEL:-Qwen/Qwen3-0.6B} --host 127.0.0.1 --port {port}
    environment:
      JITNEY_MODEL: ${JITNEY_MODEL:-Qwen/Qwen3-0.6B}
      JITNEY_MAX_BATCH_SIZE: ${JITNEY_MAX_BATCH_SIZE:-256}
    shm_size: 8gb # vLLM's processes talk through shared memory.
    volumes: ["vllm-models:/models"] # This image runs as root, and the usual one does not.
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9464/readyz')"]

volumes:
  vllm-models:
