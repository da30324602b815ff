# Build from the root of a clone. docs/deploy.md goes on from there.
#
#   docker build -f deploy/Dockerfile -t slipstream:tpu .
#   docker build -f deploy/Dockerfile -t slipstream:cpu --build-arg EXTRA= .

# Its Python is 3.11, on which the tests run.
FROM debian:bookworm-slim

# g++ stays, since the CPU kernels are compiled at the first start, for the processor found there.
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        ca-certificates g++ python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /cache --create-home --skel /dev/null slipstream

ENV PATH=/opt/slipstream/bin:$PATH
WORKDIR /usr/src/slipstream

# Dependencies come first, so that a change to our code leaves their layer alone.
# Bytecode is made now, since the server may not write any.
ARG EXTRA=tpu
COPY constraints.txt pyproject.toml ./
RUN python3 -m venv /opt/slipstream \
    && pip install --quiet --no-cache-dir --constraint constraints.txt uv \
    && uv pip install --quiet --no-cache --compile-bytecode --python /opt/slipstream \
        --constraint constraints.txt --requirements pyproject.toml ${EXTRA:+--extra "$EXTRA"}

COPY . ./
RUN pip install --quiet --no-cache-dir --no-deps .

# Downloads and compiled code go to /cache. Nothing else is written but /tmp.
# On this address the server needs SLIPSTREAM_API_KEY, or else --no-api-key.
ENV XDG_CACHE_HOME=/cache SLIPSTREAM_HOST=0.0.0.0
WORKDIR /cache
USER 10001:10001
EXPOSE 8000 9000

# tini collects the helpers that a killed front end leaves behind.
ENTRYPOINT ["tini", "--", "slipstream"]
CMD ["serve"]
