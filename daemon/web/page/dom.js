// Building and updating elements. Text only ever becomes a text node, never markup.

const isPresent = (value) => value !== null && value !== undefined && value !== false;

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(isPresent));
  return element;
}

export const createElement = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

// A button that opens the form `formName` of forms.js, which adds `subject` to its request.
export const renderFormButton = (formName, label, subject = {}, attributes = {}) =>
  createElement(
    "button",
    {
      id: `${formName}:${subject.shelf ?? subject.episode ?? subject.model ?? ""}`,
      "data-form": formName,
      "data-subject": JSON.stringify(subject),
      ...attributes,
    },
    label,
  );

export const renderMuted = (...content) => createElement("span", { class: "muted" }, content);
export const renderNote = (...content) => createElement("p", { class: "muted" }, content);
export const renderTag = (text) => createElement("span", { class: "tag" }, text);
export const renderWarning = (text) => createElement("span", { class: "caution" }, `▲ ${text}`);

// `rows` is a list of lists of cells. On a narrow screen, each cell shows its header.
export function renderTable(headers, rows, emptyText) {
  if (!rows.length) return renderNote(emptyText);
  const renderHeader = (text) => createElement("th", { scope: "col" }, text);
  const renderCell = (cell, index) =>
    createElement("td", { "data-label": headers[index] }, createElement("div", {}, cell));
  return createElement(
    "table",
    {},
    createElement("thead", {}, createElement("tr", {}, headers.map(renderHeader))),
    createElement(
      "tbody",
      {},
      rows.map((cells) => createElement("tr", {}, cells.map(renderCell))),
    ),
  );
}

// Patch only the differences, so that an update preserves focus, selection and scroll position.
export function updateChildren(parent, ...children) {
  const focusedElement = document.activeElement;
  reconcileChildren(parent, populateElement(document.createElement("div"), {}, children));
  // An element that moves to another parent is recreated with the same id.
  const successor = focusedElement.isConnected
    ? focusedElement
    : document.getElementById(focusedElement.id);
  if (successor !== document.activeElement) successor?.focus({ preventScroll: true });
}

function reconcileChildren(parent, template) {
  const childrenById = new Map(
    [...parent.children].filter(({ id }) => id).map((existing) => [existing.id, existing]),
  );
  let cursor = parent.firstChild;
  for (const desired of [...template.childNodes]) {
    const existing = desired.id ? childrenById.get(desired.id) : cursor?.id ? null : cursor;
    const node = existing?.nodeName === desired.nodeName ? patchNode(existing, desired) : desired;
    if (node === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(node, cursor);
  }
  while (cursor) {
    const obsolete = cursor;
    cursor = cursor.nextSibling;
    obsolete.remove();
  }
}

function patchNode(existing, desired) {
  // The children of a `data-opaque` element belong to other code.
  if (existing.isEqualNode(desired) || "opaque" in (desired.dataset ?? {})) return existing;
  if (existing.nodeType === Node.TEXT_NODE) {
    existing.data = desired.data;
    return existing;
  }
  for (const name of existing.getAttributeNames()) {
    if (!desired.hasAttribute(name)) existing.removeAttribute(name);
  }
  for (const { name, value } of desired.attributes) {
    if (existing.getAttribute(name) !== value) existing.setAttribute(name, value);
  }
  const { value, checked } = desired;
  reconcileChildren(existing, desired);
  if (existing.type === "checkbox") existing.checked = checked;
  else if (existing.matches("input, select") && existing !== document.activeElement)
    existing.value = value;
  return existing;
}
