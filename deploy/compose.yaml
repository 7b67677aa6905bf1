# A cluster on one machine. No port is published, and its network is internal.
#
#     export DATA=/path/to/directory RUN_AS=$(id -u):$(id -g)
#     docker compose -f deploy/compose.yaml up --build --detach
#     docker compose -f deploy/compose.yaml run --rm distlearn \
#         fit train.zarr --x X --y y --output model.distlearn --scheduler tcp://scheduler:8786

name: distlearn

x-node: &node
  image: distlearn
  pull_policy: never
  user: ${RUN_AS:-1000}
  working_dir: /data
  volumes:
    - ${DATA:?Set DATA to the directory that holds the store}:/data:ro

services:
  scheduler:
    <<: *node
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: dask scheduler --host scheduler --no-dashboard --dashboard-address 127.0.0.1:0

  worker:
    <<: *node
    command: >-
      dask worker tcp://scheduler:8786 --nthreads ${THREADS:-2}
      --no-dashboard --dashboard-address 127.0.0.1:0
    depends_on: [scheduler]
    restart: on-failure
    deploy:
      replicas: ${WORKERS:-2}
      resources:
        limits:
          memory: ${MEMORY:-4g}

  distlearn:
    <<: *node
    entrypoint: distlearn
    profiles: [command]
    depends_on: [worker]
    volumes:
      - ${DATA}:/data

networks:
  default:
    internal: true
