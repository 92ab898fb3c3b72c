// Requests to the server. The session's secret is no cookie, as those also go to other ports of the same host.
import { useEffect, useRef, useState } from "./libraries/bundle.js";

export const isSignedIn = () => localStorage.getItem("token") !== null;

function keepToken(token) {
  if (token) localStorage.setItem("token", token);
  else localStorage.removeItem("token");
  dispatchEvent(new Event("storage"));
}

/** Rejects with {message, detail, hint, sqlstate, position}. */
export async function ask(action, fields = {}, signal) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${localStorage.getItem("token")}` };
  const response = await fetch(`api/${action}`, {
    method: "POST",
    headers,
    body: JSON.stringify(fields),
    signal,
  }).catch(() => Promise.reject({ message: "weproxy does not answer. Is it still running?" }));
  if (response.headers.get("Content-Type") !== "application/json") throw { message: await response.text() };
  const reply = await response.json();
  if (response.status === 401) keepToken(null);
  if (!response.ok) throw reply.error;
  return reply;
}

export const signIn = async (fields) => keepToken((await ask("sign-in", fields)).token);
export const signOut = () => ask("sign-out").finally(() => keepToken(null));

/** One kind of request, of which only the latest counts. Giving one up cancels its statement. */
export function useRequest(action) {
  const [state, setState] = useState({});
  const latest = useRef();
  const abandon = () => latest.current?.controller.abort();
  useEffect(() => abandon, []);

  async function start(fields = {}) {
    abandon();
    const own = (latest.current = { job: crypto.randomUUID(), controller: new AbortController() });
    setState((old) => ({ reply: old.reply, fields: old.fields, isBusy: true }));
    const outcome = await ask(action, { ...fields, job: own.job }, own.controller.signal).then(
      (reply) => ({ reply, error: reply?.error, fields }),
      (error) => ({ error, fields }),
    );
    if (own.controller.signal.aborted) return {};
    setState(outcome);
    return outcome;
  }

  const cancel = () => ask("cancel", { job: latest.current.job }).catch(abandon);
  const clear = () => (abandon(), setState({}));
  return { ...state, start, cancel, clear };
}
