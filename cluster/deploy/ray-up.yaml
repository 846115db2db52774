# A CPU head and up to 8 spot GPU workers on AWS. From the repository's root:
#   pip wheel --no-deps --wheel-dir dist . && ray up cluster/deploy/ray-up.yaml
cluster_name: rayform
max_workers: 8
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false # Terminate idle nodes. Stopped ones keep their disks, which are billed.

auth:
  ssh_user: ubuntu

docker:
  head_image: rayproject/ray:2.61.0-py311-cpu
  worker_image: rayproject/ray:2.61.0-py311-gpu
  container_name: ray

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # It runs the driver, the compilers, reads and writes, which reserve nothing.
    max_workers: 0
    node_config:
      InstanceType: m6i.2xlarge
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}
  gpu:
    resources: {CPU: 8, GPU: 1}
    min_workers: 0
    max_workers: 8
    node_config:
      InstanceType: g6e.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}

file_mounts:
  ~/wheels: ./dist

setup_commands:
  - pip install ~/wheels/rayform-*.whl

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
