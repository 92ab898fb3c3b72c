import { isSignedIn, signIn, signOut, useRequest } from "./api.js";
import { Explore } from "./explore.js";
import { render, useEffect, useState } from "./libraries/bundle.js";
import { Field, html, Problem, submitting } from "./parts.js";
import { Status } from "./status.js";
import { Workbench } from "./workbench.js";

const VIEWS = { query: "Query", compare: "Compare", explore: "Explore", status: "Status" };
const NO_CATALOG = { tables: [], contexts: [], indexes: [], functions: {}, examples: [] };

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

function SignIn({ firstError }) {
  const [error, setError] = useState(firstError);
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

function Console() {
  const view = useLatest("hashchange", () =>
    Object.hasOwn(VIEWS, location.hash.slice(1)) ? location.hash.slice(1) : "query",
  );
  const [seen] = useState(new Set());
  const request = useRequest("catalog");
  const catalog = request.reply ?? NO_CATALOG;
  useEffect(() => void request.start(), [view]);
  seen.add(view);
  const link = ([name, title]) =>
    html`<a href="#${name}" aria-current=${name === view ? "page" : undefined}>${title}</a>`;
  return html`<header>
      <${Brand} />
      <nav aria-label="Views">${Object.entries(VIEWS).map(link)}</nav>
      <span class="note who">${catalog.role && `${catalog.role} on ${catalog.database}`}</span>
      <button class="quiet" onClick=${signOut}>Sign out</button>
    </header>
    <main>
      <${Problem} error=${request.error} />
      <div hidden=${view !== "query" && view !== "compare"}>
        <${Workbench} catalog=${catalog} isComparing=${view === "compare"} onWrite=${request.start} />
      </div>
      <div hidden=${view !== "explore"}>
        ${seen.has("explore") && catalog.role && html`<${Explore} catalog=${catalog} />`}
      </div>
      ${view === "status" && html`<${Status} />`}
    </main>`;
}

function App({ firstError }) {
  return useLatest("storage", isSignedIn) ? html`<${Console} />` : html`<${SignIn} firstError=${firstError} />`;
}

const invitation = new URLSearchParams(location.hash.slice(1)).get("invitation");
if (invitation) history.replaceState(null, "", location.pathname);
const firstError = invitation && (await signIn({ invitation }).catch((error) => error));
render(html`<${App} firstError=${firstError} />`, document.body);
