## Midwatch's settings. Every key is optional. `midwatch check --config FILE` validates the file,
## and with --listen shows what your live messages decode to.
##
## To change a setting, remove the "# " before it, and before the lines it is nested in.
## Values are the defaults, except where a comment says "e.g.".
## Durations are written like 30s, 15m, 6h or 30d. Relative paths start at this file.

mqtt:
  host: 127.0.0.1
  # port: 1883                          # 8883 if tls is set
  # client_id: midwatch                 # Each daemon on a broker needs its own
  # username: midwatch                  # e.g.
  # password_file: mqtt-password        # e.g.; under systemd, password_credential: mqtt-password
  # tls:                                # `tls: true` alone uses the system's certificate authorities
  #   ca: ca.pem                        # e.g.
  #   cert: client.pem                  # e.g., if the broker wants a client certificate
  #   key: client.key                   # e.g.
  # protocol: auto                      # 5, 3.1.1, or auto to try them in that order
  # keepalive: 30s
  # session_expiry: 7d                  # How long an MQTT 5 broker queues for a disconnected daemon

## A message goes to the first subscription that matches its topic. The default one reads
##   telemetry/SOURCE/CHANNEL   27.9   or   {"time": "2030-03-17T17:46:40Z", "value": 27.9}
##   telemetry/SOURCE           {"time": 1900000000.5, "values": {"volts": 27.9, "mode": "SAFE"}}
subscriptions:
  - topic: "telemetry/#"
  # - topic: "dumps/{source}/{channel}" # e.g.; a final {channel} matches all remaining levels
  #   format: json                      # Or telegraf, influx, senml, yamcs, sparkplug, ccsds
  #   playback: true                    # e.g.; everything here is from the recorder
  #   time:                             # For times given as numbers
  #     unit: ms                        # e.g.; s, ms, us or ns
  #     scale: unix                     # Or gps, tai, j2000
  #     epoch: 2029-06-01T00:00:00      # e.g., for mission elapsed time
  # - topic: "frames/#"                 # e.g., JSON with a custom structure
  #   paths:                            # JMESPath from each record, or from the root after $.
  #     records: parameters             # e.g.
  #     source: $.header.spacecraft     # e.g.
  #     time: $.header.utc              # e.g.
  #     channel: name                   # e.g.
  #     value: eng                      # e.g.
  #     unit: units                     # e.g.
  #     valid: quality                  # e.g.
  #     valid_when: [GOOD, OLD]         # e.g.
  #     stale: quality                  # e.g.
  #     stale_when: [OLD]               # e.g.
  #     playback: $.header.vc           # e.g.
  #     playback_when: [2, 3]           # e.g.
  # - topic: "flat/{source}"            # e.g., for {"t": 1900000000, "volts": 27.9}
  #   paths: {time: t, values: "@"}     # e.g.
  # - topic: "influx/#"                 # e.g.
  #   format: influx                    # e.g.
  #   source: "{sat}"                   # e.g.; a fixed name, or made from topic levels and tags
  #   channel: "{measurement}/{name}"   # e.g.; {name} is the name that the payload gives
  # - topic: "spBv1.0/#"                # e.g.
  #   format: sparkplug                 # e.g.
  #   rebirth: true                     # Request a rebirth when a node's aliases are unknown
  # - topic: "packets/{source}"         # e.g.
  #   format: ccsds                     # e.g.; space packets, decoded by database.xtce
  #   container: Telemetry              # e.g.; otherwise the root container is inferred
  #   time: {fields: {seconds: s, subseconds: fraction}}  # e.g.; otherwise the time of receipt

## The mission database: units, subsystems, limits and packets. `channels` overrides it.
# database:
#   xtce: mission.xml                   # e.g.; one file or a list
#   csv: limits.csv                     # e.g.; a table of channels and limits

payloads:
  # max_size: 1MiB
  # retained_within: 10m                # Retained telemetry that is older is rejected

## Without this key: systemd's state directory, /var/lib/midwatch or ~/.local/state/midwatch.
# state_dir: state                      # e.g.

## The operator page, its API, /metrics and /healthz.
http:
  # host: 127.0.0.1
  # port: 9464
  # token_file: api-token               # e.g.; otherwise a token is generated in the state directory
  # origins: ["https://mct.example"]    # e.g.; sites whose pages may call the API
  # tls: {cert: http.crt, key: http.key}  # e.g.; serve HTTPS
  # users:
  #   flight: {role: operator, token_file: flight.token}  # e.g.
  #   wall: {role: viewer, token_credential: wall}        # e.g.
  # proxy:                              # A proxy that logs users in, and sends their names
  #   secret_file: proxy-secret         # e.g.
  #   secret_credential: null           # Instead of the file
  #   user_header: X-Forwarded-User
  #   default_role: viewer              # Of a name that `users` does not list

## Or novelty, lstm-autoencoder, cluster-lof, limits, zscore, isolation-forest, matrix-profile,
## telemanom.
# detector: auto
# auto_novelty: true                    # Whether auto runs novelty beside the model it selects
# false_alarms_per_month: 1             # For each source. An upper bound, not a target
# group_within: 6h                      # Anomalies this close together are one episode

## Channels are discovered from the data. Keys are names or patterns; quote one that starts with *.
channels:
  # bus_volts:
  #   unit: V                           # e.g.
  #   subsystem: EPS                    # e.g.
  #   description: Main bus             # e.g.
  #   limits:                           # One level or a list; checked from the first sample
  #     - {low: 26, high: 30, severity: WARNING, hysteresis: 0.2}     # e.g.
  #     - {low: 24, high: 32, min_violations: 2}                      # e.g.
  #   delta_limits: {low: -2, high: 2}  # e.g.; the change since the previous sample
  #   rate_limits: {low: -0.5}          # e.g.; that change per second
  #   contexts:                         # The first that matches replaces the keys that it sets
  #     - when: [{channel: sun_angle, operator: ">", value: 90}]      # e.g.
  #       limits: {low: 23, low_inclusive: false}                     # e.g.
  #   min_learned_severity: WARNING     # e.g.
  # bus_watts:
  #   derived: bus_volts * bus_amps     # e.g.
  #   limits: {high: 100, high_inclusive: false}                      # e.g.
  #   max_learned_severity: WATCH       # e.g.
  # heater_amps:
  #   limits:
  #     high: 6                         # e.g.; in any mode that is not listed below
  #     mode_channel: mode              # e.g.
  #     modes:
  #       SAFE: {high: 1}               # e.g.
  #     persistence: 10s                # e.g.; a shorter violation raises nothing
  #     severity: CRITICAL              # Or WARNING, WATCH
  # mode:
  #   kind: state                       # e.g.; number, state, counter or command
  #   on_change: true                   # e.g.; sent only when it changes
  #   enumeration: {0: SAFE, 1: NOMINAL, 2: SCIENCE}                  # e.g.; names by code
  #   expected_states: [NOMINAL, SCIENCE]                             # e.g.
  #   limits: {alarm_states: [SAFE], severity: WARNING}               # e.g.
  # valve:
  #   limits: {expected_states: [OPEN], persistence: 1m}              # e.g.
  # "*_temp":
  #   stale_after: 5m                   # e.g.
  # "debug/*":
  #   role: excluded                    # e.g.; monitored, input or excluded

## The layer below `channels`, by exact name, which a mission database supplies.
imported_channels:
  # bus_amps: {unit: A}                 # e.g.

## Overrides for some sources, by name or pattern.
sources:
  # K8: {design: K, channels: {bus_watts: {limits: {high: 120}}}}     # e.g.

## Channels that are modelled together.
groups:
  # power:
  #   channels: ["bus_*", "heater_*"]   # e.g.
  #   detector: auto

## Options of individual detectors.
detectors:
  # zscore: {window: 500}               # e.g.

threshold:
  # method: budget                      # e.g.; budget, evt, highest, percentile or fixed
  # scale: 1                            # Multiplies the method's result
  # calibration: in-sample              # Or out-of-sample: use the outgoing model's scores
  # alpha: 0.01                         # evt: the fraction of nominal rows that are flagged
  # tail_quantile: 0.98                 # evt: where the fitted tail begins
  # min_excesses: 30                    # evt: with fewer scores in the tail, use a quantile
  # smoothing: 0.05                     # budget and evt: the weight of each new estimate
  # clamp: 0.05                         # budget and evt: the largest relative change at a time
  # percentile: 99.99                   # percentile
  # value: 3                            # e.g.; fixed

## In telemetry time.
training:
  # first_after: 1d                     # Then at doubling intervals, up to `every`
  # every: 30d
  # window: 30d                         # How much history a model learns from
  # swap_delay: 1h                      # From the end of a model's data to its activation
  # leave_out_alarms: true
  # new_level_after: 1d                 # A change that lasts this long becomes the new normal
  # compare: true                       # Compare a new model with the current one before use
  # refit_on_change: true               # Bring a fit forward after a lasting change
  # reselect: true                      # `auto` selects its model at every fit

trainer:
  # timeout: 2h                         # Wall-clock time. A longer fit is stopped and retried

time:
  # step: 30s                           # e.g.; otherwise inferred from the first timestamps
  # reorder_within: 5m
  # reset_after: 10m                    # Only old timestamps for this long mean a clock reset
  # silent_after: 12h                   # e.g.; otherwise learned from the source's own gaps

caps:
  # sources: 256
  # channels: 10000                     # For each source
  # words: 256                          # Distinct values of each enumerated channel
  # name_length: 256
  # group_size: 128

history:
  # retention: 400d
  # max_size: 20GB
  # flush_every: 5m

alerts:
  # topics:
  #   episodes: alerts/episodes         # May contain {source}, {severity}, {subsystem}, {client_id}
  #   advisories: alerts/advisories     # May contain {source}, {subsystem}, {client_id}
  #   active: "alerts/active/{source}"
  #   status: "alerts/status/{client_id}"
  # cloudevents: false                  # Wrap episode messages as CloudEvents
  # heartbeat: 30s

## Other receivers, each with its own queue. One that is named after its type needs no `type`.
bridges:
  # alertmanager:
  #   url: http://127.0.0.1:9093        # e.g.
  #   labels: {team: flight}            # e.g.
  #   hold: 10m                         # The minimum time for which an alert fires
  # yamcs:
  #   url: http://127.0.0.1:8090        # e.g.
  #   instance: ops                     # e.g.
  #   username: midwatch                # e.g.
  #   password_credential: yamcs        # e.g.; the name of a systemd credential
  # pager:
  #   type: webhook                     # e.g.
  #   url: https://pager.example/hook   # e.g.
  #   token_file: pager-token           # e.g.; sent as a bearer token
  #   min_severity: WATCH
  #   subsystems: [EPS, none]           # e.g.; `none` is any episode without a subsystem
  #   timeout: 10s
  #   cloudevents: false
  # logbook:
  #   type: webhook                     # e.g.
  #   url: https://log.example/hook     # e.g.
  #   token_credential: logbook         # e.g.
