// An admin's buttons. Each asks for a reason, and only then acts.

import { byId, element, setText } from "./dom.js";

const OUTCOME_MILLISECONDS = 6000;
const CONSEQUENCES = {
  drain: "Its present lease goes on, and it gets no more until it is resumed.",
  resume: "It can be leased again.",
  release: "The lease ends now, even in the middle of a kernel. Its holder is told who ended it, and why.",
  cancel: "Its holder is told who cancelled it, and why.",
  forget: "It leaves the list, with its drain. It returns if its agent does.",
};

const dialog = byId("dialog");
let pending = null, outcomeTimer = null;

// `describe()` gives the action as it stands when the button is pressed: its verb, its subject in words, and
// the name or the request that it is for. So a lease that is granted while the dialog is open is left alone.
export function actionButton(describe) {
  const button = element("button");
  button.onclick = () => ask(describe());
  const update = (isShown) => {
    const { verb, subject } = describe();
    button.hidden = !isShown;
    setText(button, capitalised(verb));
    button.ariaLabel = `${capitalised(verb)} ${subject}`;
  };
  return [button, update];
}

const capitalised = (word) => word[0].toUpperCase() + word.slice(1);

function ask(action) {
  pending = action;
  setText(byId("question"), `${capitalised(action.verb)} ${action.subject}?`);
  setText(byId("consequence"), CONSEQUENCES[action.verb]);
  setText(byId("confirm"), action.verb === "cancel" ? "Cancel the request" : capitalised(action.verb));
  byId("reason").value = "";
  byId("failure").hidden = true;
  dialog.showModal();
}

async function send(action) {
  try {
    const headers = { "content-type": "application/json" };
    const reply = await fetch("actions", { method: "POST", headers, body: JSON.stringify(action) });
    return [reply.ok, (await reply.json()).message];
  } catch {
    return [false, "kernelfarm dashboard does not answer."];
  }
}

byId("back").onclick = () => dialog.close();

dialog.querySelector("form").onsubmit = async (event) => {
  event.preventDefault();
  const action = pending;
  if (!action) return; // It has been sent already, by the first of two clicks.
  pending = null;
  const [isDone, message] = await send({ ...action, reason: byId("reason").value });
  if (!isDone) {
    pending ??= action;
    setText(byId("failure"), message);
    byId("failure").hidden = false;
    return;
  }
  dialog.close();
  setText(byId("outcome"), message);
  clearTimeout(outcomeTimer);
  outcomeTimer = setTimeout(() => setText(byId("outcome"), ""), OUTCOME_MILLISECONDS);
};
