# Start the one service that suits the machine: docker compose up -d jetpack6. docs/deployment.md has the steps.
name: edgeface

x-common: &common
  pull_policy: never # the images are built here; one of that name in a registry would be a stranger's
  init: true
  restart: unless-stopped
  stop_grace_period: 75s # open tracks are settled, and pending excerpts are made, first
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits: { core: 0 } # core dumps would hold faces
  tmpfs: [/tmp]
  logging: { driver: local } # rotates, unlike the default
  volumes:
    - ./edgeface.toml:/etc/edgeface/edgeface.toml:ro
    - ./models:/models:ro
    - data:/var/lib/edgeface
    - cache:/var/cache/edgeface

x-nvidia: &nvidia
  <<: *common
  runtime: nvidia
  # Named, so that a GPU that goes missing stops the service instead of slowing it.
  command: [run, --config, /etc/edgeface/edgeface.toml, --metrics, "9464", --log, json, --device, tensorrt]

x-jetson: &jetson
  <<: *nvidia
  group_add: ["${RENDER_GID:-104}"] # the host's group render: getent group render

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile

services:
  cpu:
    <<: *common
    profiles: [cpu]
    image: edgeface:cpu
    build: { <<: *build, args: { IMAGE: cpu } }
  gpu:
    <<: *nvidia
    profiles: [gpu]
    image: edgeface:gpu
    build: { <<: *build, args: { IMAGE: gpu } }
  jetpack6:
    <<: *jetson
    profiles: [jetpack6]
    image: edgeface:jetpack6
    build: { <<: *build, args: { IMAGE: jetpack6 } }
  jetpack7:
    <<: *jetson
    profiles: [jetpack7]
    image: edgeface:jetpack7
    build: { <<: *build, args: { IMAGE: jetpack7 } }

volumes:
  data:
  cache:
