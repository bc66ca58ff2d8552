"""Recognition of the daemon's own output topics, which must not be decoded as telemetry."""

import re

from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.topics import fill_template, find_placeholders


def compile_output_topic_pattern(settings: Settings) -> re.Pattern[str]:
    """Return a pattern for the topics of this daemon and of any other with the same templates."""
    expressions = []
    for template in dict(settings.alerts.topics).values():
        # A topic cannot contain "+", so it marks the placeholders while the rest is escaped.
        marked = fill_template(template, dict.fromkeys(find_placeholders(template), "+"))
        expressions.append("[^/]*".join(map(re.escape, marked.split("+"))))
    return re.compile("|".join(expressions))
