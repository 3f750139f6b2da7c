// A turn is a question and its reply: how tokens build it up, and how it is shown.
import { MarkdownView } from "./markdown.js";

const ENDINGS = {
  length: "cut at the token limit",
  content_filter: "abstained",
  stopped: "stopped",
  unfinished: "unfinished",
};

export function newTurn(question, options) {
  const [thoughts, answer] = [{ text: "", marks: [] }, { text: "", marks: [] }];
  return { question, options, thoughts, answer, tokens: 0, passes: 0, seconds: 0, ending: "unfinished" };
}

export function addToken(turn, { accepted, rejected }, { reasoning_content: thought = "", content = "" }) {
  const isThinking = !content && !turn.answer.text && (thought || turn.thoughts.text);
  const passage = isThinking ? turn.thoughts : turn.answer;
  const { marks, text: { length: start } } = passage;
  turn.thoughts.text += thought;
  turn.answer.text += content;
  turn.tokens += 1;
  turn.passes += !accepted; // each pass ends with a bonus or recovered token
  if (rejected) marks.push([start, rejected]);
  if (!accepted || passage.text.length === start) return;
  if (marks.at(-1)?.[1] === start) marks.at(-1)[1] = passage.text.length;
  else marks.push([start, passage.text.length]);
}

// The request for a turn. Earlier questions that got no answer are left out, and so are thoughts.
export function requestFor(turn, turns) {
  const earlier = turns.slice(0, turns.indexOf(turn)).filter(({ answer }) => answer.text);
  const messages = earlier.flatMap(({ question, answer }) => [
    { role: "user", content: question },
    { role: "assistant", content: answer.text },
  ]);
  return { ...turn.options, messages: [...messages, { role: "user", content: turn.question }] };
}

export const counted = (tokens) => `${tokens} ${tokens === 1 ? "token" : "tokens"}`;

// Compares a turn with its run without drafting. The times leave out prefill, which the cache saves.
export function verdictOn(turn, plain) {
  if (plain.model !== turn.model) return `This reply is from ${turn.model}, but the server now runs ${plain.model}.`;
  const [fast, slow] = [turn.seconds, plain.stats.decode_s];
  const ratio = fast > 0 ? ` (${(slow / fast).toFixed(1)}×)` : "";
  const isSame = String(plain.token_ids) === String(turn.token_ids);
  const texts = isSame ? "The texts are equal, token for token." : "The texts differ.";
  return `${fast.toFixed(2)} s with drafting, ${slow.toFixed(2)} s without${ratio}. ${texts}`;
}

function figures({ tokens, passes, seconds, seed, ending, abstention }, isRunning) {
  if (isRunning && !tokens) return "Reading the prompt…";
  return [
    tokens && counted(tokens),
    passes > 1 && seconds > 0 && `${((tokens - 1) / seconds).toFixed(1)} tokens/s`,
    tokens && `${(tokens / Math.max(passes, 1)).toFixed(2)} per pass`,
    seed !== undefined && `seed ${seed}`,
    !isRunning && ENDINGS[ending],
    abstention,
  ].filter(Boolean).join(" · ");
}

// navigator.clipboard does not exist over plain http from another machine.
function copy(button, text) {
  const box = Object.assign(document.createElement("textarea"), { value: text, readOnly: true, className: "unseen" });
  document.body.append(box);
  box.select();
  button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  box.remove();
  button.focus({ preventScroll: true });
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

export class TurnView {
  root = document.getElementById("turn").content.firstElementChild.cloneNode(true);
  #thoughts = new MarkdownView(this.#part(".thoughts"));
  #answer = new MarkdownView(this.#part(".answer"));

  // `actions` has a function for each of the buttons compare, again and edit.
  constructor(turn, actions) {
    this.turn = turn;
    this.root.onclick = ({ target }) => {
      if (!target.matches("button")) return;
      const code = target.closest("[data-language]")?.querySelector("code");
      if (target.matches(".copy")) copy(target, code?.textContent ?? this.turn.answer.text);
      else actions[target.classList[0]](this.turn);
    };
  }

  // `request` is the one under way for this turn, if any. For a finished turn, it is a comparison.
  show(request) {
    const isRunning = Boolean(request) && this.turn.ending === "unfinished";
    const { question, thoughts, answer, error, verdict, token_ids } = this.turn;
    const texts = {
      ".question": question,
      summary: isRunning && !answer.text ? "Thinking…" : "Thoughts",
      ".figures": figures(this.turn, isRunning),
      ".error": error,
      ".verdict": request?.progress ?? verdict,
    };
    const shown = {
      details: thoughts.text,
      ".actions": !isRunning,
      ".actions .copy": answer.text,
      ".compare": token_ids,
      ".again": !answer.text,
      ".edit": !answer.text,
    };
    for (const [name, text = ""] of Object.entries(texts)) {
      if (this.#part(name).textContent !== text) this.#part(name).textContent = text;
    }
    for (const [name, isShown] of Object.entries(shown)) this.#part(name).hidden = !isShown;
    this.root.ariaBusy = isRunning;
    this.#thoughts.show(thoughts, Boolean(request));
    this.#answer.show(answer, Boolean(request));
  }

  #part(selector) {
    return this.root.querySelector(selector);
  }
}
