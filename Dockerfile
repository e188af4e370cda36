# One image for workers, the exporter, the gateway and Flower. Its torch runs on CPUs and on
# NVIDIA GPUs.
FROM python:3.11.13-slim-bookworm

COPY requirements.txt /src/
RUN pip install --no-cache-dir --constraint /src/requirements.txt torch sentence-transformers flower
COPY . /src
RUN pip install --no-cache-dir --constraint /src/requirements.txt "/src[all]" \
    && useradd --create-home --uid 1000 jitney \
    && install --directory --owner jitney /app /models

USER 1000
ENV HF_HOME=/models HOME=/home/jitney
VOLUME /models
WORKDIR /app
CMD ["jitney", "worker", "embed"]
