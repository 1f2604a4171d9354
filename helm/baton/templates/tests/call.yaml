# Adds a robot, makes real calls to the default policy, and removes it.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "baton.name" . }}-test
  labels: {{- include "baton.podLabels" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "baton.podSpec" (list . .Values.services) | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      {{- include "baton.image" . | nindent 6 }}
      {{- include "baton.containerSecurity" . | nindent 6 }}
      command:
        - sh
        - -c
        - baton capacity --most 1 --seconds 4 --control-hz 2 --steps 1 --force | tee /dev/stderr | grep -q '^At least 1 '
      env:
        - {name: BATON_URL, value: "http://{{ include "baton.name" . }}-serve-svc:8000"}
        {{- include "baton.secretEnv" (list "BATON_ADMIN_TOKEN" (include "baton.secretName" .) "admin-token") | nindent 8 }}
