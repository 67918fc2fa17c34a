# From the repository's root:
#   docker build --file deploy/Dockerfile --tag kernelfarm .
#   docker build --file deploy/Dockerfile --tag kernelfarm-ray --target ray .
FROM python:3.11-slim AS installed
WORKDIR /source
COPY . .
RUN python -m venv /opt/kernelfarm \
    && /opt/kernelfarm/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11-slim AS base
COPY --from=installed /opt/kernelfarm /opt/kernelfarm
ENV PATH=/opt/kernelfarm/bin:$PATH
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home kernelfarm \
    && install --directory --owner kernelfarm --mode 700 /lab /credentials
WORKDIR /home/kernelfarm

# KubeRay's probes need Ray's dashboard agent, and wget.
FROM base AS ray
COPY constraints.txt /tmp/
# hadolint ignore=DL3008,DL3013
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir --constraint /tmp/constraints.txt 'ray[default]'
ENV RAY_USAGE_STATS_ENABLED=0
USER 10001

FROM base
USER 10001
EXPOSE 9190
ENTRYPOINT ["kernelfarm"]
CMD ["--help"]
