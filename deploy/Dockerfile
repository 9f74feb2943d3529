# docker build -f deploy/Dockerfile -t rayrec .
# torch's wheels bring their own CUDA libraries, so a node needs only NVIDIA's driver and container toolkit.
FROM python:3.12-slim

# g++: torch.compile and Triton build small C programs as they run.
# libgomp1: lets the CPU kernels share torch's threads.
# openssh-client, rsync: the cluster launcher's head sets up each worker over ssh, from inside this image.
# procps, wget: Ray and KubeRay's probes call them.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ libgomp1 openssh-client procps rsync wget \
 && rm -rf /var/lib/apt/lists/*

# The largest download has a layer of its own, so that a change to rayrec does not repeat it.
ARG TORCH_VERSION=2.13.0
RUN pip install --no-cache-dir "torch==${TORCH_VERSION}"

WORKDIR /opt/rayrec
COPY pyproject.toml README.md ./
COPY configs configs
COPY jobs jobs
COPY rayrec rayrec
# Keep RAY_VERSION equal to rayVersion in the KubeRay files. boto3 is for the cluster launcher's autoscaler on AWS.
ARG RAY_VERSION=2.61.0
RUN pip install --no-cache-dir '.[index,mlflow,onnx,optuna,serve,text]' "ray==${RAY_VERSION}" "torch==${TORCH_VERSION}" boto3

# The cluster launcher starts containers with --runtime=nvidia, which shows a GPU only to an image that asks for it.
# On Kubernetes, the device plug-in replaces NVIDIA_VISIBLE_DEVICES with the GPUs of the pod.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0
WORKDIR /root
