# Criteo Terabyte on 8 GPUs with KubeRay 1.5.1 or newer, which has authOptions.
# Replace the image and the bucket, then: kubectl apply -f deploy/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: criteo-terabyte
spec:
  entrypoint: >-
    python /opt/rayrec/jobs/train.py criteo-terabyte cluster.workers=8 cluster.device=cuda
    data.train=s3://my-bucket/criteo/train data.valid=s3://my-bucket/criteo/valid
    run.dir=s3://my-bucket/runs/criteo-terabyte
  # A retry repeats the command on a new cluster, which resumes from run.dir.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "3600"
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}]
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: my-registry/rayrec
              # The image asks for all GPUs, and this pod is given none.
              env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}]
              envFrom: [{secretRef: {name: storage-credentials}}]
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: my-registry/rayrec
                envFrom: [{secretRef: {name: storage-credentials}}]
                resources:
                  limits: {cpu: "44", memory: 160Gi, nvidia.com/gpu: "4"}
