// Runs a chat that marks draft tokens. Text only ever enters the page as text nodes.
const $ = (id) => document.getElementById(id);

let messages = [];
let running = null; // the AbortController of the request under way

async function call(path, options = {}) {
  const key = $("key").value.trim();
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-row").hidden = false;
    $("key").focus();
  }
  throw new Error((await response.json()).error.message);
}

// Calls onToken for each token, and returns the last choice, which has the statistics.
async function stream(request, onToken) {
  const body = JSON.stringify({ ...request, stream: true, show_drafts: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (unread + part.value).split("\n\n");
    unread = lines.pop();
    for (const line of lines) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      const [choice] = chunk.choices;
      if (choice.finish_reason) return choice;
      if (choice.forerun) onToken(choice.forerun, choice.delta.content ?? "");
    }
  }
  throw new Error("the connection was lost");
}

// Runs one request at a time, so that timings are fair. Meanwhile the Send button stops it.
async function exclusively(work) {
  if (running) return;
  const setBusy = (busy) => {
    $("send").textContent = busy ? "Stop" : "Send";
    for (const button of document.querySelectorAll(".compare")) button.ariaDisabled = busy;
  };
  running = new AbortController();
  $("problem").textContent = "";
  setBusy(true);
  try {
    await work();
  } catch (error) {
    if (error.name !== "AbortError") $("problem").textContent = `That failed: ${error.message}.`;
  } finally {
    running = null;
    setBusy(false);
  }
}

// Keeps the newest text in view, unless the reader has scrolled up.
function following(change) {
  const turns = $("turns");
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

function element(tag, textContent, className = "") {
  return Object.assign(document.createElement(tag), { textContent, className });
}

function speed(tokens, passes, seconds) {
  const rate = passes > 1 && seconds > 0 ? `${((tokens - 1) / seconds).toFixed(1)} tokens/s · ` : "";
  return `${tokens} tokens · ${rate}${(tokens / Math.max(passes, 1)).toFixed(2)} per pass`;
}

async function ask(question) {
  const turn = $("turn").content.firstElementChild.cloneNode(true);
  const part = (name) => turn.querySelector(`.${name}`);
  const history = messages;
  const request = { messages: [...history, { role: "user", content: question }] };
  if ($("temperature").value) request.temperature = $("temperature").valueAsNumber;
  if ($("limit").value) request.max_tokens = $("limit").valueAsNumber;
  part("question").textContent = question;
  part("speed").textContent = "Reading the prompt…";
  $("intro").hidden = true;
  $("question").value = "";
  $("turns").append(turn);
  turn.scrollIntoView();

  let answer = "", tokens = 0, passes = 0, began;
  try {
    const last = await stream(request, (token, content) => following(() => {
      began ??= performance.now();
      answer += content;
      tokens += 1;
      passes += !token.accepted; // each pass ends with a bonus or recovered token
      if (token.rejected) part("answer").append(element("del", token.rejected.replaceAll("\n", "↵")));
      part("answer").append(element("span", token.text, token.accepted ? "accepted" : ""));
      part("speed").textContent = speed(tokens, passes, (performance.now() - began) / 1000);
    }));
    const { stats, seed, abstention } = last.forerun;
    const endings = { length: " · cut at the token limit", content_filter: ` · abstained: ${abstention}` };
    following(() => {
      const figures = speed(stats.tokens, stats.passes, stats.decode_s);
      part("speed").textContent = `${figures} · seed ${seed}${endings[last.finish_reason] ?? ""}`;
      part("compare").hidden = false;
    });
    part("compare").onclick = () => exclusively(() => compare(request, last.forerun, part("verdict")));
  } finally {
    if (tokens) {
      history.push(request.messages.at(-1), { role: "assistant", content: answer });
    } else {
      turn.remove();
      $("question").value ||= question;
    }
  }
}

// Repeats a request without drafting. The times leave out prefill, which the prefix cache saves.
async function compare(request, drafted, verdict) {
  let tokens = 0;
  const say = (text, className = "") => following(() => verdict.replaceChildren(element("span", text, className)));
  try {
    const { forerun: plain } = await stream({ ...request, seed: drafted.seed, max_draft_tokens: 0 }, () =>
      say(`Without drafting: ${++tokens} of ${drafted.stats.tokens} tokens…`));
    const [fast, slow] = [drafted, plain].map((run) => run.stats.decode_s);
    const ratio = fast > 0 ? ` (${(slow / fast).toFixed(1)}×)` : "";
    const times = `${fast.toFixed(2)} s with drafting, ${slow.toFixed(2)} s without${ratio}.`;
    const same = String(plain.token_ids) === String(drafted.token_ids);
    say(`${times} ${same ? "The texts are equal, token for token." : "The texts differ."}`, same ? "" : "differs");
  } catch (error) {
    verdict.replaceChildren();
    throw error;
  }
}

async function showModel() {
  try {
    $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    $("problem").textContent = "";
  } catch (error) {
    $("problem").textContent = `Cannot use the server: ${error.message}.`;
  }
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  const question = $("question").value.trim();
  if (running) running.abort();
  else if (question) exclusively(() => ask(question));
};
$("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("ask").requestSubmit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("intro").hidden = false;
  $("turns").replaceChildren($("intro"));
  $("question").focus();
};
$("rejected").onchange = () => $("turns").classList.toggle("with-rejected", $("rejected").checked);
$("key").onchange = showModel;
showModel();
