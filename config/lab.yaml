# For repeating the five-detector comparison on SMAP and MSL: see docs/lab-detectors.md.
# Not for operations. It groups far less than the default, so one problem can notify many times.

# The published series have no times, and are read at one step a minute.
group_within: 30m
