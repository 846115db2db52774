# One job on a cluster of its own, with a CPU head and up to 8 GPU workers. It needs KubeRay 1.6 or later:
#   kubectl create secret generic rayform-secrets --from-env-file=secrets.env  # If the job needs HF_TOKEN or keys.
#   kubectl create configmap rayform-job --from-file=job.yaml && kubectl apply -f cluster/deploy/kuberay-job.yaml
# The image is your own, built from the Dockerfile beside this file. KubeRay itself raises the limit on open files.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayform
spec:
  entrypoint: rayform run /job/job.yaml --device cuda --replicas 0:8
  shutdownAfterJobFinishes: true
  backoffLimit: 2 # A retry gets a new cluster, and resumes from the finished shards.
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token # Ray demands a token, and this makes one and gives it to every pod.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # It runs the driver, the compilers, reads and writes, which reserve nothing.
      template:
        spec:
          containers:
            - name: ray-head
              image: registry.example.com/rayform:0.3.0
              envFrom:
                - secretRef: {name: rayform-secrets, optional: true}
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts:
                - {name: job, mountPath: /job}
          volumes:
            - name: job
              configMap: {name: rayform-job}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: registry.example.com/rayform:0.3.0
                envFrom:
                  - secretRef: {name: rayform-secrets, optional: true}
                resources:
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
