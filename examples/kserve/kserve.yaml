# Serves an artifact on KServe. No cluster has run this: see docs/serving.md.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: tracekiln
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8080"
  protocolVersions: [v2]
  supportedModelFormats:
    - name: tracekiln
  containers:
    - name: kserve-container
      # Build it from the Dockerfile beside this file, and push it where the cluster can pull it.
      image: tracekiln-serve:0.1.1
      args: ["/mnt/models/model.kiln", "--listen=0.0.0.0:8080", "--name={{.Name}}"]
      ports:
        - containerPort: 8080
          protocol: TCP
      readinessProbe:
        httpGet: { path: /v2/health/ready, port: 8080 }
      livenessProbe:
        httpGet: { path: /v2/health/live, port: 8080 }
        initialDelaySeconds: 60
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        runAsNonRoot: true
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: encoder
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 8
    model:
      modelFormat: { name: tracekiln }
      runtime: tracekiln
      protocolVersion: v2
      # A folder with model.kiln in it, built with --targets for every kind of node.
      storageUri: pvc://models/encoder
      # For a GPU, add --device=cuda, and the limit nvidia.com/gpu: 1.
      args: ["--batch=main", "--queue=64", "--max-body=8388608"]
      resources:
        requests: { cpu: "2", memory: 1Gi }
        limits: { cpu: "2", memory: 4Gi }
