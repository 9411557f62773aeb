# For a GPU: docker build .
# For a CPU: docker build --build-arg DEVICE=cpu --build-arg BASE=ubuntu:24.04 .
ARG DEVICE=gpu
# torch's wheels bring CUDA's libraries, so the base image needs only the driver's hooks.
ARG BASE=nvidia/cuda:13.0.2-base-ubuntu24.04

FROM ${BASE} AS base
ARG DEVICE
# Triton builds a small C launcher at run time.
RUN case "$DEVICE" in \
        gpu) compiler="gcc libc6-dev python3-dev" ;; \
        cpu) compiler="" ;; \
        *) echo "DEVICE must be gpu or cpu" >&2; exit 1 ;; \
    esac \
    && apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv $compiler \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build
ARG DEVICE
WORKDIR /src
COPY constraints.txt .
RUN python3 -m venv /opt/redpoll
# PyPI's torch brings CUDA, and uv knows where PyTorch keeps the build without it.
RUN if [ "$DEVICE" = cpu ]; then \
        python3 -m venv uv \
        && uv/bin/pip install --no-cache-dir -c constraints.txt uv \
        && uv/bin/uv pip install --no-cache -c constraints.txt --python /opt/redpoll --compile-bytecode \
            --torch-backend cpu --no-deps torch; \
    fi
# torch before the source, so that a change to the source does not download it again.
RUN /opt/redpoll/bin/pip install --no-cache-dir -c constraints.txt torch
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
# Models and compiled kernels are all kept under HOME. Triton loads code from there, which Docker's tmpfs would forbid.
ENV HOME=/data REDPOLL_HOST=0.0.0.0 HF_HUB_DISABLE_TELEMETRY=1
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=20m \
    CMD ["python3", "-c", "import os, urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:%s/health' % (os.getenv('REDPOLL_PORT') or 8000))"]
ENTRYPOINT ["/opt/redpoll/bin/redpoll"]
CMD ["serve"]
