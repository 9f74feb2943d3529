# docker build -f deploy/Dockerfile -t rayrec .
# torch's wheels bring their own CUDA libraries, so a node needs only NVIDIA's driver and container toolkit.
FROM python:3.12-slim

# libgomp1 lets the CPU kernels share torch's threads. KubeRay's probes use wget; the cluster launcher uses rsync.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends libgomp1 procps rsync wget \
 && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/rayrec
COPY pyproject.toml README.md ./
COPY configs configs
COPY jobs jobs
COPY rayrec rayrec
# boto3 is for the cluster launcher's autoscaler on AWS.
RUN pip install --no-cache-dir '.[optuna]' boto3

ENV RAY_USAGE_STATS_ENABLED=0
WORKDIR /root
