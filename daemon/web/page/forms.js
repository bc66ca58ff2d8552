// The forms for all actions. Each asks why, and for a token and a name if it needs them.

import { getAdvisoryPath } from "./advisories.js";
import { getEpisodePath, postJson, signIn, signOut } from "./api.js";
import { createElement } from "./dom.js";
import { formatCount } from "./format.js";
import { navigate, parseRoute, renderLink } from "./route.js";

const MAX_LISTED_SKIPPED = 10;

const dialog = document.getElementById("dialog");

const renderField = (label, name, attributes = {}) =>
  createElement(
    "label",
    {},
    label,
    createElement("input", { name, autocomplete: "off", ...attributes }),
  );
const renderDurationField = () =>
  renderField("For how long (30m, 8h, 2d)", "duration", { value: "1h", required: "" });
const makeEpisodeSender =
  (verb, fixedValues = {}) =>
  ({ episode, ...values }) =>
    postJson(`${getEpisodePath(episode)}/${verb}`, { ...values, ...fixedValues });

const makeAdvisorySender =
  (verb) =>
  ({ advisory, ...values }) =>
    postJson(`${getAdvisoryPath(advisory)}/${verb}`, values);
const makeBulkSender = (verb) => async (values) => {
  const { episodes, skipped } = await postJson(`episodes/${verb}`, values);
  navigate({ ...parseRoute(), checked: null }, { isReplacement: true });
  if (!skipped.length) return;
  const renderItem = ({ episode_id: episode, reason }) =>
    createElement("li", {}, renderLink({ episode }, reason));
  return () =>
    showNotice(
      `${formatCount(skipped.length, "episode")} left unchanged`,
      `Done for ${formatCount(episodes.length, "episode")}, but not for these:`,
      createElement("ul", {}, skipped.slice(0, MAX_LISTED_SKIPPED).map(renderItem)),
      skipped.length > MAX_LISTED_SKIPPED &&
        `And ${skipped.length - MAX_LISTED_SKIPPED} more, which the list shows as they are.`,
    );
};

// `send` may return a function to call once the form has closed.
const FORMS = {
  acknowledge: {
    title: "Acknowledge",
    help: "It notifies again if it gets worse, or recurs after a return to normal.",
    send: makeEpisodeSender("acknowledge"),
  },
  shelve: {
    title: "Shelve",
    help: "It stays listed and recorded. It notifies again when the time is up, or if it gets worse.",
    renderFields: renderDurationField,
    send: makeEpisodeSender("shelve"),
  },
  unshelve: { title: "Unshelve", send: makeEpisodeSender("unshelve") },
  nominal: {
    title: "Mark nominal",
    help: "This pattern stops alarming. A different fault on these channels still alarms.",
    send: makeEpisodeSender("mark", { verdict: "nominal" }),
  },
  anomaly: {
    title: "Mark anomaly",
    help: "The next episode like this one carries the name.",
    renderFields: () =>
      renderField("Name of the anomaly", "name", { required: "", maxlength: 200 }),
    send: makeEpisodeSender("mark", { verdict: "anomaly" }),
  },
  unmark: { title: "Undo the mark", send: makeEpisodeSender("unmark") },
  planWindow: {
    title: "Plan a window",
    help: "Episodes on these channels are shelved during the window.",
    renderFields: (sources) => [
      createElement(
        "label",
        {},
        "Source",
        createElement(
          "select",
          { name: "source", required: "", "aria-label": "Source" },
          createElement("option", { value: "" }, "Choose"),
          sources.map(({ name }) => createElement("option", { value: name }, name)),
        ),
      ),
      createElement(
        "label",
        {},
        "Channels or patterns, one a line (* alone is every channel)",
        createElement("textarea", { name: "channels", required: "", placeholder: "wheel_*" }),
      ),
      renderField("From, UTC (empty for now)", "start", { placeholder: "2030-03-17 18:00" }),
      renderDurationField(),
    ],
    send: ({ channels, start, ...values }) =>
      postJson("shelves", {
        ...values,
        start: start || null,
        channels: channels
          .split("\n")
          .map((line) => line.trim())
          .filter(Boolean),
      }),
  },
  removeShelf: {
    title: "Remove the shelf",
    send: ({ shelf, who, why }) =>
      postJson(`shelves/${encodeURIComponent(shelf)}/remove`, { who, why }),
  },
  pin: {
    title: "Pin the model",
    help: "It goes into use now, and no retrained model replaces it until it is unpinned.",
    send: (values) => postJson("models/pin", values),
  },
  unpin: {
    title: "Unpin the model",
    send: ({ model, ...values }) => postJson("models/unpin", values),
  },
  acknowledgeAdvisory: {
    title: "Acknowledge",
    help: "It stays open, and needs an answer again if it gets worse.",
    send: makeAdvisorySender("acknowledge"),
  },
  acceptAdvisory: {
    title: "Accept as normal",
    help: "The present state becomes the baseline. Further drift is reported again.",
    send: makeAdvisorySender("accept"),
  },
  signIn: { title: "Sign in" },
};
for (const verb of ["acknowledge", "shelve", "unshelve"]) {
  FORMS[`${verb}Checked`] = { ...FORMS[verb], send: makeBulkSender(verb) };
}

export function showNotice(title, ...content) {
  const closeButton = createElement("button", {}, "Close");
  const notice = createElement(
    "div",
    { class: "notice" },
    createElement("h2", { id: "dialog-title" }, title),
    content,
    closeButton,
  );
  notice.onclick = ({ target }) => target.closest("a, button") && dialog.close();
  dialog.replaceChildren(notice);
  dialog.showModal();
  closeButton.focus();
}

const renderTokenField = () => [
  renderField("Token", "token", { type: "password", required: "" }),
  createElement(
    "p",
    { class: "muted small" },
    "Your own, or the shared one in the file ",
    createElement("code", {}, "token"),
    " in the daemon's state directory.",
  ),
];

export function openForm(name, subject, { status, heading, onSubmitted }) {
  const { title, help, renderFields, send } = FORMS[name];
  const errorMessage = createElement("p", { class: "caution", role: "alert" });
  const submitButton = createElement("button", { class: "primary" }, title);
  const cancelButton = createElement("button", { type: "button" }, "Cancel");
  const form = createElement(
    "form",
    {},
    createElement("h2", { id: "dialog-title" }, title),
    heading && createElement("p", {}, createElement("b", {}, heading)),
    help && createElement("p", { class: "muted" }, help),
    !status?.user.role && renderTokenField(),
    renderFields?.(status.sources),
    send &&
      !status.user.name &&
      renderField("Who", "who", {
        value: localStorage.getItem("who"),
        required: "",
        maxlength: 200,
      }),
    send && renderField("Why", "why", { maxlength: 2000 }),
    errorMessage,
    createElement("p", { class: "buttons" }, submitButton, cancelButton),
  );
  cancelButton.onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    submitButton.disabled = true;
    const { token, ...values } = Object.fromEntries(new FormData(form));
    try {
      if (token) await signIn(token.trim());
      if (values.who) localStorage.setItem("who", values.who);
      const result = await send?.({ ...subject, ...values });
      dialog.close();
      if (result instanceof Function) result();
    } catch (error) {
      if (error.status === 401 && !token) {
        signOut();
        errorMessage.before(...renderTokenField());
      }
      // A proxy's timeout does not mean that the daemon refused.
      errorMessage.textContent =
        error.status && ![502, 504].includes(error.status)
          ? error.message
          : "The daemon did not answer, so this may not have been done.";
    }
    submitButton.disabled = false;
    onSubmitted();
  };
  dialog.replaceChildren(form);
  dialog.showModal();
  ([...form.querySelectorAll("input, select")].find(({ value }) => !value) ?? submitButton).focus();
}
