# docker build -f docker/Dockerfile -t fdm .
# docker run --gpus all --shm-size 8g --user "$(id -u)" -v "$PWD:/data" fdm fit --config configs/mnist.yaml
# Docker's own 64 MB of shared memory are too little for loader workers and NCCL.
# torch's wheels bring the CUDA libraries, and the NVIDIA container runtime brings the driver.
FROM nvidia/cuda:13.0.1-base-ubuntu24.04

# torch.compile needs a compiler and Python's headers.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /opt/source/
COPY configs /opt/source/configs
COPY fdm /opt/source/fdm
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir "/opt/source[seismic]" \
    && useradd --create-home --uid 10001 fdm \
    && install --directory --owner fdm /data

# These two let any --user run the image.
ENV PATH=/opt/venv/bin:$PATH XDG_CACHE_HOME=/data/.cache USER=fdm
USER 10001
WORKDIR /data
ENTRYPOINT ["fdm"]
CMD ["--help"]
