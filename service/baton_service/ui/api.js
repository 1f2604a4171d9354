// The admin API, with a token that lasts as long as the tab.

const TOKEN = "baton-token";
const TIMEOUT_MS = 10_000;

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token.trim());
export const forgetToken = () => sessionStorage.removeItem(TOKEN);

/** Returns the reply's JSON and ETag, or throws an Error with the service's own words and `status`. */
export async function request(path, { method = "GET", body, etag } = {}) {
  const token = sessionStorage.getItem(TOKEN);
  if (!/^[!-~]+$/.test(token)) throw Object.assign(new Error("A token is one word of ASCII."), { status: 401 });
  const headers = { Authorization: `Bearer ${token}`, "Content-Type": "application/json", From: "fleet-page" };
  if (etag) headers["If-Match"] = etag;
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const reply = await fetch(`../v1${path}`, { method, headers, signal, cache: "no-store", body: JSON.stringify(body) });
  if (reply.ok) return { json: await reply.json(), etag: reply.headers.get("ETag") };
  const problem = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(problem.detail ?? `HTTP ${reply.status}`), { status: reply.status });
}
