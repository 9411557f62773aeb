// What the views share. Text only ever enters the page as a text node.

export const $ = (id) => document.getElementById(id);
export const view = () => document.querySelector("[name=view]:checked").value;
export const visible = (token) => token.replaceAll("\n", "↵").replaceAll("\t", "⇥").replaceAll(" ", "·");
export const percent = (share) => `${(100 * share).toFixed(1)}%`;

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export async function call(path, body, signal) {
  const key = $("key").value.trim();
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// Show what goes wrong in `work`, unless it was stopped on purpose.
export async function reporting(work) {
  $("error").textContent = "";
  try {
    await work();
  } catch (error) {
    if (error.name !== "AbortError") $("error").textContent = error.message;
  }
}

export let models = [];

const listModels = () =>
  reporting(async () => {
    models = (await (await call("v1/models")).json()).data.filter((model) => model.task === "generate");
    $("model").replaceChildren(...models.map((model) => new Option(model.id)));
    $("model").dispatchEvent(new Event("change"));
    if (!models.length) throw new Error("No model on this server generates text.");
  });

function showView() {
  $("inspect").hidden = view() !== "inspect";
  $("generate").hidden = $("sampling").hidden = view() === "inspect";
  $("system").parentElement.hidden = view() !== "chat";
}

$("key").addEventListener("change", listModels);
$("views").addEventListener("change", showView);
showView();
listModels();
