detector: limits
group_within: 90m
training: {window: 10d}
channels:
  volts: {unit: V, limits: {low: 10, high: 50}}
