groups:
  - name: sysmon
    rules:
      - alert: TrainingFinding
        expr: sysmon_run_finding_info{severity=~"warning|critical"}
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.instance }}: {{ $labels.kind }}. Run `sysmon summary` for details."
      - alert: TrainingDied
        expr: increase(sysmon_runs_ended_total{status=~"failed|killed|out_of_memory"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A run on {{ $labels.instance }} ended with status {{ $labels.status }}."
      - alert: SysmonCannotWrite
        expr: sysmon_write_failing == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "sysmon on {{ $labels.instance }} is losing records. Run `sysmon status` for the cause."
      # The daemon of a `sysmon run` exits with its command, so use this alert only for long-running daemons.
      - alert: SysmonDown
        expr: up{job="sysmon"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "sysmon on {{ $labels.instance }} is not responding."
