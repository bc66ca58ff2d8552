// Shows Midwatch's active episodes in Open MCT's Fault Management view.
//
//   openmct.install(openmct.plugins.FaultManagement());
//   openmct.install(MidwatchFaults({ url: "http://127.0.0.1:9464", token: "..." }));
//
// The daemon's `http.origins` must list the address that Open MCT is served from.

globalThis.MidwatchFaults = function ({ url, token, who = "Open MCT", pollMs = 2000 }) {
  const HOUR_MS = 3600000;
  const MAX_FAULTS = 1000;
  const DAEMON_FAULT_ID = "midwatch-itself";

  async function callApi(path, body) {
    const response = await fetch(`${url.replace(/\/+$/, "")}/api/${path}`, {
      method: body ? "POST" : "GET",
      body: body && JSON.stringify(body),
      headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
      signal: AbortSignal.timeout(body ? 30000 : 5000),
    });
    const result = await response.json();
    if (!response.ok) throw new Error(result.error);
    return result;
  }

  function toFault(episode) {
    const { value, text, unit, severity, expected_low: low, expected_high: high } = episode;
    const rangeCondition =
      value === null
        ? null
        : high !== null && value > high
          ? "HIGH"
          : low !== null && value < low
            ? "LOW"
            : null;
    const reading =
      text ?? (value === null ? "–" : `${Number(value.toPrecision(6))} ${unit ?? ""}`.trim());
    return {
      id: episode.episode_id,
      name: episode.channel ?? "silent",
      namespace: episode.source,
      seqNum: episode.notification,
      severity,
      shortDescription: episode.summary,
      triggerTime: episode.detected_at,
      acknowledged: episode.acknowledged,
      shelved: episode.shelved,
      triggerValueInfo: { value: reading, rangeCondition, monitoringResult: severity },
      // An episode has the current condition, but no live value.
      currentValueInfo: episode.in_alarm
        ? { value: "in alarm", monitoringResult: severity }
        : { value: "normal" },
    };
  }

  return function install(openmct) {
    const listeners = new Set();
    let episodes = [];
    let faults = [];
    let daemonFaultSince = null;
    let latestPollId = 0;
    let timer;

    // An empty list must mean "no faults", so an unreachable or unhealthy daemon is a fault too.
    function createDaemonFault(name, shortDescription) {
      daemonFaultSince ??= new Date().toISOString();
      const noValue = { value: "–" };
      return {
        id: DAEMON_FAULT_ID,
        name,
        namespace: "Midwatch",
        seqNum: 0,
        severity: "CRITICAL",
        shortDescription,
        triggerTime: daemonFaultSince,
        acknowledged: false,
        shelved: false,
        triggerValueInfo: noValue,
        currentValueInfo: noValue,
      };
    }

    async function pollFaults() {
      clearTimeout(timer);
      const pollId = ++latestPollId;
      let daemonFault = null;
      try {
        const [status, { active }] = await Promise.all([
          callApi("status"),
          callApi(`episodes?limit=${MAX_FAULTS}&recent=0`),
        ]);
        episodes = active;
        if (!status.healthy)
          daemonFault = createDaemonFault(
            "Midwatch is unhealthy",
            status.problems.map(({ text }) => text).join("; "),
          );
      } catch (error) {
        daemonFault = createDaemonFault(
          "No contact with Midwatch",
          `${error.message}. Check the daemon, the token and http.origins.`,
        );
      }
      if (pollId !== latestPollId) return;
      if (!daemonFault) daemonFaultSince = null;
      const latest = [...episodes.map(toFault), ...(daemonFault ? [daemonFault] : [])];
      if (JSON.stringify(latest) !== JSON.stringify(faults)) {
        faults = latest;
        listeners.forEach((listener) => listener({ type: "global-alarm-status" }));
      }
      if (listeners.size) timer = setTimeout(pollFaults, pollMs);
    }

    async function postAction(fault, action, why, extraFields = {}) {
      try {
        if (fault.id === DAEMON_FAULT_ID)
          throw new Error("this fault clears when Midwatch is healthy again");
        const user = openmct.user.hasProvider() ? await openmct.user.getCurrentUser() : null;
        await callApi(`episodes/${encodeURIComponent(fault.id)}/${action}`, {
          who: user?.getName() ?? who,
          why: why ?? "",
          ...extraFields,
        });
      } catch (error) {
        openmct.notifications.error(`Could not ${action} ${fault.name}: ${error.message}`);
      }
      await pollFaults();
    }

    const isFaultView = ({ type }) => type === "faultManagement";
    openmct.faults.addProvider({
      supportsRequest: isFaultView,
      supportsSubscribe: isFaultView,
      async request() {
        if (!listeners.size) await pollFaults();
        return faults.map((fault) => ({ type: "alarms", fault }));
      },
      subscribe(domainObject, listener) {
        listeners.add(listener);
        pollFaults().then(() => listener({ type: "global-alarm-status" }));
        return () => listeners.delete(listener);
      },
      acknowledgeFault: (fault, { comment } = {}) =>
        postAction(fault, "acknowledge", comment, { notification: fault.seqNum }),
      shelveFault: (fault, { shelved = true, comment, shelveDuration } = {}) =>
        shelved
          ? postAction(fault, "shelve", comment, {
              duration: `${shelveDuration ?? HOUR_MS}ms`,
              notification: fault.seqNum,
            })
          : postAction(fault, "unshelve", comment),
      // Replaces Open MCT's default list, which includes "Unlimited": a shelf always expires.
      getShelveDurations: () => [
        { name: "15 minutes", value: HOUR_MS / 4 },
        { name: "1 hour", value: HOUR_MS },
        { name: "8 hours", value: 8 * HOUR_MS },
        { name: "1 day", value: 24 * HOUR_MS },
      ],
    });
  };
};
