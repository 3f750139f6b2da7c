// Calls the server. Each error's message is a sentence for the reader.

export class KeyError extends Error {}
export class LostError extends Error {}

async function call(path, key, options = {}) {
  const [odd] = key.match(/[^!-~]/u) ?? [];
  if (odd) throw new KeyError(`An API key cannot contain ${odd.trim() || "a space"}. Paste the key by itself.`);
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Check that “forerun serve” is running.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyError(key ? "The API key is wrong." : "This server needs its API key.");
  }
  const body = await response.json().catch(() => null); // a proxy's answer is not JSON
  throw failure(body?.error?.message ?? `status ${response.status}`);
}

function failure(message) {
  return new Error(`The request failed: ${message.replace(/\.$/, "")}.`);
}

export async function modelName(key) {
  return (await (await call("v1/models", key)).json()).data[0].id;
}

// Calls onToken with each token's marks and delta. Returns the reply's model, seed, ids and figures.
export async function stream(request, key, signal, onToken) {
  const body = JSON.stringify({ ...request, stream: true, show_drafts: true });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part; !(part = await reader.read().catch(() => ({ done: true }))).done; ) {
    const lines = (unread + part.value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const { error, choices, model } = JSON.parse(line.slice("data: ".length));
      if (error) throw failure(error.message);
      const [{ finish_reason, forerun, delta }] = choices;
      if (finish_reason) return { ...forerun, finish_reason, model };
      if (forerun) onToken(forerun, delta);
    }
  }
  throw new LostError("The connection to the server was lost.");
}
