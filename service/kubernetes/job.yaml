# A training job with sysmon as a sidecar. It requires Kubernetes 1.29 or later, and a
# PersistentVolumeClaim named "recordings".
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # With a shared PID namespace and the same UID, sysmon reads the trainer's metrics without capabilities.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: sysmon
          image: sysmon
          restartPolicy: Always  # A sidecar: it starts before the trainer and stops after it.
          args: [serve, --output, "/recordings/{host}.json"]
          env:
            - {name: SYSMON_SOCKET, value: /run/sysmon/sysmon.sock}
            - {name: XDG_CACHE_HOME, value: /run/sysmon}
          startupProbe:
            exec: {command: [sysmon, status]}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 30
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            limits: {memory: 192Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/sysmon}
            - {name: recordings, mountPath: /recordings}
      containers:
        - name: trainer
          image: your-trainer  # Needs sysmon-ml installed, and sysmon.Run or a callback in the script.
          command: [python, train.py]
          env:
            - {name: SYSMON_SOCKET, value: /run/sysmon/sysmon.sock}
          resources:
            limits: {cpu: "8", memory: 32Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/sysmon}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: recordings, persistentVolumeClaim: {claimName: recordings}}
