# From the repository's root: docker build -f deploy/Dockerfile -t zoracle .
# The wheels of torch bring CUDA and cuDNN with them, so one image serves on a GPU and on a CPU.
FROM python:3.12-slim-bookworm

# torch.compile needs a C++ compiler, for a GPU too. Without one the oracle is right, but slower.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home oracle

RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir /source

USER 10001
ENV TORCHINDUCTOR_CACHE_DIR=/tmp/inductor TRITON_CACHE_DIR=/tmp/triton XDG_CACHE_HOME=/tmp/cache
# GKE mounts the driver's libraries here, and leaves it to the image to find them.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /etc/zoracle
EXPOSE 50051 9464
ENTRYPOINT ["zoracle"]
CMD ["serve", "oracle.toml"]
