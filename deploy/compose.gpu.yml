# docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up workers
# A worker starts one instance on each GPU that it sees.
services:
  workers:
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
