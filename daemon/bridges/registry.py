"""The bridge classes, by their `type` setting."""

from collections.abc import Callable

from midwatch.daemon.bridges.alertmanager import Alertmanager
from midwatch.daemon.bridges.protocol import Bridge
from midwatch.daemon.bridges.webhook import Webhook
from midwatch.daemon.bridges.yamcs import YamcsEvents
from midwatch.daemon.settings.schema import BridgeSettings, BridgeType

BRIDGES: dict[BridgeType, Callable[[BridgeSettings], Bridge]] = {
    "alertmanager": Alertmanager,
    "yamcs": YamcsEvents,
    "webhook": Webhook,
}


def open_bridge(settings: BridgeSettings) -> Bridge:
    """Create a bridge without connecting. Raises InputError if a certificate cannot be read."""
    return BRIDGES[settings.type](settings)
