# Workers and the exporter all report a queue's figures, so those are taken with max, not sum.
groups:
  - name: jitney
    rules:
      - alert: JitneyQueueIsSlow
        expr: >-
          max by (queue) (jitney_queue_oldest_wait_seconds) > 300
          unless on (queue) jitney_queue_paused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The oldest task of {{ $labels.queue }} has waited {{ $value | humanizeDuration }}.

      - alert: JitneyQueueHasNoInstance
        expr: >-
          max by (queue) (jitney_queue_waiting * (jitney_queue_instances == bool 0)) > 0
          unless on (queue) jitney_queue_paused == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Tasks wait in {{ $labels.queue }}, and no instance is ready.

      - alert: JitneyQueueIsHeld
        expr: >-
          max by (queue) (jitney_queue_held_workers) > 0
          unless on (queue) jitney_queue_paused == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: >-
            The server behind {{ $labels.queue }} takes no requests.
            Run `jitney status {{ $labels.queue }}` to see why.

      # Over two minutes, and over ten times the queue's mean where workers report one.
      - alert: JitneyBatchRunsTooLong
        expr: >-
          max by (queue) (jitney_queue_longest_batch_seconds) > clamp_min(
            10 * sum by (queue) (increase(jitney_run_seconds_sum[6h]))
            / clamp_min(sum by (queue) (increase(jitney_run_seconds_count[6h])), 1)
            or 0 * max by (queue) (jitney_queue_longest_batch_seconds),
          120)
        labels: {severity: warning}
        annotations:
          summary: >-
            A batch of {{ $labels.queue }} has run for {{ $value | humanizeDuration }}.
            Run `jitney status {{ $labels.queue }}` to see where.

      - alert: JitneyRedisIsUnreachable
        expr: max by (queue) (1 - jitney_queue_readable) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A worker or the exporter cannot read {{ $labels.queue }} from Redis.

      # Every other rule needs a worker or the exporter to report, and so is silent without them.
      - alert: JitneyIsNotReporting
        expr: absent(jitney_queue_readable)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker and no exporter reports any queue, so tasks may wait unseen.

      - alert: JitneyTasksAreFailing
        expr: >-
          sum by (queue) (rate(jitney_tasks_total{status="error"}[5m]))
          / sum by (queue) (rate(jitney_tasks_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the tasks of {{ $labels.queue }} fail.
            Run `jitney dead summary {{ $labels.queue }}` to see whose, and why.

      - alert: JitneyInstancesAreRestarting
        expr: sum by (queue) (increase(jitney_instance_restarts_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Instances of {{ $labels.queue }} keep dying.

      # A busy queue nearly always has some ordinary errors. JitneyTasksAreFailing watches their rate.
      - alert: JitneyHasDeadLetters
        expr: max by (queue) (jitney_queue_dead - jitney_queue_dead_ordinary) > 0
        labels: {severity: info}
        annotations:
          summary: >-
            Tasks of {{ $labels.queue }} have crashed, used up their attempts, or been refused.
            Run `jitney dead summary {{ $labels.queue }}` to see them.

      - alert: JitneyDropsDeadLetters
        expr: max by (queue) (increase(jitney_queue_dead_dropped_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            Failed tasks of {{ $labels.queue }} are dropped for lack of room, and cannot be retried.
            Retry or purge its dead letters, or raise max_dead_bytes.
