// Renders a growing Markdown text, with the marks of its draft tokens.
//
// A passage has a `text` and its `marks`, in order. A mark is [start, end] for accepted text, or
// [position, text] for a rejected draft token.
import { Marked, Renderer } from "./vendor/marked.esm.js";
import "./vendor/purify.min.js";

const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code del div em h1 h2 h3 h4 h5 h6 hr li ol p pre span strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "data-at", "data-language", "href", "start"],
  ADD_URI_SAFE_ATTR: ["align", "data-at", "data-language", "start"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  ALLOW_DATA_ATTR: false,
  ALLOW_ARIA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};
const ENTITY = /(&#?\w+;)/;

// With no tokenizer for HTML, it stays text.
const marked = new Marked({ breaks: true, tokenizer: { html() {}, tag() {} } });

const escaped = (text) => text.replace(/[&<>"]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const firstLine = (text) => text.trim().split("\n", 1)[0];

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// marked does not say where a token stands, so this follows along in the source. It puts each
// piece of text into a span whose `data-at` is its position.
class LocatingRenderer extends Renderer {
  constructor(source, position) {
    super();
    Object.assign(this, { source, position });
  }

  render(block) {
    this.block = block;
    return marked.parser([block], { ...marked.defaults, renderer: this });
  }

  // Moves past the text, and returns where it starts, or -1 if the source spells it otherwise.
  pass(text) {
    const at = this.block.raw.includes(text) ? this.source.indexOf(text, this.position) : -1;
    if (at >= 0) this.position = at + text.length;
    return at;
  }

  piece(text, html = escaped(text)) {
    const at = text ? this.pass(text) : -1;
    if (at >= 0) return `<span data-at="${at}">${html}</span>`;
    const words = text.split(/(\s+)/).filter(Boolean);
    return words.length > 1 ? words.map((word) => (word.trim() ? this.piece(word) : word)).join("") : html;
  }

  lines(text) {
    return text.split("\n").map((line) => this.piece(line)).join("\n");
  }

  text({ type, raw, text, tokens }) {
    // An item's text is always a paragraph, so that a later blank line changes no earlier item.
    if (tokens) return this.paragraph({ tokens });
    if (type === "escape") return this.piece(text);
    return raw.split(ENTITY).map((part, i) => (i % 2 ? this.piece(part, part) : this.lines(part))).join("");
  }

  codespan({ text }) {
    return `<code>${this.piece(text)}</code>`;
  }

  code({ raw, text, lang, codeBlockStyle }) {
    if (codeBlockStyle !== "indented") this.pass(firstLine(raw));
    const language = escaped(lang?.split(" ", 1)[0] ?? "");
    return `<div data-language="${language}"><pre><code>${this.lines(text)}</code></pre></div>`;
  }

  link({ raw, href, text, tokens }) {
    const label = this.parser.parseInline(tokens) || escaped(href);
    if (/^!?\[/.test(raw)) this.pass(raw.slice(raw.indexOf("[") + 1 + text.length));
    return `<a href="${escaped(href)}">${label}</a>`;
  }

  image(token) {
    return this.link(token);
  }

  listitem(item) {
    this.pass(item.raw.trim().split(/\s/, 1)[0]);
    return super.listitem(item);
  }

  checkbox({ raw, checked }) {
    this.pass(raw.trim());
    return checked ? "☑ " : "☐ ";
  }

  def({ raw }) {
    this.pass(firstLine(raw));
    return "";
  }
}

// Spreads the marks from `start` on over the pieces. A rejected token that stood in markup goes to
// the end of the piece before. Its text is an attribute, so that no selection can copy it.
function markPieces(pieces, marks, start) {
  let next = marks.findLastIndex(([at]) => at < start) + 1;
  if (marks[next - 1]?.[1] > start) next -= 1;
  const starts = pieces.map((piece) => Number(piece.dataset.at));
  for (const [index, piece] of pieces.entries()) {
    const [text, at, limit] = [piece.textContent, starts[index], starts[index + 1] ?? Infinity];
    let done = 0;
    const upTo = (position) => text.slice(done, (done = Math.max(done, position - at)));
    const addPlain = (plain) => plain && piece.append(plain);
    piece.replaceChildren();
    for (; marks[next]?.[0] < limit; next += 1) {
      const [from, what] = marks[next];
      addPlain(upTo(from));
      if (typeof what === "string") {
        piece.appendChild(element("s")).dataset.text = what.replaceAll("\n", "↵");
        continue;
      }
      const accepted = upTo(what);
      if (accepted) piece.append(element("mark", {}, accepted));
      if (what > limit) break; // it goes on in the next piece
    }
    addPlain(upTo(Infinity));
  }
}

function addControls(block) {
  for (const link of block.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const code of block.querySelectorAll("[data-language]")) {
    code.prepend(element("button", { type: "button", className: "copy", ariaLabel: "Copy the code" }, "Copy"));
  }
}

// Makes the node's children equal to the new ones. It keeps the nodes that it can, since the
// reader's selection, the focus and the scroll positions hang on them.
function patch(node, children, from = 0) {
  const olds = [...node.childNodes].slice(from);
  for (const extra of olds.splice(children.length)) extra.remove();
  for (const [index, fresh] of children.entries()) {
    const old = olds[index];
    if (!old) node.append(fresh);
    else if (old.isEqualNode(fresh) || [old, fresh].every((each) => each instanceof HTMLButtonElement)) continue;
    else if (old instanceof Text && fresh instanceof Text) {
      let same = 0;
      while (same < old.length && old.data[same] === fresh.data[same]) same += 1;
      old.replaceData(same, old.length, fresh.data.slice(same));
    } else if (old.cloneNode().isEqualNode(fresh.cloneNode())) patch(old, [...fresh.childNodes]);
    else old.replaceWith(fresh);
  }
}

export class MarkdownView {
  #root;
  #shown = []; // each block's source, and the position at which its rendering started

  constructor(root) {
    this.#root = root;
  }

  // While the text grows, only its last blocks are rendered again.
  show(passage, isGrowing) {
    if (!isGrowing) this.#shown = [];
    try {
      this.#showBlocks(passage, marked.lexer(passage.text).filter(({ type }) => type !== "space"));
    } catch {
      // marked overflows the stack on quotes or lists that are nested thousands deep.
      this.#shown = [];
      this.#showBlocks(passage, [{ type: "code", codeBlockStyle: "indented", raw: passage.text, text: passage.text }]);
    }
  }

  #showBlocks({ text, marks }, blocks) {
    const changed = this.#shown.findIndex(({ raw }, index) => raw !== blocks[index]?.raw);
    const from = Math.max(0, (changed < 0 ? this.#shown.length : changed) - 1);
    const renderer = new LocatingRenderer(text, this.#shown[from]?.position ?? 0);
    this.#shown.length = from;
    const html = blocks.slice(from).map((block) => {
      this.#shown.push({ raw: block.raw, position: renderer.position });
      return `<div>${renderer.render(block)}</div>`;
    });
    const fresh = DOMPurify.sanitize(html.join(""), ALLOWED);
    const pieces = [...fresh.querySelectorAll("[data-at]")];
    markPieces(pieces, marks, from && Number(pieces[0]?.dataset.at));
    addControls(fresh);
    patch(this.#root, [...fresh.childNodes], from);
  }
}
