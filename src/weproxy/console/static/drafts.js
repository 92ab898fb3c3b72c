// The editor's text, which outlasts a reload and the end of a session. Each tab and role has its own.
const keyOf = ({ role, database }) => JSON.stringify(["draft", database, role]);

export const draftOf = (session) => sessionStorage.getItem(keyOf(session));
export const forgetDraft = (session) => sessionStorage.removeItem(keyOf(session));

export function keepDraft(session, text) {
  try {
    sessionStorage.setItem(keyOf(session), text);
  } catch {
    forgetDraft(session); // the storage is full, and an older text must not come back in its place
  }
}
