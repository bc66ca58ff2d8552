asyncapi: 3.0.0
info:
  title: Midwatch alerts
  version: "1"
  description: What the daemon publishes over MQTT. The topics are the defaults of `alerts.topics`.
defaultContentType: application/json

servers:
  broker:
    host: 127.0.0.1:1883
    protocol: mqtt

channels:
  episodes:
    address: alerts/episodes
    messages:
      episode: {$ref: "#/components/messages/episode"}
      cloudEvent: {$ref: "#/components/messages/cloudEvent"}
  advisories:
    address: alerts/advisories
    messages:
      advisory: {$ref: "#/components/messages/advisory"}
      advisoryCloudEvent: {$ref: "#/components/messages/advisoryCloudEvent"}
  active:
    address: alerts/active/{source}
    parameters:
      source:
        description: The source's name, with %, /, +, $, the hash and control characters percent-encoded.
    messages:
      active: {$ref: "#/components/messages/active"}
  status:
    address: alerts/status/{client_id}
    parameters:
      client_id:
        description: The daemon's MQTT client id, encoded in the same way.
    messages:
      heartbeat: {$ref: "#/components/messages/heartbeat"}

operations:
  announceChange:
    action: send
    summary: One message for each change of an episode, at least once and in order.
    description: >-
      Alert a person on each new pair of episode_id and notification, unless shelved is true.
      An update that changes only in_alarm, acknowledged or occurrence_count notifies nobody.
    channel: {$ref: "#/channels/episodes"}
    bindings:
      mqtt: {qos: 1, retain: false}
  announceAdvisory:
    action: send
    summary: One message for each change of an advisory. These are for review, and page nobody.
    channel: {$ref: "#/channels/advisories"}
    bindings:
      mqtt: {qos: 1, retain: false}
  listActive:
    action: send
    summary: A source's open episodes, and its new levels that nobody has acknowledged.
    channel: {$ref: "#/channels/active"}
    bindings:
      mqtt: {qos: 1, retain: true}
  reportStatus:
    action: send
    summary: The daemon's heartbeat, and its last will.
    channel: {$ref: "#/channels/status"}
    bindings:
      mqtt: {qos: 1, retain: true}

components:
  messages:
    episode:
      payload: {$ref: episode.schema.json}
    cloudEvent:
      summary: Sent in place of the bare message when `alerts.cloudevents` is set.
      contentType: application/cloudevents+json
      payload:
        type: object
        required: [specversion, id, source, type, subject, time, datacontenttype, data]
        properties:
          specversion: {const: "1.0"}
          id: {type: string, description: The message_id.}
          source: {type: string, description: "/midwatch/ and the source's name, percent-encoded."}
          type: {enum: [midwatch.episode.opened, midwatch.episode.updated, midwatch.episode.closed]}
          subject: {type: string, description: The episode_id.}
          time: {type: string, format: date-time, description: "detected_at when opened, else end."}
          datacontenttype: {const: application/json}
          data: {$ref: episode.schema.json}
    advisory:
      payload: {$ref: advisory.schema.json}
    advisoryCloudEvent:
      summary: Like cloudEvent. The subject is the advisory_id, and the time is updated_at.
      contentType: application/cloudevents+json
      payload:
        type: object
        required: [specversion, id, source, type, subject, time, datacontenttype, data]
        properties:
          type: {enum: [midwatch.advisory.opened, midwatch.advisory.updated, midwatch.advisory.closed]}
          data: {$ref: advisory.schema.json}
    active:
      summary: An empty list when there are none, never an empty payload.
      payload:
        type: array
        items: {$ref: episode.schema.json}
    heartbeat:
      payload:
        type: object
        required: [schema, state, client_id, instance, time, every, healthy, problems, live_sources]
        properties:
          schema: {const: 1}
          state: {enum: [online, offline]}
          client_id: {type: string}
          instance: {type: string, description: Identifies the host and the state directory.}
          time:
            type: string
            format: date-time
            description: The wall clock. In a last will, when the connection was made.
          every: {type: number, description: Seconds to the next heartbeat.}
          healthy: {type: boolean}
          problems: {type: array, items: {type: string}}
          live_sources:
            type: array
            items: {type: string}
            description: Sources with recent samples whose timestamps are near the wall clock.
