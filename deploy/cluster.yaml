# GPU nodes on AWS with Ray's cluster launcher. Replace every value that starts with "my-" (docs/clusters.md), then:
#   ray up deploy/cluster.yaml
#   ray dashboard deploy/cluster.yaml   # forwards the Jobs API to 127.0.0.1:8265, where `rayrec submit` looks
cluster_name: rayrec
max_workers: 2
idle_timeout_minutes: 10
provider: {type: aws, region: us-east-1}
auth: {ssh_user: ubuntu}
docker:
  image: my-registry/rayrec
  container_name: rayrec
  run_options: [--ulimit nofile=65536:65536]
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # Without an ImageId, Ray takes an Ubuntu 18.04 image whose driver is too old for torch's CUDA.
      ImageId: &image my-ami-with-docker-and-a-current-nvidia-driver
      # The role that Ray would create for the head may not pass a role on, so it could not start a worker.
      IamInstanceProfile: {Name: my-head-profile}
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}]
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4, "accelerator_type:L40S": 1}
    node_config:
      InstanceType: g6e.12xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      IamInstanceProfile: {Name: my-worker-profile}
      BlockDeviceMappings: *disk
cluster_synced_files: []
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
