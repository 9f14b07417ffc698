# vLLM's image with the launcher as its entrypoint. None of its packages is touched.
#   docker build -t vllm-up .
#   docker build -t vllm-up --build-arg BASE_IMAGE=<any image of vLLM> .
ARG BASE_IMAGE=vllm/vllm-openai:v0.35.0

FROM ${BASE_IMAGE} AS build
USER root
COPY . /tmp/vllm-up
RUN sh /tmp/vllm-up/docker/install /opt/vllm-up

FROM ${BASE_IMAGE}
COPY --from=build /opt/vllm-up /opt/vllm-up
COPY docker/profile.sh /etc/profile.d/vllm-up.sh
# This puts the `vllm` shim in front of vLLM's own.
ENV PATH=/opt/vllm-up/bin:${PATH}
# Where the base keeps models, so that the launcher can tell that from what its user sets.
ENV VLLMUP_IMAGE_CACHES=${HF_HOME}:${HF_HUB_CACHE}:${HUGGINGFACE_HUB_CACHE}:${TRANSFORMERS_CACHE}

ARG BASE_IMAGE
ARG REVISION=""
ARG SOURCE=""
# The empty ones would otherwise be inherited, and describe the base.
LABEL org.opencontainers.image.title="vllm-up" \
      org.opencontainers.image.description="vLLM behind a launcher that brings it up" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.version="0.2.0" \
      org.opencontainers.image.base.name="${BASE_IMAGE}" \
      org.opencontainers.image.revision="${REVISION}" \
      org.opencontainers.image.source="${SOURCE}" \
      org.opencontainers.image.url="${SOURCE}"

# The start period covers a download and every attempt. The first answer ends it.
HEALTHCHECK --interval=10s --timeout=10s --start-period=60m --retries=3 \
    CMD ["vllm-up", "status", "--check", "--allow-absent"]
ENTRYPOINT ["/opt/vllm-up/entrypoint"]
CMD []
