# An image for the `container` of a profile. This recipe has never been built.
#
# From the repository's root:
#   docker build -f cluster/Dockerfile -t embryo-dist .
#   enroot import -o embryo-dist.sqsh dockerd://embryo-dist             for Pyxis
#   apptainer build embryo-dist.sif docker-daemon://embryo-dist:latest  for Apptainer
FROM python:3.12-slim

# torch's wheels bring CUDA and NCCL. torch.compile and DeepSpeed need a compiler, NCCL the InfiniBand libraries.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

# Named one by one, so that shards and runs kept in the repository's folder stay out of the image.
COPY pyproject.toml README.md /source/
COPY embryo_dist /source/embryo_dist
COPY cluster/*.yaml /source/cluster/
COPY shards/*.yaml /source/shards/
COPY tune/*.yaml /source/tune/
RUN pip install --no-cache-dir "/source[all]" && rm -rf /source

ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["embryo-dist", "doctor"]
