# An Alertmanager route for Midwatch's episodes. Replace the webhook with your own receiver.
route:
  receiver: shift
  # One notification for each episode, and another when it escalates.
  group_by: [source, episode_id]
  # Keep both below the bridge's `hold` (10m), or a short episode may resolve without a notification.
  group_wait: 5s
  group_interval: 30s
  # Midwatch notifies once per problem, so the repeat interval is long.
  repeat_interval: 24h

receivers:
  - name: shift
    webhook_configs:
      - url: http://127.0.0.1:5001/
        send_resolved: true
