# torch's wheels bring CUDA's libraries, so the base image needs only the driver's hooks.
FROM nvidia/cuda:13.0.2-base-ubuntu24.04 AS base
# Triton builds a small C launcher at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build
WORKDIR /src
COPY constraints.txt .
# torch alone first, so that a change to the source does not download it again.
RUN python3 -m venv /opt/redpoll && /opt/redpoll/bin/pip install --no-cache-dir -c constraints.txt torch
COPY pyproject.toml README.md LICENSE ./
COPY configs configs
COPY model model
COPY server server
ARG EXTRAS
RUN /opt/redpoll/bin/pip install --no-cache-dir -c constraints.txt ".$EXTRAS"

FROM base
RUN useradd --uid 10001 --home-dir /data --no-create-home redpoll && install -d -o redpoll /data
COPY --from=build /opt/redpoll /opt/redpoll
RUN ln -s /opt/redpoll/bin/redpoll /opt/redpoll/bin/ray /usr/local/bin
USER 10001
# Models and compiled kernels are all kept under HOME.
ENV HOME=/data REDPOLL_HOST=0.0.0.0 HF_HUB_DISABLE_TELEMETRY=1
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=20m \
    CMD ["python3", "-c", "import os, urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:%s/health' % os.getenv('REDPOLL_PORT', 8000))"]
ENTRYPOINT ["/opt/redpoll/bin/redpoll"]
CMD ["serve"]
