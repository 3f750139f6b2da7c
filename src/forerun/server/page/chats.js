// Keeps chats in localStorage, each under its own key. tests/stored/page-1.json shows the format.

const VERSION = 1;
const PREFIX = "forerun.chat.";
const DEFAULTS = { accepted: true, rejected: false, temperature: "", max_tokens: "" };

const opened = new Map(); // by id. These outlive a storage that is full or blocked.

// A browser that blocks storage throws at any use of it. Only `save` has to say so.
export function unlessBlocked(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

const read = (id) => unlessBlocked(() => localStorage.getItem(PREFIX + id));
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
const isText = (value) => typeof value === "string";
const isMark = ([at, what]) => Number.isInteger(at) && (Number.isInteger(what) || isText(what));
const isPassage = ({ text, marks }) => isText(text) && marks.every(isMark);
const isTurn = ({ question, thoughts, answer, ending, tokens, passes, seconds }) =>
  [question, ending].every(isText) &&
  [thoughts, answer].every(isPassage) &&
  [tokens, passes, seconds].every(Number.isFinite);

// Returns the stored chat, or what is wrong with it.
function parse(stored) {
  try {
    const { version, updated, settings, draft, turns } = JSON.parse(stored);
    if (version > VERSION) return { fault: "was saved by a newer Forerun" };
    if (version === VERSION && Number.isFinite(updated) && isText(draft) && turns.every(isTurn)) {
      return { updated, settings: { ...DEFAULTS, ...settings }, draft, turns };
    }
  } catch {
    // It is not JSON, or a part is missing.
  }
  return { fault: "is damaged" };
}

class Chat {
  updated = 0;
  draft = "";
  turns = [];
  fault = null; // why it cannot be opened. Such a chat is never written to.
  isRunning = false;
  isUnsaved = false;
  #stored = null; // what this tab last read or wrote
  #content = null; // the same without its date, to tell whether anything has changed

  constructor(id, settings = DEFAULTS) {
    this.id = id;
    this.settings = { ...settings };
  }

  get title() {
    return this.turns[0]?.question ?? this.draft.trim();
  }

  // Takes over what another tab has stored, unless that would lose something here.
  refresh() {
    const stored = read(this.id);
    if (stored === null || stored === this.#stored || this.isRunning || this.isUnsaved) return;
    const parsed = parse(stored);
    if (parsed.fault && this.#content) return;
    Object.assign(this, { fault: null }, parsed);
    [this.#stored, this.#content] = [stored, parsed.fault ? null : this.#serialised()];
  }

  // Returns a sentence if the reader has to know how it went.
  save() {
    const content = this.#serialised();
    if (opened.get(this.id) !== this || (content === this.#content && !this.isUnsaved)) return "";
    const hasDiverged = ![null, this.#stored].includes(read(this.id));
    if (hasDiverged) {
      opened.delete(this.id);
      opened.set((this.id = newId()), this);
    }
    this.updated = Date.now();
    const stored = this.#serialised({ version: VERSION, updated: this.updated });
    try {
      localStorage.setItem(PREFIX + this.id, stored);
    } catch (error) {
      this.isUnsaved = true;
      return error.name === "QuotaExceededError"
        ? "This chat is not saved, because the browser’s storage is full. Delete some under Chats."
        : "This chat is not saved, because the browser blocks storage for this site.";
    }
    [this.#stored, this.#content, this.isUnsaved] = [stored, content, false];
    return hasDiverged ? "Another tab changed this chat too. Both versions are under Chats." : "";
  }

  remove() {
    opened.delete(this.id);
    unlessBlocked(() => localStorage.removeItem(PREFIX + this.id));
  }

  #serialised(heading = {}) {
    return JSON.stringify({ ...heading, settings: this.settings, draft: this.draft, turns: this.turns });
  }
}

// Returns the chat with this id, which is empty if there is none yet.
export function openChat(id = newId(), settings = DEFAULTS) {
  if (!opened.has(id)) opened.set(id, new Chat(id, settings));
  opened.get(id).refresh();
  return opened.get(id);
}

export const unsavedChats = () => [...opened.values()].filter((chat) => chat.isUnsaved);

// Returns every chat, the latest first.
export function allChats() {
  const keys = unlessBlocked(() => Object.keys(localStorage)) ?? [];
  const ids = keys.filter((key) => key.startsWith(PREFIX)).map((key) => key.slice(PREFIX.length));
  const chats = new Set([...ids.map((id) => openChat(id)), ...unsavedChats()]);
  return [...chats].sort((a, b) => b.updated - a.updated);
}
