// Connects the controls to the open chat, and runs its requests.
import { KeyError, LostError, modelName, stream } from "./api.js";
import { allChats, openChat, unlessBlocked, unsavedChats } from "./chats.js";
import { following, goToEnd } from "./scrolling.js";
import { TurnView, addToken, counted, newTurn, requestFor, verdictOn } from "./turn.js";

const $ = (id) => document.getElementById(id);
const key = () => $("key").value.trim();
const inputs = [...$("settings").querySelectorAll("input")];
const valueName = (input) => (input.type === "checkbox" ? "checked" : "value");

let chat;
let views = [];
let running = null; // the request under way: its chat, turn, AbortController and progress

// Showing and saving

function showTurn(turn) {
  following(() => views.find((view) => view.turn === turn)?.show(running?.turn === turn ? running : null));
}

function showChat() {
  const previous = views;
  views = chat.turns.map((turn, index) => previous[index] ?? new TurnView(null, { compare, again, edit }));
  for (const view of previous.slice(views.length)) view.root.remove();
  $("turns").append(...views.slice(previous.length).map((view) => view.root));
  for (const [index, turn] of chat.turns.entries()) {
    const isSame = JSON.stringify(views[index].turn) === JSON.stringify(turn);
    views[index].turn = turn;
    if (!isSame) showTurn(turn);
  }
  if ($("message").value !== chat.draft) $("message").value = chat.draft;
  for (const input of inputs) input[valueName(input)] = chat.settings[input.id];
  showControls();
}

function showControls() {
  if (!running && document.activeElement === $("stop")) $("message").focus();
  $("stop").hidden = !running;
  for (const button of document.querySelectorAll(".starts")) button.ariaDisabled = Boolean(running);
}

function showAddress() {
  if (location.hash !== `#${chat.id}`) history.replaceState(null, "", `#${chat.id}`);
}

function save(changed = chat) {
  const [wasUnsaved, notice] = [changed.isUnsaved, changed.save()];
  if ((notice || wasUnsaved) && notice !== $("storage").textContent) $("storage").textContent = notice;
  showAddress();
}

function enter(wanted) {
  $("problem").textContent = wanted.fault ? `That chat ${wanted.fault}, so it was left as it is. This is a new one.` : "";
  $("storage").textContent = "";
  chat?.refresh();
  if (chat && chat !== wanted && !chat.title) chat.remove();
  chat = wanted.fault ? openChat() : wanted;
  views = [];
  $("turns").replaceChildren();
  showChat();
  save();
  goToEnd();
}

function enterByAddress() {
  const [id] = location.hash.match(/\w+/) ?? [];
  enter(id ? openChat(id) : (allChats().find(({ fault }) => !fault) ?? openChat()));
}

function listChats() {
  const items = allChats().filter(({ title, fault }) => title || fault).map((listed) => {
    const item = $("listed").content.firstElementChild.cloneNode(true);
    const link = item.querySelector("a");
    const title = listed.fault ? `A chat that ${listed.fault}` : listed.title.slice(0, 100);
    const date = new Date(listed.updated).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    Object.assign(link, { href: `#${listed.id}`, ariaCurrent: listed === chat, onclick: () => $("chats").close() });
    link.firstChild.textContent = title;
    link.lastChild.textContent = listed.fault ? "" : date + (listed.isUnsaved ? " · not saved" : "");
    item.querySelector("button").onclick = () => confirm(`Delete “${title}” for good?`) && remove(listed);
    return item;
  });
  $("chats").querySelector("ul").replaceChildren(...items);
}

function remove(listed) {
  if (running?.chat === listed) running.controller.abort();
  listed.remove();
  if (listed === chat) enter(openChat(undefined, chat.settings));
  unsavedChats().forEach((unsaved) => save(unsaved));
  listChats();
  $("chats").querySelector("button").focus();
}

// Requests

function explain(error) {
  if (error instanceof KeyError) $("key-row").hidden = false;
  return error.message;
}

async function showModel() {
  const tried = key();
  const [name, error] = await modelName(tried).then((name) => [name], (error) => ["", error]);
  if (tried !== key()) return;
  $("model").textContent = $("model").title = name;
  if (error) $("problem").textContent = explain(error);
}

// One request runs at a time, so that timings are fair.
function isFree() {
  if (running && running.chat !== chat) $("problem").textContent = "Another chat is still being answered. Wait, or press Stop.";
  return !running;
}

// Streams the turn's request. `outcome` gets the reply, or else an ending and any error.
async function run(turn, extra, onToken, outcome) {
  const [own, controller] = [chat, new AbortController()];
  let timer = null;
  let pause = 0;
  let notice = "";
  const draw = () => {
    const start = performance.now();
    showTurn(turn);
    // The model may be on this machine, so drawing takes no more than a fifth of a core.
    [timer, pause] = [null, Math.max(30, 4 * (performance.now() - start))];
  };
  running = { chat: own, turn, controller };
  own.isRunning = true;
  $("problem").textContent = "";
  showChat();
  save();
  try {
    const reply = await stream({ ...requestFor(turn, own.turns), ...extra }, key(), controller.signal, (...token) => {
      onToken(...token);
      timer ??= setTimeout(draw, pause);
    });
    $("model").textContent = $("model").title = reply.model;
    outcome({ reply });
  } catch (error) {
    if (controller.signal.aborted) outcome({ ending: "stopped" });
    else if (error instanceof LostError) notice = error.message; // not stored, since a reload causes it too
    else outcome({ ending: "failed", error: explain(error) });
  }
  clearTimeout(timer);
  running = null;
  own.isRunning = false;
  $("problem").textContent = notice;
  showControls();
  showTurn(turn);
  save(own);
}

const mayAsk = () => isFree() && inputs.every((input) => input.reportValidity());

function ask(question) {
  const given = inputs.filter((input) => input.type === "number" && input.value);
  const turn = newTurn(question, Object.fromEntries(given.map((input) => [input.id, input.valueAsNumber])));
  let began;
  const onToken = (marks, delta) => {
    addToken(turn, marks, delta);
    turn.seconds = (performance.now() - (began ??= performance.now())) / 1000;
  };
  chat.turns.push(turn);
  run(turn, {}, onToken, ({ reply, ...failure }) => {
    if (!reply) return Object.assign(turn, failure);
    const { finish_reason: ending, stats: { tokens, passes, decode_s: seconds }, model, seed, token_ids, abstention } = reply;
    Object.assign(turn, { ending, tokens, passes, seconds, model, seed, token_ids, abstention });
  });
  goToEnd();
}

function send() {
  const question = chat.draft.trimEnd().replace(/^\s*\n/, ""); // code keeps its indentation
  if (!question || !mayAsk()) return;
  chat.draft = "";
  ask(question);
}

function compare(turn) {
  if (!isFree()) return;
  let tokens = 0;
  const onToken = () => (running.progress = `Without drafting: ${++tokens} of ${counted(turn.tokens)}…`);
  run(turn, { seed: turn.seed, max_draft_tokens: 0 }, onToken, ({ reply, error }) => {
    turn.verdict = reply ? verdictOn(turn, reply) : (error ?? "The comparison was stopped.");
  });
}

// A question that got no answer stays in the chat until it is sent again or edited.

function takeBack(turn) {
  chat.turns.splice(chat.turns.indexOf(turn), 1);
  showChat();
  $("message").focus();
}

function again(turn) {
  if (!mayAsk()) return;
  takeBack(turn);
  ask(turn.question);
}

function edit(turn) {
  if (running?.turn === turn) return;
  chat.draft = [turn.question, chat.draft].filter(Boolean).join("\n\n");
  takeBack(turn);
  save();
}

// Controls

$("send").onclick = send;
$("stop").onclick = () => running?.controller.abort();
document.onkeydown = ({ key }) => {
  if (key === "Escape") running?.controller.abort();
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("message").oninput = () => {
  chat.draft = $("message").value;
  save();
};
$("settings").oninput = ({ target }) => {
  chat.settings[target.id] = target[valueName(target)];
  save();
};
$("key").onchange = () => {
  unlessBlocked(() => sessionStorage.setItem("forerun.key", key()));
  $("problem").textContent = "";
  showModel();
};
$("new").onclick = () => {
  const fresh = chat.title ? openChat(undefined, chat.settings) : chat;
  if (fresh !== chat) history.pushState(null, "", `#${fresh.id}`);
  enter(fresh);
  $("message").focus();
};
$("browse").onclick = () => {
  listChats();
  $("chats").showModal();
};
window.onhashchange = enterByAddress;
window.onstorage = () => {
  chat.refresh();
  showChat();
};
window.onpagehide = document.onvisibilitychange = () => running && save(running.chat);
window.onbeforeunload = (event) => {
  if (running) save(running.chat);
  if (unsavedChats().some(({ title }) => title)) event.preventDefault();
};

$("key").value = unlessBlocked(() => sessionStorage.getItem("forerun.key")) ?? "";
const early = $("message").value; // typed while the scripts were loading
enterByAddress();
$("message").value = chat.draft += early;
showModel();
