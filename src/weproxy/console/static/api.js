// Requests to the server. The session's secret is no cookie, as those also go to other ports of the same host.
import { useEffect, useRef, useState } from "./libraries/bundle.js";

/** {token, role, database}, or {ending} with why there is none. All tabs share it. */
export const storedSession = () => localStorage.getItem("session") ?? "{}";

// A request goes out as the role that this tab shows, even if another tab has just signed in.
let shownToken = JSON.parse(storedSession()).token;
export const showSession = ({ token }) => (shownToken = token);

function keepSession(session) {
  localStorage.setItem("session", JSON.stringify(session));
  dispatchEvent(new Event("storage"));
}

function endSession(token, ending) {
  if (token === JSON.parse(storedSession()).token) keepSession({ ending });
}

function lost({ may_write }) {
  const detail = may_write && "Its statements may or may not have been committed. Check before you run them again.";
  return Promise.reject({ message: "weproxy does not answer. Is it still running?", detail });
}

/** Rejects with {message, detail, hint, sqlstate, position}. */
export async function ask(action, fields = {}, signal) {
  const token = shownToken;
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${token}` };
  const [response, text] = await fetch(`api/${action}`, { method: "POST", headers, body: JSON.stringify(fields), signal })
    .then(async (response) => [response, await response.text()])
    .catch(() => lost(fields));
  if (response.status >= 500) return lost(fields);
  if (response.headers.get("Content-Type") !== "application/json") throw { message: text };
  const reply = JSON.parse(text);
  if (response.status === 401) endSession(token, reply.error);
  if (!response.ok) throw reply.error;
  return reply;
}

export const signIn = async (fields) => keepSession(await ask("sign-in", fields));

/** The session stays if the server has not ended it. */
export async function signOut() {
  const token = shownToken;
  await ask("sign-out");
  endSession(token);
}

/** One kind of request, of which only the latest counts. Giving one up cancels its statement. */
export function useRequest(action) {
  const [state, setState] = useState({});
  const latest = useRef();
  const abandon = () => latest.current?.controller.abort();
  useEffect(() => abandon, []);

  /** `source` is what the request was made from. It stays with the outcome, to tell when that is out of date. */
  async function start(fields = {}, source) {
    abandon();
    const own = (latest.current = { job: crypto.randomUUID(), controller: new AbortController() });
    setState(({ error, ...old }) => ({ ...old, isBusy: true }));
    const outcome = await ask(action, { ...fields, job: own.job }, own.controller.signal).then(
      (reply) => ({ reply, error: reply?.error, fields, source }),
      (error) => ({ error, fields, source }),
    );
    if (own !== latest.current) return {};
    setState(outcome);
    return outcome;
  }

  const cancel = () => ask("cancel", { job: latest.current.job }).catch(abandon);
  const clear = () => (abandon(), (latest.current = undefined), setState({}));
  return { ...state, start, cancel, clear };
}
