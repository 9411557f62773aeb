// The chat and completion views.

import { $, call, element, percent, reporting, view, visible } from "./common.js";

let messages = [];
let lastRequest = null;
let running = null;
const alternatives = new WeakMap();

function nextRequest() {
  const numbers = [...$("sampling").querySelectorAll("input[name]")].filter((input) => input.value !== "");
  const settings = Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber]));
  const body = { model: $("model").value, ...settings };
  if (view() === "completion") return { path: "v1/completions", body: { ...body, prompt: $("prompt").value } };
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const turns = [...system, ...messages, { role: "user", content: $("prompt").value }];
  return { path: "v1/chat/completions", body: { ...body, messages: turns } };
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

// Both routes' logprobs, as [token, logprob, [[alternative, logprob], ...]].
function scoredTokens(logprobs) {
  if (!logprobs) return [];
  if (logprobs.content) {
    return logprobs.content.map((each) => [each.token, each.logprob, each.top_logprobs.map((t) => [t.token, t.logprob])]);
  }
  return logprobs.tokens.map((token, at) => [token, logprobs.token_logprobs[at], Object.entries(logprobs.top_logprobs[at])]);
}

function append(reply, text, scored) {
  for (const [token, logprob, top] of scored) {
    const at = text.indexOf(token);
    if (at < 0) continue; // part of a character, or a control token
    const span = element("span", "token", token);
    span.tabIndex = 0;
    span.style.setProperty("--doubt", percent(0.55 * (1 - Math.exp(logprob))));
    alternatives.set(span, top.sort((a, b) => b[1] - a[1]));
    reply.append(text.slice(0, at), span);
    text = text.slice(at + token.length);
  }
  reply.append(text);
}

async function stream({ path, body }, reply, signal) {
  const scores = !$("colour").checked ? {} : body.messages ? { logprobs: true, top_logprobs: 5 } : { logprobs: 5 };
  const options = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const started = performance.now();
  const log = $("transcript");
  let first = null;
  for await (const { choices, usage } of events(await call(path, { ...body, ...scores, ...options }, signal))) {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    for (const choice of choices) {
      reply.firstChild.append(choice.delta?.reasoning_content ?? "");
      append(reply.lastChild, choice.text ?? choice.delta.content ?? "", scoredTokens(choice.logprobs));
    }
    if (isAtEnd) log.scrollTop = log.scrollHeight;
    const now = performance.now();
    first ??= { at: now, count: usage.completion_tokens };
    const later = usage.completion_tokens - first.count;
    $("stats").textContent = [
      `${usage.completion_tokens} tokens`,
      `${later && now > first.at ? Math.round((1000 * later) / (now - first.at)) : "–"} tok/s`,
      `first token ${Math.round(first.at - started)} ms`,
      `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} cached`,
    ].join(" · ");
  }
}

async function send(event) {
  event.preventDefault();
  const text = $("prompt").value;
  if (running || !text) return;
  const [request, turns] = [(lastRequest = nextRequest()), messages];
  const asked = element("div", "user", text);
  const reply = element("div", "reply", element("span", "thought"), element("span", "content"));
  $("transcript").append(asked, reply);
  $("transcript").scrollTop = $("transcript").scrollHeight;
  $("prompt").value = "";
  setRunning(new AbortController());
  await reporting(() => stream(request, reply, running.signal));
  setRunning(null);
  if ($("error").textContent && !reply.textContent) {
    $("prompt").value ||= text;
    asked.remove();
    reply.remove();
  } else if (request.body.messages) {
    turns.push({ role: "user", content: text }, { role: "assistant", content: reply.lastChild.textContent });
  }
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement === (controller ? $("send") : $("stop"))) $("prompt").focus();
  $("send").disabled = Boolean(controller);
  $("stop").disabled = !controller;
}

function clear() {
  running?.abort();
  [messages, lastRequest] = [[], null];
  for (const id of ["transcript", "stats", "code"]) $(id).replaceChildren();
  $("code").hidden = true;
}

// The key itself is never copied.
function asCurl({ path, body }) {
  const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
  const key = $("key").value ? ' -H "Authorization: Bearer $REDPOLL_API_KEY"' : "";
  return `curl ${quoted(new URL(path, location).href)}${key} -d ${quoted(JSON.stringify(body))}`;
}

function asPython({ body }) {
  const { top_k, repetition_penalty, ...standard } = body;
  const extra = (top_k ?? repetition_penalty) === undefined ? {} : { extra_body: { top_k, repetition_penalty } };
  return [
    "import os\nimport openai\n",
    `client = openai.OpenAI(base_url="${new URL("v1", location)}", api_key=os.getenv("REDPOLL_API_KEY", "none"))`,
    `reply = client.${body.messages ? "chat." : ""}completions.create(`,
    ...Object.entries({ ...standard, ...extra }).map(([name, value]) => `    ${name}=${JSON.stringify(value)},`),
    `)\nprint(reply.choices[0].${body.messages ? "message.content" : "text"})`,
  ].join("\n");
}

function copy(write) {
  $("code").textContent = write($("prompt").value || !lastRequest ? nextRequest() : lastRequest);
  $("code").hidden = false; // shown too, because a page on plain HTTP has no clipboard
  navigator.clipboard?.writeText($("code").textContent).catch(() => {});
}

function showTip({ target, type }) {
  const top = !type.endsWith("out") && alternatives.get(target);
  $("tip").hidden = !top;
  if (!top) return;
  $("tip").textContent = top.map(([token, lp]) => `${percent(Math.exp(lp)).padStart(6)}  ${visible(token)}`).join("\n");
  const box = target.getBoundingClientRect();
  $("tip").style.left = `${Math.max(0, Math.min(box.left, innerWidth - $("tip").offsetWidth - 8))}px`;
  $("tip").style.top = `${box.bottom + 4}px`;
}

$("ask").addEventListener("submit", send);
$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
});
addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", clear);
$("copy-curl").addEventListener("click", () => copy(asCurl));
$("copy-python").addEventListener("click", () => copy(asPython));
for (const type of ["pointerover", "pointerout", "focusin", "focusout"]) $("transcript").addEventListener(type, showTip);
