# The base needs python3 (3.11 or later) with pip, libstdc++ and a POSIX shell.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
WORKDIR /source
COPY . .
# With a folder of wheels in the context, nothing is downloaded. Sandyard's own wheel may be among them.
RUN set -eu; \
    if [ -d wheels ]; then export PIP_NO_INDEX=1 PIP_FIND_LINKS=/source/wheels; fi; \
    project=$(ls wheels/sandyard-*.whl 2>/dev/null || echo .); \
    python3 -m venv --without-pip /opt/sandyard; \
    python3 -m pip --python /opt/sandyard/bin/python install --no-cache-dir --disable-pip-version-check \
        --constraint requirements/dev.txt "$project[kubernetes,otel]"; \
    install -D "$(/opt/sandyard/bin/python -c 'from sandyard_server.providers.guest import *; print(guest_binary())')" \
        /out/usr/local/bin/sandyard-guest; \
    install deploy/health.py /out/usr/local/bin/sandyard-health; \
    mkdir /out/opt; \
    mv /opt/sandyard /out/opt/

FROM ${BASE}
COPY --from=build /out/ /
RUN echo 'sandyard:x:10001:10001::/var/lib/sandyard:/bin/false' >>/etc/passwd \
    && echo 'sandyard:x:10001:' >>/etc/group \
    && install -d -o 10001 -g 10001 /var/lib/sandyard
USER 10001:10001
# The local provider needs namespaces and cgroups, which an ordinary container does not get.
ENV PATH=/opt/sandyard/bin:$PATH \
    SANDYARD_STATE_DIR=/var/lib/sandyard/state \
    SANDYARD_PROVIDERS__LOCAL__ENABLED=false
VOLUME /var/lib/sandyard
EXPOSE 7443
HEALTHCHECK --interval=10s --timeout=10s --start-period=60s CMD ["sandyard-health"]
ENTRYPOINT ["sandyard"]
CMD ["serve"]
