# See docs/operations.md. For a GPU, BASE is an image with cuBLAS, like
# nvidia/cuda:13.0.0-runtime-ubuntu24.04.
ARG BASE=debian:bookworm-slim

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path crates/reflexd --root /usr/local

FROM $BASE
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 10001 /data
COPY --from=build /usr/local/bin/reflexd /usr/local/bin/
USER 10001
ENV REFLEXD_HOST=0.0.0.0 REFLEXD_STATE_DIR=/data/state HF_HOME=/data/models
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["reflexd"]
CMD ["serve"]
