"""A pysparkplug edge node, run in its own environment: python sparkplug_node.py PORT.

Each line of standard input is a command: `volts VALUE`, `remove` (the device), or `disconnect`.
The line is echoed when it has been executed.
"""

import sys

import pysparkplug as sparkplug

VOLTS_ALIAS = 7


def create_metric(name, datatype, value, alias=None):
    timestamp = sparkplug.get_current_timestamp()
    return sparkplug.Metric(timestamp, name, datatype, value=value, alias=alias)


def create_volts_metric(value):
    return create_metric("volts", sparkplug.DataType.DOUBLE, value, VOLTS_ALIAS)


def print_command(node, message):
    """pysparkplug leaves a rebirth to the application."""
    print(*(f"{metric.name}={metric.value}" for metric in message.payload.metrics), flush=True)


def main():
    temp = create_metric("temp", sparkplug.DataType.INT16, -5)
    node = sparkplug.EdgeNode("K7", "bus", [temp], cmd_callback=print_command)
    node.register(sparkplug.Device("eps", [create_volts_metric(28.0)]))
    node.connect("127.0.0.1", port=int(sys.argv[1]))
    for line in sys.stdin:
        match line.split():
            case ["volts", value]:
                node.update_device("eps", [create_volts_metric(float(value))])
            case ["remove"]:
                node.deregister("eps")
            case ["disconnect"]:
                node.disconnect()
        print(line, end="", flush=True)


if __name__ == "__main__":
    main()
