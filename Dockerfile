# One image for workers, the exporter, the gateway and Flower. Its torch runs on CPUs and on
# NVIDIA GPUs.
FROM python:3.11.13-slim-bookworm

# Triton and torch.compile build their kernels at run time, with a C and a C++ compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc g++ libc6-dev \
    && rm -r /var/lib/apt/lists/*

COPY requirements.txt /src/
RUN pip install --no-cache-dir --constraint /src/requirements.txt torch sentence-transformers flower
# .dockerignore lets only the package through.
COPY . /src
RUN pip install --no-cache-dir --constraint /src/requirements.txt "/src[all]" \
    && useradd --create-home --uid 1000 jitney \
    && install --directory --owner jitney /app /models

USER 1000
ENV HF_HOME=/models HOME=/home/jitney
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin
VOLUME /models
WORKDIR /app
CMD ["jitney", "worker", "embed"]
