# A tracker and two devices on one machine, with TLS and tokens. docs/deploying.md shows how to use it.
name: kernelfarm

x-hardened: &hardened
  image: kernelfarm
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true

x-device: &device
  <<: *hardened
  # The agent cannot see the container's memory limit, so it is told what to stay under.
  command: [device, --credentials, /credentials/device.json, --key, cpu, --memory, "2560", --cache, "1024"]
  mem_limit: 4g
  volumes: ["device-credentials:/credentials:ro"]
  networks: [lab]
  depends_on: [tracker]
  restart: unless-stopped
  stop_grace_period: 10m
  pids_limit: 2048

services:
  credentials:
    <<: *hardened
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    pull_policy: build
    entrypoint: [sh, -ec]
    # Devices run clients' code, so they get their own token and never see the lab's folder.
    command:
      - |
        test -e /lab/lab.json || kernelfarm lab /lab --tracker tracker:9190
        cp /lab/device.json /credentials/
    volumes: ["lab:/lab", "device-credentials:/credentials"]
    network_mode: none

  tracker:
    <<: *hardened
    command: [tracker, --listen, "0.0.0.0:9190", --lab, /lab]
    volumes: ["lab:/lab"]
    networks: [default, lab]
    ports: ["127.0.0.1:9190:9190"]
    depends_on:
      credentials:
        condition: service_completed_successfully
    restart: unless-stopped

  device-0:
    <<: *device
    hostname: device-0
    cpuset: "0"

  device-1:
    <<: *device
    hostname: device-1
    cpuset: "1"

networks:
  lab:
    internal: true

volumes:
  lab:
  device-credentials:
