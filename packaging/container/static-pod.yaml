# For /etc/kubernetes/manifests. It needs no API server, so it can stand in front of one.
apiVersion: v1
kind: Pod
metadata:
  name: fairlead
  namespace: kube-system
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  containers:
    - name: fairlead
      image: localhost/fairlead:latest   # built from the Containerfile beside this file
      imagePullPolicy: IfNotPresent
      securityContext:
        # Runtimes mount /proc/sys read-only otherwise, and the daemon sets accept_local on lo.
        privileged: true
        readOnlyRootFilesystem: true
      resources:
        requests: {cpu: 50m, memory: 256Mi}
      livenessProbe:
        httpGet: {host: 127.0.0.1, port: 8404, path: /healthz}
        initialDelaySeconds: 10
        timeoutSeconds: 10
        failureThreshold: 6
      volumeMounts:
        - {name: config, mountPath: /etc/fairlead, readOnly: true}
        - {name: pins, mountPath: /sys/fs/bpf}
        - {name: socket, mountPath: /run/fairlead}
        - {name: state, mountPath: /var/lib/fairlead}
  volumes:
    - {name: config, hostPath: {path: /etc/fairlead, type: Directory}}
    - {name: pins, hostPath: {path: /sys/fs/bpf, type: Directory}}
    - {name: socket, hostPath: {path: /run/fairlead, type: DirectoryOrCreate}}
    - {name: state, hostPath: {path: /var/lib/fairlead, type: DirectoryOrCreate}}
