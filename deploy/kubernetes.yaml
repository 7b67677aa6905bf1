# One fit on a cluster that the Dask operator makes for it and then removes. It needs:
#   - the image from deploy/Dockerfile, in a registry that the cluster can pull from;
#   - a secret named distlearn-storage with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY;
#   - a network plugin that enforces NetworkPolicy.

apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: distlearn
spec:
  job:
    spec:
      restartPolicy: OnFailure # the fit then resumes from its checkpoint
      automountServiceAccountToken: false
      containers:
        - name: fit
          image: &image registry.example.com/distlearn:0.1.0
          # The operator puts DASK_SCHEDULER_ADDRESS in the environment.
          command: [sh, -c]
          args:
            - >-
              exec distlearn fit s3://my-bucket/train.zarr --x X --y y
              --output s3://my-bucket/model.distlearn
              --checkpoint s3://my-bucket/checkpoint
              --scheduler "$DASK_SCHEDULER_ADDRESS"
          envFrom: &storage
            - secretRef:
                name: distlearn-storage
          resources:
            requests: { cpu: "2", memory: 4Gi }
  cluster:
    spec:
      worker:
        replicas: 4
        spec:
          automountServiceAccountToken: false
          containers:
            - name: worker
              image: *image
              args:
                - dask
                - worker
                - --name=$(DASK_WORKER_NAME)
                - --nthreads=4
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0
              envFrom: *storage
              resources:
                limits: { cpu: "4", memory: 8Gi }
      scheduler:
        spec:
          automountServiceAccountToken: false
          containers:
            - name: scheduler
              image: *image
              args: [dask, scheduler, --no-dashboard, "--dashboard-address=127.0.0.1:0"]
              envFrom: *storage
              ports:
                - { name: tcp-comm, containerPort: 8786, protocol: TCP }
              readinessProbe:
                tcpSocket: { port: tcp-comm }
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: distlearn
            dask.org/component: scheduler
          ports:
            - { name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP }
---
# Without this, any pod in the Kubernetes cluster could run code on these.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: distlearn
spec:
  podSelector: &ours
    matchLabels:
      dask.org/cluster-name: distlearn
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *ours
