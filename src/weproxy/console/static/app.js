import { showSession, signIn, signOut, storedSession, useRequest } from "./api.js";
import { forgetDraft } from "./drafts.js";
import { Explore } from "./explore.js";
import { render, useEffect, useState } from "./libraries/bundle.js";
import { Field, html, Problem, submitting } from "./parts.js";
import { ignoreRepeats } from "./repeats.js";
import { Status } from "./status.js";
import { Workbench } from "./workbench.js";

const VIEWS = { query: "Query", compare: "Compare", explore: "Explore", status: "Status" };

function useLatest(event, read) {
  const [value, setValue] = useState(read);
  useEffect(() => {
    const update = () => setValue(read());
    update();
    addEventListener(event, update);
    return () => removeEventListener(event, update);
  }, []);
  return value;
}

const Brand = () => html`<h1><img src="static/icon.svg" alt="" />weproxy</h1>`;

function SignIn({ error, setError }) {
  return html`<main class="door">
    <form class="card" onSubmit=${submitting((fields) => signIn(fields).catch(setError))}>
      <${Brand} />
      <p class="note">Sign in with a Postgres role. You will have its rights, and no others.</p>
      <${Field} label="Role"><input name="role" autocomplete="username" required autofocus /><//>
      <${Field} label="Password"><input name="password" type="password" autocomplete="current-password" /><//>
      <button class="primary">Sign in</button>
      <${Problem} error=${error} />
    </form>
  </main>`;
}

function Console({ session, error, setError }) {
  const view = useLatest("hashchange", () =>
    Object.hasOwn(VIEWS, location.hash.slice(1)) ? location.hash.slice(1) : "query",
  );
  const [seen] = useState(new Set());
  const request = useRequest("catalog");
  useEffect(() => void request.start(), [view]);
  seen.add(view);
  const leave = () =>
    signOut().then(
      () => forgetDraft(session),
      ({ message }) => setError({ message: "You are still signed in.", detail: message }),
    );
  const link = ([name, title]) =>
    html`<a href="#${name}" aria-current=${name === view ? "page" : undefined}>${title}</a>`;
  return html`<header>
      <${Brand} />
      <nav aria-label="Views">${Object.entries(VIEWS).map(link)}</nav>
      <span class="note who">${session.role} on ${session.database}</span>
      <button class="quiet" onClick=${leave}>Sign out</button>
    </header>
    <main>
      <${Problem} error=${error} />
      <${Problem} error=${view !== "status" && request.error} />
      <div hidden=${view !== "query" && view !== "compare"}>
        <${Workbench}
          session=${session}
          catalog=${request.reply}
          isComparing=${view === "compare"}
          onWrite=${() => request.start()}
        />
      </div>
      <div hidden=${view !== "explore"}>
        ${seen.has("explore") && request.reply && html`<${Explore} catalog=${request.reply} />`}
      </div>
      ${view === "status" && html`<${Status} />`}
    </main>`;
}

/** The demo's link signs in, also in a tab that is open already. Resolves to why it did not, if it did not. */
async function followInvitation() {
  const invitation = new URLSearchParams(location.hash.slice(1)).get("invitation");
  if (!invitation) return;
  history.replaceState(null, "", location.pathname);
  return signIn({ invitation }).catch((error) => error);
}

function App({ firstError }) {
  const stored = useLatest("storage", storedSession);
  const session = JSON.parse(stored);
  const [failure, setFailure] = useState({ stored, error: firstError });
  const error = failure.stored === stored ? failure.error : undefined; // it was about another session
  const setError = (error) => setFailure({ stored: storedSession(), error });
  showSession(session);
  useEffect(() => addEventListener("hashchange", () => followInvitation().then(setError)), []);
  if (!session.token) return html`<${SignIn} error=${error ?? session.ending} setError=${setError} />`;
  return html`<${Console} key=${session.token} ...${{ session, error, setError }} />`;
}

ignoreRepeats();
render(html`<${App} firstError=${await followInvitation()} />`, document.body);
