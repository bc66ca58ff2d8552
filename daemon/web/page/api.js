// Requests to the daemon's API, and storage of its token.

const TIMEOUT_MS = 5000;
const SLOW_TIMEOUT_MS = 30000;

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function sendRequest(path, { isSlow, token = localStorage.getItem("token"), ...options }) {
  const headers = { "Content-Type": "application/json" };
  if (token) headers.Authorization = `Bearer ${token}`;
  const signal = AbortSignal.timeout(isSlow ? SLOW_TIMEOUT_MS : TIMEOUT_MS);
  const response = await fetch(`api/${path}`, { ...options, headers, signal });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new ApiError(response.status, error ?? `The server answered ${response.status}.`);
}

// Omits empty parameters, and repeats one whose value is an array.
export function encodeParameters(parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, value]) =>
    [value].flat().map((item) => [name, item ?? ""]),
  );
  return String(new URLSearchParams(pairs.filter(([, value]) => value !== "")));
}

export const getJson = async (path, query = {}, isSlow = true) =>
  (await sendRequest(`${path}?${encodeParameters(query)}`, { isSlow })).json();
export const postJson = async (path, body) =>
  (await sendRequest(path, { method: "POST", body: JSON.stringify(body), isSlow: true })).json();

// A plain link would not carry the token.
export async function downloadFile(pathAndQuery) {
  const response = await sendRequest(pathAndQuery, { isSlow: true });
  const link = document.createElement("a");
  link.download = response.headers.get("Content-Disposition").match(/filename="?([^";]+)/)[1];
  link.href = URL.createObjectURL(await response.blob());
  link.click();
  URL.revokeObjectURL(link.href);
}

export const describeError = (error) =>
  error.status ? error.message : "the daemon did not answer";
export const getEpisodePath = (id) => `episodes/${encodeURIComponent(id)}`;

export const signOut = () => localStorage.removeItem("token");

// `token` is stored only if the daemon accepts it, so a link cannot overwrite a valid one.
export async function signIn(token) {
  if (!/^[!-~]+$/.test(token)) throw new ApiError(401, "That is not this daemon's token.");
  await sendRequest("token", { token });
  localStorage.setItem("token", token);
}
