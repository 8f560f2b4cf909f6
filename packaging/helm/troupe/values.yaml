# docs/kubernetes.md says how to use this chart, and what of it has been tested.

# No image is published. Build packaging/Containerfile, and give its name here.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Keys of nodes.yaml, as in docs/configuration.md. The chart sets nodes, http, grpc and state_dir.
settings:
  model: ""
  log_format: json
  grace: 30  # in seconds

# Names of Secrets.
keysSecret: ""    # with ca.crt, tls.crt and tls.key, by which nodes trust each other; empty: the chart makes one
apiKeySecret: ""  # with api-key, an admin's key; empty: requests need no key
httpsSecret: ""   # with tls.crt and tls.key; empty: plain HTTP
etcdSecret: ""    # with ca.crt, tls.crt and tls.key, for an etcd that speaks TLS

# For every Pod: such as HF_TOKEN, and volumes with models or adapters.
env: []
envFrom: []
volumes: []
volumeMounts: []
serviceAccountName: ""

# Each of the next three also takes `pod`, with further fields of a Pod's spec such as nodeSelector and
# tolerations, and `annotations` and `labels` for its Pods. `node` has further keys of its entry in nodes.yaml.
heads:
  replicas: 1  # more need settings.etcd; use three
  storage: 100Gi
  storageClassName: ""
  resources:
    requests: {cpu: "1", memory: 4Gi}

fronts:
  replicas: 2
  # The time that a Service's proxies get to forget a front before it is told to stop.
  leaveSeconds: 5
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  resources:
    requests: {cpu: "1", memory: 2Gi}

workers:
  replicas: 1
  # Of each Pod: whole groups of settings.tensor_parallel. Unset: one group. 0: one group on the CPU.
  gpus: null
  # This needs spare GPUs for one Pod. With none, use maxSurge: 0 and maxUnavailable: 1, and two replicas or more.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # The limit on memory also sets the default of host_cache, and on the CPU of the pool.
  resources:
    requests: {cpu: "2"}
    limits: {memory: 32Gi}
  node: {}

# How long a Pod may take to fetch and load the model.
startSeconds: 3600

service:
  type: ClusterIP
  port: 8000
  grpcPort: 0  # for Triton's gRPC, such as 8001; 0: none
  annotations: {}

networkPolicy:
  enabled: true
  # Who may call the fronts, as the `from` of an ingress rule. Empty: anybody.
  clients: []

# Needs KEDA, and a Prometheus that scrapes the fronts.
autoscaler:
  enabled: false
  prometheus: ""  # its URL
  selector: ""    # the labels of the fronts' series; empty: namespace="NAMESPACE",pod=~"NAME-front-.*"
  queueDelaySeconds: 1
  minReplicas: 1
  maxReplicas: 8

# Needs the Gateway API's inference extension, and an endpoint picker of your own.
inferencePool:
  enabled: false
  endpointPicker: ""  # its Service
  endpointPickerPort: 9002
