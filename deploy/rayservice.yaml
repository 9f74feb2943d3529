# A model behind Ray Serve with KubeRay 1.5.1 or newer, which has authOptions. See docs/deploying.md.
# Replace the image and the bucket, then:
#   kubectl create secret generic rayrec-serve-token --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/rayservice.yaml
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: clicks
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    logging_config: {enable_access_log: false}
    applications:
      - name: clicks
        import_path: rayrec.cluster.serve:build
        args:
          model: s3://my-bucket/production
          replicas: 2..12
  rayClusterConfig:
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
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              env: &environment
                - name: RAYREC_SERVE_TOKEN
                  valueFrom: {secretKeyRef: {name: rayrec-serve-token, key: token}}
                # The image asks for all GPUs, and these pods are given none.
                - {name: NVIDIA_VISIBLE_DEVICES, value: void}
                # HAProxy and one event loop in each replica, as `rayrec serve --address` sets them.
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                - {name: RAY_SERVE_ENABLE_DIRECT_INGRESS, value: "1"}
                - {name: RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD, value: "0"}
                - {name: RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP, value: "0"}
                - {name: RAY_SERVE_HAPROXY_METRICS_ENABLED, value: "0"}
                - {name: RAY_SERVE_HAPROXY_LOG_TARGET, value: "stderr local0 err #"}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 4
        # One of the four cores is left to HAProxy.
        rayStartParams: {num-cpus: "3"}
        template:
          spec:
            containers:
              - name: worker
                image: my-registry/rayrec
                env: *environment
                envFrom: [{secretRef: {name: storage-credentials}}]
                resources:
                  # The replicas of a pod share one copy of the model on its disk, and two during a swap.
                  limits: {cpu: "4", memory: 16Gi, ephemeral-storage: 40Gi}
