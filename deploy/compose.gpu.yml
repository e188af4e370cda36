# docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up workers
# A worker starts one instance on each GPU that it sees, and stops if it can use none.
services:
  workers:
    environment:
      JITNEY_REQUIRE_GPU: "true"
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
