# A CPU head and up to 8 spot GPU workers on AWS. First put the id that this prints in place of ami-REPLACE:
#   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
#     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
# Then, from the repository's root:
#   pip wheel --no-deps --wheel-dir dist . && ray up cluster/deploy/ray-up.yaml
cluster_name: rayform
auth_mode: token # `ray up` gives the nodes your token, or a new one that it keeps in ~/.ray/auth_token.
max_workers: 8
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false # Terminate idle nodes. Stopped ones keep their disks, which are billed.

auth:
  ssh_user: ubuntu

docker:
  # PyPI's torch 2.13 is built for CUDA 13.0. Only Ray's CUDA images keep the C compiler that Triton needs.
  # The head has the same image, since all nodes must have the same Python down to its patch level.
  image: rayproject/ray:2.61.0-py311-cu130
  container_name: ray
  run_options:
    - --ulimit nofile=65536:65536

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # It runs the driver, the compilers, reads and writes, which reserve nothing.
    max_workers: 0
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &ami ami-REPLACE # Ray's default is Ubuntu 18.04, which predates CUDA 13 and these GPUs.
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}
  gpu:
    resources: {CPU: 8, GPU: 1}
    min_workers: 0
    max_workers: 8
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *ami
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}

file_mounts:
  ~/wheels: ./dist
  ~/constraints.txt: ./cluster/deploy/constraints.txt

setup_commands:
  - pip install --constraint ~/constraints.txt ~/wheels/rayform-0.3.0-py3-none-any.whl

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
