# Sample Prometheus alert rules. Tune the thresholds to your traffic.
groups:
  - name: millpond
    rules:
      - alert: MillpondMessagesParked
        # Every instance reports the same queue, hence max and not sum.
        expr: max by (queue) (millpond_parked_messages) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} messages of {{ $labels.queue }} are parked"
          description: "See why with: millpond dlq summary {{ $labels.queue }}"

      - alert: MillpondParkingFast
        expr: sum by (handler, queue) (increase(millpond_outcomes_total{outcome="parked"}[10m])) > 100
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.handler }} parked over 100 messages in 10 minutes"

      - alert: MillpondRetryingOften
        expr: |
          sum by (handler, queue) (rate(millpond_outcomes_total{outcome="retried"}[5m]))
            / sum by (handler, queue) (rate(millpond_outcomes_total[5m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the deliveries to {{ $labels.handler }} end in a retry"

      - alert: MillpondPuttingOff
        expr: sum by (handler, queue) (rate(millpond_outcomes_total{outcome="put_off"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.handler }} keeps putting messages off"
          description: "Its dedup store may be down, or its dead-letter queue may refuse messages. The log says which."

      - alert: MillpondHandlerPaused
        expr: max by (handler) (millpond_handler_paused) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.handler }} has stopped fetching, after an outage or by hand"

      - alert: MillpondRetriesLate
        expr: histogram_quantile(0.99, sum by (handler, queue, le) (rate(millpond_retry_lateness_seconds_bucket[10m]))) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Retries of {{ $labels.handler }} start over a minute late"
          description: "A retry returns to the back of {{ $labels.queue }}, so look for a backlog there."

      - alert: MillpondDepthUnknown
        expr: max by (queue) (millpond_depth_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No instance can count the messages of {{ $labels.queue }}, so parked ones would go unnoticed"

      - alert: MillpondHarmfulPolicy
        expr: max by (queue) (millpond_harmful_policies) > 0
        labels: {severity: critical}
        annotations:
          summary: "A broker policy can lose the waiting or parked messages of {{ $labels.queue }}"
          description: "See which, and the command that mends it, with: millpond status {{ $labels.queue }}"
