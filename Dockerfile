# docker build -t rdmapy .                      the library and the command
# docker build -t rdmapy-test --target test .   the test suite and the lab
# BASE may be any image with Debian's apt. docs/install.md has the flags for `docker run`.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS build
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        gcc libc6-dev libibverbs-dev librdmacm-dev python3-dev python3-venv
COPY . /src
RUN python3 -m venv --without-pip /opt/rdmapy \
    && python3 -m venv /opt/installer \
    && /opt/installer/bin/pip --python /opt/rdmapy/bin/python install --no-cache-dir /src

FROM ${BASE} AS test
WORKDIR /src
COPY . .
# The lab's kernel goes in the image, so that the tests need no network.
RUN PIP_NO_CACHE_DIR=1 bash -euc 'source tools/setup.sh; set_up test' \
    && .venv/bin/python -c 'from rdmapy.lab.kernel import get_kernel; get_kernel(None, print)' \
    && rm -rf /var/lib/apt/lists/*
ENTRYPOINT ["tools/test"]

FROM ${BASE} AS runtime
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        python3 libibverbs1 librdmacm1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/rdmapy /opt/rdmapy
ENV PATH=/opt/rdmapy/bin:$PATH
ENTRYPOINT ["rdmapy"]
CMD ["--help"]
